"""Sets: score the true class, keep every class within the limit, route the row, and say what that promises."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.certify import Trials, rows_to_certify
from conformal_cli.core.conformal import LevelLimits, Levels, Scoring
from conformal_cli.core.draws import Purpose, uniform
from conformal_cli.core.membership import Sets
from conformal_cli.core.ranks import rows_of_cells
from conformal_cli.core.rows import NOT_READ, ClassRows, Rows
from conformal_cli.core.ties import below_ties, subtraction_loss, to_float32, with_tie_slack
from conformal_cli.errors import DataError, abridged, counted, listed, quoted
from conformal_cli.kinds.cells import class_slots
from conformal_cli.kinds.level_columns import percent
from conformal_cli.kinds.method import Param, learned_arrays
from conformal_cli.kinds.predictor import Predictor, SplitPredictor, highest_covered, scores_covered
from conformal_cli.kinds.promise import (
    counts_as_miss,
    each_example_counts_once,
    promised_share,
    units_of,
    usual_guarantee,
)
from conformal_cli.kinds.sets.columns import places_in_order
from conformal_cli.kinds.sets.methods import (
    Grid,
    SetMethod,
    Settings,
    all_scores,
    prediction_sets,
    tempered,
    true_scores,
)
from conformal_cli.layout import ClassScores, converted
from conformal_cli.schema.calibration import AutoLane, Calibration, Entry, Recipe

if TYPE_CHECKING:
    from conformal_cli.kinds.steps.fitting import Fit

TEMPERATURE = Param("temperature", 1.0, least=1e-3, words=("fit",))
CLUSTERS = Param("clusters", 1, least=1)
_DEFAULT_DELTA = 0.05
# Under --per-class, the cuts that are tried aim to pass these shares of each class.
_SHARES = np.linspace(0.005, 1, 200)
EACH_CLASS = "class or row"


class SetScoring:
    sides: tuple[Side | None, ...] = (None,)
    unseen_limit = math.inf
    tracks_logarithm = False
    output_name = "the top probability"

    def __init__(self, recipe: Recipe, method: SetMethod) -> None:
        self.recipe, self.method, self.slack_unit = recipe, method, method.slack_unit
        self.form = SetForm(recipe, method)
        self._settings = Settings(recipe.params, learned_arrays(recipe), places_in_order(recipe))
        self._temperature = recipe.params.get(TEMPERATURE.name, 1)
        self._slots = class_slots(recipe)

    def scores(self, rows: ClassRows, stage: Purpose) -> Scores:
        if (given := rows.given_scores) is not None:
            return {None: given - 1 if self.method.complement else given}
        probs, draws = self.prepared(rows).probs, score_draws(self.recipe, rows, stage)
        return {None: true_scores(self.method, self._settings, probs, draws, rows.label)}

    def prepared(self, rows: ClassRows) -> ClassRows:
        if self._temperature == 1 or rows.probs is NOT_READ:
            return rows
        return replace(rows, probs=tempered(rows.probs, float(self._temperature), self.recipe.columns.logits))

    def regions(self, rows: ClassRows, levels: Levels) -> list[Sets]:
        prepared = self.prepared(rows)
        return [self.region(prepared, limits) for limits in levels.values()]

    def region(self, rows: ClassRows, limits: LevelLimits) -> Sets:
        draws = score_draws(self.recipe, rows, Purpose.PREDICTION)
        grid = Grid(rows.first_cells, self._slots)
        return prediction_sets(self.method, self._settings, rows.probs, draws, grid, limits[None])

    def as_marks(self, region: Sets) -> Array:
        return region.marks(len(self.recipe.classes or ()))

    def every_score(self, rows: ClassRows) -> Array:
        """Of shape (classes, rows)."""
        draws = score_draws(self.recipe, rows, Purpose.PREDICTION)
        return all_scores(self.method, self._settings, self.prepared(rows).probs, draws)

    def watched(self, scores: Scores) -> Array:
        # Ready-made scores are 1 - p whether or not their method was named.
        ready_made = self.recipe.columns.score_column is not None
        return scores[None] + 1 if self.method.complement and ready_made else scores[None]


def score_draws(recipe: Recipe, rows: Rows, stage: Purpose) -> Array | None:
    """A random number for each row, if the score is randomised."""
    if rows.draw_keys is None or not recipe.randomised:
        return None
    if recipe.draws == "output":
        # Equal outputs must get one draw at calibration and at prediction, or a whole tie could fall outside.
        stage = Purpose.OUTPUT
    return uniform(recipe.seed, stage, rows.draw_keys)


class SetForm:
    """A file shows the score 1 - p, which is held as -p so that a tiny probability is not rounded away."""

    def __init__(self, recipe: Recipe, method: SetMethod) -> None:
        self._method, self._ready_made = method, recipe.columns.score_column is not None

    def limit(self, entry: Entry) -> float:
        if not self._method.complement or math.isinf(entry.threshold):
            return entry.threshold
        if entry.probability is not None and (not self._ready_made or entry.tracking):
            return -entry.probability
        return entry.threshold - 1 + subtraction_loss(entry.threshold)

    def shown(self, limit: float) -> dict[str, Any]:
        if not self._method.complement or math.isinf(limit):
            return {"threshold": limit, "probability": None}
        threshold = round(1 + limit, 15) if limit < -1e-6 else 1 + limit
        return {"threshold": threshold, "probability": 0.0 - limit}

    def with_slack(self, values: Array) -> Array:
        return with_tie_slack(values, self._method.slack_unit)

    def as_compared(self, scores: Array) -> Array:
        return -self.with_slack(-scores)


class GivesSets(Scoring[Sets], Protocol):
    """Sets from every class, or from each row's own candidates."""

    form: SetForm

    def watched(self, scores: Scores) -> Array: ...


SetScorer = TypeVar("SetScorer", bound=GivesSets)


def load_sets(threshold: Calibration, scoring: SetScorer) -> SplitPredictor[SetScorer]:
    return SplitPredictor(threshold, scoring, [scoring.form.limit(entry) for entry in threshold.thresholds])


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
    table = highest_covered(fitted.scoring.form.with_slack(fitted.tables[fitted.alphas[0]][None]))
    if surely and fit.threshold.breaks_ties:
        table = below_ties(table, fitted.scoring.slack_unit)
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


def sets_guarantee(threshold: Calibration, adapting: bool) -> str:
    return guarantee_of_sets(threshold, adapting, automatic_error(threshold, adapting))


def guarantee_of_sets(threshold: Calibration, adapting: bool, *further: str | None) -> str:
    claim = f"The set holds the true class for {promised_share(threshold, adapting)} of new rows"
    sentences = [_own_rates(threshold), each_example_counts_once(threshold), _unscored_labels(threshold), *further]
    return usual_guarantee(threshold, adapting, claim, EACH_CLASS, *sentences)


def _own_rates(threshold: Calibration) -> str | None:
    if not threshold.class_alphas:
        return None
    rates = ", ".join(f"{percent(rate)}% for class {name}" for name, rate in threshold.class_alphas.items())
    return f"The exceptions have a share of their own: at least {rates}."


def _unscored_labels(threshold: Calibration) -> str | None:
    if not threshold.columns.unscored_labels:
        return None
    if threshold.per_class or threshold.clusters:
        return "Nothing is promised for a label with no probability column."
    return counts_as_miss("A label with no probability column", threshold, units_of(threshold))


def automatic_error(threshold: Calibration, adapting: bool) -> str | None:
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


def never_covered(unknown_labels: Mapping[str, int]) -> str:
    rows = counted(sum(unknown_labels.values()), "row")
    return f"the label {listed(unknown_labels)} has no probability column, so {rows} can never be covered"
