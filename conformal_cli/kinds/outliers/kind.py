"""Outliers, as the table of kinds lists them."""

from typing import TYPE_CHECKING

from conformal_cli.io.scan import Run
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.method import TUNING
from conformal_cli.kinds.outliers.finding import check_outliers, find_outliers, locate_anomaly_labels, locate_outliers
from conformal_cli.kinds.outliers.measure import OutlierMeasure, written_flags
from conformal_cli.kinds.outliers.options import outlier_options
from conformal_cli.kinds.outliers.outputs import outlier_first_pass, outlier_outputs
from conformal_cli.kinds.outliers.promise import outliers_guarantee, outliers_summary
from conformal_cli.kinds.outliers.reader import ScoreReader
from conformal_cli.kinds.outliers.spec import AnomalyScores
from conformal_cli.kinds.outliers.task import DIRECTION, OUTLIER_METHODS, OutlierTask
from conformal_cli.kinds.plan import Plan
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration

if TYPE_CHECKING:
    from conformal_cli.kinds.sql.form import Sql


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.outliers.calibrating import calibrate_outliers

    return calibrate_outliers(plan, options, run)


def _sql() -> "Sql":
    from conformal_cli.kinds.outliers.sql import OUTLIERS_SQL

    return OUTLIERS_SQL


OUTLIERS = Kind(
    name="outlier",
    title="The method for anomalies",
    methods=OUTLIER_METHODS,
    options=outlier_options,
    task=OutlierTask,
    spec=AnomalyScores,
    find=find_outliers,
    locate=locate_outliers,
    locate_labels=locate_anomaly_labels,
    check_file=check_outliers,
    reader=ScoreReader.of,
    first_pass=outlier_first_pass,
    outputs=outlier_outputs,
    sql=_sql,
    calibrate=_calibrate,
    guarantee=outliers_guarantee,
    unseen_effect=lambda threshold: "nothing kept or flagged",
    summary=outliers_summary,
    written=written_flags,
    measure=OutlierMeasure,
    params=(DIRECTION, TUNING),
)
