"""CV+, as the table of kinds lists it."""

from conformal_cli.io.scan import Run
from conformal_cli.kinds.folds.finding import check_folds, find_folds, locate_folds
from conformal_cli.kinds.folds.fitted import FoldPredictor
from conformal_cli.kinds.folds.options import fold_options
from conformal_cli.kinds.folds.outputs import FoldOutputs
from conformal_cli.kinds.folds.promise import folds_guarantee, folds_summary
from conformal_cli.kinds.folds.reader import FoldReader
from conformal_cli.kinds.folds.spec import Folds
from conformal_cli.kinds.folds.task import FOLD_METHODS, TASK_NAME
from conformal_cli.kinds.intervals.kind import INTERVALS
from conformal_cli.kinds.intervals.promise import UNBOUNDED
from conformal_cli.kinds.intervals.task import IntervalTask
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import written_intervals
from conformal_cli.kinds.plan import Plan
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.folds.calibrating import calibrate_folds

    return calibrate_folds(plan, options, run)


FOLDS = Kind(
    name=TASK_NAME,
    title="The method for cross-validation",
    methods=FOLD_METHODS,
    options=fold_options,
    task=IntervalTask,
    spec=Folds,
    find=find_folds,
    locate=locate_folds,
    check_file=check_folds,
    reader=FoldReader.of,
    outputs=FoldOutputs,
    calibrate=_calibrate,
    guarantee=folds_guarantee,
    unseen_effect=lambda threshold: UNBOUNDED,
    summary=folds_summary,
    written=written_intervals,
    measure=INTERVALS.measure,
    load=FoldPredictor,
)
