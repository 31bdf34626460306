"""Several targets: a row scores as its worst target does, and the one limit widens every target's interval."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, reduce
from typing import TypeAlias

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import LevelLimits
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import Rows
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.methods import IntervalMethod
from conformal_cli.kinds.intervals.task import IntervalTask
from conformal_cli.kinds.sample import Candidate, Sample
from conformal_cli.kinds.targets.rows import ROLE_NAMES, number_key, of_target
from conformal_cli.kinds.targets.scaling import Scaling
from conformal_cli.kinds.targets.stored import scalings_in, target_recipes, with_learned
from conformal_cli.kinds.task import Task
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Recipe

# An interval for each target.
Box: TypeAlias = list[Intervals]


class TargetsTask(Task[Box, IntervalMethod]):
    method_type = IntervalMethod
    has_targets = True
    has_p_values = False
    slack_unit = 1.0
    cost_figure = IntervalTask.cost_figure

    def __init__(self, recipe: Recipe, method: IntervalMethod) -> None:
        super().__init__(recipe, method)
        # Sides that a method keeps apart are scaled apart, and then share the one limit as the targets do.
        self.sides = (recipe.side,)
        self.output_name = "the first target's prediction"
        self.overfits = method.has_features
        self.cost_name = f"relative {'pinball loss' if recipe.side else 'Winkler score'}"

    @cached_property
    def targets(self) -> list[IntervalTask]:
        return [IntervalTask(recipe, self.method) for recipe in target_recipes(self.recipe)]

    @cached_property
    def scalings(self) -> list[dict[Side | None, Scaling]]:
        """For each target, by side."""
        in_turn = iter(scalings_in(self.recipe))
        return [{side: next(in_turn) for side in task.sides} for task in self.targets]

    def _each(self, rows: Rows) -> Iterator[tuple[IntervalTask, Rows]]:
        return ((task, of_target(rows, place)) for place, task in enumerate(self.targets))

    def scores(self, rows: Rows, stage: Purpose) -> Scores:
        def scaled() -> Iterator[Array]:
            for (task, own), scalings in zip(self._each(rows), self.scalings, strict=True):
                scores = task.scores(own, stage)
                yield from (scaling.joint(scores[side]) for side, scaling in scalings.items())

        return {self.recipe.side: reduce(np.maximum, scaled())}

    def region(self, rows: Rows, limits: LevelLimits) -> Box:
        joint = limits[self.recipe.side]
        return [
            task.region(task.prepared(own), {side: scaling.limits(joint) for side, scaling in scalings.items()})
            for (task, own), scalings in zip(self._each(rows), self.scalings, strict=True)
        ]

    def output(self, rows: Rows) -> Array:
        return self.targets[0].output(of_target(rows, 0))

    def needs_tuning(self, options: CalibrateOptions) -> bool:
        return True

    @property
    def tuning_share(self) -> float:
        return self.targets[0].tuning_share

    def tuned(self, tuning: Rows, options: CalibrateOptions) -> Recipe:
        """One scaling serves every level, so that the levels stay nested."""
        shares = replace(options, alpha=tuple(alpha / len(self.targets) for alpha in options.alpha))
        recipes, scalings = [], []
        for untuned, own in self._each(tuning):
            task = IntervalTask(untuned.tuned(own, shares), self.method)
            scores = task.scores(own, Purpose.CALIBRATION)
            miss_rate = float(np.median(shares.alpha)) / len(task.sides)
            recipes.append(task.recipe)
            scalings += [Scaling.learned(scores[side], miss_rate, task.tracks_logarithm) for side in task.sides]
        return with_learned(self.recipe, recipes, scalings)

    def not_tried(self) -> str | None:
        return self.targets[0].not_tried()

    def candidates(self, sample: Sample, with_distribution: bool) -> list[Candidate]:
        """Those that suit every target."""
        by_target = []
        for place, (task, own) in enumerate(self._each(sample.rows)):
            least = {role: sample.least[number_key(role, place)] for role in ROLE_NAMES if role in sample.least}
            candidates = task.candidates(replace(sample, rows=own, least=least), with_distribution)
            by_target.append({candidate.name: candidate.recipe for candidate in candidates})
        shared = [name for name in by_target[0] if all(name in recipes for recipes in by_target)]
        return [Candidate(name, self._with_all_targets(by_target[0][name])) for name in shared]

    def _with_all_targets(self, first: Recipe) -> Recipe:
        """The first target's recipe, with the columns that it uses for every target."""
        used = ["label", *(role.name for role in first.columns.roles)]
        layout = self.recipe.columns
        targets = tuple({role: name for role, name in target.items() if role in used} for target in layout.targets)
        return first.changed(columns=replace(layout, targets=targets, features=first.columns.features))

    def costs(self, region: Box, rows: Rows, alpha: float) -> Array:
        """The mean over the targets, each in units of its mean absolute error, which no method changes."""
        pairs = zip(self._each(rows), region, strict=True)
        share = alpha / len(region)
        return np.mean([task.costs(ends, own, share) / _mean_error(own) for (task, own), ends in pairs], axis=0)

    def trial(self, region: Box, rows: Rows, alpha: float) -> dict[str, Array]:
        held, widths = [], []
        for (_, own), intervals in zip(self._each(rows), region, strict=True):
            assert own.label is not None
            held.append(intervals.hold(own.label))
            widths.append(intervals.widths / _mean_error(own))
        costs = self.costs(region, rows, alpha)
        bounded = np.isfinite(costs)
        return {
            "coverage": np.all(held, axis=0),
            "mean_width": np.mean(widths, axis=0)[bounded & ~any_empty(region)],
            "winkler": costs[bounded],
            "unbounded_rate": ~bounded,
        }


def any_empty(box: Box) -> Array:
    return reduce(np.logical_or, (intervals.empty for intervals in box))


def _mean_error(rows: Rows) -> float:
    assert rows.label is not None
    return float(np.abs(rows.label - rows.output).sum()) / max(rows.count, 1) or 1.0
