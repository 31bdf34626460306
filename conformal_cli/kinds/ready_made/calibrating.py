"""Calibrating scores whose method is not known."""

from functools import partial
from typing import Any

from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import ClassRows
from conformal_cli.io.scan import Run
from conformal_cli.kinds.fitted import SplitPredictor
from conformal_cli.kinds.plan import Plan
from conformal_cli.kinds.ready_made.task import UndecidedTask
from conformal_cli.kinds.scored import Scored
from conformal_cli.kinds.sets.calibrating import review_sets, scored_classes, with_covered
from conformal_cli.kinds.steps.fitting import by_rank, finish, split_conformal
from conformal_cli.kinds.steps.scoring import score_rows
from conformal_cli.kinds.steps.tuning import set_aside
from conformal_cli.kinds.table import method_of
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration


def calibrate_ready_made(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    tuned = set_aside(plan, run)
    task = UndecidedTask(tuned.recipe, method_of(tuned.recipe))
    scored = score_rows(tuned, partial(_take_scores, task), options, run)
    calibrator = by_rank(task.recipe, scored, task.sides, options.keep_scores)
    fit = split_conformal(task.recipe, scored, task.sides, calibrator, options.alpha, tuned.rows).with_windows()
    if options.keep_scores:
        fit = fit.with_stored_scores()
    covered = review_sets(fit, SplitPredictor[Any](fit.threshold, task), run)
    scores = scored.scores[None]
    threshold = with_covered(finish(tuned, fit, scores, run), tuned, covered)
    return threshold.changed(score_range=(float(scores.min()), float(scores.max())))


def _take_scores(task: UndecidedTask, rows: ClassRows) -> Scored:
    rows = rows.with_labels()
    return scored_classes(task.recipe, rows, task.scores(rows, Purpose.CALIBRATION))
