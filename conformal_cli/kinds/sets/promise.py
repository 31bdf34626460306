"""What sets promise, and what a finished calibration of them is checked for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.evidence import divergence
from conformal_cli.core.rows import Rows
from conformal_cli.core.ties import below_ties
from conformal_cli.errors import abridged, counted, listed, quoted
from conformal_cli.io.scan import Run
from conformal_cli.kinds.fitted import Fitted
from conformal_cli.kinds.level_columns import percent
from conformal_cli.kinds.out_of_reach import Reach
from conformal_cli.kinds.promise import Calibrating, Promise
from conformal_cli.kinds.task import Task
from conformal_cli.schema.calibration import Calibration

_FAR_BELOW = 0.1
_SLAB = 2**18


class SetPromise(Promise):
    averaged_over = "class or row"
    unseen_effect = "every class"

    def __init__(self, task: Task[Any, Any]) -> None:
        super().__init__(task)
        by_class = self.recipe.per_class or self.recipe.clusters
        self.starved_effect = "Such a class is in every set" if by_class else "Their sets hold every class"

    def claim(self, levels: str, bound: str) -> str:
        return f"The set holds the true class for {bound} {levels} of new rows"

    def further_claim(self, threshold: Calibration, adapting: bool) -> str | None:
        if (route := threshold.auto_lane) is None:
            return None
        chance = "With probability" if threshold.delta is None or adapting else "Separately, with probability"
        promise = f"at most {route.max_error * 100:g}% of the rows routed auto have a wrong decision"
        claim = f"{chance} {percent(route.delta)}%, {promise}"
        if route.class_cuts:
            claim += ", overall and within each true class"
        if threshold.columns.by:
            claim += ", over all groups together and not within each"
        elif (threshold.per_class or threshold.clusters) and not route.class_cuts:
            claim += ", over all classes together and not within each"
        return claim + (", as long as the data does not drift." if adapting else ".")

    def review(self, calibrating: Calibrating, run: Run) -> int:
        _review_unknown_labels(calibrating, run)
        self.check_enough_rows(calibrating, run)
        covered = covered_rows(calibrating)
        scored = calibrating.scored
        if "label" in scored.notes and not self.recipe.per_class:
            _warn_of_weak_classes(calibrating.fitted.threshold, scored.notes["label"], covered, run)
        if scored.probe is not None and not self.task.ready_made:
            _warn_of_full_sets(calibrating.fitted, scored.probe, run)
        return int(covered.sum())


def never_covered(unknown_labels: Mapping[str, int]) -> str:
    rows = counted(sum(unknown_labels.values()), "row")
    return f"the label {listed(unknown_labels)} has no probability column, so {rows} can never be covered"


def _review_unknown_labels(calibrating: Calibrating, run: Run) -> None:
    if not calibrating.scored.unknown_labels:
        return
    problem = never_covered(calibrating.scored.unknown_labels)
    # Users' labels may hold braces.
    described = problem.replace("{", "{{").replace("}", "}}") + ". That is {share} of the rows"
    Reach(described, "Add the columns, or check --label", from_lists=False).review(calibrating, run)
    run.warn(problem)


def covered_rows(calibrating: Calibrating, surely: bool = False) -> Array:
    """At the loosest level. `surely` leaves out the rows whose tie a random draw decides."""
    fitted = calibrating.fitted
    table = fitted.highest_covered(fitted.alphas[0], None)
    if surely and fitted.threshold.breaks_ties:
        table = below_ties(table, fitted.task.slack_unit)
    limits = table[0] if fitted.cells.known == 1 and fitted.cells.owners is None else table[calibrating.row_cells]
    scores = calibrating.scored.scores[None]
    return (scores <= limits) & (scores < np.inf)


def _warn_of_full_sets(fitted: Fitted, probe: Rows, run: Run) -> None:
    for alpha, sets in zip(fitted.alphas, fitted.predict(fitted.cells.placed(probe)), strict=True):
        if (sets.sizes == len(fitted.threshold.classes or ())).all():
            run.warn(
                f"at alpha {alpha:g} every set holds every class, which says nothing. The model is too weak or "
                "its scores too tied for this level: raise --alpha, or see what `conformal compare` finds"
            )


def _warn_of_weak_classes(threshold: Calibration, labels: Array, covered: Array, run: Run) -> None:
    classes = threshold.classes or []
    target = 1 - threshold.alphas[0]
    # A line for each class after one for unknown labels, of the rows missed and covered.
    counts = np.zeros((len(classes) + 1, 2), np.int64)
    # In parts, since bincount widens all that it is given to eight bytes a row.
    for start in range(0, len(labels), _SLAB):
        part = slice(start, start + _SLAB)
        places = (labels[part].astype(np.intp) + 1) * 2 + covered[part]
        counts += np.bincount(places, minlength=counts.size).reshape(-1, 2)
    rows = counts[1:].sum(axis=1)
    hits = counts[1:, 1]
    coverage = hits / np.maximum(rows, 1)
    # Hoeffding's bound, so that among many classes none is named for bad luck alone.
    surprise = rows * divergence(coverage, target)
    weak = np.flatnonzero((coverage < target - _FAR_BELOW) & (surprise > np.log(100 * len(classes))))
    if not len(weak):
        return
    worst_first = weak[np.argsort(coverage[weak], kind="stable")]
    named = [f"{quoted(classes[place])} ({hits[place]:,} of {rows[place]:,})" for place in worst_first]
    run.warn(
        f"coverage is far below {target * 100:g}% for the class {abridged(named, 5)}. The promise is an average; "
        "--per-class makes it hold for each class, and --pool-rare then keeps the sets small"
    )
