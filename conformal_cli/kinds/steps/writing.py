"""From each cell's limits to the keys of a threshold file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from conformal_cli.core import Array, Side, bets
from conformal_cli.core.calibrators import RESIDUALS, CellFit, Scores, SortedScores
from conformal_cli.core.draws import thinned
from conformal_cli.core.ranks import rows_of_cells
from conformal_cli.core.tracking import window_sample, window_size
from conformal_cli.kinds.cells import Cells
from conformal_cli.schema.calibration import Calibration, Edges, Entry, Recipe, ScoreList
from conformal_cli.schema.document import FORMAT_VERSION

# The windows of all cells together hold about this many scores.
_WINDOW_BUDGET = 50_000
_SMALLEST_WINDOW = 19


def as_entries(cells: Cells, fits: Sequence[CellFit]) -> list[Entry]:
    entries = []
    for cell, fit in zip(cells.calibrated, fits, strict=True):
        naming = cells.naming(cell)
        for (alpha, side), limit in fit.limits.items():
            entries.append(
                Entry(
                    side=side, alpha=alpha, n=limit.n, rank=limit.rank, draw=limit.draw, threshold=limit.value, **naming
                )
            )
    return sorted(entries, key=lambda entry: -entry.alpha)


def as_threshold(recipe: Recipe, entries: list[Entry]) -> Calibration:
    fields = {name: getattr(recipe, name) for name in Recipe.__struct_fields__}
    return Calibration(format_version=FORMAT_VERSION, thresholds=entries, guarantee="", **fields)


def score_lists(sides: Sequence[Side | None], cells: Cells, fits: Sequence[CellFit]) -> list[ScoreList]:
    return [
        _as_list(fit.sorted_scores[side], side=side, **cells.naming(cell))
        for cell, fit in enumerate(fits)
        for side in sides
    ]


def residual_lists(cells: Cells, fits: Sequence[CellFit]) -> list[ScoreList]:
    return [
        _as_list(fit.sorted_scores[RESIDUALS], **cells.naming(cell))
        for cell, fit in enumerate(fits)
        if RESIDUALS in fit.sorted_scores
    ]


def _as_list(scores: SortedScores, **naming: Any) -> ScoreList:
    weights = None if scores.weights is None else scores.weights.tolist()
    return ScoreList(values=scores.values.tolist(), weights=weights, **naming)


def window_lists(
    sides: Sequence[Side | None], cells: Cells, scores: Scores, row_cells: Array, alpha: float, seed: int
) -> list[ScoreList]:
    size = min(window_size(alpha / len(sides)), max(_WINDOW_BUDGET // cells.known, _SMALLEST_WINDOW))
    windows = []
    for cell, rows in enumerate(rows_of_cells(row_cells, cells.known)):
        for side in sides:
            ordered = np.sort(thinned(scores[side][rows], seed))
            if len(ordered):
                windows.append(ScoreList(side=side, values=window_sample(ordered, size), **cells.naming(cell)))
    return windows


def drift_edges(values: Array | None, seed: int) -> Edges | None:
    if values is None:
        return None
    values = thinned(values, seed)
    edges, draws = bets.reference(values, seed)
    return Edges(n=len(values), values=[float(str(edge)) for edge in edges], draws=draws.round(9).tolist())
