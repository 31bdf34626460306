"""Sets from lists of candidates, as the table of kinds lists them."""

from conformal_cli.io.scan import Run
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import written_sets
from conformal_cli.kinds.lists.finding import NAME, check_lists, find_lists, locate_lists
from conformal_cli.kinds.lists.measure import ListMeasure
from conformal_cli.kinds.lists.options import list_options
from conformal_cli.kinds.lists.outputs import ListOutputs
from conformal_cli.kinds.lists.promise import lists_guarantee
from conformal_cli.kinds.lists.reader import ListReader
from conformal_cli.kinds.lists.spec import Candidates
from conformal_cli.kinds.lists.task import LIST_METHODS, ListTask
from conformal_cli.kinds.method import TIES, TUNING
from conformal_cli.kinds.plan import Comparable, Plan
from conformal_cli.kinds.promise import WHOLE_LIST
from conformal_cli.kinds.sample import Sample
from conformal_cli.kinds.sets.promise import EACH_CLASS
from conformal_cli.kinds.sets.task import load_sets
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.lists.calibrating import calibrate_lists

    return calibrate_lists(plan, options, run)


def _comparable(plan: Plan, sample: Sample, options: CalibrateOptions) -> Comparable:
    from conformal_cli.kinds.lists.calibrating import compare_lists

    return compare_lists(plan, sample, options)


LISTS = Kind(
    name=NAME,
    title="Methods for lists of candidates, with --partial",
    methods=LIST_METHODS,
    options=list_options,
    task=ListTask,
    highest_usual_alpha=1.0,
    spec=Candidates,
    find=find_lists,
    locate=locate_lists,
    check_file=check_lists,
    reader=ListReader.of,
    load=load_sets,
    outputs=ListOutputs,
    calibrate=_calibrate,
    guarantee=lists_guarantee,
    unseen_effect=lambda threshold: WHOLE_LIST,
    averaged_over=EACH_CLASS,
    comparable=_comparable,
    written=written_sets,
    measure=ListMeasure,
    params=(TUNING, TIES),
)
