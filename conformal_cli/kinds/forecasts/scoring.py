"""A forecast's score: its error over its series' scale, and the cell in which it is pooled with others."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformal_cli import limits
from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import NumberRows
from conformal_cli.errors import DataError, counted
from conformal_cli.kinds.cells import Cells
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.scoring import INTERVAL_METHODS, IntervalMethod, IntervalScoring, signed
from conformal_cli.kinds.method import by_name
from conformal_cli.schema.calibration import Cell, Recipe, ScoreCounts, ShortHistory

TASK_NAME = "forecast"
_PAPER = "Stankevičiūtė, Alaa and van der Schaar (2021), Conformal Time-Series Forecasting"


def _for_forecasts(name: str, summary: str, **changes: Any) -> IntervalMethod:
    return replace(INTERVAL_METHODS[name], summary=summary, **changes)


FORECAST_METHODS = by_name(
    _for_forecasts("absolute", "prediction +- a multiple of the series' recent error", paper=_PAPER, formula=signed),
    _for_forecasts("signed", "the same, with each side on its own"),
    _for_forecasts("cqr", "corrects the model's own quantiles, --lower and --upper"),
)


class ForecastScoring:
    unseen_limit = math.inf
    slack_unit = 0.0

    def __init__(self, recipe: Recipe, method: IntervalMethod) -> None:
        self.recipe, self.method = recipe, method
        columns = replace(recipe.columns, sigma="the series' scale")
        self.intervals = IntervalScoring(recipe.changed(columns=columns, min=None, max=None, whole=False), method)
        self.sides, self.tracks_logarithm = self.intervals.sides, self.intervals.tracks_logarithm
        self.learned = self.intervals.learned

    def scores(self, rows: NumberRows, stage: Purpose) -> Scores:
        return self.intervals.scores(rows, stage)

    def regions(self, rows: NumberRows, levels: Levels) -> list[Intervals]:
        scoring = self.intervals
        unclipped = (scoring.region(scoring.at_level(rows, alpha), limits) for alpha, limits in levels.items())
        return scoring.nested([self._within_range(intervals) for intervals in unclipped])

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


# A series has errors to go by, is new, or has had no error at all.
HISTORIES: tuple[ShortHistory | None, ...] = (None, "new", "flat")
KNOWN, NEW, FLAT = range(len(HISTORIES))


def histories_of(scales: Array) -> Array:
    return np.isnan(scales) * np.int8(NEW) + (scales == 0) * np.int8(FLAT)


class StepGrid:
    """A block is a group and a step, with a cell for each history. Step 0 stands for all those past the last."""

    def __init__(self, recipe: Recipe, groups: Sequence[str], last_step: int) -> None:
        self.groups = Cells(recipe, groups)
        self.last_step = last_step
        if len(groups) * last_step * len(HISTORIES) > limits.CELLS:
            raise DataError(
                f"{counted(last_step, 'step')} in {counted(len(groups), 'group')} make more than {limits.CELLS:,} "
                "cells, which is the limit. Look for a stray time, as one can make the period very short; name the "
                "steps with --step COL; or group more coarsely"
            )
        self.blocks = self.groups.count * (last_step + 1)
        self.count = self.blocks * len(HISTORIES)

    def blocks_of(self, groups: Array | None, steps: Array) -> Array:
        steps = np.where(steps > self.last_step, 0, steps)
        return steps if groups is None else groups * (self.last_step + 1) + steps

    def index(self, cell: Cell | ScoreCounts) -> int:
        assert cell.step is not None
        block = self.groups.index(Cell(group=cell.group)) * (self.last_step + 1) + cell.step
        return block * len(HISTORIES) + HISTORIES.index(cell.history)

    def naming(self, index: int) -> dict[str, Any]:
        block, history = divmod(index, len(HISTORIES))
        group, step = divmod(block, self.last_step + 1)
        return {"group": self.groups.naming(group)["group"], "step": step, "history": HISTORIES[history]}
