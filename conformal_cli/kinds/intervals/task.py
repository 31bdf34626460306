"""Intervals: score the true value by its distance from the band, and widen the band by the limit."""

from itertools import accumulate

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import LevelLimits, Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.limits import Limits
from conformal_cli.core.rows import Rows, summary
from conformal_cli.core.ties import Reach
from conformal_cli.kinds.intervals.bands import Band, Intervals
from conformal_cli.kinds.intervals.features import feature_numbers
from conformal_cli.kinds.intervals.methods import IntervalMethod, Numbers
from conformal_cli.kinds.intervals.quantiles import bounds_by_side, with_pair
from conformal_cli.kinds.task import Task
from conformal_cli.roles import LOWER, SCORE
from conformal_cli.schema.calibration import Recipe

_UNBOUNDED = Reach(np.array(np.inf))


class IntervalTask(Task[Intervals, IntervalMethod]):
    method_type = IntervalMethod
    output_name = "the prediction"

    def __init__(self, recipe: Recipe, method: IntervalMethod) -> None:
        super().__init__(recipe, method)
        self._roles = [role.name for role in recipe.columns.roles]
        if recipe.side is not None:
            self.sides = (recipe.side,)
        elif method.sides_apart(recipe.params):
            self.sides = ("lower", "upper")
        self.tracks_logarithm = method.centred and self.sides == (None,)
        self.by_level = bool(recipe.columns.quantiles)
        # Ready-made scores have a sign only for a method that keeps the sides apart.
        self.has_residuals = method.centred and (not self.ready_made or method.sides_apart(recipe.params))

    def _own_numbers(self, rows: Rows) -> Numbers:
        """While methods are compared, the rows hold the columns of them all."""
        if len(rows.numbers) <= len(self._roles) or self.ready_made or self.by_level:
            return rows.numbers
        return {name: values for name, values in rows.numbers.items() if name in self._roles}

    def _with_features(self, rows: Rows) -> Numbers:
        numbers = self._own_numbers(rows)
        return {**numbers, **feature_numbers(self.recipe, rows)} if self.recipe.columns.features else numbers

    def tail(self, alpha: float) -> float:
        return alpha if self.recipe.side else alpha / 2

    def at_level(self, rows: Rows, alpha: float) -> Rows:
        return with_pair(rows, self.recipe.columns.quantile_levels, self.tail(alpha)) if self.by_level else rows

    def score_name(self, alpha: float, side: Side | None) -> str | None:
        return f"{side or 'both'} at {self.tail(alpha):.10g}" if self.by_level else side

    def quantile_tasks(self) -> list[tuple["IntervalTask", list[float]]]:
        # Each level of --each takes many linear programs.
        levels = () if self.recipe.each else self.recipe.columns.quantile_levels
        return [
            (type(self)(self.recipe.changed(side=side), self.method), alphas)
            for side, alphas in bounds_by_side(levels).items()
        ]

    def band(self, rows: Rows) -> Band:
        if self.by_level and LOWER.name not in rows.numbers:
            # What `drift` watches.
            rows = self.at_level(rows, 0)
        band = self.method.formula(self._with_features(rows), self.learned)
        band.was_float32 = rows.was_float32
        return band

    def scores(self, rows: Rows, stage: Purpose) -> Scores:
        if (given := rows.numbers.get(SCORE.name)) is not None:
            return {side: -given if side == "lower" else given for side in self.sides}
        assert rows.label is not None
        band = self.band(rows)
        return {side: band.scores(rows.label, side) for side in self.sides}

    def regions(self, rows: Rows, levels: Levels) -> list[Intervals]:
        regions = [self.region(self.at_level(rows, alpha), limits) for alpha, limits in levels.items()]
        return list(accumulate(regions, Intervals.with_all_of)) if self.by_level else regions

    def region(self, rows: Rows, limits: LevelLimits) -> Intervals:
        if None in limits:
            below = above = _reach(limits[None], rows)
        else:
            below = _reach(limits["lower"], rows) if "lower" in limits else _UNBOUNDED
            above = _reach(limits["upper"], rows) if "upper" in limits else _UNBOUNDED
        intervals = self.ends(self.band(rows), below, above)
        return intervals.in_whole_numbers() if self.recipe.whole else intervals

    def ends(self, band: Band, below: Reach, above: Reach) -> Intervals:
        return band.intervals(below, above, self.recipe.min, self.recipe.max)

    @property
    def method_learns(self) -> bool:
        given = self.ready_made or self.method.learns_unless in self.recipe.columns.roles
        return self.method.has_features or (super().method_learns and not given)

    def centres(self, rows: Rows, alpha: float) -> Array:
        """The middle of the model's own two ends, or else its prediction."""
        return self.output(self.at_level(rows, alpha))

    def output(self, rows: Rows) -> Array:
        return summary(self._own_numbers(rows), rows.count)


def _reach(limits: Limits, rows: Rows) -> Reach:
    if not limits.fixed:
        return Reach(limits.at(0 if rows.first_cells is None else rows.first_cells, np.arange(rows.count)))
    if rows.first_cells is not None:
        return Reach(limits.loosest.take(rows.first_cells))
    return limits.derived(_reach_of_only_cell)


def _reach_of_only_cell(table: Array) -> Reach:
    return Reach(np.array(table[0]))
