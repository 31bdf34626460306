"""Whole-number keys: a compact code for each row, counts and sums by key, and the first row that has a key."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from msgspec import Struct

from conformal_cli.core import Array
from conformal_cli.core.draws import mix
from conformal_cli.core.ranks import numbered

# Shorter runs take longer to spread than a code for each row does.
_SHORTEST_RUNS = 6

# A table with a place for every key is used while it is this small, or small beside the rows.
_SMALL_TABLE = 2**22
_ROWS_FOR_A_PLACE = 3

# Working on this many keys at a time keeps the temporary arrays in the cache.
_BLOCK = 2**16


class Codes(Struct, frozen=True):
    """Each of `held` stands for one row or, with `runs`, for so many. They start again until there are `rows`."""

    held: Array
    rows: int
    runs: Array | None = None

    @classmethod
    def plain(cls, codes: Array) -> "Codes":
        return cls(codes, len(codes))

    @classmethod
    def in_runs(cls, codes: Array) -> "Codes":
        starts_run = np.ones(len(codes), bool)
        np.not_equal(codes[1:], codes[:-1], out=starts_run[1:])
        if not 0 < np.count_nonzero(starts_run) * _SHORTEST_RUNS <= len(codes):
            return cls.plain(codes)
        starts = np.flatnonzero(starts_run)
        return cls(codes.take(starts), len(codes), np.diff(starts, append=len(codes)))

    def narrowed(self) -> "Codes":
        """To be kept for long."""
        runs = None if self.runs is None else narrow(self.runs)
        return Codes(narrow(self.held), self.rows, runs)

    def spread(self, values: Array) -> Array:
        """Each row's value, from a value for each code."""
        return self._for_each_row(values.take(self.held))

    def each(self) -> Array:
        return self._for_each_row(self.held)

    def _for_each_row(self, values: Array) -> Array:
        if self.runs is not None:
            return np.repeat(values, self.runs)
        if len(values) == self.rows:
            return values
        # Unlike np.tile, a copy lets other threads run.
        rounds = np.broadcast_to(values, (self.rows // len(values) + 1, len(values))).copy()
        return rounds.reshape(-1)[: self.rows]

    def __getitem__(self, rows: Array) -> "Codes":
        chosen = self.each()[rows]
        return Codes.plain(chosen) if self.runs is None else Codes.in_runs(chosen).narrowed()

    def sums(self, amounts: Array, count: int) -> Array:
        """For each of `count` codes, the sum of its rows' amounts."""
        if self.runs is not None:
            starts = np.cumsum(self.runs, dtype=np.intp) - self.runs
            return np.bincount(self.held, np.add.reduceat(amounts, starts, dtype=np.float64), count)
        if len(self.held) == self.rows:
            return np.bincount(self.held, amounts, count)
        in_whole_rounds = self.rows - self.rows % len(self.held)
        by_place = amounts[:in_whole_rounds].reshape(-1, len(self.held)).sum(axis=0, dtype=np.float64)
        by_place[: self.rows - in_whole_rounds] += amounts[in_whole_rounds:]
        return np.bincount(self.held, by_place, count)


def narrow(numbers: Array) -> Array:
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


class Tally(Struct, frozen=True):
    """The distinct keys in order, with the number of rows for each, and a line of sums for each kind of amount."""

    keys: Array
    counts: Array
    sums: Sequence[Array]


class Tallier:
    """For `rows` keys in all, from 0 and below `span`, with so many `lines` of amounts."""

    def __init__(self, span: int, rows: int, lines: int) -> None:
        size = span if span <= max(_SMALL_TABLE, rows // _ROWS_FOR_A_PLACE) else 0
        self._counts = np.zeros(size, np.int32 if rows < 2**31 else np.int64)
        self._sums = [np.zeros(size) for _ in range(lines)]
        self._parts = [Tally(np.empty(0, np.int64), np.empty(0, np.int64), [np.empty(0)] * lines)]
        self._waiting = 0

    def add(self, keys: Array, amounts: Sequence[Array]) -> None:
        if len(self._counts):
            np.add.at(self._counts, keys, self._counts.dtype.type(1))
            for sums, own in zip(self._sums, amounts, strict=True):
                np.add.at(sums, keys, own)
            return
        self._parts.append(merged(Tally(keys, np.ones(len(keys)), amounts)))
        # Parts may share most of their keys, so memory would follow the rows rather than the keys.
        self._waiting += len(self._parts[-1].keys)
        if self._waiting > max(_SMALL_TABLE, 2 * len(self._parts[0].keys)):
            self._parts = [merged(*self._parts)]
            self._waiting = 0

    def tally(self) -> Tally:
        if not len(self._counts):
            return merged(*self._parts)
        if self._counts.all():
            # There are then no more keys than rows, so the type of the counts holds them.
            return Tally(np.arange(len(self._counts), dtype=self._counts.dtype), self._counts, self._sums)
        keys = np.flatnonzero(self._counts)
        return Tally(keys, self._counts[keys], [sums[keys] for sums in self._sums])


def merged(*parts: Tally) -> Tally:
    codes, keys = numbered(np.concatenate([part.keys for part in parts]))
    lines = zip(*([part.counts, *part.sums] for part in parts), strict=True)
    counts, *sums = (np.bincount(codes, np.concatenate(line), len(keys)) for line in lines)
    return Tally(keys, counts.astype(np.int64), sums)


class KeyIndex:
    def __init__(self, keys: Array) -> None:
        self._lowest = np.uint64(0)
        span = 0
        if len(keys):
            self._lowest = keys.min()
            span = int(keys.max() - self._lowest) + 1
        self._table: Array | None = None
        if span <= 4 * len(keys):
            # Ids that are row numbers, or nearly, need no hashing.
            self._table = _first_rows(keys, partial(self._offsets, last=span), span + 1)
            self.distinct = int(np.count_nonzero(self._table >= 0))
        else:
            self._hashed = _Level(keys, depth=0)
            self.distinct = self._hashed.distinct

    def _offsets(self, keys: Array, last: int) -> Array:
        """Keys outside the table all get its last slot, which is empty. Those below it wrap round to large numbers."""
        offsets = keys - self._lowest
        return np.minimum(offsets, last, out=offsets).view(np.int64)

    def find(self, keys: Array) -> Array:
        """The row of each key, or -1."""
        if self._table is None:
            return self._hashed.find(keys)
        return self._table.take(self._offsets(keys, len(self._table) - 1))


class _Level:
    """A hash table in which the first key takes each slot. The few that lose theirs go to a smaller level."""

    def __init__(self, keys: Array, depth: int) -> None:
        self._keys = keys
        bits = (2 * len(keys)).bit_length()
        self._shift = np.uint64(64 - bits)
        self._factor = mix(np.array([depth], np.uint64))[0] | np.uint64(1)
        self._table = _first_rows(keys, self._slots, 2**bits)
        self.distinct = int(np.count_nonzero(self._table >= 0))
        self._losers = np.concatenate([self._losers_from(start) for start in range(0, len(keys), _BLOCK)])
        self._next: _Level | None = None
        if len(self._losers):
            self._next = _Level(keys.take(self._losers), depth + 1)
            self.distinct += self._next.distinct

    def _slots(self, keys: Array) -> Array:
        slots = keys * self._factor
        slots >>= self._shift
        return slots.view(np.int64)

    def _losers_from(self, start: int) -> Array:
        keys = self._keys[start : start + _BLOCK]
        holders = self._table.take(self._slots(keys))
        return start + np.flatnonzero(self._keys.take(holders) != keys)

    def find(self, keys: Array) -> Array:
        rows = self._table.take(self._slots(keys))
        collided = np.flatnonzero((self._keys.take(rows) != keys) & (rows >= 0))
        rows[collided] = -1
        if self._next is not None and len(collided):
            places = self._next.find(keys.take(collided))
            rows[collided] = np.where(places >= 0, self._losers.take(places), -1)
        return rows


def _first_rows(keys: Array, slots_of: Callable[[Array], Array], size: int) -> Array:
    """The first row that falls in each slot, or -1. Rows are entered backwards, so the first is written last."""
    table = np.full(size, -1, np.int32 if len(keys) < 2**31 else np.int64)
    for end in range(len(keys), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        slots = slots_of(keys[start:end][::-1])
        table[slots] = np.arange(end - 1, start - 1, -1, dtype=table.dtype)
    return table
