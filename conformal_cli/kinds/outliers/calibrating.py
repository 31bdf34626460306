"""Calibrating on the normal rows' anomaly scores."""

from functools import partial

from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import ScoreRows
from conformal_cli.io.scan import Run
from conformal_cli.kinds.outliers.task import OutlierTask
from conformal_cli.kinds.plan import Plan
from conformal_cli.kinds.promise import units_of
from conformal_cli.kinds.scored import Scored
from conformal_cli.kinds.steps.fitting import by_rank, finish, split_conformal
from conformal_cli.kinds.steps.review import require_enough_rows
from conformal_cli.kinds.steps.scoring import score_rows, with_scores
from conformal_cli.kinds.steps.tuning import set_aside
from conformal_cli.kinds.table import method_of
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration


def calibrate_outliers(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    tuned = set_aside(plan, run)
    task = OutlierTask(tuned.recipe, method_of(tuned.recipe))
    scored = score_rows(tuned, partial(_score_normal_rows, task), options, run)
    calibrator = by_rank(task.recipe, scored, task.sides, keep_scores=True)
    fit = split_conformal(task.recipe, scored, task.sides, calibrator, options.alpha, tuned.rows)
    require_enough_rows(fit, units_of(task.recipe, "normal rows"), "Nothing is kept or flagged there", run)
    return finish(tuned, fit.with_stored_scores(), scored.scores[None], run)


def _score_normal_rows(task: OutlierTask, rows: ScoreRows) -> Scored:
    rows = rows.with_labels()
    if rows.has_labels:
        rows = rows.take(~rows.marks[0])
    return with_scores(task.recipe, rows, task.scores(rows, Purpose.CALIBRATION))
