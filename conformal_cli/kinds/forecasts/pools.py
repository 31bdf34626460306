"""The scores of each cell as counts in narrow bins, and the cell's limit as it stood at any time.

Counts can be stored, added and wound back, however long the history. A score is rounded up by under 0.8%.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.codes import narrow
from conformal_cli.core.ranks import conformal_ranks, runs_by_value

# A bin is the first 16 bits of a float32.
_BIN_BITS = 16
BINS = 2**_BIN_BITS
ZERO_BIN = BINS // 2
# While scores are counted, the lowest bits of a key say how often the score's weight is doubled.
WEIGHT_BITS = 3
_KEYS_SORTED_TOGETHER = 2**21
_ENTRIES_SEARCHED_TOGETHER = 2**16


def bins_of(scores: Array) -> Array:
    """From 0, in the order of the scores."""
    with np.errstate(over="ignore"):
        bits = scores.astype(np.float32, copy=False).view(np.int32)
    if bits.min(initial=0) >= 0:
        return ZERO_BIN + ((bits + (BINS - 1)) >> _BIN_BITS)
    sizes = bits & np.int32(2**31 - 1)
    return ZERO_BIN + np.where(bits < 0, -(sizes >> _BIN_BITS), (sizes + (BINS - 1)) >> _BIN_BITS)


def tops_of(bins: Array) -> Array:
    """The highest score in each bin."""
    sizes = (np.abs(bins - ZERO_BIN).astype(np.int32) << _BIN_BITS).view(np.float32)
    return np.where(bins < ZERO_BIN, -sizes, sizes).astype(np.float64)


@dataclass(frozen=True)
class Pool:
    """How many scores of a cell fell in a bin at a time, and their weight.

    `times` and `keys` are distinct and sorted. A key is (cell * the number of times + the time's place) * BINS + bin.
    """

    times: Array
    keys: Array
    counts: Array
    weights: Array

    @classmethod
    def of(cls, times: Array, keys: Array, counts: Array, weights: Array) -> "Pool":
        """From keys in any order."""
        return _merged([cls(times, keys, counts, weights)])

    @property
    def _keys_of_cell(self) -> int:
        return max(len(self.times), 1) * BINS

    def cells(self) -> Array:
        """Those that have scores."""
        cells = self.keys // self._keys_of_cell
        return cells[_starts_of_runs(cells)]

    def among(self, times: Array) -> "Pool":
        """For more times than its own."""
        keys = self.keys // self._keys_of_cell * len(times)
        keys += np.searchsorted(times, self.times).take(self.keys % self._keys_of_cell // BINS)
        return Pool(times, keys * BINS + self.keys % BINS, self.counts, self.weights)

    def joined(self, other: "Pool") -> "Pool":
        times = np.union1d(self.times, other.times)
        return _merged([self.among(times), other.among(times)])

    def limits(self, cells: Array, times: Array, alphas: Sequence[Fraction]) -> tuple[Array, Array]:
        """How many scores each cell had at each time, and a line of limits for each alpha."""
        first_keys = cells * self._keys_of_cell
        starts = np.searchsorted(self.keys, first_keys)
        ends = np.searchsorted(self.keys, first_keys + np.searchsorted(self.times, times, side="right") * BINS)
        sizes, limits = np.empty(len(cells), np.int64), np.empty((len(alphas), len(cells)))
        for _, near in runs_by_value(starts // _ENTRIES_SEARCHED_TOGETHER):
            sizes[near], limits[:, near] = self._limits_of_stretches(starts[near], ends[near], alphas)
        return sizes, limits

    def _limits_of_stretches(self, starts: Array, ends: Array, alphas: Sequence[Fraction]) -> tuple[Array, Array]:
        """The usual rank is a share of the scores, and the limit has that share of their weight at or below it."""
        entries = slice(starts.min(), ends.max())
        starts, ends = starts - entries.start, ends - entries.start
        counts, weights = (line[entries].astype(np.int64) for line in (self.counts, self.weights))
        sizes, totals = (before[ends] - before[starts] for before in map(_before, (counts, weights)))
        ranks = np.stack([conformal_ranks(sizes, alpha) for alpha in alphas])
        # Rounded up, and in two parts so that no product overflows.
        each, rest = np.divmod(totals, np.maximum(sizes, 1))
        wanted = ranks * each - (-ranks * rest // np.maximum(sizes, 1))
        bins = (self.keys[entries] % BINS).astype(np.uint16)
        found = _at_ranks(bins, weights, starts, ends, np.minimum(wanted, totals))
        return sizes, np.where(ranks > sizes, np.inf, tops_of(found))


class PoolCounter:
    """Counts scores by their key in a `Pool`, with `WEIGHT_BITS` more bits below it."""

    def __init__(self, times: Array, cells: int) -> None:
        self._times = times
        self._key_type = np.min_scalar_type(cells * len(times) * BINS << WEIGHT_BITS)
        self._uncounted = [np.empty(0, self._key_type)]
        self._pools: list[Pool] = []

    def add(self, keys: Array) -> None:
        self._uncounted.append(keys.astype(self._key_type))
        if sum(map(len, self._uncounted)) > _KEYS_SORTED_TOGETHER:
            self._count()

    def pool(self) -> Pool:
        self._count()
        return _merged(self._pools)

    def _count(self) -> None:
        keys = np.concatenate(self._uncounted)
        del self._uncounted[1:]
        keys.sort()
        starts = _starts_of_runs(keys)
        counts = np.diff(starts, append=len(keys))
        keys = keys.take(starts).astype(np.int64)
        weights = narrow(counts << (keys % 2**WEIGHT_BITS))
        self._pools.append(_summed(self._times, keys >> WEIGHT_BITS, narrow(counts), weights))
        # The pools may share most of their keys, so memory would follow the rows rather than the keys.
        if sum(len(pool.keys) for pool in self._pools[1:]) > max(_KEYS_SORTED_TOGETHER, len(self._pools[0].keys)):
            self._pools = [_merged(self._pools)]


def _merged(pools: Sequence[Pool]) -> Pool:
    """They have the same times. Their keys may be in any order."""
    keys = np.concatenate([pool.keys for pool in pools])
    order = np.argsort(keys, kind="stable")
    keys = keys.take(order)
    counts = np.concatenate([pool.counts for pool in pools]).take(order)
    weights = np.concatenate([pool.weights for pool in pools]).take(order)
    del order
    return _summed(pools[0].times, keys, counts, weights)


def _summed(times: Array, keys: Array, counts: Array, weights: Array) -> Pool:
    """From sorted keys that may repeat."""
    starts = _starts_of_runs(keys)
    counts, weights = (narrow(np.add.reduceat(line, starts, dtype=np.int64)) for line in (counts, weights))
    return Pool(times, keys.take(starts), counts, weights)


def _starts_of_runs(values: Array) -> Array:
    starts_run = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=starts_run[1:])
    return np.flatnonzero(starts_run)


def _before(values: Array) -> Array:
    return np.append(0, np.cumsum(values))


def _at_ranks(bins: Array, counts: Array, starts: Array, ends: Array, ranks: Array) -> Array:
    """The bin at each rank among the entries from `starts` to `ends`, for all stretches at once.

    One bit of the answer is found at a time (a wavelet matrix). Entries whose bit is 0 move to the front, in their
    order, so each stretch becomes two, and the search goes on in the one that holds its rank.
    """
    answers = np.zeros(ranks.shape, np.int64)
    for bit in reversed(range(_BIN_BITS)):
        is_low = (bins >> bit) & 1 == 0
        lows_before, low_counts_before = _before(is_low), _before(counts * is_low)
        low_counts = low_counts_before[ends] - low_counts_before[starts]
        is_high = ranks > low_counts
        answers[is_high] += 1 << bit
        ranks = ranks - low_counts * is_high
        starts = np.where(is_high, lows_before[-1] + starts - lows_before[starts], lows_before[starts])
        ends = np.where(is_high, lows_before[-1] + ends - lows_before[ends], lows_before[ends])
        order = np.argsort(~is_low, kind="stable")
        bins, counts = bins[order], counts[order]
    return answers
