"""The columns that `predict` adds for kept items, and the kind as the table lists it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from conformal_cli.core import Array
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import Rows
from conformal_cli.io.scan import Run
from conformal_cli.kinds.kind import Kind, Plan, check_class_scores
from conformal_cli.kinds.level_columns import KEEP, set_columns, suffixes_for
from conformal_cli.kinds.method import TIES, TUNING
from conformal_cli.kinds.predictor import Column, Job, Predictor
from conformal_cli.kinds.risk.columns import ItemReader, find_risk, locate_items, locate_marks, risk_options
from conformal_cli.kinds.risk.report import RiskMeasure, written_items
from conformal_cli.kinds.risk.scoring import RISK_METHODS, Items, RiskScoring, describe_risk, risk_guarantee
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration
from conformal_cli.values.arrays import texts, to_arrow


class RiskOutputs:
    def __init__(self, predictor: Predictor, job: Job) -> None:
        self._layout = predictor.threshold.columns
        self._suffixes = suffixes_for(predictor.alphas)
        self._classes = texts(predictor.threshold.classes or [])

    def columns(self, rows: Rows, regions: Sequence[Array], tally: Counter[str]) -> Iterator[Column]:
        for suffix, kept in zip(self._suffixes, regions, strict=True):
            if self._layout.example is None:
                yield from set_columns(Sets.of_marks(kept), self._classes, suffix)
            if self._layout.positive is not None:
                yield KEEP + suffix, to_arrow(kept[0])

    def warn(self, tally: Counter[str], run: Run) -> None:
        """Keeping nothing can be within the risk."""


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.risk.calibrating import calibrate_risk

    return calibrate_risk(plan, options, run)


RISK = Kind(
    name="risk",
    title="Methods that control risk (--label may be a pattern of 0/1 columns: 'y_*')",
    methods=RISK_METHODS,
    options=risk_options,
    scoring=RiskScoring,
    spec=Items,
    find=find_risk,
    locate=locate_items,
    locate_labels=locate_marks,
    check_file=check_class_scores,
    reader=ItemReader.of,
    outputs=RiskOutputs,
    calibrate=_calibrate,
    guarantee=risk_guarantee,
    describe=describe_risk,
    written=written_items,
    measure=RiskMeasure,
    params=(TUNING, TIES),
)
