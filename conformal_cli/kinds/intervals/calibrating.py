"""Calibrating intervals: learn a scale or choose a method, score the true values, and take ranks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.calibrators import RESIDUALS, ROW_SHARES, TIE_DRAWS, CellFit, Scores
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import NumberRows
from conformal_cli.errors import has_extra
from conformal_cli.io.scan import Run
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.learned import feature_numbers, fit_tables, with_categories
from conformal_cli.kinds.intervals.scoring import INTERVAL_METHODS, IntervalScoring
from conformal_cli.kinds.kind import Candidate, Plan, Sample
from conformal_cli.kinds.method import AUTO_METHOD, TUNING
from conformal_cli.kinds.predictor import SplitPredictor
from conformal_cli.kinds.promise import units_of
from conformal_cli.kinds.steps.fitting import (
    Fit,
    Partition,
    as_entries,
    by_rank,
    finish,
    require_enough_rows,
    residual_lists,
    split_conformal,
)
from conformal_cli.kinds.steps.scoring import Scored, score_rows, with_scores
from conformal_cli.kinds.steps.tuning import tune, tuning_share
from conformal_cli.kinds.table import method_of
from conformal_cli.layout import PRED, REGRESSION_ROLES, SCORE
from conformal_cli.options import CalibrateOptions, require
from conformal_cli.schema.calibration import Calibration, Recipe

TOO_FEW_ROWS_EFFECT = "Their intervals are unbounded"
_MANY_BELOW_ZERO = 0.05


def calibrate_intervals(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    tuned = tune(plan, IntervalComparison(plan.recipe, options), options, run)
    scoring = interval_scoring(tuned.recipe)
    scored = score_rows(tuned, partial(_score_intervals, scoring, options.alpha, options.keep_scores), options, run)
    fit = fit_intervals(scoring, scored, options.alpha, tuned.rows, options.keep_scores)
    if not scoring.tracks_logarithm:
        fit = fit.with_windows()
    require_enough_rows(fit, units_of(scoring.recipe), TOO_FEW_ROWS_EFFECT, run)
    threshold = finish(tuned, fit, scored.scores[scoring.sides[-1]], run)
    return with_hint_at_min(threshold, scoring, scored, tuned.rows)


def interval_scoring(recipe: Recipe) -> IntervalScoring:
    return IntervalScoring(recipe, method_of(recipe))


def _score_intervals(
    scoring: IntervalScoring, alphas: Sequence[float], keep_residuals: bool, rows: NumberRows
) -> Scored:
    rows = rows.with_labels()
    scores = scoring.scores(rows, Purpose.CALIBRATION)
    if scoring.by_level:
        scores |= scoring.level_scores(rows, alphas)
    if keep_residuals and scoring.has_residuals:
        scores[RESIDUALS] = _residuals(scoring, rows)
    return replace(
        with_scores(scoring.recipe, rows, scores, scoring.output(rows)), has_negative_labels=has_negative_labels(rows)
    )


def _residuals(scoring: IntervalScoring, rows: NumberRows) -> Array:
    if scoring.ready_made:
        return rows.numbers[SCORE.name]
    return scoring.band(rows).scores(rows.label, "upper")


def fit_intervals(
    scoring: IntervalScoring,
    scored: Scored,
    alphas: Sequence[float],
    tuning: NumberRows | None,
    keep_scores: bool = False,
) -> Fit:
    if scoring.by_level:
        return _fit_quantile_grid(scoring, scored, alphas, tuning)
    calibrator = by_rank(scoring.recipe, scored, scoring.sides, keep_scores)
    fit = split_conformal(scoring.recipe, scored, scoring.sides, calibrator, alphas, tuning)
    return fit.with_keys(residuals=residual_lists(fit.cells, fit.cell_fits))


def _fit_quantile_grid(
    scoring: IntervalScoring, scored: Scored, alphas: Sequence[float], tuning: NumberRows | None
) -> Fit:
    """Each level has a score of its own, and so has the correction of each quantile."""
    partition = Partition(scoring.recipe, scored, scoring.sides, alphas, tuning)
    shared: Scores = {name: partition.scores[name] for name in (ROW_SHARES, TIE_DRAWS) if name in partition.scores}

    def fit_levels(scoring: IntervalScoring, alphas: Sequence[float]) -> list[CellFit]:
        calibrator = by_rank(scoring.recipe, scored, scoring.sides)
        fits = [CellFit({}) for _ in partition.cells.calibrated]
        for alpha in alphas:
            scores: Scores = {side: partition.scores[scoring.score_name(alpha, side)] for side in scoring.sides}
            level = partition.limits(scores | shared, scoring.sides, calibrator, [alpha])
            for whole, own in zip(fits, level, strict=True):
                whole.limits.update(own.limits)
        return fits

    bounds = []
    for bound, levels in scoring.quantile_tasks():
        bounds += as_entries(partition.cells, fit_levels(bound, levels))
    return partition.fit(fit_levels(scoring, alphas)).with_keys(quantile_bounds=bounds)


def has_negative_labels(rows: NumberRows | None) -> bool:
    return rows is not None and rows.has_labels and bool((rows.label < 0).any())


def with_hint_at_min(
    threshold: Calibration, scoring: IntervalScoring, scored: Scored, tuning: NumberRows | None
) -> Calibration:
    """Suggest --min 0 where no label is negative, but many lower ends are."""
    if threshold.min is not None or threshold.side == "upper" or scored.preview is None or scoring.ready_made:
        return threshold
    fitted = SplitPredictor(threshold, scoring)
    lower = fitted.predict(fitted.cells.placed(scored.preview))[-1].lower
    below_zero = np.mean((lower < 0) & np.isfinite(lower))
    if scored.has_negative_labels or has_negative_labels(tuning) or below_zero < _MANY_BELOW_ZERO:
        return threshold
    hint = f"No label is negative, but about {below_zero:.0%} of the lower ends are. If none can be, pass --min 0."
    return threshold.changed(provenance=threshold.provenance.changed(hints=[hint]))


# Learning, and trying the methods


class IntervalComparison:
    cost_figure = "winkler"

    def __init__(self, recipe: Recipe, options: CalibrateOptions) -> None:
        self._options = options
        self.cost_name = "pinball loss" if recipe.side else "Winkler score"

    @property
    def not_tried(self) -> str | None:
        return None if has_extra("learned") else "learned was not tried, as the extra 'learned' is not installed"

    def candidates(self, recipe: Recipe, sample: Sample[NumberRows]) -> list[Candidate]:
        candidates = []
        for method in INTERVAL_METHODS.values():
            has_columns = all(role in recipe.columns.roles for role in method.needs)
            if not has_columns or (self._options.keep_scores and not method.centred) or not method.suits(sample):
                continue
            unused: dict[str, Any] = {
                role.name: None for role in REGRESSION_ROLES if role not in (*method.needs, *method.finds)
            }
            own = recipe.changed(columns=replace(recipe.columns, **unused))
            if not method.has_features:
                own = own.changed(columns=replace(own.columns, features=()), categories={})
            for params in ({}, *method.variants):
                # With one end only, keeping the ends apart changes nothing.
                if recipe.side is None or not method.sides_apart(params):
                    candidates.append(Candidate.of(own, method, params, overfits=method.has_features))
        require(candidates, "--keep-scores needs a point prediction. Name it with --pred, or leave the flag out")
        return candidates

    def tuning_share(self, recipe: Recipe) -> float:
        return interval_tuning_share(recipe, interval_scoring(recipe).method_learns)

    def learn(self, recipe: Recipe, tuning: NumberRows) -> Recipe:
        return learn_intervals(interval_scoring(recipe), tuning, self._options.alpha)

    def fit(self, recipe: Recipe, rows: NumberRows, alphas: Sequence[float], tuning: NumberRows) -> SplitPredictor[Any]:
        scoring = interval_scoring(recipe)
        return SplitPredictor(
            fit_intervals(scoring, _score_intervals(scoring, alphas, False, rows), alphas, tuning).threshold, scoring
        )

    def costs(self, recipe: Recipe, region: Intervals, rows: NumberRows, alpha: float) -> Array:
        return interval_costs(interval_scoring(recipe), region, rows, alpha)

    def figures(self, recipe: Recipe, region: Intervals, rows: NumberRows, alpha: float) -> dict[str, Array]:
        costs = self.costs(recipe, region, rows, alpha)
        return figures_of_intervals(region.hold(rows.label), region.widths, region.empty, costs)


def interval_tuning_share(recipe: Recipe, learns: bool) -> float:
    # Groups, weights and delta have a greater need of the rows.
    spares_rows = not (recipe.columns.by or recipe.delta or recipe.half_life or recipe.columns.weight)
    if recipe.method == AUTO_METHOD and TUNING.name not in recipe.params and (spares_rows or recipe.columns.features):
        return float(INTERVAL_METHODS["learned"].defaults[TUNING.name])
    return tuning_share(recipe, learns)


def learn_intervals(scoring: IntervalScoring, tuning: NumberRows, alphas: Sequence[float]) -> Recipe:
    if not scoring.method.has_features:
        learn = scoring.method.learn
        return scoring.recipe.with_learned(learn(tuning)) if learn and scoring.method_learns else scoring.recipe
    recipe = with_categories(scoring.recipe, tuning)
    sizes = {name: len(values) + 1 for name, values in recipe.categories.items()}
    tail = scoring.tail(float(np.median(alphas)))
    numbers = {PRED.name: tuning.numbers[PRED.name], **feature_numbers(recipe, tuning)}
    return recipe.with_learned(fit_tables(numbers, tuning.label, sizes, (tail, 1 - tail)))


def interval_costs(scoring: IntervalScoring, region: Intervals, rows: NumberRows, alpha: float) -> Array:
    """The Winkler score or, for one side, the pinball loss."""
    y, centres = rows.label, scoring.centres(rows, alpha)
    assert y is not None
    if scoring.recipe.side is None:
        return region.winkler(y, centres, alpha)
    margins = region.upper - y if scoring.recipe.side == "upper" else y - region.lower
    return np.nan_to_num(margins, posinf=np.inf) + region.overshoot(y, centres) / alpha


def figures_of_intervals(covered: Array, widths: Array, empty: Array, costs: Array) -> dict[str, Array]:
    bounded = np.isfinite(costs)
    return {
        "coverage": covered,
        "mean_width": widths[bounded & ~empty],
        "winkler": costs[bounded],
        "unbounded_rate": ~bounded,
    }
