"""Sets, as the table of kinds lists them."""

from conformal_cli.io.scan import Run
from conformal_cli.kinds.finding import check_class_scores, locate_class_scores
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import written_sets
from conformal_cli.kinds.method import TIES, TUNING
from conformal_cli.kinds.plan import Comparable, Plan
from conformal_cli.kinds.sample import Sample
from conformal_cli.kinds.sets.accuracy import RAW_PROBABILITIES
from conformal_cli.kinds.sets.finding import find_sets
from conformal_cli.kinds.sets.measure import SetMeasure
from conformal_cli.kinds.sets.methods import SET_METHODS
from conformal_cli.kinds.sets.options import set_options
from conformal_cli.kinds.sets.outputs import SetOutputs
from conformal_cli.kinds.sets.promise import EACH_CLASS, sets_guarantee
from conformal_cli.kinds.sets.reader import ClassReader
from conformal_cli.kinds.sets.task import CLUSTERS, TEMPERATURE, SetTask
from conformal_cli.layout import ClassScores
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.sets.calibrating import calibrate_sets

    return calibrate_sets(plan, options, run)


def _comparable(plan: Plan, sample: Sample, options: CalibrateOptions) -> Comparable:
    from conformal_cli.kinds.sets.calibrating import SetComparison

    return SetComparison(options)


SETS = Kind(
    name="classification",
    title="Methods for sets",
    methods=SET_METHODS,
    options=set_options,
    task=SetTask,
    spec=ClassScores,
    find=find_sets,
    locate=locate_class_scores,
    check_file=check_class_scores,
    reader=ClassReader.of,
    outputs=SetOutputs,
    calibrate=_calibrate,
    guarantee=sets_guarantee,
    unseen_effect=lambda threshold: "every class",
    averaged_over=EACH_CLASS,
    comparable=_comparable,
    written=written_sets,
    measure=SetMeasure,
    report_kinds=("sets", RAW_PROBABILITIES),
    params=(TEMPERATURE, TUNING, CLUSTERS, TIES),
)
