"""`--max-auto-error`: the top probability from which rows can pass unseen, and the test of that promise."""

from typing import TYPE_CHECKING, Any

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.certify import Trials, rows_to_certify
from conformal_cli.core.membership import Sets
from conformal_cli.core.ranks import rows_of_cells
from conformal_cli.core.rows import Rows
from conformal_cli.core.ties import below_ties, to_float32
from conformal_cli.errors import DataError, abridged, quoted
from conformal_cli.kinds.fitted import Predictor, SplitPredictor, highest_covered, scores_covered
from conformal_cli.kinds.sets.task import GivesSets
from conformal_cli.layout import ClassScores, converted
from conformal_cli.schema.calibration import AutoLane, Calibration

if TYPE_CHECKING:
    from conformal_cli.kinds.steps.fitting import Fit

_DEFAULT_DELTA = 0.05
# Under --per-class, the cuts that are tried aim to pass these shares of each class.
_SHARES = np.linspace(0.005, 1, 200)


def learn_auto_lane(fit: "Fit", fitted: SplitPredictor[GivesSets], tuning: Any, error: float) -> AutoLane:
    """The tuning rows propose cuts, and the calibration rows test them."""
    threshold = fit.threshold
    extras = fit.scored.extras
    delta = threshold.delta or _DEFAULT_DELTA
    if threshold.per_class:
        cuts, passed = _cuts_by_class(fit, fitted, tuning, error, delta)
    else:
        proposed = to_float32(tuning.output) if tuning.count else np.ones(1, np.float32)
        trials = Trials.of(proposed, extras["output"], extras["wrong"], None, fit.scored.count)
        cuts = trials.cuts[[_certified(trials, error, delta, fit.scored.name)]]
        passed = extras["output"] >= cuts[0]
    as_written = [float(str(cut)) for cut in cuts]
    lane = AutoLane(
        max_error=error,
        delta=delta,
        cut=min(as_written),
        class_cuts=as_written if threshold.per_class else [],
        n=fit.scored.count,
        passed=int(passed.sum()),
    )
    if not threshold.classes:
        return lane
    return lane.changed(
        passed_by_class=_rows_by_class(extras["label"][passed], threshold).tolist(),
        wrong_by_class=_rows_by_class(extras["label"][passed & extras["wrong"]], threshold).tolist(),
    )


def covered_rows(fit: "Fit", fitted: SplitPredictor[GivesSets], surely: bool = False) -> Array:
    """The calibration rows that the loosest level covers. `surely` leaves out those whose tie a random draw decides."""
    table = highest_covered(fitted.task.form.with_slack(fitted.tables[fitted.alphas[0]][None]))
    if surely and fit.threshold.breaks_ties:
        table = below_ties(table, fitted.task.slack_unit)
    limits = table[0] if fitted.cells.known == 1 and fitted.cells.owners is None else table[fit.row_cells]
    return scores_covered(fit.scored.scores[None], limits)


def _rows_by_class(labels: Array, threshold: Calibration) -> Array:
    return np.bincount(labels[labels >= 0], minlength=len(threshold.classes or ()))


def _certified(trials: Trials, error: float, delta: float, name: str, within: str = "") -> int:
    if (best := trials.certify(error, delta)) is not None:
        return best
    level = trials.best_level(error, delta)
    advice = f"The lowest that can be is --max-auto-error {level:g}" if level else "None can be: add rows"
    if within:
        advice += ", or leave out --per-class for a bound over all rows"
    raise DataError(
        f"{name}: no cut can be certified to hold the error to {error:g}{within} at delta {delta:g}. {advice}"
    )


def _cuts_by_class(
    fit: "Fit", fitted: SplitPredictor[GivesSets], tuning: Any, error: float, delta: float
) -> tuple[Array, Array]:
    """Each class's cut, and the calibration rows that count as passed.

    One cut would not do: a rare class is seldom given the probability at which the common one can be trusted.
    """
    threshold = fit.threshold
    extras = fit.scored.extras
    _refuse_small_classes(fit, rows_to_certify(error, delta))
    tuning_top = to_float32(tuning.output)
    proposed = _proposed_cuts(tuning_top, tuning.top_class, _rows_by_class(tuning.label, threshold))
    tuning_steps = _first_steps(proposed, tuning_top, tuning.top_class)
    foretold = _passed_by_step(tuning_steps, tuning.label, len(proposed)).min(axis=0)

    steps = _first_steps(proposed, extras["output"], extras["top_class"])
    # A decision outside its set goes to review. Only the right ones are taken out here, which errs on the safe side.
    steps[~extras["wrong"] & ~covered_rows(fit, fitted, surely=True)] = len(_SHARES)
    trials = Trials(
        cuts=_SHARES,
        kept=_passed_by_step(steps, extras["label"], len(proposed)),
        loss=_passed_by_step(steps[extras["wrong"]], extras["label"][extras["wrong"]], len(proposed)),
        expected=foretold * fit.scored.count / max(tuning.count, 1),
        whole=True,
    )
    best = _certified(trials, error, delta, fit.scored.name, " within each class, as --per-class asks,")
    return proposed[:, best], steps <= best


def _refuse_small_classes(fit: "Fit", needed: int) -> None:
    threshold = fit.threshold
    counts = zip(threshold.classes or (), _rows_by_class(fit.scored.extras["label"], threshold), strict=True)
    if small := [f"{quoted(name)} has {rows:,}" for name, rows in counts if rows < needed]:
        raise DataError(
            f"{fit.scored.name}: to bound the automatic error within each class, each needs {needed:,} rows beside "
            f"those for tuning, but {abridged(small, 5)}. Add rows, or leave out --per-class for a bound over all rows"
        )


def _proposed_cuts(top: Array, decisions: Array, class_sizes: Array) -> Array:
    """Of shape (classes, steps), from strict to loose."""
    cuts = np.zeros((len(class_sizes), len(_SHARES)), np.float32)
    for place, rows in enumerate(rows_of_cells(decisions, len(class_sizes))):
        falling = np.sort(top[rows])[::-1]
        if len(falling):
            cuts[place] = falling.take((_SHARES * class_sizes[place]).astype(int), mode="clip")
    return cuts


def _first_steps(cuts: Array, top: Array, decisions: Array) -> Array:
    """For each row, the first step whose cut it reaches, or the number of steps if there is none."""
    steps = np.empty(len(top), np.int16)
    for own_cuts, rows in zip(cuts, rows_of_cells(decisions, len(cuts)), strict=True):
        steps[rows] = np.searchsorted(-own_cuts, -top[rows])
    return steps


def _passed_by_step(steps: Array, labels: Array, classes: int) -> Array:
    """How many rows pass at each step: a line for all rows, also those whose label has no column, then each class's."""
    width = len(_SHARES) + 1
    lines = np.maximum(labels.astype(np.intp) + 1, 0)
    entering = np.bincount(lines * width + steps, minlength=(classes + 1) * width).reshape(-1, width)
    entering[0] = entering.sum(axis=0)
    return entering.cumsum(axis=1)[:, :-1]


class Router:
    def __init__(self, fitted: Predictor) -> None:
        threshold = fitted.threshold
        self._learned = lane = threshold.auto_lane
        self._per_class = threshold.per_class
        # In float32, as they were certified.
        self.cuts = np.empty(0, np.float32)
        if lane is not None:
            self.cuts = np.array(lane.class_cuts or [lane.cut] * len(threshold.classes or [None]), np.float32)
        # By first cell. Adapting gives new groups cells, but no calibration rows. The last stands for all others.
        cells = fitted.cells
        self._pools = cells.covers_unseen
        self._calibrated = np.zeros(cells.known + 1, bool)
        # A row with no threshold gets its whole list, which may be of one candidate.
        self._has_lists = converted(threshold.columns, ClassScores).has_lists
        if lane is not None or self._has_lists:
            for entry in threshold.thresholds:
                has_rows = entry.n > 0 if lane is not None else entry.threshold < np.inf
                self._calibrated[cells.index(entry) // cells.width * cells.width] |= has_rows

    def routes(self, rows: Any, *levels: Sets) -> tuple[Array, Array]:
        """Which rows pass unseen, and each row's decision or -1. `levels` has the sets, from the smallest up.

        They are the sets before --non-empty fills them.
        """
        if self._learned is None:
            auto = levels[-1].sizes == 1
            return auto & self.in_calibrated_group(rows) if self._has_lists else auto, levels[-1].sole_members()
        decisions = rows.top_class.astype(np.int32)
        confident = to_float32(rows.output) >= self.cuts.take(decisions, mode="clip")
        if self._per_class:
            decisions[~levels[0].hold(decisions)] = -1
        return confident & self.in_calibrated_group(rows) & (decisions >= 0), decisions

    def in_calibrated_group(self, rows: Rows) -> Array | bool:
        if rows.first_cells is None or self._pools:
            return True
        return self._calibrated.take(rows.first_cells, mode="clip")
