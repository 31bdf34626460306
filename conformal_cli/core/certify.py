"""Cuts on a score that control recall, precision or false discoveries. Items scoring at least the cut are kept."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from msgspec import Struct

from conformal_cli.core import Array
from conformal_cli.core.evidence import loss_is_below, mean_loss_p_values
from conformal_cli.core.ranks import Search, conformal_rank, positions_within_runs, rows_needed

_GRID_STEPS = 200
# Working on this many items at a time keeps the temporary arrays in the cache.
_SLAB = 2**16


def loss_budget(n: int, alpha: Fraction, delta: float | None, whole: bool) -> float:
    """The total calibration loss that n examples may have; negative if they are too few.

    `whole` says that every loss is 0 or 1, where the exact rank is tighter than a bound.
    """
    if whole:
        return n - conformal_rank(n, alpha, delta)
    if delta is None:
        return float(alpha * (n + 1) - 1)

    def too_much(loss: int) -> bool:
        return bool(mean_loss_p_values(np.array(float(loss)), np.array(n), float(alpha)) > delta)

    return bisect_left(range(n + 1), True, key=too_much) - 1


def recall_cut(scores: Array, shares: Array, budget: float) -> float:
    """The highest cut that loses at most `budget`. Each positive item has its share of its example's recall."""
    if budget < 0:
        return -math.inf
    order = np.argsort(scores)
    lost = np.cumsum(shares[order])
    affordable = int(np.searchsorted(lost, budget * (1 + 1e-12), side="right"))
    lowest_kept = order[min(affordable, len(lost) - 1)]
    return float(scores[lowest_kept])


def raised_by_bets(cut: float, scores: Array, shares: Array, examples: Array, alpha: float, level: float) -> float:
    """The highest cut, from this one up, at which the examples' losses rule out a mean of alpha or more."""
    higher = np.unique(scores[scores > cut])

    def fails(place: int) -> bool:
        losses = np.bincount(examples, shares * (scores < higher[place]))
        return not loss_is_below(losses, alpha, level)

    if not len(higher) or fails(0):
        return cut
    return float(higher[bisect_left(range(len(higher)), True, key=fails) - 1])


class Trials(Struct, frozen=True):
    """For cuts from strict to loose: the examples that keep something, and their summed share of wrong items.

    `expected` is what the tuning examples foretell for `kept`. `whole` says that every loss is 0 or 1.
    Where a cut must hold in several populations at once, `kept` and `loss` have a line for each.
    """

    cuts: Array
    kept: Array
    loss: Array
    expected: Array
    whole: bool

    @classmethod
    def of(cls, tuning_best: Array, scores: Array, wrong: Array, examples: Array | None, count: int) -> "Trials":
        """`tuning_best` has the highest score of each tuning example; `examples` is None where rows stand alone."""
        ordered = np.sort(tuning_best)[::-1]
        cuts = _grid_of_cuts(ordered)
        if examples is not None:
            cuts = np.concatenate([cuts, _deeper_cuts(cuts[-1], cuts[0]).astype(cuts.dtype)])
        expected = np.searchsorted(-ordered, -cuts, side="right") * count / len(ordered)
        kept, loss = _totals_by_cut(_entries(scores, cuts), wrong, examples, len(cuts))
        return cls(cuts, np.rint(kept).astype(np.int64), np.maximum(loss, 0), expected, whole=examples is None)

    def certify(self, alpha: float, delta: float) -> int | None:
        """Learn-then-Test: the loosest cut whose error is at most alpha with probability 1 - delta.

        Each walk stops at its first failure. Three walks share delta, so that bad luck among the few rows of the
        strictest cuts does not end the search. Populations need not share it, since a cut must pass in every one.
        """
        p_values = mean_loss_p_values(self.loss, self.kept, alpha, self.whole)
        passed = np.atleast_2d(p_values).max(axis=0) <= delta / 3
        fewest_rows = rows_to_certify(alpha, delta)
        best = -1
        for rows in (2 * fewest_rows, 8 * fewest_rows, 32 * fewest_rows):
            reachable_rows = min(rows, self.expected[-1])
            start = min(int(np.searchsorted(self.expected, reachable_rows)), len(self.cuts) - 1)
            if passed[start]:
                passes_in_a_row = int(np.argmin(np.append(passed[start:], False)))
                best = max(best, start + passes_in_a_row - 1)
        return best if best >= 0 else None

    def best_level(self, alpha: float, delta: float) -> float | None:
        """The lowest error rate above alpha, in steps of 0.005, that could have been certified."""
        for step in range(math.floor(alpha * 200) + 1, 200):
            level = step / 200
            if self.certify(level, delta) is not None:
                return level
        return None


def rows_to_certify(alpha: float, delta: float) -> int:
    """The fewest kept rows with which `Trials.certify` can pass a cut, if none of them is wrong."""
    return rows_needed(Fraction(alpha), delta / 3)


def _grid_of_cuts(descending: Array) -> Array:
    """Scores at ranks that are evenly spaced, and at more ranks near the top. Highest first."""
    geometric = np.geomspace(1, len(descending), _GRID_STEPS)
    even = np.linspace(1, len(descending), _GRID_STEPS)
    ranks = np.rint(np.union1d(geometric, even)).astype(int)
    return np.unique(descending[ranks - 1])[::-1]


def _deeper_cuts(lowest_best: float, highest_best: float) -> Array:
    """Below every example's best item, a looser cut can still add good items."""
    bottom = 0.0
    if lowest_best <= 0:
        bottom = min(0.0, 2 * lowest_best - highest_best)
    if bottom < lowest_best:
        return np.linspace(lowest_best, bottom, _GRID_STEPS // 2)[1:]
    return np.empty(0)


def _entries(scores: Array, cuts: Array) -> Array:
    """An item's entry is the place of the first cut that keeps it, or len(cuts) if none does."""
    search = Search(-cuts, buckets=2**14)
    entries = np.empty(len(scores), np.int16)
    for start in range(0, len(scores), _SLAB):
        slab = slice(start, start + _SLAB)
        entries[slab] = search.places(-scores[slab])
    return entries


def _totals_by_cut(entries: Array, wrong: Array, examples: Array | None, cut_count: int) -> tuple[Array, Array]:
    """At each cut, how many examples keep something, and their summed loss."""
    size = cut_count + 1
    kept = np.zeros(size)
    loss = np.zeros(size)
    if examples is None:
        kept += np.bincount(entries, minlength=size)
        loss += np.bincount(entries, weights=wrong, minlength=size)
    else:
        for slab_entries, opens_example, loss_changes in _example_steps(entries, wrong, examples, cut_count):
            kept += np.bincount(slab_entries, weights=opens_example, minlength=size)
            loss += np.bincount(slab_entries, weights=loss_changes, minlength=size)
    return np.cumsum(kept)[:-1], np.cumsum(loss)[:-1]


def _example_steps(
    entries: Array, wrong: Array, examples: Array, cut_count: int
) -> Iterator[tuple[Array, Array, Array]]:
    """For each item as it enters: its entry, whether its example begins to count, and the change in its loss."""
    # One integer holds an item's example, then its entry, then whether it is wrong. One sort orders by all three.
    item_bits = cut_count.bit_length() + 1
    item_mask = (1 << item_bits) - 1
    fits_int32 = examples.max(initial=0) < 2 ** (31 - item_bits)
    keys: Array = examples.astype(np.int32 if fits_int32 else np.int64)
    keys <<= item_bits
    keys |= (entries << 1) | wrong
    keys = keys[entries < cut_count]
    keys.sort()
    # Each slab begins where an example does.
    slab_starts = np.unique(np.searchsorted(keys, keys[_SLAB::_SLAB] & ~item_mask))
    for slab in np.split(keys, slab_starts):
        is_wrong = slab & 1
        items_before = positions_within_runs(slab >> item_bits)
        example_starts = np.arange(len(slab)) - items_before
        errors = np.cumsum(is_wrong)
        errors -= (errors - is_wrong)[example_starts]
        loss = errors / (items_before + 1)
        opens_example = items_before == 0
        loss_changes = np.where(opens_example, loss, np.diff(loss, prepend=0))
        yield (slab & item_mask) >> 1, opens_example, loss_changes


def discovery_cut(p_values: Array, counts: Array, rate: float) -> float:
    """Benjamini-Hochberg over sorted distinct p-values and how often each occurs: the largest to flag."""
    flagged = np.flatnonzero(p_values * counts.sum() <= rate * np.cumsum(counts) * (1 + 1e-12))
    return float(p_values[flagged[-1]]) if len(flagged) else -1.0
