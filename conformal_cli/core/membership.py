"""Classes for each row: their probabilities, and sets or lists of them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.lazy import lazy
from conformal_cli.core.ranks import numbered

FEW_CLASSES = 16
_BITS = 1 << np.arange(FEW_CLASSES, dtype=np.uint16)


def top_classes(probs: Array) -> Array:
    return np.argmax(probs.astype(np.float32, copy=False), axis=0)


class Sets:
    """Each row's size, and the members of all rows in turn."""

    def __init__(self, sizes: Array, members: Array) -> None:
        self.sizes, self.members = sizes, members

    @staticmethod
    def of_marks(marks: Array) -> "Sets":
        """From booleans of shape (classes, rows)."""
        return MarkedSets(marks) if len(marks) > FEW_CLASSES else SmallSets(marks)

    def marks(self, classes: int) -> Array:
        """The inverse of `of_marks`."""
        marks = np.zeros((len(self.sizes), classes), bool)
        marks[self.rows, self.members] = True
        return marks.T

    @lazy
    def rows(self) -> Array:
        """The row of each member."""
        # Counting the sets that end before each member is faster than np.repeat when sets are short.
        return np.cumsum(np.bincount(np.cumsum(self.sizes), minlength=len(self.members) + 1)[:-1])

    def hold(self, labels: Array) -> Array:
        held = np.zeros(len(self.sizes), bool)
        held[self.rows.take(np.flatnonzero(self.members == labels.take(self.rows)))] = True
        return held

    def sole_members(self) -> Array:
        """The one member of each set, or -1 where it has none or several."""
        last = np.append(np.int32(-1), self.members).take(np.cumsum(self.sizes))
        return np.where(self.sizes == 1, last, np.int32(-1))

    def filled(self, probs: Array) -> "Sets":
        """With the top class in each empty set."""
        empty = np.flatnonzero(self.sizes == 0)
        return self.with_added(empty, top_classes(probs[:, empty]))

    def with_added(self, rows: Array, members: Array) -> "Sets":
        """With one more member in each of these rising rows."""
        sizes = self.sizes.copy()
        sizes[rows] += 1
        return Sets(sizes, np.insert(self.members, np.cumsum(self.sizes)[rows], members))


class MarkedSets(Sets):
    """Held as a boolean for each class and row. The members are listed only when asked for."""

    def __init__(self, marks: Array) -> None:
        self._marks = marks

    def marks(self, classes: int) -> Array:
        return self._marks

    @lazy
    def sizes(self) -> Array:
        return self._marks.sum(axis=0, dtype=np.int32)

    @lazy
    def members(self) -> Array:
        return (np.flatnonzero(self._marks.T) % len(self._marks)).astype(np.int32)


class SmallSets(MarkedSets):
    """A bit for each class. Few classes make few distinct sets, so work on members is done once for each."""

    @lazy
    def bits(self) -> Array:
        return (self._marks * _BITS[: len(self._marks), None]).sum(axis=0, dtype=np.uint16)

    @lazy
    def sizes(self) -> Array:
        return np.bitwise_count(self.bits).astype(np.int32)

    def distinct(self) -> tuple[Sets, Array]:
        """The sets that occur, and which of them each row has."""
        codes, bits = numbered(self.bits)
        return MarkedSets(bits & _BITS[:, None] > 0), codes

    def hold(self, labels: Array) -> Array:
        return (self.bits & _BITS.take(labels, mode="clip") > 0) & (labels >= 0)

    def sole_members(self) -> Array:
        return np.where(self.sizes == 1, np.bitwise_count(self.bits - np.uint16(1)), np.int32(-1))

    def filled(self, probs: Array) -> Sets:
        empty = np.flatnonzero(self.sizes == 0)
        marks = self._marks.copy()
        marks[top_classes(probs[:, empty]), empty] = True
        return SmallSets(marks)


@dataclass(frozen=True)
class Ragged:
    """`sizes` has the length of each row's list. An entry's place counts from the start of its own list."""

    sizes: Array

    @lazy
    def ends(self) -> Array:
        return np.cumsum(self.sizes)

    @lazy
    def starts(self) -> Array:
        return self.ends - self.sizes

    @lazy
    def rows(self) -> Array:
        """The row of each entry."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @property
    def places(self) -> Array:
        return np.arange(len(self.rows)) - np.repeat(self.starts, self.sizes)

    def reduced(self, how: np.ufunc, values: Array, empty: float = 0) -> Array:
        """One value for each row, such as the largest with `np.maximum`."""
        result = np.full(len(self.sizes), empty, values.dtype)
        filled = self.sizes > 0
        result[filled] = how.reduceat(values, self.starts[filled], dtype=values.dtype)
        return result

    def entries_of(self, rows: Array) -> Array:
        """The entries of these rows, in their order."""
        chosen = Ragged(self.sizes[rows])
        return np.repeat(self.starts[rows], chosen.sizes) + chosen.places

    def located(self, entries: Array) -> tuple[Array, Array]:
        """The row and the place of each of these entries."""
        rows = self.rows.take(entries)
        return rows, entries - self.starts.take(rows)

    def blocks(self, most_entries: int, most_rows: int) -> Iterator[tuple[slice, slice]]:
        """Runs of whole rows, with their entries. A list longer than `most_entries` is a run of its own."""
        first = 0
        while first < len(self.sizes):
            start = int(self.starts[first])
            fitting = int(np.searchsorted(self.ends, start + most_entries, side="right"))
            last = min(max(fitting, first + 1), first + most_rows)
            yield slice(first, last), slice(start, int(self.ends[last - 1]))
            first = last


def softmax(logits: Array) -> Array:
    probs = np.subtract(logits, logits.max(axis=0), dtype=np.float64)
    np.exp(probs, out=probs)
    probs /= probs.sum(axis=0)
    return probs
