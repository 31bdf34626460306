"""The sets are calibrated as those of `lac`. The same rows also give each group its steps of probability."""

from functools import partial

from conformal_cli.core.ranks import rows_of_cells
from conformal_cli.core.rows import ClassRows
from conformal_cli.errors import DataError, listed
from conformal_cli.io.scan import Run
from conformal_cli.kinds.plan import Plan
from conformal_cli.kinds.scored import Scored
from conformal_cli.kinds.sets.calibrating import finish_sets, fit_sets, review_sets, score_sets, set_task
from conformal_cli.kinds.sets.probability_figures import positive_place
from conformal_cli.kinds.sets.task import SetTask, load_sets
from conformal_cli.kinds.steps.fitting import Fit
from conformal_cli.kinds.steps.scoring import score_rows
from conformal_cli.kinds.steps.tuning import set_aside, tuning_share
from conformal_cli.kinds.venn_abers.isotonic import fit_steps
from conformal_cli.kinds.venn_abers.task import positive_probability
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration, ProbabilitySteps


def calibrate_venn_abers(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    tuned = set_aside(plan, run, tuning_share(plan.recipe, options.max_auto_error is not None))
    task = set_task(tuned.recipe)
    scored = score_rows(tuned, partial(_score_with_probability, task, options), options, run)
    fit = fit_sets(task, scored, options.alpha, tuned.rows, options.keep_scores)
    fitted = load_sets(fit.threshold, task)
    threshold = finish_sets(tuned, fit, fitted, review_sets(fit, fitted, run), options, run)
    return threshold.changed(probability_steps=_probability_steps(fit))


def _score_with_probability(task: SetTask, options: CalibrateOptions, rows: ClassRows) -> Scored:
    rows = rows.with_labels()
    scored = score_sets(task, options, rows)
    scored.extras["probability"] = positive_probability(task.recipe, rows)
    return scored


def _probability_steps(fit: Fit) -> list[ProbabilitySteps]:
    scored, cells = fit.scored, fit.cells
    if scored.unknown_labels:
        raise DataError(
            f"{scored.name}: venn-abers is for two classes, and the label {listed(scored.unknown_labels)} is neither "
            f"of {listed(fit.threshold.classes or ())}. Correct it, or check --label"
        )
    positive = scored.extras["label"] == positive_place(fit.threshold)
    stored = []
    for group, rows in enumerate(rows_of_cells(fit.row_cells // cells.width, len(cells.groups))):
        scores = scored.extras["probability"][rows]
        cuts, low, high = (values.tolist() for values in fit_steps(scores, positive[rows]))
        naming = cells.naming(group * cells.width)["group"]
        stored.append(ProbabilitySteps(group=naming, n=len(scores), cuts=cuts, low=low, high=high))
    return stored
