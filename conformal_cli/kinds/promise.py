"""The sentences from which each kind builds its guarantee and its summary."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from conformal_cli.core.calibrators import rank_for_plausible_share
from conformal_cli.core.evidence import coverage_range, rows_for_steady_coverage
from conformal_cli.core.ranks import exact
from conformal_cli.kinds.level_columns import percent
from conformal_cli.schema.calibration import Calibration, Recipe

EACH_GROUP = "group or row"
WHOLE_LIST = "their whole list, for which nothing is promised"
_UNSEEN = "that the model never trained on"
_LABELS_ARRIVE = (
    "This assumes only that labels keep arriving, for all rows or a random sample of them, and that few are beyond "
    "the widest result, as a new class is; it says nothing of any one row or day."
)


class Description(NamedTuple):
    """What summaries and warnings say of a threshold, beside its guarantee."""

    # What the rows of a group that calibration never saw are given.
    unseen_effect: str
    # What calibration counts. None where coverage follows no known distribution.
    units: str | None
    # What is promised only on average, where there are no cells: "not for each ...".
    averaged_over: str = EACH_GROUP
    notes: Sequence[str] = ()
    # The features that widen the result.
    widening: Sequence[dict[str, Any]] = ()
    procedure: str = "Split conformal prediction"


def usual_guarantee(
    threshold: Calibration, adapting: bool, claim: str, averaged_over: str, *further: str | None
) -> str:
    """The claim, for whom and how surely it holds, any `further` sentences, and its assumption."""
    promise = f"{claim}, {population(threshold, averaged_over)}, {_chance(threshold, adapting)}."
    return " ".join(filter(None, [promise, *further, _LABELS_ARRIVE if adapting else _assumption(threshold)]))


def promised_levels(threshold: Calibration) -> str:
    return " and ".join(f"{percent(alpha)}%" for alpha in threshold.alphas)


def promised_share(threshold: Calibration, adapting: bool) -> str:
    return f"{'about' if adapting else 'at least'} {promised_levels(threshold)}"


def units_of(recipe: Recipe, rows: str = "rows") -> str:
    """What calibration counts."""
    return rows if recipe.columns.example is None else "examples"


def population(threshold: Calibration, averaged_over: str) -> str:
    """Where there are no cells, nothing is promised for each of `averaged_over`."""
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
        return f"overall, not for each {averaged_over}"
    within = f"within each {' and '.join(cells)}"
    if threshold.pool_rare:
        return f"{within} that has a threshold of its own, and within all the others together"
    return f"{within}, not for each class" if threshold.clusters else within


def each_example_counts_once(threshold: Calibration) -> str | None:
    if threshold.columns.example is None:
        return None
    return f"Each {threshold.columns.example} counts once: the share is that of a random row of a new one."


def counts_as_miss(what: str, threshold: Calibration, units: str) -> str:
    claim = f"{what} counts as a miss"
    if threshold.columns.by:
        claim += f", so nothing is promised for a group with too few calibration {units}"
    return f"{claim}."


def assumption_on_lists(threshold: Calibration) -> str | None:
    """Where even lists that always held the truth in calibration do not show that they will hold it often enough."""
    cells = {(entry.n, entry.alpha) for entry in threshold.thresholds if math.isfinite(entry.threshold)}
    delta = threshold.delta and threshold.delta * len(threshold.alphas) / len(threshold.thresholds)
    if all(rank_for_plausible_share(n, 0, exact(alpha), delta) <= n for n, alpha in cells):
        return None
    return "So small a calibration cannot show how rare that is, so this assumes that it never happens."


def discovery_guarantee(rate: float | None) -> str:
    """What flags made with --fdr promise in place of the threshold's own guarantee."""
    most = "the share given to --fdr" if rate is None else f"{rate * 100:g}%"
    return (
        f"At most {most} of the flags are false, over the whole input, on average over inputs and calibration sets. "
        "This assumes that new normal rows are independent and distributed like calibration rows that the model never "
        "trained on."
    )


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
        units = units_of(threshold)
        needs_independence = threshold.delta is not None or threshold.auto_lane is not None
        alike = "independent and distributed like" if needs_independence else "exchangeable with"
        sentence = f"This assumes that new {units} are {alike} calibration {units} {_UNSEEN}."
    if threshold.half_life:
        sentence += " Under drift, recent rows count more and the promise is approximate."
    if threshold.provenance.repeated_ids:
        sentence += " Some calibration rows share an id; if such rows are related, the promise is approximate."
    return sentence


def summary_of(threshold: Calibration, description: Description) -> list[str]:
    spread = [] if description.units is None else _spread_of_coverage(threshold, description.units)
    return [*spread, *description.notes]


def _spread_of_coverage(threshold: Calibration, units: str) -> list[str]:
    """How far coverage may wander with so many rows."""
    alpha = threshold.alphas[0]
    ranked = [entry for entry in threshold.thresholds if entry.alpha == alpha and 0 < (entry.rank or 0) <= entry.n]
    ranked = [entry for entry in ranked if entry.class_ not in threshold.class_alphas]
    if not ranked or threshold.adapted:
        return []
    cell = min(ranked, key=lambda entry: entry.n)
    sides = len({entry.side for entry in threshold.thresholds})
    # The misses of two sides add up.
    low, high = coverage_range(cell.n, cell.n + 1 - sides * (cell.n + 1 - (cell.rank or 0)))
    where = " in the smallest cell" if len(ranked) > sides else ""
    size = f"{cell.n:,} {units}{where}"
    sentence = f"With {size}, 9 in 10 calibrations cover between {low:.1%} and {high:.1%}."
    if threshold.delta is None and cell.n < (enough := rows_for_steady_coverage(exact(alpha))):
        sentence += f" {enough:,} would hold that within a point of {percent(alpha)}%."
    return [sentence]
