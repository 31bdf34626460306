"""CV+ scores a calibration row as `absolute` does, and keeps every score under its fold."""

from dataclasses import replace
from typing import Any

import numpy as np

from conformal_cli import limits
from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.ranks import runs_by_value
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError, quoted
from conformal_cli.kinds.cells import Cells
from conformal_cli.kinds.folds.reader import FOLD
from conformal_cli.kinds.intervals.methods import INTERVAL_METHODS
from conformal_cli.kinds.intervals.task import IntervalTask
from conformal_cli.kinds.method import by_name
from conformal_cli.kinds.scored import Scored
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import ScoreList

TASK_NAME = "cross_validation"
FOLD_METHODS = by_name(
    replace(
        INTERVAL_METHODS["absolute"],
        name="cv+",
        summary="from out-of-fold predictions, with no rows held out; needs --fold",
        paper="Barber, Candès, Ramdas and Tibshirani (2021), Predictive Inference with the Jackknife+",
    )
)


class FoldTask(IntervalTask):
    def notes(self, rows: Rows, options: CalibrateOptions) -> dict[str, Array]:
        return {FOLD: rows.numbers[FOLD].astype(np.int16)}

    def watched(self, scores: Scores) -> None:
        return None

    def file_fields(self, scored: Scored, tuning: Rows | None, options: CalibrateOptions, name: str) -> dict[str, Any]:
        if scored.count > limits.STORED_SCORES:
            raise DataError(
                f"cv+ would store {scored.count:,} errors, past the limit of {limits.STORED_SCORES:,}. With so many "
                "rows, hold some out and use --method absolute"
            )
        names = self.recipe.columns.folds
        folds = scored.notes[FOLD]
        # A fold whose rows were all left out needs no column in new files.
        used = tuple(names[place] for place in np.unique(folds))
        if len(used) < 2:
            raise DataError(f"{name}: all usable rows are of the fold {quoted(used[0])}. Add those of the other folds")
        cells = Cells.among(self.recipe, scored.groups)
        row_cells = cells.of_truth(cells.first_cells(scored.groups), None, scored.count)
        (side,) = self.sides
        lists = []
        for key, rows in runs_by_value(row_cells.astype(np.int64) * len(names) + folds):
            cell, fold = divmod(key, len(names))
            errors = np.sort(scored.scores[side][rows]).tolist()
            lists.append(ScoreList(side=side, fold=names[fold], values=errors, **cells.naming(cell)))
        return {"scores": lists, "columns": replace(self.recipe.columns, folds=used)}
