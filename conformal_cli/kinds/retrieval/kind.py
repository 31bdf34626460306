"""Retrieval, as the table of kinds lists it."""

from conformal_cli.io.scan import Run
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.plan import Plan
from conformal_cli.kinds.promise import WHOLE_LIST
from conformal_cli.kinds.retrieval.finding import check_hits, find_hits, locate_hits
from conformal_cli.kinds.retrieval.measure import HitMeasure
from conformal_cli.kinds.retrieval.methods import HIT_METHODS
from conformal_cli.kinds.retrieval.options import hit_options
from conformal_cli.kinds.retrieval.outputs import hit_first_pass
from conformal_cli.kinds.retrieval.promise import EACH_EXAMPLE, retrieval_guarantee
from conformal_cli.kinds.retrieval.task import hit_task
from conformal_cli.kinds.risk.finding import locate_marks
from conformal_cli.kinds.risk.measure import written_items
from conformal_cli.kinds.risk.outputs import RiskOutputs
from conformal_cli.kinds.risk.reader import ItemReader
from conformal_cli.kinds.risk.spec import Items
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.retrieval.calibrating import calibrate_retrieval

    return calibrate_retrieval(plan, options, run)


RETRIEVAL = Kind(
    name="retrieval",
    title="A method for retrieval (a long table, with --example)",
    methods=HIT_METHODS,
    options=hit_options,
    task=hit_task,
    highest_usual_alpha=1.0,
    spec=Items,
    find=find_hits,
    locate=locate_hits,
    locate_labels=locate_marks,
    check_file=check_hits,
    reader=ItemReader.of,
    first_pass=hit_first_pass,
    outputs=RiskOutputs,
    calibrate=_calibrate,
    guarantee=retrieval_guarantee,
    unseen_effect=lambda threshold: WHOLE_LIST,
    averaged_over=EACH_EXAMPLE,
    written=written_items,
    measure=HitMeasure,
)
