"""Risk control, as the table of kinds lists it."""

from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.method import TIES, TUNING
from conformal_cli.kinds.risk.columns import RiskColumns
from conformal_cli.kinds.risk.measure import RiskMeasure, written_items
from conformal_cli.kinds.risk.methods import RISK_METHODS
from conformal_cli.kinds.risk.options import risk_options
from conformal_cli.kinds.risk.outputs import RiskOutputs
from conformal_cli.kinds.risk.promise import RiskPromise
from conformal_cli.kinds.risk.reader import ItemReader
from conformal_cli.kinds.risk.task import RiskTask

RISK = Kind(
    name="risk",
    title="Methods that control risk (--label may be a pattern of 0/1 columns: 'y_*')",
    methods=RISK_METHODS,
    options=risk_options,
    task=RiskTask,
    columns=RiskColumns,
    reader=ItemReader.of,
    outputs=RiskOutputs,
    promise=RiskPromise,
    written=written_items,
    measure=RiskMeasure,
    params=(TUNING, TIES),
    report_kinds=("items", "claims"),
)
