"""Several targets: a row scores as its worst target does, and the one limit widens every target's interval."""

from collections.abc import Iterator
from functools import cached_property, reduce
from typing import TypeAlias

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import LevelLimits, Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import Rows
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.methods import IntervalMethod
from conformal_cli.kinds.intervals.task import IntervalTask
from conformal_cli.kinds.targets.rows import of_target
from conformal_cli.kinds.targets.scaling import Scaling
from conformal_cli.kinds.targets.stored import scalings_in, target_recipes
from conformal_cli.kinds.task import Task
from conformal_cli.schema.calibration import Recipe

# An interval for each target.
Box: TypeAlias = list[Intervals]


class TargetsTask(Task[Box, IntervalMethod]):
    method_type = IntervalMethod
    has_targets = True
    slack_unit = 1.0

    def __init__(self, recipe: Recipe, method: IntervalMethod) -> None:
        super().__init__(recipe, method)
        # Sides that a method keeps apart are scaled apart, and then share the one limit as the targets do.
        self.sides = (recipe.side,)
        self.output_name = "the first target's prediction"

    @cached_property
    def targets(self) -> list[IntervalTask]:
        return [IntervalTask(recipe, self.method) for recipe in target_recipes(self.recipe)]

    @cached_property
    def scalings(self) -> list[dict[Side | None, Scaling]]:
        """For each target, by side."""
        in_turn = iter(scalings_in(self.recipe))
        return [{side: next(in_turn) for side in task.sides} for task in self.targets]

    def each_target(self, rows: Rows) -> Iterator[tuple[IntervalTask, Rows]]:
        return ((task, of_target(rows, place)) for place, task in enumerate(self.targets))

    def scores(self, rows: Rows, stage: Purpose) -> Scores:
        def scaled() -> Iterator[Array]:
            for (task, own), scalings in zip(self.each_target(rows), self.scalings, strict=True):
                scores = task.scores(own, stage)
                yield from (scaling.joint(scores[side]) for side, scaling in scalings.items())

        return {self.recipe.side: reduce(np.maximum, scaled())}

    def regions(self, rows: Rows, levels: Levels) -> list[Box]:
        return [self._box(rows, limits) for limits in levels.values()]

    def _box(self, rows: Rows, limits: LevelLimits) -> Box:
        joint = limits[self.recipe.side]
        return [
            task.region(own, {side: scaling.limits(joint) for side, scaling in scalings.items()})
            for (task, own), scalings in zip(self.each_target(rows), self.scalings, strict=True)
        ]

    def output(self, rows: Rows) -> Array:
        return self.targets[0].output(of_target(rows, 0))


def any_empty(box: Box) -> Array:
    return reduce(np.logical_or, (intervals.empty for intervals in box))
