"""Sets, as the table of kinds lists them."""

from typing import TYPE_CHECKING, Any

from conformal_cli.columns.finder import Finder
from conformal_cli.io.scan import Run
from conformal_cli.kinds.finding import locate_class_scores
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import written_sets
from conformal_cli.kinds.method import TIES, TUNING
from conformal_cli.kinds.plan import Comparable, Plan
from conformal_cli.kinds.sample import Sample
from conformal_cli.kinds.sets.finding import check_sets, find_sets
from conformal_cli.kinds.sets.methods import SET_METHODS
from conformal_cli.kinds.sets.options import set_options
from conformal_cli.kinds.sets.outputs import SetOutputs
from conformal_cli.kinds.sets.promise import EACH_CLASS, sets_guarantee
from conformal_cli.kinds.sets.reader import ClassReader
from conformal_cli.kinds.sets.task import CLUSTERS, TEMPERATURE, SetTask, load_sets
from conformal_cli.layout import ClassScores
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration

if TYPE_CHECKING:
    from conformal_cli.kinds.sql.form import Sql


if TYPE_CHECKING:
    from conformal_cli.kinds.measure import Measure, Measured


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.sets.calibrating import calibrate_sets

    return calibrate_sets(plan, options, run)


def _comparable(plan: Plan, sample: Sample, options: CalibrateOptions) -> Comparable:
    from conformal_cli.kinds.sets.calibrating import SetComparison

    return SetComparison(options)


def _measure(finder: Finder, measured: "Measured[Any]") -> "Measure[Any]":
    from conformal_cli.kinds.sets.accuracy import AccuracyMeasure
    from conformal_cli.kinds.sets.measure import SetMeasure

    has_sets = measured.written or measured.fitted is not None
    return SetMeasure(finder, measured) if has_sets else AccuracyMeasure(measured)


def _sql() -> "Sql":
    from conformal_cli.kinds.sets.sql import SETS_SQL

    return SETS_SQL


SETS = Kind(
    name="classification",
    title="Methods for sets",
    methods=SET_METHODS,
    options=set_options,
    task=SetTask,
    spec=ClassScores,
    find=find_sets,
    locate=locate_class_scores,
    check_file=check_sets,
    reader=ClassReader.of,
    load=load_sets,
    outputs=SetOutputs,
    sql=_sql,
    calibrate=_calibrate,
    guarantee=sets_guarantee,
    unseen_effect=lambda threshold: "every class",
    averaged_over=EACH_CLASS,
    comparable=_comparable,
    written=written_sets,
    measure=_measure,
    params=(TEMPERATURE, TUNING, CLUSTERS, TIES),
)
