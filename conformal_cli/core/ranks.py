"""Ranks and order: which calibration score is the threshold, and where a value falls among others."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache

import numpy as np

from conformal_cli.core import Array

_STEPS = 4
_FEWEST_VALUES = 2**13


@lru_cache(maxsize=256)
def exact(rate: float) -> Fraction:
    """The decimal that was typed: in floats, alpha 0.18 with 149 rows lands one rank too high."""
    return Fraction(repr(float(rate)))


@lru_cache(maxsize=4096)
def conformal_rank(n: int, alpha: Fraction, delta: float | None = None) -> int:
    """The rank, from 1, of the threshold among n scores. Above n, no finite threshold keeps the promise."""
    if delta is None:
        return math.ceil((n + 1) * (1 - alpha))
    from scipy.special import betainc

    # Given the calibration set, coverage at rank k follows Beta(k, n + 1 - k).
    target = float(1 - alpha)

    def high_enough(k: int) -> bool:
        return bool(betainc(k, n + 1 - k, target) <= delta)

    return 1 + bisect_left(range(1, n + 1), True, key=high_enough)


def conformal_ranks(sizes: Array, alpha: Fraction) -> Array:
    distinct, codes = np.unique(sizes, return_inverse=True)
    return np.array([conformal_rank(n, alpha) for n in distinct.tolist()], np.int64)[codes]


def rows_needed(alpha: Fraction, delta: float | None = None) -> int:
    """The fewest rows that give a finite threshold."""
    if delta is None:
        return math.ceil(1 / alpha) - 1
    return math.ceil(math.log(delta) / math.log1p(-float(alpha)))


def at_rank(ordered: Array, rank: int) -> float:
    if rank < 1:
        return -math.inf
    if rank > len(ordered):
        return math.inf
    return float(ordered[rank - 1])


def evenly_ranked(n: int, count: int) -> Array:
    """Up to `count` ranks, from 1, that cut the n + 1 gaps around n scores into near-equal parts."""
    parts = min(count, n) + 1
    return np.arange(1, parts) * (n + 1) // parts


def rows_of_cells(cells: Array, count: int) -> Iterator[Array | slice]:
    """For each cell in turn, its rows in their order. Rows in cell `count` or above belong to none."""
    if count == 1 and not cells.any():
        yield slice(None)
        return
    sort_keys = cells
    if count < 2**16:
        # NumPy sorts 16-bit keys by radix, in linear time.
        sort_keys = np.minimum(cells, count).astype(np.uint16)
    order = np.argsort(sort_keys, kind="stable")
    ends = np.cumsum(np.bincount(cells, minlength=count)[:count]).tolist()
    for start, end in zip([0, *ends], ends, strict=False):
        yield order[start:end]


def runs_by_value(values: Array) -> Iterator[tuple[int, Array | slice]]:
    """Each whole number that occurs, the lowest first, with its places in their order."""
    if not len(values):
        return
    order = None
    if (values[1:] < values[:-1]).any():
        offsets = values - values.min()
        # NumPy sorts 16-bit keys by radix, in linear time.
        order = np.argsort(offsets.astype(np.uint16) if offsets.max() < 2**16 else offsets, kind="stable")
        values = values[order]
    starts = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()]
    for value, start, end in zip(values[starts].tolist(), starts, [*starts[1:], len(values)], strict=True):
        yield value, slice(start, end) if order is None else order[start:end]


def subset(outer: Array | slice, inner: Array | slice) -> Array | slice:
    """The places that `inner` picks among those of `outer`. Slices have a start and a stop."""
    if not isinstance(outer, slice):
        return outer[inner]
    if isinstance(inner, slice):
        return slice(outer.start + inner.start, outer.start + inner.stop)
    return outer.start + inner


def positions_within_runs(ordered: Array) -> Array:
    """0, 1, 2, ... restarting wherever the value changes."""
    index = np.arange(len(ordered))
    starts = np.zeros(len(ordered), np.int64)
    changes = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    starts[changes] = changes
    return index - np.maximum.accumulate(starts)


def numbered(keys: Array) -> tuple[Array, Array]:
    """A code from 0 for each key, and the distinct keys, sorted, that the codes stand for."""
    if len(keys):
        lowest = keys.min()
        if int(keys.max()) - int(lowest) < 4 * len(keys):
            return _numbered_by_counting(keys, lowest)
    # Items of one example mostly stand together, so only the first of each run is sorted.
    starts_run = np.ones(len(keys), bool)
    starts_run[1:] = keys[1:] != keys[:-1]
    distinct, run_codes = np.unique(keys[starts_run], return_inverse=True)
    return run_codes[np.cumsum(starts_run) - 1], distinct


def _numbered_by_counting(keys: Array, lowest: np.integer) -> tuple[Array, Array]:
    """Keys that lie close together need no sort."""
    offsets = np.subtract(keys, lowest, dtype=np.intp, casting="unsafe")
    present = np.zeros(offsets.max() + 1, bool)
    present[offsets] = True
    codes = offsets if present.all() else (np.cumsum(present) - 1).take(offsets)
    distinct = np.flatnonzero(present).astype(keys.dtype) + lowest
    return codes, distinct


class Search:
    """Splits the range of the sorted entries into equal buckets, and starts each search at its bucket. No NaN."""

    def __init__(self, ordered: Array, buckets: int) -> None:
        self.ordered = ordered
        self._buckets = buckets
        finite = ordered[np.isfinite(ordered)] if ordered.dtype.kind == "f" else ordered
        self._low = high = 0.0
        if len(finite):
            self._low = float(finite[0])
            high = float(finite[-1])
        # The limits keep the scale finite and above zero.
        span = min(max(high - self._low, 1e-250), 1e300)
        self._scale = buckets / span
        self._starts = np.zeros(buckets + 2, np.int32 if len(ordered) < 2**31 else np.int64)
        bucket_sizes = np.bincount(self._bucket(ordered), minlength=buckets + 1)
        np.cumsum(bucket_sizes, out=self._starts[1:])

    def _bucket(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            scaled = np.subtract(values, self._low, dtype=np.float64)
            scaled *= self._scale
        return np.clip(scaled, 0, self._buckets, out=scaled).astype(np.intp)

    def places(self, values: Array, strict: bool = False) -> Array:
        """How many entries lie below each value or, if `strict`, at or below it."""
        ordered = self.ordered
        flat = values.reshape(-1)
        lies_before = np.less_equal if strict else np.less
        places = self._starts.take(self._bucket(flat)).astype(np.intp)
        unsettled = np.flatnonzero(lies_before(ordered.take(places, mode="clip"), flat))
        # A few single steps settle nearly every value. The rest get a full search.
        for _ in range(_STEPS):
            places[unsettled] += 1
            entries = ordered.take(places[unsettled], mode="clip")
            unsettled = unsettled[lies_before(entries, flat[unsettled])]
        places[unsettled] = np.searchsorted(ordered, flat[unsettled], side="right" if strict else "left")
        return np.minimum(places, len(ordered), out=places).reshape(values.shape)


def places_among(ordered: Array, values: Array, strict: bool = False) -> Array:
    """`Search.places`, with a table only where there are enough values to repay building it."""
    if not len(ordered) or values.size < max(_FEWEST_VALUES, 2 * len(ordered)):
        return np.searchsorted(ordered, values, side="right" if strict else "left")
    buckets = min(16 * len(ordered), values.size)
    return Search(ordered, buckets).places(values, strict)


def is_among(values: Array, ordered: Array) -> Array:
    """`np.isin` for whole numbers, where the others are sorted already."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered.take(np.searchsorted(ordered, values), mode="clip") == values


def bin_edges(values: Array, bins: int) -> list[float]:
    """Edges of up to `bins` near-equal bins. Each lies between two distinct values, so ties share a bin."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) < 2:
        return []
    below = np.cumsum(counts)[:-1]
    wanted = np.arange(1, bins) * counts.sum() / bins
    gaps = np.unique(np.rint(np.interp(wanted, below, np.arange(len(below)))).astype(int))
    return [_short_between(float(distinct[gap]), float(distinct[gap + 1])) for gap in gaps]


def _short_between(low: float, high: float) -> float:
    middle, margin = (low + high) / 2, (high - low) / 4
    shorter = (float(f"{middle:.{digits}g}") for digits in range(1, 17))
    return next((edge for edge in shorter if abs(edge - middle) <= margin), high)
