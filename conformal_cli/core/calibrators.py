"""From one cell's scores to its limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Protocol, TypeAlias

import numpy as np
from msgspec import Struct

from conformal_cli.core import Array, Side
from conformal_cli.core.evidence import clopper_pearson, divergence
from conformal_cli.core.ranks import at_rank, conformal_rank, exact, numbered
from conformal_cli.core.stored import StoredScores, recency_weights
from conformal_cli.core.ties import below_ties, with_tie_slack

# Arrays with a row on their last axis. A side's scores go by that side; others, such as WEIGHTS, by a name.
Scores: TypeAlias = dict[str | None, Array]
WEIGHTS = "weight"
RESIDUALS = "residual"
EXAMPLES = "unit"
# Stands in for EXAMPLES once all rows are at hand: 1 over the number of rows that the row's example has.
ROW_SHARES = "share"
TIE_DRAWS = "tie"
# Absorbs rounding in a sum of shares.
_ROUNDING = 1e-9
# A share out of reach is far from alpha if Hoeffding's bound gives luck a chance of under exp(-7), 1 in 1,100.
_FAR = 7


@dataclass(frozen=True)
class Limit:
    value: float
    # How many scores stand behind it, and its rank among them if one rank decides.
    n: int
    rank: int | None
    # Where no limit keeps the promise, the lowest alpha at which one would.
    reachable_alpha: float | None = None
    # The highest draw with which a score that ties with it is inside.
    draw: float | None = None
    # How many of the n truths no limit can cover. Weighted rows count in part.
    out_of_reach: float = 0.0


class SortedScores(Struct, frozen=True):
    values: Array
    weights: Array | None


class CellFit(Struct, frozen=True):
    limits: dict[tuple[float, Side | None], Limit]
    # By side, and RESIDUALS, if the calibrator was asked to keep them.
    sorted_scores: dict[str | None, SortedScores] = {}


class Calibrator(Protocol):
    def fit(self, cell: int, scores: Scores, alphas: Sequence[float], delta: float | None) -> CellFit: ...


class AtOwnRates(Struct, frozen=True):
    """The cells in `rates` are fitted at their own miss rate, whatever the level."""

    calibrator: Calibrator
    rates: dict[int, float]

    def fit(self, cell: int, scores: Scores, alphas: Sequence[float], delta: float | None) -> CellFit:
        if cell not in self.rates:
            return self.calibrator.fit(cell, scores, alphas, delta)
        own = self.calibrator.fit(cell, scores, [self.rates[cell]], delta)
        limits = {(alpha, side): limit for alpha in alphas for (_, side), limit in own.limits.items()}
        return CellFit(limits, own.sorted_scores)


def with_row_shares(scores: Scores) -> Scores:
    """An example's rows may fall into several cells, so its weight is shared out before they are parted."""
    if EXAMPLES not in scores:
        return scores
    codes, _ = numbered(scores[EXAMPLES])
    others = {name: array for name, array in scores.items() if name != EXAMPLES}
    return others | {ROW_SHARES: 1 / np.bincount(codes)[codes]}


def reaching_rank(n: int, out_of_reach: float, alpha: Fraction, delta: float | None, from_lists: bool) -> int:
    """The conformal rank where some truths are out of any limit's reach. Above n, no limit keeps the promise.

    A sample with too many of them gets no limit. The samples that do get one were then the lucky ones, and at the
    usual rank would cover too little. So unless the share is far from alpha, the rank allows for the highest share
    that the sample leaves plausible. For `from_lists`, even a sample with none may be a lucky one.
    """
    usual = conformal_rank(n, alpha, delta)
    lost = math.ceil(out_of_reach - _ROUNDING)
    reachable = n - lost
    if usual > reachable:
        return max(usual, n + 1)
    if not lost and not from_lists:
        return usual
    # With a higher share than this, not even the highest score within reach would do.
    most = 1 - float(1 - alpha) * (reachable + 1) / reachable
    if lost / n < most and n * divergence(np.array(lost / n), most) >= _FAR:
        return usual
    rank = max(usual, rank_for_plausible_share(n, lost, alpha, delta))
    # The fewest that call for this rank never cost a sample its limit: more rows would be the only remedy.
    spared = 0 if from_lists else 1
    return min(rank, reachable) if rank <= reachable or lost <= spared else n + 1


def rank_for_plausible_share(n: int, lost: int, alpha: Fraction, delta: float | None) -> int:
    """Among the n - lost scores within reach, if the true share out of reach is the top of its confidence interval."""
    _, (plausible,) = clopper_pearson(np.array([lost]), np.array([n]))
    if plausible >= alpha:
        return n + 1
    return conformal_rank(n - lost, 1 - (1 - alpha) / Fraction(1 - plausible), delta)


class ByRank(Struct, frozen=True):
    """The score at the conformal rank or, with weights, at the weighted quantile. The sides share alpha equally.

    An infinite score is a truth out of reach; `from_lists` says that there may always be such.
    """

    sides: tuple[Side | None, ...]
    half_life: float | None = None
    keep_sorted: bool = False
    slack_unit: float = 0.0
    from_lists: bool = False

    def fit(self, cell: int, scores: Scores, alphas: Sequence[float], delta: float | None) -> CellFit:
        count = len(scores[self.sides[0]])
        weights = recency_weights(count, self.half_life) if self.half_life else scores.get(WEIGHTS)
        shares = {alpha: exact(alpha) / len(self.sides) for alpha in alphas}
        if ROW_SHARES in scores:
            return self._by_example(scores, shares)
        limits: dict[tuple[float, Side | None], Limit] = {}
        kept: dict[str | None, SortedScores] = {}
        for side in self.sides:
            if weights is None and not self.keep_sorted and len(alphas) == 1:
                limits[alphas[0], side] = self._without_sorting(scores[side], shares[alphas[0]], delta)
                continue
            kept[side] = _in_order(scores[side], weights)
            for alpha in alphas:
                limits[alpha, side] = self._limit(kept[side], shares[alpha], delta)
        if TIE_DRAWS in scores:
            limits = {key: self._with_draw(own, scores[key[1]], scores[TIE_DRAWS]) for key, own in limits.items()}
        if RESIDUALS in scores:
            kept[RESIDUALS] = _in_order(scores[RESIDUALS], weights)
        return CellFit(limits, kept if self.keep_sorted else {})

    def _by_example(self, scores: Scores, shares: dict[float, Fraction]) -> CellFit:
        """Each example weighs 1, which its rows share (Lee, Barber and Willett). A new one adds at most 1 here."""
        weights = scores[ROW_SHARES]
        total = float(weights.sum())
        examples = math.floor(total * (1 + _ROUNDING))
        fit = CellFit({})
        for side in self.sides:
            ordered = _in_order(scores[side], weights)
            stored = StoredScores([ordered.values], [ordered.weights])
            lost = float(weights[scores[side] == np.inf].sum())
            for alpha, share in shares.items():
                level = float(share)
                rank = reaching_rank(examples, lost, share, None, self.from_lists)
                if rank > conformal_rank(examples, share):
                    level = min(level, 1 - rank / (total + 1))
                (value,) = stored.quantile(np.zeros(1, int), level, own_weight=1.0)
                fit.limits[alpha, side] = Limit(float(value), examples, None, out_of_reach=lost)
        return fit

    def _with_draw(self, limit: Limit, scores: Array, draws: Array) -> Limit:
        """Rows are ordered by score, and those that tie by draw. The limit is the pair at its rank."""
        if limit.rank is None or not np.isfinite(limit.value):
            return limit
        value = np.array([limit.value])
        below = scores <= with_tie_slack(below_ties(value, self.slack_unit), self.slack_unit)
        tied = ~below & (scores <= with_tie_slack(value, self.slack_unit))
        rank_among_tied = limit.rank - int(np.count_nonzero(below))
        return replace(limit, draw=at_rank(np.sort(draws[tied]), rank_among_tied) if rank_among_tied else 0.0)

    def _limit(self, scores: SortedScores, alpha: Fraction, delta: float | None) -> Limit:
        count = len(scores.values)
        if scores.weights is None:
            lost = count - int(np.searchsorted(scores.values, np.inf))
            rank = reaching_rank(count, lost, alpha, delta, self.from_lists)
            return Limit(at_rank(scores.values, rank), count, rank, out_of_reach=lost)
        # Under --weight each row has its own limit; the one shown is that of a row of average weight.
        new_weight = 1.0
        if not self.half_life and scores.weights.any():
            new_weight = float(scores.weights.mean())
        stored = StoredScores([scores.values], [scores.weights])
        (value,) = stored.quantile(np.zeros(1, int), float(alpha), new_weight)
        lost_weight = float(scores.weights[scores.values == np.inf].sum())
        lost_share = lost_weight and lost_weight / float(stored.totals[0])
        return Limit(float(value), count, None, out_of_reach=count * lost_share)

    def _without_sorting(self, scores: Array, alpha: Fraction, delta: float | None) -> Limit:
        lost = int(np.count_nonzero(scores == np.inf))
        rank = reaching_rank(len(scores), lost, alpha, delta, self.from_lists)
        if rank <= len(scores):
            scores = np.partition(scores, rank - 1)
        return Limit(at_rank(scores, rank), len(scores), rank, out_of_reach=lost)


def _in_order(scores: Array, weights: Array | None) -> SortedScores:
    if weights is None:
        return SortedScores(np.sort(scores), None)
    order = np.lexsort((weights, scores))
    return SortedScores(scores[order], weights[order])
