"""Split conformal prediction: score the calibration rows, take a limit for each cell, keep what lies within it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Calibrator, CellFit, Scores
from conformal_cli.core.draws import Purpose
from conformal_cli.core.limits import Limits, LimitTables
from conformal_cli.core.ranks import rows_of_cells

Region = TypeVar("Region", covariant=True)
# One level's limits, by side.
LevelLimits: TypeAlias = dict[Side | None, Limits]
# By alpha, from the loosest level to the strictest.
Levels: TypeAlias = Mapping[float, LevelLimits]


class Scoring(Protocol[Region]):
    """What one kind of prediction must supply."""

    sides: tuple[Side | None, ...]
    # The limit of a group that calibration never saw: whichever keeps the promise.
    unseen_limit: float
    # For a score that is a difference, the size of its terms, on which the slack for ties is based.
    slack_unit: float

    def scores(self, rows: Any, stage: Purpose) -> Scores:
        """How wrong the model was about each row's truth."""

    def regions(self, rows: Any, levels: Levels) -> Sequence[Region]:
        """For each level, every answer whose score would be within its limit."""


def fit_cells(
    calibrator: Calibrator,
    scores: Scores,
    row_cells: Array,
    cells: Sequence[int],
    alphas: Sequence[float],
    delta: float | None,
) -> list[CellFit]:
    """Each cell's limits, from its own rows' scores."""
    fits = []
    rows_by_cell = list(rows_of_cells(row_cells, max(cells, default=0) + 1))
    for cell in cells:
        rows = rows_by_cell[cell]
        cell_scores = {name: array[..., rows] for name, array in scores.items()}
        fits.append(calibrator.fit(cell, cell_scores, alphas, delta))
    return fits


def fixed_levels(tables: LimitTables) -> Levels:
    """For rows that each take their cell's limit."""
    return {alpha: {side: Limits(table) for side, table in level.items()} for alpha, level in tables.items()}
