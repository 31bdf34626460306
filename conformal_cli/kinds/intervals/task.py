"""Intervals: score the true value by its distance from the band, and widen the band by the limit."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import LevelLimits, Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.limits import Limits
from conformal_cli.core.rows import NumberRows, summary
from conformal_cli.core.ties import Reach
from conformal_cli.kinds.fitted import PlainForm
from conformal_cli.kinds.intervals.bands import Band, Intervals
from conformal_cli.kinds.intervals.features import feature_numbers
from conformal_cli.kinds.intervals.methods import IntervalMethod, Numbers
from conformal_cli.kinds.intervals.quantiles import bounds_by_side, with_pair
from conformal_cli.kinds.method import learned_arrays
from conformal_cli.roles import LOWER, SCORE
from conformal_cli.schema.calibration import Recipe

_UNBOUNDED = Reach(np.array(np.inf))


class IntervalTask:
    sides: tuple[Side | None, ...] = (None,)
    unseen_limit = math.inf
    slack_unit = 0.0
    form = PlainForm()
    output_name = "the prediction"

    def __init__(self, recipe: Recipe, method: IntervalMethod) -> None:
        self.recipe, self.method, self.learned = recipe, method, learned_arrays(recipe)
        self.ready_made = recipe.columns.score_column is not None
        self._roles = {role.name for role in recipe.columns.roles}
        if recipe.side is not None:
            self.sides = (recipe.side,)
        elif method.sides_apart(recipe.params):
            self.sides = ("lower", "upper")
        self.tracks_logarithm = method.centred and self.sides == (None,)
        # With a grid of quantiles, each level has a score of its own.
        self.by_level = bool(recipe.columns.quantiles)
        # Ready-made scores have a sign only for a method that keeps the sides apart.
        self.has_residuals = method.centred and (not self.ready_made or method.sides_apart(recipe.params))

    def _own_numbers(self, rows: NumberRows) -> Numbers:
        """While methods are compared, the rows hold the columns of them all."""
        if rows.numbers.keys() <= self._roles or self.ready_made or self.by_level:
            return rows.numbers
        return {name: values for name, values in rows.numbers.items() if name in self._roles}

    def _with_features(self, rows: NumberRows) -> Numbers:
        numbers = self._own_numbers(rows)
        return {**numbers, **feature_numbers(self.recipe, rows)} if self.recipe.columns.features else numbers

    def tail(self, alpha: float) -> float:
        return alpha if self.recipe.side else alpha / 2

    def at_level(self, rows: NumberRows, alpha: float) -> NumberRows:
        return with_pair(rows, self.recipe.columns.quantile_levels, self.tail(alpha)) if self.by_level else rows

    def score_name(self, alpha: float, side: Side | None) -> str | None:
        return f"{side or 'both'} at {self.tail(alpha):.10g}" if self.by_level else side

    def level_scores(self, rows: NumberRows, alphas: Sequence[float]) -> Scores:
        """By `score_name`, for these levels and those of the `quantile_tasks`."""
        scores: Scores = {}
        for task, own_alphas in [(self, alphas), *self.quantile_tasks()]:
            for alpha in own_alphas if self.by_level else own_alphas[:1]:
                by_side = task.scores(task.at_level(rows, alpha), Purpose.CALIBRATION)
                scores |= {task.score_name(alpha, side): by_side[side] for side in task.sides}
        return scores

    def quantile_tasks(self) -> list[tuple["IntervalTask", list[float]]]:
        """A corrected quantile is a bound on one side. These are the tasks for them, with their alphas."""
        # Each level of --each takes many linear programs.
        levels = () if self.recipe.each else self.recipe.columns.quantile_levels
        return [
            (IntervalTask(self.recipe.changed(side=side), self.method), alphas)
            for side, alphas in bounds_by_side(levels).items()
        ]

    def band(self, rows: NumberRows) -> Band:
        if self.by_level and LOWER.name not in rows.numbers:
            # What `drift` watches.
            rows = self.at_level(rows, 0)
        band = self.method.formula(self._with_features(rows), self.learned)
        band.was_float32 = rows.was_float32
        return band

    def scores(self, rows: NumberRows, stage: Purpose) -> Scores:
        if (given := rows.numbers.get(SCORE.name)) is not None:
            return {side: -given if side == "lower" else given for side in self.sides}
        band = self.band(rows)
        return {side: band.scores(rows.label, side) for side in self.sides}

    def regions(self, rows: NumberRows, levels: Levels) -> list[Intervals]:
        return self.nested([self.region(self.at_level(rows, alpha), limits) for alpha, limits in levels.items()])

    def nested(self, regions: list[Intervals]) -> list[Intervals]:
        return list(accumulate(regions, Intervals.with_all_of)) if self.by_level else regions

    def region(self, rows: NumberRows, limits: LevelLimits) -> Intervals:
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
        return self.method.has_features or (self.method.learn is not None and not given)

    def centres(self, rows: NumberRows, alpha: float) -> Array:
        """The middle of the model's own two ends, or else its prediction."""
        return self.output(self.at_level(rows, alpha))

    def output(self, rows: NumberRows) -> Array:
        return summary(self._own_numbers(rows), rows.count)

    def watched(self, scores: Scores) -> Array:
        return scores[self.sides[-1]]


def _reach(limits: Limits, rows: NumberRows) -> Reach:
    if not limits.fixed:
        return Reach(limits.at(0 if rows.first_cells is None else rows.first_cells, np.arange(rows.count)))
    if rows.first_cells is not None:
        return Reach(limits.loosest.take(rows.first_cells))
    return limits.derived(_reach_of_only_cell)


def _reach_of_only_cell(table: Array) -> Reach:
    return Reach(np.array(table[0]))
