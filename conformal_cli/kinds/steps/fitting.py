"""From scored rows to a threshold: each cell's limits, and what is stored with them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from conformal_cli import limits
from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import WEIGHTS, ByRank, Calibrator, CellFit, Scores, with_row_shares
from conformal_cli.core.conformal import fit_cells
from conformal_cli.core.ranks import exact, rows_needed
from conformal_cli.core.rows import Rows
from conformal_cli.core.stored import effective_rows
from conformal_cli.errors import DataError
from conformal_cli.io.scan import Run
from conformal_cli.kinds.cells import Cells
from conformal_cli.kinds.scored import Scored
from conformal_cli.kinds.steps.each import fit_each
from conformal_cli.kinds.steps.pooling import common_cells
from conformal_cli.kinds.steps.provenance import provenance
from conformal_cli.kinds.steps.tuning import Tuned
from conformal_cli.kinds.steps.writing import (
    as_entries,
    as_threshold,
    drift_edges,
    score_lists,
    window_lists,
)
from conformal_cli.kinds.table import spec_of, takes
from conformal_cli.schema.calibration import Calibration, Recipe, Reference
from conformal_cli.threads import in_order

Sides = tuple[Side | None, ...]


@dataclass(frozen=True)
class Fit:
    """A threshold, with what it was made from. `delta` is each promise's share of the recipe's."""

    threshold: Calibration
    sides: Sides
    scored: Scored
    tuning_rows: int
    cells: Cells
    cell_fits: list[CellFit]
    row_cells: Array
    delta: float | None

    def with_keys(self, **keys: Any) -> "Fit":
        return replace(self, threshold=self.threshold.changed(**keys))

    def with_stored_scores(self) -> "Fit":
        """Every score, for p-values and for weighted limits. The calibrator must have kept them."""
        return self.with_keys(scores=score_lists(self.sides, self.cells, self.cell_fits))

    def with_windows(self) -> "Fit":
        """A sample of each cell's scores, for `adapt` to start from, unless an option rules adapting out."""
        threshold = self.threshold
        if threshold.half_life is not None or threshold.columns.weight is not None or not takes(threshold, "adapt"):
            return self
        alpha, seed = threshold.alphas[-1], threshold.seed
        return self.with_keys(
            windows=window_lists(self.sides, self.cells, self.scored.scores, self.row_cells, alpha, seed)
        )


def split_conformal(
    recipe: Recipe,
    scored: Scored,
    sides: Sides,
    calibrator: Calibrator,
    alphas: Sequence[float],
    tuning: Rows | None,
    multiplies: bool = False,
) -> Fit:
    """Part the rows into cells, and give each cell its limits."""
    partition = Partition(recipe, scored, sides, alphas, tuning)
    return partition.fit(partition.limits(partition.scores, sides, calibrator, alphas, multiplies))


def by_rank(recipe: Recipe, scored: Scored, sides: Sides, keep_scores: bool = False, slack_unit: float = 0.0) -> ByRank:
    """The usual calibrator. Weights need every score to be kept."""
    keeps = keep_scores or WEIGHTS in scored.scores
    if keeps and scored.count > limits.STORED_SCORES:
        raise DataError(
            f"{scored.count:,} scores would be stored, past the limit of {limits.STORED_SCORES:,}. "
            "Calibrate on a random sample: `conformal split` draws one"
        )
    return ByRank(sides, recipe.half_life, keeps, slack_unit)


class Partition:
    """The scored rows, each in its cell."""

    def __init__(
        self, recipe: Recipe, scored: Scored, sides: Sides, alphas: Sequence[float], tuning: Rows | None
    ) -> None:
        self._recipe, self._scored, self._sides = recipe, scored, sides
        self._tuning_rows = tuning.count if tuning else 0
        self.cells = Cells.among(recipe, scored.groups)
        if recipe.pool_rare and tuning is not None:
            needed = rows_needed(exact(min(alphas)) / len(sides), recipe.delta)
            self.cells.pool(common_cells(self.cells, tuning, scored.count, needed))
        self._row_cells = _cells_of_scored(self.cells, scored)
        self._delta = self._shared_delta()
        self.scores = with_row_shares(scored.scores)

    def limits(
        self, scores: Scores, sides: Sides, calibrator: Calibrator, alphas: Sequence[float], multiplies: bool = False
    ) -> list[CellFit]:
        if self._recipe.each:
            return fit_each(sides, self.cells, scores, self._row_cells, alphas, multiplies)
        return fit_cells(calibrator, scores, self._row_cells, self.cells.calibrated, alphas, self._delta)

    def fit(self, cell_fits: list[CellFit]) -> Fit:
        threshold = as_threshold(self._recipe, as_entries(self.cells, cell_fits))
        row_cells = self._row_cells
        if self.cells.owners is not None:
            # The file leaves out the groups that are wholly pooled, and so numbers the cells anew.
            row_cells = _cells_of_scored(Cells.of(threshold), self._scored)
        fit = Fit(
            threshold, self._sides, self._scored, self._tuning_rows, self.cells, cell_fits, row_cells, self._delta
        )
        return fit.with_stored_scores() if WEIGHTS in self.scores else fit

    def _shared_delta(self) -> float | None:
        """All the promises of one level hold together, so they share delta."""
        if self._recipe.delta is None:
            return None
        filled_cells = 1
        if self._row_cells.any():
            filled_cells = int(np.count_nonzero(np.bincount(self._row_cells)[: max(self.cells.calibrated) + 1]))
        return self._recipe.delta / max(filled_cells * len(self._sides), 1)


def _cells_of_scored(cells: Cells, scored: Scored) -> Array:
    return cells.of_truth(cells.first_cells(scored.groups), scored.extras.get("label"), scored.count)


def finish(tuned: Tuned, fit: Fit, watched: Array | None, run: Run) -> Calibration:
    """Add the provenance, and what `drift` compares with: the model's outputs, and the `watched` scores."""
    recipe, scored = tuned.recipe, fit.scored
    weights = scored.scores.get(WEIGHTS)
    origin = provenance(tuned.finder, spec_of(recipe), run.tally).changed(
        tuning_rows=fit.tuning_rows,
        repeated_ids=scored.repeated_ids,
        effective_rows=None if weights is None else round(effective_rows(weights), 1),
        choice=tuned.choice,
    )
    if scored.agreement is not None and scored.agreement.expected is not None:
        # A classifier's limits do not show how often it errs, which the check of later rows must know.
        origin = origin.changed(sampled_rows=scored.agreement.rows, sampled_errors=scored.agreement.errors)
    reference = Reference()
    # The rows of one example are not independent, so `drift` cannot watch them.
    if recipe.columns.example is None:
        jobs = [partial(drift_edges, values, recipe.seed) for values in (watched, scored.extras.get("output"))]
        scores, outputs = in_order(jobs, run.threads)
        reference = Reference(scores=scores, outputs=outputs)
    return fit.threshold.changed(provenance=origin, reference=reference)
