"""Calibrating sets: learn a temperature or clusters, score the true classes, take ranks, and certify routing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conformal_cli.columns.ids import count_repeats
from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.draws import Purpose
from conformal_cli.core.evidence import divergence
from conformal_cli.core.membership import Sets
from conformal_cli.core.ranks import exact, rows_needed
from conformal_cli.core.rows import ClassRows, Rows
from conformal_cli.errors import abridged, quoted
from conformal_cli.io.scan import Run
from conformal_cli.kinds.kind import Candidate, Plan, Sample
from conformal_cli.kinds.predictor import SplitPredictor
from conformal_cli.kinds.promise import units_of
from conformal_cli.kinds.sets.methods import (
    SET_METHODS,
    SetMethod,
    cluster_classes,
    fit_temperature,
    for_pooled_classes,
)
from conformal_cli.kinds.sets.scoring import (
    CLUSTERS,
    TEMPERATURE,
    GivesSets,
    SetForm,
    SetScoring,
    covered_rows,
    learn_auto_lane,
    load_sets,
    never_covered,
)
from conformal_cli.kinds.steps.fitting import Fit, OutOfReach, by_rank, finish, require_enough_rows, split_conformal
from conformal_cli.kinds.steps.scoring import Scored, scan_scores, score_rows, with_scores
from conformal_cli.kinds.steps.tuning import Tuned, tune, tuning_share
from conformal_cli.kinds.table import method_of
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration, Recipe

_MOST_UNSCORED_LABELS = 1000
_MANY_TIES = 0.01
_FAR_BELOW = 0.1
_SLAB = 2**18


def calibrate_sets(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    tuned = tune(plan, SetComparison(options), options, run)
    scored = score_rows(tuned, partial(score_sets, set_scoring(tuned.recipe), options), options, run)
    if ids_should_break_ties(scored):
        tuned = tuned.with_recipe(tuned.recipe.changed(draws="id"))
        scored = score_again(tuned, partial(score_sets, set_scoring(tuned.recipe), options), scored, run)
    scoring = set_scoring(tuned.recipe)
    fit = fit_sets(scoring, scored, options.alpha, tuned.rows, options.keep_scores).with_windows()
    fitted = load_sets(fit.threshold, scoring)
    covered = review_sets(fit, fitted, run)
    return finish_sets(tuned, fit, fitted, covered, options, run)


def set_scoring(recipe: Recipe) -> SetScoring:
    return SetScoring(recipe, method_of(recipe))


# Learning, and trying the methods


class SetComparison:
    cost_name = "mean set size"
    cost_figure = "mean_set_size"
    not_tried: str | None = None

    def __init__(self, options: CalibrateOptions) -> None:
        self._options = options

    def candidates(self, recipe: Recipe, sample: Sample[ClassRows]) -> list[Candidate]:
        return set_candidates(recipe, SET_METHODS)

    def tuning_share(self, recipe: Recipe) -> float:
        asked = self._options.clustered or self._options.max_auto_error is not None
        learns = method_of(recipe).learn is not None or recipe.params.get(TEMPERATURE.name) == "fit"
        return tuning_share(recipe, asked or learns)

    def learn(self, recipe: Recipe, tuning: ClassRows) -> Recipe:
        """With no tuning rows, each learned thing takes its neutral value."""
        if (learn := method_of(recipe).learn) is not None:
            recipe = recipe.with_learned(learn(tuning))
        if recipe.params.get(TEMPERATURE.name) == "fit":
            temperature = 1.0
            if (tuning.label >= 0).any():
                temperature = fit_temperature(tuning.probs, tuning.label, recipe.columns.logits)
            recipe = recipe.changed(params=recipe.params | {TEMPERATURE.name: temperature})
        if not self._options.clustered:
            return recipe
        scores = set_scoring(recipe).scores(tuning, Purpose.CALIBRATION)[None]
        wanted = int(recipe.params[CLUSTERS.name]) if CLUSTERS.name in recipe.params else None
        fewest_rows = rows_needed(exact(max(self._options.alpha)))
        clusters = cluster_classes(scores, tuning.label, len(recipe.classes or ()), fewest_rows, wanted)
        return recipe.changed(clusters=clusters.tolist())

    def fit(
        self, recipe: Recipe, rows: ClassRows, alphas: Sequence[float], tuning: ClassRows
    ) -> SplitPredictor[SetScoring]:
        scoring = set_scoring(recipe)
        scored = scored_classes(recipe, rows, scoring.scores(rows, Purpose.CALIBRATION))
        return load_sets(fit_sets(scoring, scored, alphas, tuning).threshold, scoring)

    def costs(self, recipe: Recipe, region: Sets, rows: ClassRows, alpha: float) -> Array:
        return region.sizes

    def figures(self, recipe: Recipe, region: Sets, rows: ClassRows, alpha: float) -> dict[str, Array]:
        return figures_of_sets(region, rows.label)


def set_candidates(recipe: Recipe, offered: Mapping[str, SetMethod]) -> list[Candidate]:
    names = map(for_pooled_classes, offered) if recipe.per_class and recipe.pool_rare else offered
    methods = [offered[name] for name in dict.fromkeys(names) if not offered[name].ordered]
    candidates = [Candidate.of(recipe, method, {}) for method in methods]
    candidates += [Candidate.of(recipe, method, params) for method in methods for params in method.variants]
    if TEMPERATURE.name not in recipe.params and not recipe.columns.partial:
        candidates.append(Candidate.of(recipe, methods[0], {TEMPERATURE.name: "fit"}))
    return candidates


def figures_of_sets(sets: Sets, truth: Array) -> dict[str, Array]:
    return {"coverage": sets.hold(truth), "mean_set_size": sets.sizes, "singleton_rate": sets.sizes == 1}


# Scoring


def score_sets(scoring: SetScoring, options: CalibrateOptions, rows: ClassRows) -> Scored:
    rows = rows.with_labels()
    scored = scored_classes(scoring.recipe, rows, scoring.scores(rows, Purpose.CALIBRATION))
    if options.max_auto_error is not None:
        scored.extras.update(decisions(rows.top_class, rows.label))
    return scored


def scored_classes(recipe: Recipe, rows: Rows, scores: Scores) -> Scored:
    """With each row's class, and what its draw follows."""
    scored = with_scores(recipe, rows, scores, rows.output)
    if rows.has_labels and recipe.classes:
        scored.extras["label"] = rows.label.astype(np.int16 if len(recipe.classes) < 2**15 else np.int32)
    if recipe.randomised and rows.draw_keys is not None:
        scored.extras["draw_keys"] = rows.draw_keys
    return scored


def decisions(top_class: Array, truth: Array) -> dict[str, Array]:
    """What routing needs of each row. A `truth` is negative where no set can hold it."""
    return {"top_class": top_class.astype(np.int32), "wrong": (top_class != truth) | (truth < 0)}


def ids_should_break_ties(scored: Scored) -> bool:
    """ClassRows with equal outputs share a draw, and so over-cover. Where that is common, ids give each row its own."""
    every_row_has_one = sum(map(len, scored.ids)) >= scored.count and not scored.repeated_ids
    if "draw_keys" not in scored.extras or not every_row_has_one:
        return False
    return count_repeats([scored.extras["draw_keys"]]) > _MANY_TIES * scored.count


def score_again(tuned: Tuned, score: Callable[[Any], Scored], earlier: Scored, run: Run) -> Scored:
    """The rows have been checked and counted already."""
    return replace(scan_scores(tuned, score, run.preliminary()), agreement=earlier.agreement)


# Limits


def fit_sets(
    scoring: SetScoring, scored: Scored, alphas: Sequence[float], tuning: Rows | None, keep_scores: bool = False
) -> Fit:
    calibrator = by_rank(scoring.recipe, scored, scoring.sides, keep_scores, scoring.method.slack_unit)
    fit = split_conformal(scoring.recipe, scored, scoring.sides, calibrator, alphas, tuning, scoring.method.multiplies)
    return in_stored_form(scoring.form, fit.with_stored_scores() if keep_scores else fit)


def in_stored_form(form: SetForm, fit: Fit) -> Fit:
    return fit.with_keys(
        thresholds=[entry.changed(**form.shown(entry.threshold)) for entry in fit.threshold.thresholds]
    )


def finish_sets(
    tuned: Tuned, fit: Fit, fitted: SplitPredictor[GivesSets], covered: int, options: CalibrateOptions, run: Run
) -> Calibration:
    threshold = with_covered(finish(tuned, fit, fitted.scoring.watched(fit.scored.scores), run), tuned, covered)
    if options.max_auto_error is not None and tuned.rows is not None:
        threshold = threshold.changed(auto_lane=learn_auto_lane(fit, fitted, tuned.rows, options.max_auto_error))
    unscored = sorted(label for label, _ in fit.scored.unknown_labels.most_common(_MOST_UNSCORED_LABELS))
    return threshold.changed(columns=replace(threshold.columns, unscored_labels=tuple(unscored)))


def with_covered(threshold: Calibration, tuned: Tuned, covered: int) -> Calibration:
    """By this count `report` knows these rows again, if it judges them all by the same limits and draws."""
    same_draws = (not threshold.randomised or threshold.draws == "output") and not threshold.breaks_ties
    if tuned.sample is not None or threshold.columns.weight is not None or not same_draws:
        return threshold
    return threshold.changed(provenance=threshold.provenance.changed(covered=covered))


# Review


def review_sets(fit: Fit, fitted: SplitPredictor[SetScoring], run: Run) -> int:
    """Refuse sets that are of no use, and warn of surprises. Returns how many rows the loosest level covers."""
    threshold, scored = fit.threshold, fit.scored
    _review_unknown_labels(fit, run)
    by_class = threshold.per_class or threshold.clusters
    effect = "Such a class is in every set" if by_class else "Their sets hold every class"
    require_enough_rows(fit, units_of(threshold), effect, run)
    covered = covered_rows(fit, fitted)
    if "label" in scored.extras and not threshold.per_class:
        _warn_of_weak_classes(threshold, scored.extras["label"], covered, run)
    if scored.preview is not None and threshold.columns.score_column is None:
        _warn_of_full_sets(fitted, scored.preview, run)
    return int(covered.sum())


def _review_unknown_labels(fit: Fit, run: Run) -> None:
    if not fit.scored.unknown_labels:
        return
    problem = never_covered(fit.scored.unknown_labels)
    # Users' labels may hold braces.
    described = problem.replace("{", "{{").replace("}", "}}") + ". That is {share} of the rows"
    OutOfReach(described, "Add the columns, or check --label", from_lists=False).review(fit, run)
    run.warn(problem)


def _warn_of_full_sets(fitted: SplitPredictor[SetScoring], preview: Rows, run: Run) -> None:
    for alpha, sets in zip(fitted.alphas, fitted.predict(fitted.cells.placed(preview)), strict=True):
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
