"""Forecasts are intervals whose scale and cell follow from the series' history."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import NumberRows
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.methods import IntervalMethod
from conformal_cli.kinds.intervals.task import IntervalTask
from conformal_cli.schema.calibration import Recipe


class ForecastTask:
    unseen_limit = math.inf
    slack_unit = 0.0

    def __init__(self, recipe: Recipe, method: IntervalMethod) -> None:
        self.recipe, self.method = recipe, method
        columns = replace(recipe.columns, sigma="the series' scale")
        self.intervals = IntervalTask(recipe.changed(columns=columns, min=None, max=None, whole=False), method)
        self.sides, self.tracks_logarithm = self.intervals.sides, self.intervals.tracks_logarithm
        self.learned = self.intervals.learned

    def scores(self, rows: NumberRows, stage: Purpose) -> Scores:
        return self.intervals.scores(rows, stage)

    def regions(self, rows: NumberRows, levels: Levels) -> list[Intervals]:
        task = self.intervals
        unclipped = (task.region(task.at_level(rows, alpha), limits) for alpha, limits in levels.items())
        return task.nested([self._within_range(intervals) for intervals in unclipped])

    def _within_range(self, intervals: Intervals) -> Intervals:
        """An interval beyond --min or --max shrinks to that end rather than to nothing: a series may sit there."""
        least, most = self.recipe.min, self.recipe.max
        if least is not None or most is not None:
            intervals = Intervals(np.clip(intervals.lower, least, most), np.clip(intervals.upper, least, most))
        return intervals.in_whole_numbers() if self.recipe.whole else intervals

    def centres(self, rows: NumberRows, alpha: float) -> Array:
        return self.intervals.centres(rows, alpha)

    def errors(self, rows: NumberRows, alphas: Sequence[float]) -> tuple[Array, Array, Scores]:
        """In float32: each row's distance from the centre, the size of that centre, and its scores before scaling."""
        gaps = {name: scores.astype(np.float32) for name, scores in self.intervals.level_scores(rows, alphas).items()}
        if self.tracks_logarithm:
            # The score is that distance already.
            return gaps[None], self.levels(rows), gaps
        return np.abs(rows.label - rows.output).astype(np.float32), self.levels(rows), gaps

    def score_names(self, alphas: Sequence[float]) -> list[str | None]:
        return list(dict.fromkeys(self.intervals.score_name(alpha, side) for alpha in alphas for side in self.sides))

    def levels(self, rows: NumberRows) -> Array:
        return np.abs(rows.output, dtype=np.float32)
