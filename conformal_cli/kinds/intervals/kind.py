"""Intervals, as the table of kinds lists them."""

from conformal_cli.kinds.intervals.columns import IntervalColumns
from conformal_cli.kinds.intervals.measure import IntervalMeasure
from conformal_cli.kinds.intervals.methods import INTERVAL_METHODS
from conformal_cli.kinds.intervals.options import interval_options
from conformal_cli.kinds.intervals.outputs import IntervalOutputs
from conformal_cli.kinds.intervals.promise import IntervalPromise
from conformal_cli.kinds.intervals.reader import NumberReader
from conformal_cli.kinds.intervals.task import IntervalTask
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import written_intervals
from conformal_cli.kinds.method import TIES, TUNING

INTERVALS = Kind(
    name="regression",
    title="Methods for intervals",
    methods=INTERVAL_METHODS,
    options=interval_options,
    task=IntervalTask,
    columns=IntervalColumns,
    reader=NumberReader.of,
    outputs=IntervalOutputs,
    promise=IntervalPromise,
    written=written_intervals,
    measure=IntervalMeasure,
    report_kinds=("intervals",),
    params=(TUNING, TIES),
    offers_auto=True,
)
