"""The sentence that says what a threshold promises, to whom, and under which assumption."""

import math

from conformal_cli.errors import counted, listed
from conformal_cli.kinds.level_columns import percent
from conformal_cli.kinds.out_of_reach import counts_as_miss
from conformal_cli.kinds.outliers.promise import discovery_guarantee
from conformal_cli.kinds.table import promise_of
from conformal_cli.options import PredictOptions
from conformal_cli.schema.calibration import Calibration

_UNSEEN = "that the model never trained on"
_LABELS_ARRIVE = (
    "This assumes only that labels keep arriving, for all rows or a random sample of them, and that few are beyond "
    "the widest result, as a new class is; it says nothing of any one row or day."
)


def guarantee(threshold: Calibration, online: bool = False) -> str:
    promise = promise_of(threshold)
    adapting = threshold.adapted or online
    levels = " and ".join(f"{percent(alpha)}%" for alpha in threshold.alphas)
    claim = promise.claim(levels, "about" if adapting else "at least")
    sentences = promise.sentences(levels, covered_population(threshold)) or [
        f"{claim}, {covered_population(threshold)}, {_chance(threshold, adapting)}.",
        _by_example(threshold, promise.task.rows_are_items),
        _unscored_labels(threshold, promise.units),
        promise.further_claim(threshold, adapting),
        _LABELS_ARRIVE if adapting else _assumption(threshold),
    ]
    return " ".join(filter(None, [*sentences, None if adapting else _left_out(threshold), _clipping(threshold)]))


def promise_of_run(threshold: Calibration, options: PredictOptions) -> str:
    """What holds for the rows that `predict` wrote with these options."""
    if options.hardest:
        return "Only the hardest were written, and nothing is promised for rows chosen that way."
    if options.fdr:
        return discovery_guarantee(options.fdr)
    return guarantee(threshold, online=True) if options.online else threshold.guarantee


def covered_population(threshold: Calibration) -> str:
    cells = []
    if threshold.each:
        values = [f"each value of {name}" for name in threshold.columns.by]
        promised = ", ".join(["each class"] * threshold.per_class + values)
        return f"within {promised}, but not within their combinations"
    if threshold.per_class:
        cells.append("class")
    if threshold.clusters:
        cells.append("cluster of classes")
    if by := threshold.columns.by:
        names = " and ".join(f"{name} (in bins)" if name in threshold.bins else name for name in by)
        cells.append(f"group of {names}")
    if not cells:
        return f"overall, not for each {promise_of(threshold).averaged_over}"
    population = f"within each {' and '.join(cells)}"
    if threshold.pool_rare:
        return f"{population} that has a threshold of its own, and within all the others together"
    return f"{population}, not for each class" if threshold.clusters else population


def unseen_groups_warning(threshold: Calibration, rows: int) -> str:
    effect = promise_of(threshold).unseen_effect
    if threshold.auto_lane is not None:
        effect += " and the route review"
    return (
        f"{counted(rows, 'row')} had a group of {listed(threshold.columns.by)} that calibration never saw, and "
        f"got {effect}. Spell the groups as calibration did, or calibrate again with rows from them"
    )


def _by_example(threshold: Calibration, rows_are_items: bool) -> str | None:
    if threshold.columns.example is None or rows_are_items:
        return None
    return f"Each {threshold.columns.example} counts once: the share is that of a random row of a new one."


def _unscored_labels(threshold: Calibration, units: str) -> str | None:
    if not threshold.columns.unscored_labels:
        return None
    if threshold.per_class or threshold.clusters:
        return "Nothing is promised for a label with no probability column."
    return counts_as_miss("A label with no probability column", threshold, units)


def _chance(threshold: Calibration, adapting: bool) -> str:
    if adapting:
        return "in the long run"
    if threshold.delta is None:
        return "on average over calibration sets"
    apart = ", for each level on its own and not for all at once" if len(threshold.alphas) > 1 else ""
    return f"with probability {percent(threshold.delta)}% over the calibration set{apart}"


def _assumption(threshold: Calibration) -> str:
    if threshold.columns.weight is not None:
        sentence = (
            f"This assumes that {threshold.columns.weight} is the true ratio of new to calibration density, that the "
            f"label depends on the inputs as before, and calibration rows {_UNSEEN}."
        )
    else:
        units = "rows" if threshold.columns.example is None else "examples"
        needs_independence = threshold.delta is not None or threshold.auto_lane is not None
        alike = "independent and distributed like" if needs_independence else "exchangeable with"
        sentence = f"This assumes that new {units} are {alike} calibration {units} {_UNSEEN}."
    if threshold.half_life:
        sentence += " Under drift, recent rows count more and the promise is approximate."
    if threshold.provenance.repeated_ids:
        sentence += " Some calibration rows share an id; if such rows are related, the promise is approximate."
    return sentence


def _left_out(threshold: Calibration) -> str | None:
    made = threshold.provenance
    if made.usable_share is None:
        return None
    # Rounded down, so that it is never 100%.
    share = f"{math.floor(made.usable_share * 1000) / 10:g}%"
    kinds = ["labelled"] * bool(made.unlabelled_rows) + ["valid"] * bool(made.rejected_rows)
    return f"It also assumes that the {' and '.join(kinds)} rows, {share} of the input, are a random sample of it."


def _clipping(threshold: Calibration) -> str | None:
    ends = (("below", threshold.min), ("above", threshold.max))
    beyond = " or ".join(f"{side} {end:.15g}" for side, end in ends if end is not None)
    musts = ["be a whole number"] * threshold.whole + [f"never be {beyond}"] * bool(beyond)
    return f"The true value must {', and '.join(musts)}." if musts else None
