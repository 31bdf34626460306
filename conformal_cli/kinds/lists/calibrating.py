"""Calibrating sets from lists, and the refusal of lists that are too short for the promise."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.calibrators import ByRank, reaching_rank
from conformal_cli.core.draws import Purpose
from conformal_cli.core.membership import Sets
from conformal_cli.core.ranks import exact
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError
from conformal_cli.io.scan import Run
from conformal_cli.kinds.fitted import SplitPredictor
from conformal_cli.kinds.lists.reader import ListRows
from conformal_cli.kinds.lists.task import LIST_METHODS, ListTask
from conformal_cli.kinds.plan import Comparable, Plan
from conformal_cli.kinds.promise import WHOLE_LIST, units_of
from conformal_cli.kinds.sample import Candidate, Sample
from conformal_cli.kinds.scored import Scored
from conformal_cli.kinds.sets.calibrating import (
    SetComparison,
    decisions,
    figures_of_sets,
    finish_sets,
    ids_should_break_ties,
    in_stored_form,
    score_again,
    scored_classes,
    set_candidates,
)
from conformal_cli.kinds.sets.routing import covered_rows
from conformal_cli.kinds.sets.task import load_sets
from conformal_cli.kinds.steps.choosing import tune
from conformal_cli.kinds.steps.fitting import Fit, split_conformal
from conformal_cli.kinds.steps.review import OutOfReach, require_enough_rows
from conformal_cli.kinds.steps.scoring import score_rows, with_scores
from conformal_cli.kinds.steps.tuning import tuning_share
from conformal_cli.kinds.table import method_of
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration, Recipe


def calibrate_lists(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    tuned = tune(plan, ListComparison(options), options, run)
    scored = score_rows(tuned, partial(_score_lists, _list_task(tuned.recipe), options), options, run)
    if ids_should_break_ties(scored):
        tuned = tuned.with_recipe(tuned.recipe.changed(draws="id"))
        scored = score_again(tuned, partial(_score_lists, _list_task(tuned.recipe), options), scored, run)
    task = _list_task(tuned.recipe)
    fit = _fit_lists(task, scored, options.alpha, tuned.rows).with_windows()

    units, longer = units_of(tuned.recipe), "Export longer lists"
    if np.isposinf(scored.scores[None]).all():
        longer = "Check that --label spells the classes as the lists do, or export longer lists"
    OutOfReach(f"the truth is not listed in {{count}} {units} ({{share}})", longer, from_lists=True).review(fit, run)
    require_enough_rows(fit, units, f"Those rows get {WHOLE_LIST}", run)
    fitted = load_sets(fit.threshold, task)
    return finish_sets(tuned, fit, fitted, int(covered_rows(fit, fitted).sum()), options, run)


def _list_task(recipe: Recipe) -> ListTask:
    return ListTask(recipe, method_of(recipe))


def _score_lists(task: ListTask, options: CalibrateOptions, rows: ListRows) -> Scored:
    rows = rows.with_labels()
    scored = scored_classes(task.recipe, rows, task.scores(rows, Purpose.CALIBRATION))
    if options.max_auto_error is not None:
        scored.extras.update(decisions(rows.top_class, rows.listed_at))
    return scored


def _fit_lists(task: ListTask, scored: Scored, alphas: Sequence[float], tuning: Rows | None) -> Fit:
    calibrator = ByRank(task.sides, slack_unit=task.method.slack_unit, from_lists=True)
    return in_stored_form(task.form, split_conformal(task.recipe, scored, task.sides, calibrator, alphas, tuning))


def compare_lists(plan: Plan, sample: Sample, options: CalibrateOptions) -> Comparable:
    """Refuses rows on which no method could keep the promise."""
    alpha = min(options.alpha)
    unlisted = float((sample.rows.listed_at < 0).mean())
    calibrating = sample.rows.count // 2
    if unlisted and reaching_rank(calibrating, unlisted * calibrating, exact(alpha), None, True) > calibrating:
        raise DataError(
            f"{plan.finder.source.name}: the truth is not listed in {unlisted:.1%} of the rows, so no method is sure "
            f"to reach {(1 - alpha) * 100:g}%. Export longer lists, or raise --alpha well above {unlisted:.3f}"
        )
    return ListComparison(options)


class ListComparison:
    cost_name = SetComparison.cost_name
    cost_figure = SetComparison.cost_figure
    not_tried: str | None = None

    def __init__(self, options: CalibrateOptions) -> None:
        self._options = options

    def candidates(self, recipe: Recipe, sample: Sample) -> list[Candidate]:
        return set_candidates(recipe, LIST_METHODS)

    def tuning_share(self, recipe: Recipe) -> float:
        return tuning_share(recipe, self._options.max_auto_error is not None)

    def learn(self, recipe: Recipe, tuning: ListRows) -> Recipe:
        return recipe

    def fit(
        self, recipe: Recipe, rows: ListRows, alphas: Sequence[float], tuning: ListRows
    ) -> SplitPredictor[ListTask]:
        task = _list_task(recipe)
        scored = with_scores(recipe, rows, task.scores(rows, Purpose.CALIBRATION))
        return load_sets(_fit_lists(task, scored, alphas, tuning).threshold, task)

    def costs(self, recipe: Recipe, region: Sets, rows: ListRows, alpha: float) -> Array:
        return region.sizes

    def figures(self, recipe: Recipe, region: Sets, rows: ListRows, alpha: float) -> dict[str, Array]:
        truth = rows.listed_at
        return figures_of_sets(region, truth) | {"unlisted_rate": truth < 0}
