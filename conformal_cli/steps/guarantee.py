"""The sentence that says what a threshold promises, to whom, and under which assumption."""

from conformal_cli.tables.predictions import percent
from conformal_cli.threshold import Threshold

_UNSEEN = "that the model never trained on"


def _claim(threshold: Threshold) -> str:
    levels = " and ".join(f"{percent(alpha)}%" for alpha in threshold.alphas)
    unit = "row" if threshold.columns.example is None else "example"
    if threshold.task == "outlier":
        return f"At least {levels} of new normal rows are not flagged"
    if threshold.method == "claims":
        return f"Every kept claim is true in at least {levels} of new answers"
    if threshold.task == "risk" and threshold.columns.example is None and threshold.columns.positive is not None:
        what = (
            "new positive rows are kept" if threshold.method == "recall" else "the new rows that are kept are positive"
        )
        return f"At least {levels} of {what}"
    if threshold.task == "risk":
        among = "that have a positive" if threshold.method == "recall" else "that keep anything"
        return f"Mean {threshold.method} is at least {levels} over new {unit}s {among}"
    subject = {
        "classification": "The set holds the true class",
        "regression": "The interval holds the true value",
        "scores": "The set or interval holds the truth",
    }[threshold.task]
    if threshold.side is not None:
        subject = (
            f"The true value is {'at most the upper' if threshold.side == 'upper' else 'at least the lower'} bound"
        )
    return f"{subject} for {'about' if threshold.adapted else 'at least'} {levels} of new rows"


def covered_population(threshold: Threshold) -> str:
    cells = ["class"] if threshold.per_class else ["cluster of classes"] if threshold.clusters else []
    if by := threshold.columns.by:
        names = " and ".join(f"{name} (in bins)" if name in threshold.bins else name for name in by)
        cells.append(f"group of {names}")
    if cells:
        return f"within each {' and '.join(cells)}" + (", not for each class" if threshold.clusters else "")
    return "overall, not for each " + ("class or row" if threshold.task == "classification" else "group or row")


def assumption(threshold: Threshold) -> str:
    units = "rows" if threshold.columns.example is None else "examples"
    if threshold.adapted:
        return "This assumes only that labels keep arriving; it says nothing of any one row or day."
    if threshold.columns.weight is not None:
        return (
            f"This assumes that {threshold.columns.weight} is the true ratio of new to calibration density, that the "
            f"label depends on the inputs as before, and calibration rows {_UNSEEN}."
        )
    lane_or_delta = threshold.delta is not None or threshold.auto_lane is not None
    alike = "independent and distributed like" if lane_or_delta else "exchangeable with"
    drift = " Under drift, recent rows count more and the promise is approximate." if threshold.half_life else ""
    return f"This assumes that new {units} are {alike} calibration {units} {_UNSEEN}.{drift}"


def guarantee(threshold: Threshold) -> str:
    if threshold.adapted:
        chance = "in the long run"
    elif threshold.delta is not None:
        chance = f"with probability {percent(threshold.delta)}% over the calibration set"
    else:
        chance = "on average over calibration sets"
    sentences = [f"{_claim(threshold)}, {covered_population(threshold)}, {chance}."]
    if (lane := threshold.auto_lane) is not None:
        promise = f"at most {lane.max_error * 100:g}% of the rows routed auto have a wrong decision"
        unchanged = ", as long as the data does not drift" if threshold.adapted else ""
        sentences.append(f"With probability {percent(lane.delta)}%, {promise}{unchanged}.")
    return " ".join([*sentences, assumption(threshold)])
