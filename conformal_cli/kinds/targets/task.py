"""Several targets: a row scores as its worst target does, and the one limit widens every target's interval."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from typing import TypeAlias

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import LevelLimits, Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import NumberRows
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.methods import IntervalMethod
from conformal_cli.kinds.intervals.task import IntervalTask
from conformal_cli.kinds.targets.rows import TargetRows
from conformal_cli.kinds.targets.scaling import Scaling
from conformal_cli.kinds.targets.stored import scalings_in, target_recipes
from conformal_cli.schema.calibration import Recipe

# An interval for each target.
Box: TypeAlias = list[Intervals]


class TargetsTask:
    unseen_limit = math.inf
    output_name = "the first target's prediction"
    slack_unit = 1.0

    def __init__(self, recipe: Recipe, method: IntervalMethod) -> None:
        self.recipe, self.method = recipe, method
        # Sides that a method keeps apart are scaled apart, and then share the one limit as the targets do.
        self.sides: tuple[Side | None, ...] = (recipe.side,)

    @cached_property
    def targets(self) -> list[IntervalTask]:
        return [IntervalTask(recipe, self.method) for recipe in target_recipes(self.recipe)]

    @cached_property
    def scalings(self) -> list[dict[Side | None, Scaling]]:
        """For each target, by side."""
        in_turn = iter(scalings_in(self.recipe))
        return [{side: next(in_turn) for side in task.sides} for task in self.targets]

    def each_target(self, rows: TargetRows) -> Iterator[tuple[IntervalTask, NumberRows]]:
        return zip(self.targets, rows.each, strict=True)

    def scores(self, rows: TargetRows, stage: Purpose) -> Scores:
        def scaled() -> Iterator[Array]:
            for (task, own), scalings in zip(self.each_target(rows), self.scalings, strict=True):
                scores = task.scores(own, stage)
                yield from (scaling.joint(scores[side]) for side, scaling in scalings.items())

        return {self.recipe.side: reduce(np.maximum, scaled())}

    def regions(self, rows: TargetRows, levels: Levels) -> list[Box]:
        return [self._box(rows, limits) for limits in levels.values()]

    def _box(self, rows: TargetRows, limits: LevelLimits) -> Box:
        joint = limits[self.recipe.side]
        return [
            task.region(own, {side: scaling.limits(joint) for side, scaling in scalings.items()})
            for (task, own), scalings in zip(self.each_target(rows), self.scalings, strict=True)
        ]

    def output(self, rows: TargetRows) -> Array:
        return self.targets[0].output(rows.targets[0])

    def watched(self, scores: Scores) -> Array:
        return scores[self.recipe.side]


def all_held(held: Iterable[Array]) -> Array:
    """A box covers a row if each target's interval holds its label."""
    return reduce(np.logical_and, held)


def any_empty(box: Box) -> Array:
    return reduce(np.logical_or, (intervals.empty for intervals in box))
