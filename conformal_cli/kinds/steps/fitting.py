"""From scored rows to a threshold: each cell's limits, and the scores that are stored with them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from conformal_cli import limits
from conformal_cli.core import Array
from conformal_cli.core.calibrators import ROW_SHARES, TIE_DRAWS, WEIGHTS, CellFit, Scores, with_row_shares
from conformal_cli.core.conformal import fit_cells
from conformal_cli.core.ranks import exact, rows_needed
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError
from conformal_cli.kinds.cells import Cells, recipe_groups
from conformal_cli.kinds.fitted import Fitted
from conformal_cli.kinds.scored import Scored
from conformal_cli.kinds.steps.each import fit_each
from conformal_cli.kinds.steps.pooling import common_cells
from conformal_cli.kinds.steps.writing import as_threshold, residual_lists, score_lists, window_lists
from conformal_cli.kinds.table import task_of
from conformal_cli.kinds.task import Task
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration, Recipe


@dataclass(frozen=True)
class Fit:
    """`delta` is each promise's share of the recipe's."""

    threshold: Calibration
    cells: list[CellFit]
    row_cells: Array
    delta: float | None


def scored_rows(task: Task[Any, Any], rows: Rows, options: CalibrateOptions) -> Scored:
    groups = recipe_groups(task.recipe, rows.by)
    scores = task.calibration_scores(rows, options.keep_scores)
    if task.by_level:
        scores |= task.level_scores(rows, options.alpha)
    return Scored(rows.count, scores, task.notes(rows, options), groups and groups.used(), Counter(rows.unknown_labels))


def fit_threshold(
    task: Task[Any, Any],
    scored: Scored,
    alphas: Sequence[float],
    tuning: Rows | None = None,
    keep_scores: bool = False,
    windows: bool = False,
) -> Fit:
    cells = Cells.among(task.recipe, scored.groups)
    if task.recipe.pool_rare and tuning is not None:
        needed = rows_needed(exact(min(alphas)) / len(task.sides), task.recipe.delta)
        cells.pool(common_cells(cells, tuning, scored.count, needed))
    row_cells = cells.of_truth(cells.first_cells(scored.groups), scored.notes.get("label"), scored.count)
    delta = _shared_delta(task, cells, row_cells)
    weighted = WEIGHTS in scored.scores
    keeps = (keep_scores and not task.by_level) or weighted or task.stores_scores
    if keeps and scored.count > limits.STORED_SCORES:
        raise DataError(
            f"{scored.count:,} scores would be stored, past the limit of {limits.STORED_SCORES:,}. "
            "Calibrate on a random sample: `conformal split` draws one"
        )
    placed_tuning = tuning and cells.placed(replace(tuning))
    all_scores = with_row_shares(scored.scores)

    def fit_levels(task: Task[Any, Any], alphas: Sequence[float]) -> list[CellFit]:
        if not task.by_level:
            return fit(task, all_scores, alphas)
        fits = [CellFit({}) for _ in cells.calibrated]
        shared = {name: all_scores[name] for name in (ROW_SHARES, TIE_DRAWS) if name in all_scores}
        for alpha in alphas:
            scores: Scores = {side: all_scores[task.score_name(alpha, side)] for side in task.sides}
            for whole_fit, own in zip(fits, fit(task, scores | shared, [alpha]), strict=True):
                whole_fit.limits.update(own.limits)
        return fits

    def fit(task: Task[Any, Any], scores: Scores, alphas: Sequence[float]) -> list[CellFit]:
        if task.recipe.each:
            return fit_each(task, cells, scores, row_cells, alphas)
        return fit_cells(task.calibrator(keeps, placed_tuning), scores, row_cells, cells.calibrated, alphas, delta)

    fits = fit_levels(task, alphas)
    bounds = [as_threshold(own, cells, fit_levels(own, levels)).thresholds for own, levels in task.quantile_tasks()]
    threshold = as_threshold(task, cells, fits).changed(
        residuals=residual_lists(cells, fits), quantile_bounds=list(chain(*bounds))
    )
    if cells.owners is not None:
        # The file leaves out the groups that are wholly pooled, and so numbers the cells anew.
        as_filed = Cells.of(threshold)
        row_cells = as_filed.of_truth(as_filed.first_cells(scored.groups), scored.notes.get("label"), scored.count)
    if weighted or (keeps and task.has_p_values):
        threshold = threshold.changed(scores=score_lists(task, cells, fits))
    if windows:
        threshold = threshold.changed(windows=window_lists(task, cells, scored.scores, row_cells, min(alphas)))
    return Fit(threshold, fits, row_cells, delta)


def _shared_delta(task: Task[Any, Any], cells: Cells, row_cells: Array) -> float | None:
    """All the promises of one level hold together, so they share delta."""
    if task.recipe.delta is None:
        return None
    filled_cells = 1
    if row_cells.any():
        filled_cells = int(np.count_nonzero(np.bincount(row_cells)[: max(cells.calibrated) + 1]))
    return task.recipe.delta / max(filled_cells * len(task.sides), 1)


def trial_fit(recipe: Recipe, rows: Rows, alphas: Sequence[float], tuning: Rows | None = None) -> Fitted:
    """For trying a method on rows that are in memory."""
    task = task_of(recipe)
    scored = scored_rows(task, rows, CalibrateOptions(alpha=tuple(alphas)))
    return Fitted(fit_threshold(task, scored, alphas, tuning or rows).threshold, task)
