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
from conformal_cli.options import CalibrateOptions, require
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
# Other interval methods take these.
_WITHOUT_GUARANTEE = ("delta", "weight", "half_life", "pool_rare", "each", "keep_scores")


class FoldTask(IntervalTask):
    adapts = False
    why_no_adapting = "cv+ has no one limit that could adapt or take --tolerance. Calibrate again on recent rows"
    why_no_drift = (
        "drift cannot watch cv+, whose calibration errors come from several models and are not independent. "
        "Use report --fail-under"
    )
    why_no_arrays = (
        "a cv+ threshold needs a prediction from each fold's model. Use conformal_cli.predict, which also takes a "
        "mapping of arrays"
    )

    def accepted_options(self) -> set[str]:
        return {"side", "min", "max", *_WITHOUT_GUARANTEE}

    def check_options(self, options: CalibrateOptions) -> None:
        why = "has no guarantee with cv+. Leave it out, or calibrate one model on held-out rows"
        self.refuse_options(options, _WITHOUT_GUARANTEE, why)
        columns = self.recipe.columns
        for name in columns.by:
            require(
                name not in (columns.pred, columns.fold),
                f"--by {quoted(name)} cannot group new rows, which have a prediction from every fold. Leave it out",
            )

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
