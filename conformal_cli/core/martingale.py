"""A conformal test martingale: urn p-values against a small reference, and a mixture of restarted bets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.draws import Purpose, uniform
from conformal_cli.core.ranks import evenly_ranked
from conformal_cli.core.restarts import LONGEST_BLOCK, Restarts

BINS = 32
# One kind of bet pays 1 + slope * (p - 1/2).
_SLOPES = np.array([-1.2, -0.4, -0.1, 0.1, 0.4, 1.2])
# Another stakes a share on p falling in the lowest tail. For each share, its payoff outside the tail and inside.
_TAIL = 0.1
_TAIL_SHARES = np.array([0.15, 0.3])
_TAIL_PAYOFFS = np.column_stack([(1 - _TAIL_SHARES) / (1 - _TAIL), _TAIL_SHARES / _TAIL])
# The last stakes a share on p avoiding both tails, as when a model's outputs collapse towards their middle.
_MIDDLE_SHARE = 0.9
_MIDDLE_PAYOFFS = np.array([(1 - _MIDDLE_SHARE) / (2 * _TAIL), _MIDDLE_SHARE / (1 - 2 * _TAIL)])

Direction: TypeAlias = Literal["up", "down", "inward"]
# How the values have moved if each bet wins. Values that rise make p-values small.
DIRECTIONS: list[Direction] = ["up" if slope < 0 else "down" for slope in _SLOPES]
DIRECTIONS += ["up" for _ in _TAIL_SHARES]
DIRECTIONS += ["inward"]
_EQUAL_SHARES = np.full(len(DIRECTIONS), 1 / len(DIRECTIONS))
# Counters of 16 bits can count this many.
STEP_ROWS = 2**16 - 1
# Column b adds one to the counters of bins 0 to b. Four 16-bit counters share a word, so one sum advances all four.
_STEPS = np.tri(BINS, BINS + 4, dtype=np.uint16).view(np.uint64).T.copy()


def to_float32(values: Array) -> Array:
    """In float32, so that ties are the same from every file format."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32, copy=False)


def reference(values: Array, seed: int) -> tuple[Array, Array]:
    """Bin edges at even ranks, each with the draw that would have broken its tie."""
    ordered = to_float32(values)
    if ordered is values:
        ordered = ordered.copy()
    ordered.sort()
    ranks = evenly_ranked(len(ordered), BINS - 1)
    edges = ordered[ranks - 1]
    draws = np.empty(len(ranks))
    for edge in np.unique(edges):
        start = np.searchsorted(ordered, edge)
        end = np.searchsorted(ordered, edge, side="right")
        tied_draws = np.sort(uniform(seed, Purpose.REFERENCE, np.arange(start, end, dtype=np.uint64)))
        at_edge = edges == edge
        draws[at_edge] = tied_draws[ranks[at_edge] - 1 - start]
    return edges, draws


def first_counts(n: int) -> Array:
    return np.diff(evenly_ranked(n, BINS - 1), prepend=0, append=n + 1)


def bins_of(values: Array, draws_at: Callable[[Array], Array], edges: Array, edge_draws: Array) -> Array:
    """How many (edge, draw) pairs lie below each (value, draw) pair. Only a value that ties needs its draw."""
    # With so few edges, comparing with each is faster than a search.
    edge_is_below = edges[:, None] < values
    bins = edge_is_below.view(np.int8).sum(axis=0, dtype=np.int8).astype(np.intp)
    upper_edges = np.append(edges, np.float32(np.nan))
    tied = np.flatnonzero(upper_edges[bins] == values)
    # NumPy orders complex numbers by real part, then imaginary.
    bins[tied] = np.searchsorted(_pairs(edges, edge_draws), _pairs(values[tied], draws_at(tied)))
    return bins


def _pairs(values: Array, draws: Array) -> Array:
    return np.column_stack([values, draws]).astype(np.float64).view(np.complex128)[:, 0]


def urn_p_values(bins: Array, draws: Array, counts: Array) -> Array:
    """Independent uniform p-values, if nothing changed, for up to STEP_ROWS rows. Each row then joins `counts`."""
    # At each row, a counter for each bin holds how many rows so far fell in it or above.
    counters = np.cumsum(_STEPS.take(bins, axis=1), axis=1).view(np.uint16)
    rows = np.arange(len(bins))

    def rows_so_far_from(lowest_bins: Array) -> Array:
        words = (lowest_bins >> 2) * len(bins) + rows
        return counters.take(words * 4 + (lowest_bins & 3))

    new_above = rows_so_far_from(bins + 1)
    new_tied = rows_so_far_from(bins) - new_above - 1
    old_above = counts.sum() - np.cumsum(counts)
    above = old_above[bins] + new_above
    tied = counts[bins] + new_tied
    p = (above + draws * tied) / (counts.sum() + rows)
    counts += np.bincount(bins, minlength=len(counts))
    return p


def _payoffs(p: Array) -> Array:
    """What each bet multiplies its wealth by. The middle axis is for the bets."""
    rows, _, blocks = p.shape
    payoffs = np.empty((rows, len(DIRECTIONS), blocks))
    sloped = np.multiply(_SLOPES[:, None], p - 0.5, out=payoffs[:, : len(_SLOPES)])
    sloped += 1
    in_tail = (p[:, 0] <= _TAIL).astype(np.intp)
    for place, own in enumerate(_TAIL_PAYOFFS, len(_SLOPES)):
        payoffs[:, place] = own.take(in_tail)
    payoffs[:, -1] = _MIDDLE_PAYOFFS.take(np.abs(p[:, 0] - 0.5) < 0.5 - _TAIL)
    return payoffs


@dataclass(frozen=True)
class Wealth:
    """For each bet, in logarithms: the sum over all restarts, and the restart that has won most, with its row."""

    rows: int
    total: Array
    best: Array
    best_start: Array

    @classmethod
    def fresh(cls) -> "Wealth":
        nothing = np.full(len(DIRECTIONS), -np.inf)
        return cls(0, nothing, nothing, np.zeros(len(nothing), np.int64))

    def bet(self, p: Array) -> tuple["Wealth", Array]:
        """The wealth after these p-values, and the logarithm of the martingale at each.

        Every bet restarts at each row t with a stake of 1 / (t (t + 1)), and these stakes sum to one.
        """
        t = self.rows + 1.0 + np.arange(len(p))
        restarts = Restarts(_payoffs, p, 1 / (t * (t + 1)), self.total, LONGEST_BLOCK)
        best, best_start = restarts.best(self.best, self.best_start, self.rows)
        wealth = Wealth(self.rows + len(p), restarts.log_closing, best, best_start)
        return wealth, restarts.log_mixture(_EQUAL_SHARES, unstaked=1 / (t + 1))
