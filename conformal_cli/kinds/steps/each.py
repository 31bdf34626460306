"""--each: a limit for every combination of values, such that each value alone is covered."""

from collections.abc import Sequence

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import CellFit, Limit, Scores
from conformal_cli.core.overlap import OverlappingGroups
from conformal_cli.core.ranks import rows_of_cells
from conformal_cli.kinds.cells import Cells, single_values
from conformal_cli.schema.calibration import Cell

# Stands for a probability of 0, whose logarithm has no end.
_SMALLEST = 1e-300


def fit_each(
    sides: Sequence[Side | None],
    cells: Cells,
    scores: Scores,
    row_cells: Array,
    alphas: Sequence[float],
    multiplies: bool,
) -> list[CellFit]:
    """Where the score `multiplies`, it is negative and its ratios matter, so effects are added to its logarithm."""
    memberships = _memberships(cells)
    rows_by_cell = list(rows_of_cells(row_cells, cells.known))
    fits = [CellFit({}) for _ in rows_by_cell]
    for side in sides:
        values = -np.log(np.maximum(-scores[side], _SMALLEST)) if multiplies else scores[side]
        # A truth that no limit can cover counts as far above the others.
        finite = values[np.isfinite(values)]
        ceiling = -np.log(_SMALLEST) if multiplies else 10 * np.abs(finite).max(initial=0) + 1
        by_cell = [np.minimum(np.sort(values[rows]), ceiling) for rows in rows_by_cell]
        groups = OverlappingGroups(memberships, by_cell)

        out_of_reach = [int(np.count_nonzero(scores[side][rows] == np.inf)) for rows in rows_by_cell]
        limits = np.full(cells.known, -np.inf)
        for alpha in sorted(alphas, reverse=True):
            own = groups.limits(alpha / len(sides))
            own[own >= ceiling] = np.inf
            if multiplies:
                own = np.where(own < np.inf, -np.exp(-own), own)
            # Levels stay nested.
            limits = np.maximum(limits, own)
            for fit, limit, cell_scores, lost in zip(fits, limits.tolist(), by_cell, out_of_reach, strict=True):
                fit.limits[alpha, side] = Limit(limit, len(cell_scores), None, out_of_reach=lost)
    return fits


def _memberships(cells: Cells) -> Array:
    """A line for each cell, and a column for each value of each column, or class."""
    places: dict[str, int] = {}
    of_cells = []
    for cell in range(cells.known):
        of_cells.append(
            [places.setdefault(repr(one), len(places)) for one in single_values(Cell(**cells.naming(cell)))]
        )
    memberships = np.zeros((cells.known, len(places)))
    np.put_along_axis(memberships, np.array(of_cells), 1, axis=1)
    return memberships
