"""Venn-Abers: the sets of `lac` for two classes, and steps of calibrated probability from the same rows.

A step is the isotonic fit at a new score, after adding it to the calibration rows with label 0 and with label 1. Plot
the positives so far against the rows so far, in order of score. An isotonic fit is the slope of the lower convex hull
of these points, so the fits at all new scores follow from that one hull.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from conformal_cli.columns.find_classes import name_classes
from conformal_cli.columns.find_probs import find_probabilities
from conformal_cli.columns.finder import Finder, choices
from conformal_cli.core import Array
from conformal_cli.core.membership import Sets
from conformal_cli.core.ranks import places_among, rows_of_cells, runs_by_value
from conformal_cli.core.rows import ClassRows
from conformal_cli.core.ties import to_float64
from conformal_cli.errors import DataError, counted, listed
from conformal_cli.io.scan import Run
from conformal_cli.kinds.kind import Discovery, Kind, Plan, check_class_scores, locate_class_scores, some_labels
from conformal_cli.kinds.level_columns import written_sets
from conformal_cli.kinds.method import by_name
from conformal_cli.kinds.options import Accepted, enforce, given_flags, refusing
from conformal_cli.kinds.predictor import Column, Job, cells_of_rows
from conformal_cli.kinds.promise import Description, units_of
from conformal_cli.kinds.sets.calibrating import finish_sets, fit_sets, review_sets, score_sets, set_scoring
from conformal_cli.kinds.sets.columns import ClassReader, set_options
from conformal_cli.kinds.sets.kind import CALIBRATED, SETS, SetOutputs, probability_columns
from conformal_cli.kinds.sets.methods import SET_METHODS
from conformal_cli.kinds.sets.report import positive_place
from conformal_cli.kinds.sets.scoring import EACH_CLASS, SetScoring, automatic_error, guarantee_of_sets, load_sets
from conformal_cli.kinds.steps.fitting import Fit
from conformal_cli.kinds.steps.scoring import Scored, score_rows
from conformal_cli.kinds.steps.tuning import set_aside, tuning_share
from conformal_cli.layout import ClassScores, Layout, converted
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration, Cell, ProbabilitySteps, Recipe
from conformal_cli.schema.strict import must
from conformal_cli.values.arrays import to_arrow
from conformal_cli.values.keys import keys_of

TASK_NAME = "binary_probabilities"
_VENN_ABERS_METHODS = by_name(
    replace(
        SET_METHODS["lac"],
        name="venn-abers",
        summary="the sets of lac, and calibrated probabilities for predict --probabilities",
        paper="Vovk and Petej (2014), Venn-Abers Predictors",
    )
)

# Refused before the file is searched for its columns.
_NOT_WITH_VENN_ABERS = {
    **refusing(
        ("--partial", "--candidates", "--features", "--pred", "--sigma", "--lower", "--upper", "--score-column"),
        "venn-abers takes a binary model's --probs, and has no use for {flag}. For a margin, add --logits",
    ),
    "--example": "--example has no guarantee with venn-abers. Keep one row of each",
}
ENDS = ("low", "high")


def _positive_probability(recipe: Recipe, rows: ClassRows) -> Array:
    return to_float64(rows.probs[positive_place(recipe)])


class Steps(NamedTuple):
    """`low` and `high` have a value before each cut, and one after the last. On a cut, the inner two hold."""

    cuts: Array
    low: Array
    high: Array

    def at(self, scores: Array) -> tuple[Array, Array]:
        before = places_among(self.cuts, scores)
        on_a_cut = np.append(self.cuts, np.inf).take(before) == scores
        return self.low.take(before + on_a_cut), self.high.take(before)


# With no calibration rows, the new one is its own fit.
_NOTHING_KNOWN = Steps(np.empty(0), np.zeros(1), np.ones(1))


def fit_steps(scores: Array, positive: Array) -> Steps:
    distinct, rows = np.unique(scores, return_counts=True)
    positives_up_to = np.searchsorted(np.sort(scores[positive]), distinct, side="right")
    positives = np.diff(positives_up_to, prepend=0)
    high = _with_a_positive(rows, positives)
    # Adding a negative is adding a positive with the order and the labels both turned round.
    low = 1 - _with_a_positive(rows[::-1], (rows - positives)[::-1])[::-1]
    changes = (np.diff(low) > 0) | (np.diff(high) > 0)
    kept = np.append(True, changes)
    return Steps(distinct[changes], low[kept], high[kept])


def _with_a_positive(rows: Array, positives: Array) -> Array:
    """The fit at a new positive before each distinct score, and after the last.

    It moves the points to its left down and left by one. From each moved point, take the least slope to a later corner
    of the hull; the fit is the largest such slope so far.
    """
    x = np.append(0, np.cumsum(rows))
    y = np.append(0, np.cumsum(positives))
    corners = _lower_hull(x, y)
    corner_x, corner_y = x[corners] + 1, y[corners] + 1
    corner_of_point = np.repeat(np.arange(len(corners)), np.diff(corners, prepend=-1))
    slopes = (corner_y[corner_of_point] - y) / (corner_x[corner_of_point] - x)
    falling = np.arange(len(x))
    while len(falling):
        corner_of_point[falling] += 1
        onward = np.minimum(corner_of_point[falling], len(corners) - 1)
        next_slopes = (corner_y[onward] - y[falling]) / (corner_x[onward] - x[falling])
        is_lower = next_slopes < slopes[falling]
        falling = falling[is_lower]
        slopes[falling] = next_slopes[is_lower]
    return np.maximum.accumulate(slopes)


def _lower_hull(x: Array, y: Array) -> Array:
    """The places of its corners. In whole numbers this is exact, and done sooner than SciPy's solvers are imported."""
    corners = np.arange(len(x))
    while True:
        across, up = np.diff(x[corners]), np.diff(y[corners])
        bends_up = up[:-1] * across[1:] < up[1:] * across[:-1]
        if bends_up.all():
            return corners
        corners = corners[np.concatenate([[True], bends_up, [True]])]


def _venn_abers_options(recipe: Recipe) -> Accepted:
    why = (
        "{flag} has no guarantee for the probabilities of venn-abers. Leave it out or, for sets alone, use --method lac"
    )
    return {
        **set_options(recipe),
        **refusing(("--weight", "--half-life", "--clustered", "--pool-rare", "--each"), why),
        "--example": _NOT_WITH_VENN_ABERS["--example"],
        "--probabilities": None,
        "adapt": "the probabilities of venn-abers cannot adapt or take --tolerance. Calibrate again on recent rows",
    }


def _find_venn_abers(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery[ClassScores]:
    enforce(_NOT_WITH_VENN_ABERS, given_flags(finder.flags))
    layout = converted(shared, ClassScores, label=finder.role("label"))
    labels = some_labels(finder, layout.label)
    found = find_probabilities(finder, labels, layout.taken)
    if found is None:
        wanted = finder.wanted_label() | {"a probability": ["--probs COL"]}
        raise finder.missing(wanted, "A model's margin also needs --logits")
    layout, classes = name_classes(finder, layout, found, labels, one_class=True)
    if len(classes) != 2:
        raise finder.error(
            f"venn-abers is for two classes, not {counted(len(classes), 'class')}. To calibrate the probabilities "
            "of more, leave the method out and pass --param temperature=fit"
        )
    if finder.flags.positive is not None and layout.shape != "single":
        by_key = dict(zip(keys_of(classes), classes, strict=True))
        if (positive := by_key.get(keys_of([finder.flags.positive])[0])) is None:
            raise finder.error(f"--positive names neither class. Pass {choices('--positive', classes)}")
        layout = replace(layout, positive=positive)
    if clashes := [name for name in classes if name.casefold() in ENDS]:
        raise finder.error(
            f"the class {listed(clashes)} would share its column with calibrated_low or calibrated_high. Rename it"
        )
    return Discovery(next(iter(_VENN_ABERS_METHODS)), layout, classes)


def _check_venn_abers(file: Calibration) -> None:
    check_class_scores(file)
    must(len(file.classes or ()) == 2 and file.columns.score_column is None, "venn-abers needs two classes")
    must(not (file.adapted or file.pool_rare or file.columns.weight), "a setting does not fit venn-abers")
    calibrated = {frozenset((entry.group or {}).items()) for entry in file.thresholds}
    with_steps = {frozenset((steps.group or {}).items()) for steps in file.probability_steps}
    once_each = with_steps == calibrated and len(with_steps) == len(file.probability_steps)
    must(once_each, "a group's probability steps are missing, or are listed twice")
    for steps in file.probability_steps:
        must(len(steps.low) == len(steps.high) == len(steps.cuts) + 1, "probability steps and cuts do not pair up")
        in_order = all(first < second for first, second in pairwise(steps.cuts))
        in_order = in_order and steps.low == sorted(steps.low) and steps.high == sorted(steps.high)
        must(in_order, "probability steps are out of order")
        # On a cut, the later low goes with the earlier high.
        is_below = all(low < high for low, high in zip(steps.low[1:], steps.high, strict=False))
        must(is_below and steps.low[0] == 0 and steps.high[-1] == 1, "the low probabilities do not fit the high")


def _calibrate_venn_abers(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    tuned = set_aside(plan, run, tuning_share(plan.recipe, options.max_auto_error is not None))
    scoring = set_scoring(tuned.recipe)
    scored = score_rows(tuned, partial(_score_with_probability, scoring, options), options, run)
    fit = fit_sets(scoring, scored, options.alpha, tuned.rows, options.keep_scores)
    fitted = load_sets(fit.threshold, scoring)
    threshold = finish_sets(tuned, fit, fitted, review_sets(fit, fitted, run), options, run)
    return threshold.changed(probability_steps=_probability_steps(fit))


def _score_with_probability(scoring: SetScoring, options: CalibrateOptions, rows: ClassRows) -> Scored:
    rows = rows.with_labels()
    scored = score_sets(scoring, options, rows)
    scored.extras["probability"] = _positive_probability(scoring.recipe, rows)
    return scored


def _probability_steps(fit: Fit) -> list[ProbabilitySteps]:
    scored, cells = fit.scored, fit.cells
    if scored.unknown_labels:
        raise DataError(
            f"{scored.name}: venn-abers is for two classes, and the label {listed(scored.unknown_labels)} is neither "
            f"of {listed(fit.threshold.classes or ())}. Correct it, or check --label"
        )
    positive = scored.extras["label"] == positive_place(fit.threshold)
    stored = []
    for group, rows in enumerate(rows_of_cells(fit.row_cells // cells.width, len(cells.groups))):
        scores = scored.extras["probability"][rows]
        cuts, low, high = (values.tolist() for values in fit_steps(scores, positive[rows]))
        naming = cells.naming(group * cells.width)["group"]
        stored.append(ProbabilitySteps(group=naming, n=len(scores), cuts=cuts, low=low, high=high))
    return stored


def _venn_abers_guarantee(threshold: Calibration, adapting: bool) -> str:
    positive = f"class {(threshold.classes or [])[positive_place(threshold)]}"
    where = " within each group" if threshold.columns.by else ""
    claim = (
        f"Of calibrated_low and calibrated_high, the one that the label picks (high for {positive}) is a "
        f"calibrated probability of {positive}{where}, on average over calibration sets. The pair is no "
        "confidence interval, and the merged probability has no promise of its own."
    )
    return guarantee_of_sets(threshold, adapting, automatic_error(threshold, adapting), claim)


def _describe(threshold: Calibration) -> Description:
    note = "predict --probabilities adds the calibrated probabilities."
    return Description("every class, and probabilities from 0 to 1", units_of(threshold), EACH_CLASS, [note])


class VennAbersPredictor:
    def __init__(self, threshold: Calibration, scoring: SetScoring) -> None:
        self.sets = sets = load_sets(threshold, scoring)
        self.threshold, self.alphas, self.cells, self.scoring = threshold, sets.alphas, sets.cells, scoring
        self.predict, self.region, self.limits = sets.predict, sets.region, sets.limits
        # By the first cell of their group.
        self._steps: dict[int, Steps] = {}
        for stored in threshold.probability_steps:
            steps = Steps(np.array(stored.cuts), np.array(stored.low), np.array(stored.high))
            self._steps[self.cells.index(Cell(group=stored.group))] = steps

    def pair(self, rows: ClassRows) -> tuple[Array, Array]:
        """The low and the high probability of the positive class."""
        scores = _positive_probability(self.threshold, rows)
        low = np.empty(rows.count)
        high = np.empty(rows.count)
        for cell, own in runs_by_value(np.broadcast_to(cells_of_rows(rows), rows.count)):
            low[own], high[own] = self._steps.get(cell, _NOTHING_KNOWN).at(scores[own])
        return low, high

    def calibrated(self, prepared: ClassRows) -> Array:
        return self.merged(*self.pair(prepared))

    def merged(self, low: Array, high: Array) -> Array:
        """One probability for each class, of shape (classes, rows)."""
        positive = high / (1 - low + high)
        return np.stack([1 - positive, positive] if positive_place(self.threshold) else [positive, 1 - positive])


class VennAbersOutputs:
    def __init__(self, predictor: VennAbersPredictor, job: Job) -> None:
        self._predictor, self._options = predictor, job.options
        self._sets = SetOutputs(predictor.sets, job._replace(options=replace(job.options, probabilities=False)))
        self.warn, self.ease = self._sets.warn, self._sets.ease

    def columns(self, rows: ClassRows, regions: Sequence[Sets], tally: Counter[str]) -> Iterator[Column]:
        yield from self._sets.columns(rows, regions, tally)
        if not self._options.probabilities:
            return
        pair = self._predictor.pair(rows)
        yield from probability_columns(self._predictor.threshold, self._predictor.merged(*pair))
        for end, values in zip(ENDS, pair, strict=True):
            yield f"{CALIBRATED}_{end}", to_arrow(values)


VENN_ABERS = Kind(
    name=TASK_NAME,
    title="The method for binary probabilities",
    methods=_VENN_ABERS_METHODS,
    options=_venn_abers_options,
    scoring=SetScoring,
    spec=ClassScores,
    find=_find_venn_abers,
    locate=locate_class_scores,
    check_file=_check_venn_abers,
    reader=ClassReader.of,
    outputs=VennAbersOutputs,
    calibrate=_calibrate_venn_abers,
    guarantee=_venn_abers_guarantee,
    describe=_describe,
    written=written_sets,
    measure=SETS.measure,
    load=VennAbersPredictor,
)
