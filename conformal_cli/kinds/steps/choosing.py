"""Learning from the tuning rows, which under `--method auto` includes the method itself."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.evidence import FEWEST_TRIALS, clear_winner
from conformal_cli.core.rows import Rows
from conformal_cli.io.scan import Run
from conformal_cli.kinds.method import AUTO_METHOD
from conformal_cli.kinds.plan import Comparable, Plan
from conformal_cli.kinds.sample import Sample
from conformal_cli.kinds.steps.tuning import Tuned, affordable, learned_bins, set_aside
from conformal_cli.kinds.table import task_of
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Recipe

_FOLDS = 4
_ENOUGH_TO_JUDGE = 10_000


def tune(plan: Plan, methods: Comparable, options: CalibrateOptions, run: Run) -> Tuned:
    """Set rows aside, and learn from them whatever the recipe leaves open."""
    tuned = set_aside(plan, run, methods.tuning_share(plan.recipe))
    if tuned.sample is None:
        return tuned
    if plan.recipe.method != AUTO_METHOD:
        return tuned.with_recipe(methods.learn(tuned.recipe, tuned.sample.rows))
    sample = affordable(tuned.sample, plan.recipe, options)
    recipe, choice = _choose(methods, learned_bins(plan.recipe, plan.bins, sample.rows), sample, options.alpha)
    return replace(tuned, sample=sample, choice=choice).with_recipe(methods.learn(recipe, sample.rows))


def _choose(methods: Comparable, recipe: Recipe, sample: Sample, alphas: Sequence[float]) -> tuple[Recipe, str]:
    """The best recipe on the tuning rows, and why."""
    rows = sample.rows
    default, *others = methods.candidates(recipe, sample)
    kept = f"kept the default, {default.name}"
    if rows.count < FEWEST_TRIALS:
        return default.recipe, f"{kept}: {rows.count} tuning rows are too few to choose by"
    others = [other for other in others if _has_rows_for_both_sides(methods, other.recipe, sample, min(alphas))]
    candidates = [default, *others]
    folds = _folds(rows) if any(candidate.overfits for candidate in candidates) else [(rows, rows)]
    costs = np.array([_costs_in_folds(methods, candidate.recipe, folds, alphas) for candidate in candidates])
    # Groups too small for a finite threshold here say nothing about the methods.
    costs = costs[:, np.isfinite(costs[0])]
    if costs.shape[1] < FEWEST_TRIALS:
        return default.recipe, f"{kept}: the groups have too few tuning rows to choose by"

    winner = clear_winner(costs)
    means = costs.mean(axis=1)
    table = "; ".join(f"{candidates[place].name} {means[place]:.4g}" for place in np.argsort(means, kind="stable"))
    verdict = f"chose {candidates[winner].name}" if winner else f"{kept}, as none is clearly better"
    why = f"{verdict}, by {methods.cost_name} on {rows.count:,} tuning rows: {table}"
    return candidates[winner].recipe, "; ".join(filter(None, [why, methods.not_tried]))


def _folds(rows: Rows) -> list[tuple[Rows, Rows]]:
    """Rows to learn from, each with others to be judged on. The rows are in random order."""
    fold_of_row = np.arange(rows.count) * _FOLDS // rows.count
    count = min(_FOLDS, math.ceil(_ENOUGH_TO_JUDGE * _FOLDS / rows.count))
    return [(rows.take(fold_of_row != fold), rows.take(fold_of_row == fold)) for fold in range(count)]


def _costs_in_folds(
    methods: Comparable, recipe: Recipe, folds: list[tuple[Rows, Rows]], alphas: Sequence[float]
) -> Array:
    costs = [_costs(methods, methods.learn(recipe, learning), judged, alphas) for learning, judged in folds]
    return np.concatenate(costs)


def _costs(methods: Comparable, recipe: Recipe, rows: Rows, alphas: Sequence[float]) -> Array:
    """Each row's cost, averaged over the levels. Weights and delta would leave too few rows to tell methods apart."""
    if recipe.each:
        # Its linear programs would take long, and hardly change which method is best.
        recipe = recipe.changed(each=False, columns=replace(recipe.columns, by=()), bins={})
        rows = replace(rows, by=())
    unweighted = replace(rows, weights=None)
    fitted = methods.fit(recipe.changed(delta=None, half_life=None), unweighted, alphas, unweighted)
    regions = fitted.predict(fitted.cells.placed(unweighted))
    costs = [
        methods.costs(recipe, region, unweighted, alpha) for region, alpha in zip(regions, fitted.alphas, strict=True)
    ]
    return np.mean(costs, axis=0)


def _has_rows_for_both_sides(methods: Comparable, recipe: Recipe, sample: Sample, alpha: float) -> bool:
    """A threshold for each side needs more rows than the default, above all under --delta or weights."""
    if len(task_of(recipe).sides) == 1 or recipe.each:
        return True
    # Tried on no more rows than will be left to calibrate.
    trial_rows = min(sample.rows.count, sample.labelled_in_all - sample.rows.count)
    if not trial_rows:
        return False
    rows = sample.rows.take(np.arange(trial_rows))
    fitted = methods.fit(recipe, rows, [alpha], rows)
    return any(math.isfinite(entry.threshold) for entry in fitted.threshold.thresholds)
