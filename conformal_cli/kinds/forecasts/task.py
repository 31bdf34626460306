"""Forecasts are intervals whose scale and cell follow from the series' history."""

from collections.abc import Sequence

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.rows import Rows
from conformal_cli.core.ties import Reach
from conformal_cli.kinds.forecasts.methods import ForecastMethod
from conformal_cli.kinds.intervals.bands import Band, Intervals
from conformal_cli.kinds.intervals.methods import Numbers
from conformal_cli.kinds.intervals.task import IntervalTask


class ForecastTask(IntervalTask):
    method_type = ForecastMethod

    def _own_numbers(self, rows: Rows) -> Numbers:
        return rows.numbers

    def ends(self, band: Band, below: Reach, above: Reach) -> Intervals:
        """An interval beyond --min or --max shrinks to that end rather than to nothing: a series may sit there."""
        intervals = band.intervals(below, above, None, None)
        if self.recipe.min is None and self.recipe.max is None:
            return intervals
        return Intervals(
            *(np.clip(end, self.recipe.min, self.recipe.max) for end in (intervals.lower, intervals.upper))
        )

    def errors(self, rows: Rows, alphas: Sequence[float]) -> tuple[Array, Array, Scores]:
        """In float32: each row's distance from the centre, the size of that centre, and its scores before scaling."""
        assert rows.label is not None
        gaps = {name: scores.astype(np.float32) for name, scores in self.level_scores(rows, alphas).items()}
        if self.tracks_logarithm:
            # The score is that distance already.
            return gaps[None], self.levels(rows), gaps
        return np.abs(rows.label - rows.output).astype(np.float32), self.levels(rows), gaps

    def score_names(self, alphas: Sequence[float]) -> list[str | None]:
        return list(dict.fromkeys(self.score_name(alpha, side) for alpha in alphas for side in self.sides))

    def levels(self, rows: Rows) -> Array:
        return np.abs(rows.output, dtype=np.float32)
