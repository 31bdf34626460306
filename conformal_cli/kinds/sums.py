"""Outcomes summed by slice, the figures of those sums, and the test of `report --check`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.core.codes import Codes
from conformal_cli.core.draws import combine
from conformal_cli.core.evidence import (
    bounded_mean_interval,
    clopper_pearson,
    coverage_p_value,
    holm,
    mean_coverage_p_value,
    mean_loss_p_values,
)
from conformal_cli.core.lazy import lazy
from conformal_cli.core.ranks import numbered
from conformal_cli.core.rows import ItemRows, ScoreRows
from conformal_cli.errors import UsageError
from conformal_cli.kinds.options import untestable
from conformal_cli.values.arrays import texts, to_arrow
from conformal_cli.values.keys import Categories, Vocabulary, category_keys

Figures: TypeAlias = dict[str, Array]

# A cell is too small to judge if even this much below its target would pass.
_DETECTABLE_DROP = 0.2


def ratio(part: Array, whole: Array) -> Array:
    return np.divide(part, whole, out=np.full(len(whole), np.nan), where=whole > 0)


def share(name: str, hits: Array, trials: Array, squares: Array | None = None) -> Figures:
    """With its 95% interval. If the hits are sums of shares rather than counts, `squares` sums their squares."""
    low, high = clopper_pearson(hits, trials) if squares is None else bounded_mean_interval(hits, squares, trials)
    return {
        name: ratio(hits, trials),
        f"{name}_low": np.where(trials > 0, low, np.nan),
        f"{name}_high": np.where(trials > 0, high, np.nan),
    }


def records(figures: Figures) -> list[dict[str, Any]]:
    """One JSON object for each slice."""
    columns = [_json_values(values) for values in figures.values()]
    return [dict(zip(figures, row, strict=True)) for row in zip(*columns, strict=True)]


def _json_values(values: Array) -> list[Any]:
    if values.dtype.kind == "i":
        return values.tolist()
    # Ten digits hide the order in which partial sums were added.
    return [None if math.isnan(value) else float(f"{value:.10g}") for value in values.tolist()]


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


def item_counts(unlabelled: Array, positive: Array, kept: Array) -> Array:
    """The counts that `item_outcome` takes, where each example is one item."""
    return np.stack([np.ones(len(kept), bool), unlabelled, positive, kept, kept & positive]).view(np.int8)


def item_outcome(counts: Array) -> Outcome:
    """`counts` has, for each example, its items, unlabelled items, positives, kept items and kept positives."""
    items, unlabelled, positives, kept, hits = counts
    labelled = unlabelled == 0
    flags = {
        "labelled": labelled,
        "positive": positives > 0,
        "kept": kept > 0,
        "complete": hits == positives,
        "clean": hits == kept,
        "found": hits > 0,
    }
    shares = {"recall": labelled * hits / np.maximum(positives, 1), "precision": labelled * hits / np.maximum(kept, 1)}
    squares = {f"{name} squared": values**2 for name, values in shares.items()}
    return Outcome(flags, shares | squares | {"items": items, "size": kept})


def marked_counts(rows: ItemRows | ScoreRows, kept: Array) -> Array:
    """`item_counts` for rows of one item each, which may have no labels at all."""
    if not rows.has_labels:
        return item_counts(np.ones(rows.count, bool), np.zeros(rows.count, bool), kept)
    return item_counts(~rows.labelled, rows.marks[0], kept)


def item_figures(sums: Sums) -> Figures:
    # Where each example is one item, a share is a count, and has an exact interval.
    exact = bool((sums.amount("items") == sums.count()).all())
    figures: Figures = {}
    for name, among in (("recall", "positive"), ("precision", "kept")):
        squares = None if exact else sums.amount(f"{name} squared")
        figures |= share(name, sums.amount(name), sums.count("labelled", among), squares)
    return figures


@dataclass(frozen=True)
class Test:
    """`naming` has the keys that tell the reader which promise this is. `rank` is its rank among `n` scores, if any."""

    naming: dict[str, Any]
    target: float
    # Or examples, which count in part where only some of their rows are in the cell.
    rows: float
    covered: float
    rank: int | None = None
    n: int = 0
    # Whether `covered` is a count of rows rather than a sum of shares, which allows an exact test.
    counts_rows: bool = False
    # With no rank: whether the promise is an average over calibrations on `n` examples, and for how many sides.
    on_average: bool = False
    sides: int = 1

    def p_value(self, covered: float) -> float:
        if self.rank is not None:
            return coverage_p_value(round(covered), round(self.rows), self.rank, self.n)
        if self.on_average:
            return mean_coverage_p_value(covered, self.rows, 1 - self.target, self.n, self.sides)
        # A promise made with a delta is about this very threshold, so only the test rows are uncertain.
        return float(mean_loss_p_values(np.array(covered), np.array(self.rows), self.target, self.counts_rows))

    def to_dict(self) -> dict[str, Any]:
        return self.naming | {"rows": math.ceil(round(self.rows, 6)), "coverage": round(self.covered / self.rows, 10)}


def no_test(reason: str) -> UsageError:
    return UsageError(untestable(reason)["--check"])


def not_applied(reason: str) -> dict[str, Any]:
    """For rows that could test nothing. Such a check fails."""
    return {"applies": False, "reason": reason}


def gate(tests: list[Test], level: float) -> dict[str, Any]:
    if not tests:
        return not_applied("no labelled row counts towards a cell with a finite threshold")
    p_values = np.array([test.p_value(test.covered) for test in tests])
    failed = holm(p_values, level)
    small = [
        test
        for test, failing in zip(tests, failed, strict=True)
        if not failing
        and test.p_value(math.floor(test.rows * max(test.target - _DETECTABLE_DROP, 0))) > level / len(tests)
    ]
    return {
        "applies": True,
        "level": level,
        "passed": not failed.any(),
        "tested": len(tests),
        "failed": [
            tests[at].to_dict() | {"p_value": float(f"{p_values[at]:.4g}")}
            for at in np.argsort(p_values, kind="stable")
            if failed[at]
        ],
        "too_small": [test.to_dict() for test in small],
    }
