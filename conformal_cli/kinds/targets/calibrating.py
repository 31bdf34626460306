"""Calibrating several targets: learn each one's scaling, and take one rank of the rows' worst scores."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from msgspec import structs

from conformal_cli.core import Array
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import NumberRows
from conformal_cli.io.scan import Run
from conformal_cli.kinds.fitted import SplitPredictor
from conformal_cli.kinds.intervals.calibrating import (
    TOO_FEW_ROWS_EFFECT,
    IntervalComparison,
    figures_of_intervals,
    interval_costs,
    interval_tuning_share,
    learn_intervals,
)
from conformal_cli.kinds.intervals.task import IntervalTask
from conformal_cli.kinds.plan import Plan
from conformal_cli.kinds.promise import units_of
from conformal_cli.kinds.sample import Candidate, Sample
from conformal_cli.kinds.scored import Scored
from conformal_cli.kinds.steps.choosing import tune
from conformal_cli.kinds.steps.fitting import Fit, by_rank, finish, split_conformal
from conformal_cli.kinds.steps.review import require_enough_rows
from conformal_cli.kinds.steps.scoring import score_rows, with_scores
from conformal_cli.kinds.table import method_of
from conformal_cli.kinds.targets.rows import TargetRows
from conformal_cli.kinds.targets.scaling import Scaling
from conformal_cli.kinds.targets.stored import with_learned
from conformal_cli.kinds.targets.task import Box, TargetsTask, all_held, any_empty
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration, Recipe


def calibrate_targets(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    tuned = tune(plan, TargetsComparison(plan.recipe, options), options, run)
    task = _targets_task(tuned.recipe)
    scored = score_rows(tuned, partial(_score_targets, task), options, run)
    fit = _fit_targets(task, scored, options.alpha, tuned.rows)
    require_enough_rows(fit, units_of(task.recipe), TOO_FEW_ROWS_EFFECT, run)
    return finish(tuned, fit, scored.scores[task.recipe.side], run)


def _targets_task(recipe: Recipe) -> TargetsTask:
    return TargetsTask(recipe, method_of(recipe))


def _score_targets(task: TargetsTask, rows: TargetRows) -> Scored:
    rows = rows.with_labels()
    return with_scores(task.recipe, rows, task.scores(rows, Purpose.CALIBRATION), task.output(rows))


def _fit_targets(task: TargetsTask, scored: Scored, alphas: Sequence[float], tuning: TargetRows | None) -> Fit:
    calibrator = by_rank(task.recipe, scored, task.sides, slack_unit=task.slack_unit)
    return split_conformal(task.recipe, scored, task.sides, calibrator, alphas, tuning)


class TargetsComparison:
    def __init__(self, recipe: Recipe, options: CalibrateOptions) -> None:
        self._alphas = options.alpha
        self._one_target = IntervalComparison(recipe, options)
        self.cost_name = f"relative {self._one_target.cost_name}"
        self.cost_figure = self._one_target.cost_figure

    @property
    def not_tried(self) -> str | None:
        return self._one_target.not_tried

    def candidates(self, recipe: Recipe, sample: Sample) -> list[Candidate]:
        """Those that suit every target."""
        by_target = []
        for place, (task, own) in enumerate(_targets_task(recipe).each_target(sample.rows)):
            alone = structs.replace(sample, rows=own, least_predictions=sample.least_predictions[place : place + 1])
            candidates = self._one_target.candidates(task.recipe, alone)
            by_target.append({candidate.name: candidate for candidate in candidates})
        shared = [first for name, first in by_target[0].items() if all(name in own for own in by_target)]
        return [structs.replace(first, recipe=_with_all_targets(recipe, first.recipe)) for first in shared]

    def tuning_share(self, recipe: Recipe) -> float:
        return interval_tuning_share(recipe, learns=True)

    def learn(self, recipe: Recipe, tuning: TargetRows) -> Recipe:
        """One scaling serves every level, so that the levels stay nested."""
        joint = _targets_task(recipe)
        shares = [alpha / len(joint.targets) for alpha in self._alphas]
        recipes, scalings = [], []
        for untuned, own in joint.each_target(tuning):
            task = IntervalTask(learn_intervals(untuned, own, shares), joint.method)
            scores = task.scores(own, Purpose.CALIBRATION)
            miss_rate = float(np.median(shares)) / len(task.sides)
            recipes.append(task.recipe)
            scalings += [Scaling.learned(scores[side], miss_rate, task.tracks_logarithm) for side in task.sides]
        return with_learned(recipe, recipes, scalings)

    def fit(self, recipe: Recipe, rows: TargetRows, alphas: Sequence[float], tuning: TargetRows) -> SplitPredictor[Any]:
        task = _targets_task(recipe)
        return SplitPredictor(_fit_targets(task, _score_targets(task, rows), alphas, tuning).threshold, task)

    def costs(self, recipe: Recipe, region: Box, rows: TargetRows, alpha: float) -> Array:
        """The mean over the targets, each in units of its mean absolute error, which no method changes."""
        pairs = zip(_targets_task(recipe).each_target(rows), region, strict=True)
        share = alpha / len(region)
        return np.mean(
            [interval_costs(task, ends, own, share) / _mean_error(own) for (task, own), ends in pairs], axis=0
        )

    def figures(self, recipe: Recipe, region: Box, rows: TargetRows, alpha: float) -> dict[str, Array]:
        held, widths = [], []
        for (_, own), intervals in zip(_targets_task(recipe).each_target(rows), region, strict=True):
            held.append(intervals.hold(own.label))
            widths.append(intervals.widths / _mean_error(own))
        costs = self.costs(recipe, region, rows, alpha)
        return figures_of_intervals(all_held(held), np.mean(widths, axis=0), any_empty(region), costs)


def _with_all_targets(recipe: Recipe, first: Recipe) -> Recipe:
    """The first target's recipe, with the columns that it uses for every target."""
    used = ["label", *(role.name for role in first.columns.roles)]
    layout = recipe.columns
    targets = tuple({role: name for role, name in target.items() if role in used} for target in layout.targets)
    return first.changed(columns=replace(layout, targets=targets, features=first.columns.features))


def _mean_error(rows: NumberRows) -> float:
    return float(np.abs(rows.label - rows.output).sum()) / max(rows.count, 1) or 1.0
