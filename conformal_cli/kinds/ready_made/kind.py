"""Ready-made scores with no method. They can be calibrated; a later file decides what they predict."""

from conformal_cli.columns.finder import Finder
from conformal_cli.io.scan import Run
from conformal_cli.kinds.finding import locate_class_scores
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import INTERVAL_LOWER, SET, LevelColumns, calibrated_levels, find_levels
from conformal_cli.kinds.method import Method, by_name
from conformal_cli.kinds.plan import Plan
from conformal_cli.kinds.promise import EACH_GROUP, promised_share, usual_guarantee
from conformal_cli.kinds.ready_made.binding import GIVEN, UNDECIDED_TASK
from conformal_cli.kinds.ready_made.finding import check_ready_made, find_ready_made
from conformal_cli.kinds.ready_made.options import undecided_options
from conformal_cli.kinds.ready_made.task import UndecidedTask
from conformal_cli.kinds.sets.kind import SETS
from conformal_cli.kinds.sets.reader import ClassReader
from conformal_cli.layout import ClassScores
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration


def _written_sets_or_intervals(finder: Finder, threshold: Calibration) -> list[LevelColumns]:
    return calibrated_levels(finder, threshold, find_levels(finder, (SET, INTERVAL_LOWER)))


def _undecided_guarantee(threshold: Calibration, adapting: bool) -> str:
    claim = f"The set or interval holds the truth for {promised_share(threshold, adapting)} of new rows"
    return usual_guarantee(threshold, adapting, claim, EACH_GROUP)


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.ready_made.calibrating import calibrate_ready_made

    return calibrate_ready_made(plan, options, run)


READY_MADE = Kind(
    name=UNDECIDED_TASK,
    title="Ready-made scores",
    methods=by_name(
        Method(
            GIVEN,
            "scores as they are",
            paper="Vovk (2012), Conditional Validity of Inductive Conformal Predictors",
        )
    ),
    options=undecided_options,
    task=UndecidedTask,
    spec=ClassScores,
    find=find_ready_made,
    locate=locate_class_scores,
    check_file=check_ready_made,
    reader=ClassReader.of,
    outputs=SETS.outputs,
    calibrate=_calibrate,
    guarantee=_undecided_guarantee,
    unseen_effect=lambda threshold: "every class",
    written=_written_sets_or_intervals,
    measure=SETS.measure,
)
