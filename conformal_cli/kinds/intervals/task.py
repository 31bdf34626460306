"""Intervals: score the true value by its distance from the band, and widen the band by the limit."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import RESIDUALS, Scores
from conformal_cli.core.conformal import LevelLimits
from conformal_cli.core.draws import Purpose
from conformal_cli.core.limits import Limits
from conformal_cli.core.rows import Rows, summary
from conformal_cli.core.ties import Reach
from conformal_cli.errors import has_extra
from conformal_cli.kinds.intervals.bands import Band, Intervals
from conformal_cli.kinds.intervals.boosting import fit_tables
from conformal_cli.kinds.intervals.features import feature_numbers, with_categories
from conformal_cli.kinds.intervals.methods import INTERVAL_METHODS, IntervalMethod, Numbers
from conformal_cli.kinds.intervals.quantiles import bounds_by_side, with_pair
from conformal_cli.kinds.method import TUNING
from conformal_cli.kinds.sample import Candidate, Sample
from conformal_cli.kinds.task import Task
from conformal_cli.options import CalibrateOptions, require
from conformal_cli.roles import LOWER, PRED, REGRESSION_ROLES, SCORE
from conformal_cli.schema.calibration import Recipe

_UNBOUNDED = Reach(np.array(np.inf))


class IntervalTask(Task[Intervals, IntervalMethod]):
    method_type = IntervalMethod
    has_p_values = False
    output_name = "the prediction"
    cost_figure = "winkler"

    def __init__(self, recipe: Recipe, method: IntervalMethod) -> None:
        super().__init__(recipe, method)
        self._roles = [role.name for role in recipe.columns.roles]
        if recipe.side is not None:
            self.sides = (recipe.side,)
        elif method.sides_apart(recipe.params):
            self.sides = ("lower", "upper")
        self.tracks_logarithm = method.centred and self.sides == (None,)
        self.by_level = bool(recipe.columns.quantiles)
        self.overfits = method.has_features
        self.cost_name = "pinball loss" if recipe.side else "Winkler score"
        # Ready-made scores have a sign only for a method that keeps the sides apart.
        self._has_residuals = method.centred and (not self.ready_made or method.sides_apart(recipe.params))

    def _own_numbers(self, rows: Rows) -> Numbers:
        """While methods are compared, the rows hold the columns of them all."""
        if len(rows.numbers) <= len(self._roles) or self.ready_made or self.by_level:
            return rows.numbers
        return {name: values for name, values in rows.numbers.items() if name in self._roles}

    def _with_features(self, rows: Rows) -> Numbers:
        numbers = self._own_numbers(rows)
        return {**numbers, **feature_numbers(self.recipe, rows)} if self.recipe.columns.features else numbers

    def _tail(self, alpha: float) -> float:
        return alpha if self.recipe.side else alpha / 2

    def at_level(self, rows: Rows, alpha: float) -> Rows:
        return with_pair(rows, self.recipe.columns.quantile_levels, self._tail(alpha)) if self.by_level else rows

    def score_name(self, alpha: float, side: Side | None) -> str | None:
        return f"{side or 'both'} at {self._tail(alpha):.10g}" if self.by_level else side

    def nested(self, regions: list[Intervals]) -> list[Intervals]:
        return list(accumulate(regions, Intervals.with_all_of)) if self.by_level else regions

    def quantile_tasks(self) -> list[tuple[Task[Any, Any], list[float]]]:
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

    def calibration_scores(self, rows: Rows, keep_scores: bool = False) -> Scores:
        scores = super().calibration_scores(rows)
        if not keep_scores or not self._has_residuals:
            return scores
        if self.ready_made:
            return scores | {RESIDUALS: rows.numbers[SCORE.name]}
        assert rows.label is not None
        return scores | {RESIDUALS: self.band(rows).scores(rows.label, "upper")}

    @property
    def method_learns(self) -> bool:
        given = self.ready_made or self.method.learns_unless in self.recipe.columns.roles
        return self.method.has_features or (super().method_learns and not given)

    @property
    def tuning_share(self) -> float:
        recipe = self.recipe
        # Groups, weights and delta have a greater need of the rows.
        spares_rows = not (recipe.columns.by or recipe.delta or recipe.half_life or recipe.columns.weight)
        if self.chooses and TUNING.name not in recipe.params and (spares_rows or recipe.columns.features):
            return float(INTERVAL_METHODS["learned"].defaults[TUNING.name])
        return super().tuning_share

    def tuned(self, tuning: Rows, options: CalibrateOptions) -> Recipe:
        if not self.method.has_features:
            return super().tuned(tuning, options)
        assert tuning.label is not None
        recipe = with_categories(self.recipe, tuning)
        sizes = {name: len(values) + 1 for name, values in recipe.categories.items()}
        tail = self._tail(float(np.median(options.alpha)))
        numbers = {PRED.name: tuning.numbers[PRED.name], **feature_numbers(recipe, tuning)}
        return recipe.with_learned(fit_tables(numbers, tuning.label, sizes, (tail, 1 - tail)))

    def not_tried(self) -> str | None:
        return None if has_extra("learned") else "learned was not tried, as the extra 'learned' is not installed"

    def candidates(self, sample: Sample, with_distribution: bool) -> list[Candidate]:
        available = self.recipe.columns.roles
        candidates = []
        for method in INTERVAL_METHODS.values():
            usable = all(role in available for role in method.needs) and (method.centred or not with_distribution)
            if not usable or not method.suits(sample):
                continue
            unused = [role for role in REGRESSION_ROLES if role not in (*method.needs, *method.finds)]
            recipe = self.recipe.changed(columns=self.recipe.columns.with_roles(dict.fromkeys(unused)))
            if not method.has_features:
                recipe = recipe.changed(columns=replace(recipe.columns, features=()), categories={})
            for params in ({}, *method.variants):
                # With one end only, keeping the ends apart changes nothing.
                if self.recipe.side is None or not method.sides_apart(params):
                    candidates.append(Candidate.of(recipe, method, params))
        require(candidates, "--keep-scores needs a point prediction. Name it with --pred, or leave the flag out")
        return candidates

    def centres(self, rows: Rows, alpha: float) -> Array:
        """The middle of the model's own two ends, or else its prediction."""
        return self.output(self.at_level(rows, alpha))

    def costs(self, region: Intervals, rows: Rows, alpha: float) -> Array:
        """The Winkler score or, for one side, the pinball loss."""
        y, centres = rows.label, self.centres(rows, alpha)
        assert y is not None
        if self.recipe.side is None:
            return region.winkler(y, centres, alpha)
        margins = region.upper - y if self.recipe.side == "upper" else y - region.lower
        return np.nan_to_num(margins, posinf=np.inf) + region.overshoot(y, centres) / alpha

    def trial(self, region: Intervals, rows: Rows, alpha: float) -> dict[str, Array]:
        assert rows.label is not None
        costs = self.costs(region, rows, alpha)
        bounded = np.isfinite(costs)
        return {
            "coverage": region.hold(rows.label),
            "mean_width": region.widths[bounded & ~region.empty],
            "winkler": costs[bounded],
            "unbounded_rate": ~bounded,
        }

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
