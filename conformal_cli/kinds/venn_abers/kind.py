"""Venn-Abers, as the table of kinds lists it."""

from conformal_cli.io.scan import Run
from conformal_cli.kinds.finding import locate_class_scores
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import written_sets
from conformal_cli.kinds.plan import Plan
from conformal_cli.kinds.sets.kind import SETS
from conformal_cli.kinds.sets.promise import EACH_CLASS
from conformal_cli.kinds.sets.reader import ClassReader
from conformal_cli.kinds.sets.task import SetTask
from conformal_cli.kinds.venn_abers.finding import check_venn_abers, find_venn_abers
from conformal_cli.kinds.venn_abers.fitted import VennAbersPredictor
from conformal_cli.kinds.venn_abers.options import venn_abers_options
from conformal_cli.kinds.venn_abers.outputs import VennAbersOutputs
from conformal_cli.kinds.venn_abers.promise import venn_abers_guarantee, venn_abers_summary
from conformal_cli.kinds.venn_abers.task import TASK_NAME, VENN_ABERS_METHODS
from conformal_cli.layout import ClassScores
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.venn_abers.calibrating import calibrate_venn_abers

    return calibrate_venn_abers(plan, options, run)


VENN_ABERS = Kind(
    name=TASK_NAME,
    title="The method for binary probabilities",
    methods=VENN_ABERS_METHODS,
    options=venn_abers_options,
    task=SetTask,
    spec=ClassScores,
    find=find_venn_abers,
    locate=locate_class_scores,
    check_file=check_venn_abers,
    reader=ClassReader.of,
    outputs=VennAbersOutputs,
    calibrate=_calibrate,
    guarantee=venn_abers_guarantee,
    unseen_effect=lambda threshold: "every class, and probabilities from 0 to 1",
    averaged_over=EACH_CLASS,
    summary=venn_abers_summary,
    written=written_sets,
    measure=SETS.measure,
    load=VennAbersPredictor,
)
