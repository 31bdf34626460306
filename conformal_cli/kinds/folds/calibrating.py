"""CV+ scores a calibration row as `absolute` does, and keeps every score under its fold."""

from dataclasses import replace
from functools import partial

import numpy as np

from conformal_cli import limits
from conformal_cli.core.draws import Purpose
from conformal_cli.core.ranks import runs_by_value
from conformal_cli.errors import DataError, quoted
from conformal_cli.io.scan import Run
from conformal_cli.kinds.folds.reader import FOLD, FoldRows
from conformal_cli.kinds.intervals.calibrating import (
    TOO_FEW_ROWS_EFFECT,
    fit_intervals,
    has_negative_labels,
    interval_task,
    with_hint_at_min,
)
from conformal_cli.kinds.intervals.task import IntervalTask
from conformal_cli.kinds.plan import Plan
from conformal_cli.kinds.promise import units_of
from conformal_cli.kinds.scored import Scored
from conformal_cli.kinds.steps.fitting import Fit, finish
from conformal_cli.kinds.steps.review import require_enough_rows
from conformal_cli.kinds.steps.scoring import score_rows, with_scores
from conformal_cli.kinds.steps.tuning import set_aside
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration, ScoreList


def calibrate_folds(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    tuned = set_aside(plan, run)
    task = interval_task(tuned.recipe)
    scored = score_rows(tuned, partial(_score_with_folds, task), options, run)
    fit = fit_intervals(task, scored, options.alpha, tuned.rows)
    require_enough_rows(fit, units_of(task.recipe), TOO_FEW_ROWS_EFFECT, run)
    threshold = with_hint_at_min(finish(tuned, fit, None, run), task, scored, tuned.rows)
    errors = _errors_by_fold(fit)
    return threshold.changed(scores=errors, columns=replace(threshold.columns, folds=_used_folds(fit)))


def _score_with_folds(task: IntervalTask, rows: FoldRows) -> Scored:
    rows = rows.with_labels()
    scored = with_scores(task.recipe, rows, task.scores(rows, Purpose.CALIBRATION))
    extras = {FOLD: rows.fold.astype(np.int16)}
    return replace(scored, extras=extras, has_negative_labels=has_negative_labels(rows))


def _errors_by_fold(fit: Fit) -> list[ScoreList]:
    scored, names = fit.scored, fit.threshold.columns.folds
    if scored.count > limits.STORED_SCORES:
        raise DataError(
            f"cv+ would store {scored.count:,} errors, past the limit of {limits.STORED_SCORES:,}. With so many "
            "rows, hold some out and use --method absolute"
        )
    (side,) = fit.sides
    lists = []
    for key, rows in runs_by_value(fit.row_cells.astype(np.int64) * len(names) + scored.extras[FOLD]):
        cell, fold = divmod(key, len(names))
        errors = np.sort(scored.scores[side][rows]).tolist()
        lists.append(ScoreList(side=side, fold=names[fold], values=errors, **fit.cells.naming(cell)))
    return lists


def _used_folds(fit: Fit) -> tuple[str, ...]:
    """A fold whose rows were all left out needs no column in new files."""
    scored = fit.scored
    used = tuple(fit.threshold.columns.folds[place] for place in np.unique(scored.extras[FOLD]))
    if len(used) < 2:
        raise DataError(
            f"{scored.name}: all usable rows are of the fold {quoted(used[0])}. Add those of the other folds"
        )
    return used
