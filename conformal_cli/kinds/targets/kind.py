"""Several targets, as the table of kinds lists them."""

from dataclasses import replace

from conformal_cli.kinds.intervals.kind import INTERVALS
from conformal_cli.kinds.targets.columns import TargetsColumns
from conformal_cli.kinds.targets.finding import TASK_NAME
from conformal_cli.kinds.targets.measure import TargetsMeasure, written_boxes
from conformal_cli.kinds.targets.options import targets_options
from conformal_cli.kinds.targets.outputs import TargetsOutputs
from conformal_cli.kinds.targets.promise import TargetsPromise
from conformal_cli.kinds.targets.reader import TargetsReader
from conformal_cli.kinds.targets.task import TargetsTask

# The methods and their parameters are those of one target.
TARGETS = replace(
    INTERVALS,
    name=TASK_NAME,
    title="Methods for several targets, with --label A,B --pred P,Q",
    options=targets_options,
    task=TargetsTask,
    columns=TargetsColumns,
    reader=TargetsReader.of,
    outputs=TargetsOutputs,
    promise=TargetsPromise,
    written=written_boxes,
    measure=TargetsMeasure,
    report_kinds=(),
)
