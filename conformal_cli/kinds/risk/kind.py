"""Risk control, as the table of kinds lists it."""

from typing import TYPE_CHECKING

from conformal_cli.io.scan import Run
from conformal_cli.kinds.finding import check_class_scores
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.method import TIES, TUNING
from conformal_cli.kinds.plan import Plan
from conformal_cli.kinds.risk.finding import find_risk, locate_items, locate_marks
from conformal_cli.kinds.risk.measure import RiskMeasure, written_items
from conformal_cli.kinds.risk.methods import RISK_METHODS
from conformal_cli.kinds.risk.options import risk_options
from conformal_cli.kinds.risk.outputs import RiskOutputs
from conformal_cli.kinds.risk.promise import risk_guarantee, risk_summary, risk_unseen_effect
from conformal_cli.kinds.risk.reader import ItemReader
from conformal_cli.kinds.risk.spec import Items
from conformal_cli.kinds.risk.task import RiskTask
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration

if TYPE_CHECKING:
    from conformal_cli.kinds.sql.form import Sql


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.risk.calibrating import calibrate_risk

    return calibrate_risk(plan, options, run)


def _sql() -> "Sql":
    from conformal_cli.kinds.risk.sql import RISK_SQL

    return RISK_SQL


RISK = Kind(
    name="risk",
    title="Methods that control risk (--label may be a pattern of 0/1 columns: 'y_*')",
    methods=RISK_METHODS,
    options=risk_options,
    task=RiskTask,
    spec=Items,
    find=find_risk,
    locate=locate_items,
    locate_labels=locate_marks,
    check_file=check_class_scores,
    reader=ItemReader.of,
    outputs=RiskOutputs,
    sql=_sql,
    calibrate=_calibrate,
    guarantee=risk_guarantee,
    unseen_effect=risk_unseen_effect,
    summary=risk_summary,
    written=written_items,
    measure=RiskMeasure,
    params=(TUNING, TIES),
)
