"""Outliers, as the table of kinds lists them."""

from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.method import TUNING
from conformal_cli.kinds.outliers.columns import OutlierColumns
from conformal_cli.kinds.outliers.measure import OutlierMeasure, written_flags
from conformal_cli.kinds.outliers.options import outlier_options
from conformal_cli.kinds.outliers.outputs import OutlierOutputs
from conformal_cli.kinds.outliers.promise import OutlierPromise
from conformal_cli.kinds.outliers.reader import ScoreReader
from conformal_cli.kinds.outliers.task import DIRECTION, OUTLIER_METHODS, OutlierTask

OUTLIERS = Kind(
    name="outlier",
    title="The method for anomalies",
    methods=OUTLIER_METHODS,
    options=outlier_options,
    task=OutlierTask,
    columns=OutlierColumns,
    reader=ScoreReader.of,
    outputs=OutlierOutputs,
    promise=OutlierPromise,
    written=written_flags,
    measure=OutlierMeasure,
    report_kinds=("outlier",),
    params=(DIRECTION, TUNING),
)
