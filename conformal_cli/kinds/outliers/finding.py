"""Finding the anomaly scores, and the labels that mark anomalies."""

from dataclasses import replace

from conformal_cli import names as known
from conformal_cli.columns.find_classes import NEGATIVES
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.negatives import other_labels
from conformal_cli.kinds.finding import (
    Discovery,
    locate_label,
)
from conformal_cli.kinds.level_columns import OUTLIER, P_VALUE, LevelColumns, find_levels
from conformal_cli.kinds.outliers.spec import AnomalyScores
from conformal_cli.layout import Layout, converted
from conformal_cli.options import PROBABILITY_FLAGS, CalibrateOptions, require
from conformal_cli.roles import REGRESSION_ROLES, SCORE
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must
from conformal_cli.values.keys import keys_of

_LABEL_NAMES = known.ANOMALY_LABELS + known.ROLES["label"]


def find_outliers(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery:
    other_flags = [*PROBABILITY_FLAGS, *(role.name for role in REGRESSION_ROLES)]
    require(
        not any(getattr(finder.flags, name) for name in other_flags),
        "--method outlier takes its scores from --score-column, and no other model output",
    )
    require(finder.flags.example is None, "--example has no meaning for outliers. Leave it out")
    label, positive = anomaly_labels(finder)
    require(label is not None or positive is None, "--positive names a label, but there is none. Pass --label COL")
    scores = finder.role(SCORE.name, known.ANOMALY_SCORES + SCORE.common_names)
    if scores is None:
        raise finder.missing(finder.wanted(SCORE.name, "the anomaly scores"))
    layout = converted(shared, AnomalyScores, label=label, positive=positive, score_column=scores)
    if label is not None and positive is not None and positive not in NEGATIVES:
        layout = replace(layout, negatives=other_labels(finder, label, positive, may_lack_positives=True))
    return Discovery("outlier", layout)


def locate_outliers(finder: Finder, threshold: Calibration, layout: AnomalyScores) -> AnomalyScores:
    return replace(layout, score_column=finder.needed(SCORE.name, SCORE.meaning, known.ANOMALY_SCORES))


def locate_anomaly_labels(finder: Finder, threshold: Calibration, calibrated: AnomalyScores) -> AnomalyScores:
    """The scores do not depend on how the labels are spelt, so a later file may mark anomalies otherwise."""
    layout = locate_label(finder, threshold, calibrated, _LABEL_NAMES)
    if any(layout.label in level.columns for level in flag_columns(finder)):
        # The label of calibration was named as the column that predict writes.
        require(
            finder.flags.label is None,
            "the label has the name of a column that predict wrote. Join it under another name with --truth FILE",
        )
        layout = replace(layout, label=None)
    if finder.flags.positive is None:
        return layout
    positive = keys_of([finder.flags.positive])[0]
    return layout if positive == layout.positive else replace(layout, positive=positive, negatives=())


def check_outliers(file: Calibration) -> None:
    must(file.columns.score_column, "the column of anomaly scores is missing")


def flag_columns(finder: Finder) -> list[LevelColumns]:
    # In a raw file, a column named outlier is the label.
    return find_levels(finder, (OUTLIER,)) if finder.lookup(P_VALUE) else []


def anomaly_labels(finder: Finder) -> tuple[str | None, str | None]:
    """The column that marks anomalies, and the value that does if it is not 1 or true."""
    label = finder.role("label", _LABEL_NAMES)
    positive = finder.flags.positive
    return label, keys_of([positive])[0] if positive else None
