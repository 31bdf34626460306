"""A CV+ threshold made ready to apply: each end is one fold's prediction, plus or minus one of its errors."""

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.ranks import conformal_rank, exact, runs_by_value
from conformal_cli.core.ties import Reach
from conformal_cli.kinds.cells import Cells
from conformal_cli.kinds.fitted import cells_of_rows
from conformal_cli.kinds.folds.reader import FoldRows
from conformal_cli.kinds.folds.selection import FoldErrors
from conformal_cli.kinds.intervals.bands import Band, Intervals
from conformal_cli.kinds.intervals.task import IntervalTask
from conformal_cli.schema.calibration import Calibration


class FoldPredictor:
    def __init__(self, threshold: Calibration, task: IntervalTask) -> None:
        self.threshold, self.alphas, self.task = threshold, threshold.alphas, task
        self.cells = Cells.of(threshold)
        by_cell: dict[int, dict[str | None, list[float]]] = {}
        for stored in threshold.scores:
            by_cell.setdefault(self.cells.index(stored), {})[stored.fold] = stored.values
        self._errors = {
            cell: FoldErrors([np.array(by_fold.get(fold, [])) for fold in threshold.columns.folds])
            for cell, by_fold in by_cell.items()
        }

    def region(self, rows: FoldRows, alpha: float) -> Intervals:
        preds = np.stack(rows.fold_preds, axis=1)
        cells = np.broadcast_to(cells_of_rows(rows), rows.count)
        # The lower end is the upper end of the mirror image.
        mirrored, below = self._end("lower", -preds, cells, alpha)
        high, above = self._end("upper", preds, cells, alpha)
        band = Band(-mirrored, high, was_float32=rows.was_float32)
        return self.task.ends(band, Reach(below), Reach(above))

    def predict(self, rows: FoldRows) -> list[Intervals]:
        return [self.region(rows, alpha) for alpha in self.alphas]

    def _end(self, side: Side, preds: Array, cells: Array, alpha: float) -> tuple[Array, Array]:
        """Each row's prediction and error. The error is infinite where its cell has too few."""
        centres = np.zeros(len(preds))
        reaches = np.full(len(preds), np.inf)
        if self.threshold.side not in (None, side):
            return centres, reaches
        for cell, rows in runs_by_value(cells):
            errors = self._errors.get(cell)
            if errors is not None and (rank := conformal_rank(errors.count, exact(alpha))) <= errors.count:
                centres[rows], reaches[rows] = errors.at_rank(preds[rows], rank)
        return centres, reaches
