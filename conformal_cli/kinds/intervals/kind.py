"""Intervals, as the table of kinds lists them."""

from typing import TYPE_CHECKING, Any

from conformal_cli.columns.finder import Finder
from conformal_cli.io.scan import Run
from conformal_cli.kinds.intervals.finding import check_intervals, find_intervals, locate_intervals
from conformal_cli.kinds.intervals.methods import INTERVAL_METHODS
from conformal_cli.kinds.intervals.options import interval_options
from conformal_cli.kinds.intervals.outputs import IntervalOutputs
from conformal_cli.kinds.intervals.promise import UNBOUNDED, intervals_guarantee, intervals_widening
from conformal_cli.kinds.intervals.reader import NumberReader
from conformal_cli.kinds.intervals.task import IntervalTask
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import written_intervals
from conformal_cli.kinds.method import TIES, TUNING
from conformal_cli.kinds.plan import Comparable, Plan
from conformal_cli.kinds.sample import Sample
from conformal_cli.layout import Predictions
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration

if TYPE_CHECKING:
    from conformal_cli.kinds.sql.form import Sql


if TYPE_CHECKING:
    from conformal_cli.kinds.measure import Measure, Measured


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.intervals.calibrating import calibrate_intervals

    return calibrate_intervals(plan, options, run)


def _comparable(plan: Plan, sample: Sample, options: CalibrateOptions) -> Comparable:
    from conformal_cli.kinds.intervals.calibrating import IntervalComparison

    return IntervalComparison(plan.recipe, options)


def _measure(finder: Finder, measured: "Measured[Any]") -> "Measure[Any]":
    from conformal_cli.kinds.intervals.measure import IntervalMeasure

    return IntervalMeasure(finder, measured)


def _sql() -> "Sql":
    from conformal_cli.kinds.intervals.sql import INTERVALS_SQL

    return INTERVALS_SQL


INTERVALS = Kind(
    name="regression",
    title="Methods for intervals",
    methods=INTERVAL_METHODS,
    options=interval_options,
    task=IntervalTask,
    spec=Predictions,
    find=find_intervals,
    locate=locate_intervals,
    check_file=check_intervals,
    reader=NumberReader.of,
    outputs=IntervalOutputs,
    sql=_sql,
    calibrate=_calibrate,
    guarantee=intervals_guarantee,
    unseen_effect=lambda threshold: UNBOUNDED,
    widening=intervals_widening,
    comparable=_comparable,
    written=written_intervals,
    measure=_measure,
    params=(TUNING, TIES),
)
