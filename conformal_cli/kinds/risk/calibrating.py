"""Calibrating risk control: gather whole examples, find each cell's cut, and see what the cut leaves out."""

import math
import sys
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from conformal_cli import checks
from conformal_cli.columns.ids import repeats_in
from conformal_cli.core.ranks import is_among, numbered
from conformal_cli.core.rows import ItemRows
from conformal_cli.errors import DataError, abridged, counted, listed
from conformal_cli.io.scan import Run
from conformal_cli.kinds.cells import Cells, describe
from conformal_cli.kinds.kind import Plan
from conformal_cli.kinds.predictor import SplitPredictor
from conformal_cli.kinds.risk.columns import (
    LEFT_OUT,
    ItemReader,
    item_key,
    refuse_repeated_items,
    repeats_remedy,
    unlisted_positives,
    warn_of_left_out,
)
from conformal_cli.kinds.risk.scoring import RiskScoring, example_keys, has_single_items, item_arrays, risk_units
from conformal_cli.kinds.steps.fitting import Fit, OutOfReach, finish, require_enough_rows, split_conformal
from conformal_cli.kinds.steps.scoring import Scored, require_rows, score_rows, with_scores
from conformal_cli.kinds.steps.tuning import Tuned, set_aside, tuning_share
from conformal_cli.kinds.table import method_of
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration, Recipe


def calibrate_risk(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    certifies = method_of(plan.recipe).default_delta is not None
    # Every item is held anyway, and a few large examples would suggest too few cuts.
    tuned = set_aside(plan, run, tuning_share(plan.recipe, certifies), most_rows=sys.maxsize)
    scoring = RiskScoring(tuned.recipe, method_of(tuned.recipe))
    recipe, method = scoring.recipe, scoring.method
    is_recall, has_truth_file = method.controlled == "recall", plan.finder.flags.truth is not None

    scored = score_rows(tuned, partial(score_items, recipe), options, run)
    # Recall rests on the positives alone.
    if not is_recall:
        require_negatives(scored, run)
    if recipe.columns.example is not None:
        scored = whole_examples(tuned, scored, scoring.counts_items, run)
        if is_recall:
            scored = _with_unlisted_positives(tuned, scored)
        if method.needs_example:
            refuse_divided_examples(recipe, scored)

    proposing = tuned.rows and Cells.among(recipe, scored.groups).placed(replace(tuned.rows))
    calibrator = method.calibrator(has_single_items(recipe.columns), proposing)
    fit = split_conformal(recipe, scored, scoring.sides, calibrator, options.alpha, tuned.rows)

    if is_recall:
        _review_unscored_positives(fit, has_truth_file, run)
    if certifies:
        _review_certified(fit, method.controlled, run)
    else:
        effect = f"{'Everything' if method.unseen_limit < 0 else 'Nothing'} is kept or flagged there"
        require_enough_rows(fit, risk_units(recipe), effect, run, no_limit=method.unseen_limit)
    if method.controlled in LEFT_OUT and not has_single_items(recipe.columns):
        _warn_of_left_out(fit, scoring, has_truth_file, run)
    return finish(tuned, fit, None, run)


def score_items(recipe: Recipe, rows: ItemRows) -> Scored:
    if rows.example is None:
        rows = rows.with_labels()
        return with_scores(recipe, rows, item_arrays(rows), rows.output)
    # Unlabelled rows stay for now: one spoils its whole example, whose other rows may be in any chunk.
    # An example's items are judged together, and do not each get a share of its weight.
    return with_scores(recipe, replace(rows, example=None), item_arrays(rows))


def require_negatives(scored: Scored, run: Run) -> None:
    """Only negatives make a cut strict, so where they have been lost it keeps everything."""
    marks, labelled = scored.scores["marks"], scored.scores.get("labelled", True)
    if not (~marks & labelled).any():
        problem = (
            f"{scored.name}: every labelled item is positive, so nothing shows where to cut. Keep the negative items "
            "too; if an empty label means negative, fill it in"
        )
        checks.refuse(checks.ONE_CLASS_TRUTH, problem, run.allowed)


def whole_examples(tuned: Tuned, scored: Scored, counts_items: bool, run: Run) -> Scored:
    """Refuse items that are listed twice, and leave out the examples that have a label missing."""
    finder = tuned.finder
    if key := item_key(finder, tuned.recipe.columns.example, counts_items):
        refuse_repeated_items(scored.name, key, repeats_in(finder.source, key, run), repeats_remedy(finder))
    examples, labelled = scored.scores["example"], scored.scores["labelled"]
    if labelled.all():
        return scored
    whole = ~is_among(examples, np.sort(examples[~labelled]))
    run.tally["unlabelled"] += int(np.count_nonzero(labelled & ~whole))
    scored = scored.take(np.flatnonzero(whole))
    require_rows(scored)
    return scored


def _with_unlisted_positives(tuned: Tuned, scored: Scored) -> Scored:
    by = {name: tuned.recipe.bins.get(name) for name in tuned.recipe.columns.by}
    reader = cast(ItemReader, tuned.reader)
    unlisted = unlisted_positives(tuned.finder.source, reader, list(by), scored.scores["example"])
    if unlisted is None:
        return scored
    return replace(unlisted.added_to(scored, unlisted.groups(by)), name=scored.name, agreement=scored.agreement)


def refuse_divided_examples(recipe: Recipe, scored: Scored) -> None:
    if scored.groups is None:
        return
    examples, distinct = numbered(scored.scores["example"])
    one_group = np.empty(len(distinct), scored.groups.codes.dtype)
    one_group[examples] = scored.groups.codes
    if (one_group[examples] != scored.groups.codes).any():
        raise DataError(
            f"{scored.name}: --by {listed(recipe.columns.by)} varies within an answer or query, so the promise would "
            "not cover whole ones. Group by a column that is the same in all rows of an example"
        )


def _review_unscored_positives(fit: Fit, has_truth_file: bool, run: Run) -> None:
    """Where positives with no score use up alpha, even keeping everything breaks the promise."""
    arrays = fit.scored.scores
    if "unlisted" in arrays and arrays["unlisted"].any():
        problem = f"{arrays['unlisted'].sum():,} true labels have no score column"
        remedy = "Add the columns, or check --label"
    elif has_truth_file and (lacking := int(np.isneginf(arrays["probs"]).sum())):
        problem = f"--truth has {counted(lacking, 'positive')} that the input lacks"
        remedy = "Score more items"
    else:
        return
    problem += ", so they can never be recalled"
    OutOfReach(problem + ". That is {share} of the recall", remedy, from_lists=False).review(fit, run)
    run.warn(problem)


def _review_certified(fit: Fit, controlled: str, run: Run) -> None:
    threshold = fit.threshold
    for alpha in threshold.alphas:
        level = [entry for entry in threshold.thresholds if entry.alpha == alpha]
        failed = [describe(entry) for entry in level if entry.threshold == math.inf]
        problem = f"no threshold can be certified for a {controlled} of {1 - alpha:g} at delta {threshold.delta:g}"
        if len(failed) == len(level):
            reachable = [cell.limits[alpha, None].reachable_alpha for cell in fit.cell_fits]
            best = min(filter(None, reachable), default=None)
            advice = f"The best that can be is {1 - best:g}: pass --alpha {best:g}" if best else "None can be: add rows"
            raise DataError(f"{fit.scored.name}: {problem}. {advice}")
        if failed:
            run.warn(f"{problem} for {abridged(failed)}. Nothing is kept there")


def _warn_of_left_out(fit: Fit, scoring: RiskScoring, has_truth_file: bool, run: Run) -> None:
    arrays, controlled = fit.scored.scores, scoring.method.controlled
    if controlled == "recall":
        counts = arrays["marks"].any(axis=0)
        if "unlisted" in arrays:
            counts |= arrays["unlisted"] > 0
    else:
        cells = None if fit.scored.groups is None else fit.row_cells
        rows = ItemRows(fit.scored.count, probs=arrays["probs"], first_cells=cells)
        counts = SplitPredictor(fit.threshold, scoring).region(rows, fit.threshold.alphas[-1]).any(axis=0)
    keys = example_keys(arrays)
    examples = len(numbered(keys)[1])
    included = len(numbered(keys[counts])[1])
    may_be_cut_short = "example" in arrays and not has_truth_file
    warn_of_left_out(controlled, examples - included, examples, may_be_cut_short, run)
