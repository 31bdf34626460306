"""The scores of each cell as counts in narrow bins, and the cell's limit as it stood at any time.

Counts can be stored, added and wound back, however long the history. A score is rounded up by under 0.8%.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from fractions import Fraction

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.ranks import conformal_ranks, numbered

# A bin is the first 16 bits of a float32.
_BIN_BITS = 16
BINS = 2**_BIN_BITS
ZERO_BIN = BINS // 2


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
    """How many scores of a cell fell in a bin at a time, in order of cell and time."""

    cells: Array
    times: Array
    bins: Array
    counts: Array

    def joined(self, other: "Pool") -> "Pool":
        cells, times, bins, counts = map(np.append, astuple(self), astuple(other))
        order = np.lexsort((times, cells))
        return Pool(cells[order], times[order], bins[order], counts[order])

    def limits(self, cells: Array, times: Array, alphas: Sequence[Fraction]) -> tuple[Array, Array]:
        """How many scores each cell had at each time, and a line of limits for each alpha."""
        places, distinct_times = numbered(self.times)
        width = len(distinct_times) + 1
        keys = self.cells * width + places
        starts = np.searchsorted(keys, cells * width)
        ends = np.searchsorted(keys, cells * width + np.searchsorted(distinct_times, times, side="right"))
        counts_before = _before(self.counts)
        sizes = counts_before[ends] - counts_before[starts]

        ranks = np.stack([conformal_ranks(sizes, alpha) for alpha in alphas])
        bins = _at_ranks(self.bins, self.counts, starts, ends, np.minimum(ranks, sizes))
        return sizes, np.where(ranks > sizes, np.inf, tops_of(bins))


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
