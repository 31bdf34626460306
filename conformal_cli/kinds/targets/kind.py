"""Several targets, as the table of kinds lists them."""

from dataclasses import replace

from conformal_cli.io.scan import Run
from conformal_cli.kinds.intervals.kind import INTERVALS
from conformal_cli.kinds.plan import Comparable, Plan
from conformal_cli.kinds.sample import Sample
from conformal_cli.kinds.targets.finding import (
    TASK_NAME,
    check_targets,
    find_targets,
    locate_target_labels,
    locate_targets,
)
from conformal_cli.kinds.targets.measure import TargetsMeasure, written_boxes
from conformal_cli.kinds.targets.options import targets_options
from conformal_cli.kinds.targets.outputs import TargetsOutputs
from conformal_cli.kinds.targets.promise import targets_guarantee, targets_widening
from conformal_cli.kinds.targets.reader import TargetsReader
from conformal_cli.kinds.targets.spec import Targets
from conformal_cli.kinds.targets.task import TargetsTask
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.targets.calibrating import calibrate_targets

    return calibrate_targets(plan, options, run)


def _comparable(plan: Plan, sample: Sample, options: CalibrateOptions) -> Comparable:
    from conformal_cli.kinds.targets.calibrating import TargetsComparison

    return TargetsComparison(plan.recipe, options)


# The methods and their parameters are those of one target.
TARGETS = replace(
    INTERVALS,
    name=TASK_NAME,
    title="Methods for several targets, with --label A,B --pred P,Q",
    options=targets_options,
    task=TargetsTask,
    spec=Targets,
    find=find_targets,
    locate=locate_targets,
    locate_labels=locate_target_labels,
    check_file=check_targets,
    reader=TargetsReader.of,
    outputs=TargetsOutputs,
    sql=None,
    calibrate=_calibrate,
    guarantee=targets_guarantee,
    widening=targets_widening,
    comparable=_comparable,
    written=written_boxes,
    measure=TargetsMeasure,
)
