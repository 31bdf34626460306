"""Report figures as sums, which chunks, threads and Spark partitions add up alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.core.codes import Codes
from conformal_cli.core.draws import combine
from conformal_cli.core.lazy import lazy
from conformal_cli.core.ranks import numbered
from conformal_cli.values.arrays import texts, to_arrow
from conformal_cli.values.keys import Categories, Vocabulary, category_keys


def by_number(values: Array) -> Categories:
    """A category for each whole number that occurs."""
    low, high = (int(values.min()), int(values.max())) if len(values) else (0, 0)
    if high - low < 256:
        return Categories(values - low, pc.cast(to_arrow(np.arange(low, high + 1)), pa.string()))
    codes, distinct = numbered(values)
    return Categories(codes, pc.cast(to_arrow(distinct), pa.string()))


def whole(rows: int) -> Categories:
    return Categories(np.zeros(rows, np.int8), texts([""]))


@dataclass(frozen=True)
class Outcome:
    """What is true of each row, and what it adds."""

    flags: dict[str, Array]
    amounts: dict[str, Array]

    @lazy
    def _patterns(self) -> Array:
        """All of a row's flags in one byte, so that one count serves for them all."""
        patterns = np.zeros(len(next(iter(self.flags.values()))), np.uint8)
        for bit, flag in enumerate(self.flags.values()):
            patterns += flag.view(np.uint8) * np.uint8(1 << bit)
        return patterns

    def summed(self, slices: Categories) -> "Sums":
        count, codes, bits = len(slices.keys), slices.codes.astype(np.intp, copy=False), len(self.flags)
        counts = np.bincount((codes << bits) + self._patterns, minlength=count << bits).reshape(count, 1 << bits)
        in_runs = Codes.in_runs(codes)
        amounts = [in_runs.sums(own, count) for own in self.amounts.values()]
        return Sums(
            tuple(self.flags), tuple(self.amounts), slices.keys, np.column_stack([counts, *amounts]).astype(float)
        )


@dataclass(frozen=True)
class Sums:
    """For each key: how many rows have each pattern of flags, then the total of each amount."""

    flags: tuple[str, ...]
    amounts: tuple[str, ...]
    keys: pa.Array
    values: Array

    def __add__(self, other: "Sums") -> "Sums":
        if self.keys.equals(other.keys):
            return Sums(self.flags, self.amounts, self.keys, self.values + other.values)
        vocabulary = Vocabulary()
        places = [vocabulary.add(part.keys) for part in (self, other)]
        values = np.zeros((len(vocabulary.keys), self.values.shape[1]))
        for part, own in zip((self, other), places, strict=True):
            if np.bincount(own).max(initial=0) > 1:
                np.add.at(values, own, part.values)
            else:
                values[own] += part.values
        return Sums(self.flags, self.amounts, vocabulary.keys, values)

    @staticmethod
    def stacked(parts: Sequence["Sums"]) -> "Sums":
        """Keys may then repeat."""
        keys = pa.concat_arrays([part.keys for part in parts])
        return replace(parts[0], keys=keys, values=np.concatenate([part.values for part in parts]))

    def pooled(self, keys: Sequence[str]) -> "Sums":
        """Under these keys in place of its own, with equal ones added together and empty ones left out."""
        nothing = Sums(self.flags, self.amounts, texts([]), self.values[:0])
        used = self.count() > 0
        return nothing + Sums(self.flags, self.amounts, pc.filter(texts(keys), to_arrow(used)), self.values[used])

    def total(self) -> "Sums":
        return Sums(self.flags, self.amounts, texts([""]), self.values.sum(axis=0, keepdims=True))

    def count(self, *true: str, false: Sequence[str] = ()) -> Array:
        patterns = np.arange(1 << len(self.flags))
        wanted, unwanted = (sum(1 << self.flags.index(name) for name in names) for names in (true, false))
        return self.values[:, patterns[patterns & (wanted | unwanted) == wanted]].sum(axis=1).astype(np.int64)

    def amount(self, name: str) -> Array:
        return self.values[:, (1 << len(self.flags)) + self.amounts.index(name)]


@dataclass(frozen=True)
class ExampleCounts:
    """Counts for each example of a long table within each slice. Its rows may come in any chunk."""

    keys: list[Array]
    counts: list[Array]
    slices: list[Categories]
    examples: list[Array]

    @classmethod
    def of(cls, examples: Array, counts: Array, slices: Categories) -> "ExampleCounts":
        """`counts` has a column for each row."""
        keys = combine(examples, category_keys(slices))
        return cls([keys], [counts], [slices], [examples]).reduced()

    def __add__(self, other: "ExampleCounts") -> "ExampleCounts":
        both = ExampleCounts(
            self.keys + other.keys,
            self.counts + other.counts,
            self.slices + other.slices,
            self.examples + other.examples,
        )
        return both.reduced() if sum(map(len, both.keys)) > 3 * len(both.keys[0]) + 2**18 else both

    def reduced(self) -> "ExampleCounts":
        keys, slices = np.concatenate(self.keys), Categories.concat(self.slices)
        codes, distinct = numbered(keys)
        count = len(distinct)
        example = np.empty(count, np.intp)
        example[codes] = np.arange(len(codes))
        counts = np.stack(
            [np.bincount(codes, row, count).astype(np.int64) for row in np.concatenate(self.counts, axis=1)]
        )
        return ExampleCounts([distinct], [counts], [slices[example]], [np.concatenate(self.examples)[example]])
