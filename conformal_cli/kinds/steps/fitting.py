"""Split conformal: from scored rows to each cell's limit and a threshold, if the rows are enough."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from conformal_cli import limits
from conformal_cli.core import Array, Side, bets
from conformal_cli.core.calibrators import (
    RESIDUALS,
    WEIGHTS,
    AtOwnRates,
    ByRank,
    Calibrator,
    CellFit,
    Limit,
    Scores,
    SortedScores,
    reaching_rank,
    with_row_shares,
)
from conformal_cli.core.conformal import fit_cells
from conformal_cli.core.draws import thinned
from conformal_cli.core.overlap import OverlappingGroups
from conformal_cli.core.ranks import conformal_rank, exact, rows_needed, rows_of_cells
from conformal_cli.core.rows import NOT_READ, ClassRows, Rows
from conformal_cli.core.stored import effective_rows
from conformal_cli.core.tracking import window_sample, window_size
from conformal_cli.errors import DataError, abridged, listed
from conformal_cli.io.scan import Run
from conformal_cli.kinds.cells import Cells, describe, promised_values, single_values
from conformal_cli.kinds.level_columns import percent
from conformal_cli.kinds.steps.provenance import provenance
from conformal_cli.kinds.steps.scoring import Scored
from conformal_cli.kinds.steps.tuning import Tuned
from conformal_cli.kinds.table import spec_of, takes
from conformal_cli.schema.calibration import Calibration, Cell, Edges, Entry, Recipe, Reference, ScoreList
from conformal_cli.schema.document import FORMAT_VERSION
from conformal_cli.threads import in_order

# Stands for a probability of 0, whose logarithm has no end.
_SMALLEST_PROBABILITY = 1e-300

# A cell is common if it can expect this many times the rows that a finite threshold needs.
_COMMON_MARGIN = 3
# A pool that is too small takes in common cells, if they are no more than this many times the least common one.
_SMALL_ENOUGH_TO_JOIN = 10

# The windows of all cells together hold about this many scores.
_WINDOW_BUDGET = 50_000
_SMALLEST_WINDOW = 19

# The levels that advice may name: tenths of a percent, and from 2% whole ones.
_ADVISED_LEVELS = [step / 1000 for step in (*range(1, 20), *range(20, 1000, 10))]
# Limits that rest on no one rank cannot allow for a lucky sample, so only this part of alpha may be out of reach.
_NEGLIGIBLE = 0.1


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
        return self.with_keys(scores=_score_lists(self.sides, self.cells, self.cell_fits))

    def with_windows(self) -> "Fit":
        """A sample of each cell's scores, for `adapt` to start from, unless an option rules adapting out."""
        threshold = self.threshold
        if threshold.half_life is not None or threshold.columns.weight is not None or not takes(threshold, "adapt"):
            return self
        alpha, seed = threshold.alphas[-1], threshold.seed
        return self.with_keys(
            windows=_window_lists(self.sides, self.cells, self.scored.scores, self.row_cells, alpha, seed)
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
        self._own_rates = _own_rates(self.cells)
        if recipe.pool_rare and tuning is not None:
            needed = rows_needed(exact(min(alphas)) / len(sides), recipe.delta)
            self.cells.pool(_common_cells(self.cells, tuning, scored.count, needed, list(self._own_rates)))
        self._row_cells = _cells_of_scored(self.cells, scored)
        self._delta = self._shared_delta()
        self.scores = with_row_shares(scored.scores)

    def limits(
        self, scores: Scores, sides: Sides, calibrator: Calibrator, alphas: Sequence[float], multiplies: bool = False
    ) -> list[CellFit]:
        if self._recipe.each:
            return _fit_each(sides, self.cells, scores, self._row_cells, alphas, multiplies)
        calibrator = AtOwnRates(calibrator, self._own_rates)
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


def _own_rates(cells: Cells) -> dict[int, float]:
    """By cell, for the classes that have one."""
    recipe = cells.recipe
    slots = {(recipe.classes or []).index(name): rate for name, rate in recipe.class_alphas.items()}
    return {first + slot: rate for slot, rate in slots.items() for first in range(0, cells.known, cells.width)}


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
        jobs = [partial(_drift_edges, values, recipe.seed) for values in (watched, scored.extras.get("output"))]
        scores, outputs = in_order(jobs, run.threads)
        reference = Reference(scores=scores, outputs=outputs)
    return fit.threshold.changed(provenance=origin, reference=reference)


# Limits under --each, and the cells that --pool-rare leaves alone


def _fit_each(
    sides: Sequence[Side | None],
    cells: Cells,
    scores: Scores,
    row_cells: Array,
    alphas: Sequence[float],
    multiplies: bool,
) -> list[CellFit]:
    """Where the score `multiplies`, it is negative and its ratios matter, so effects are added to its logarithm."""
    memberships = _memberships(cells)
    rows_by_cell = list(rows_of_cells(row_cells, cells.known))
    fits = [CellFit({}) for _ in rows_by_cell]
    for side in sides:
        values = -np.log(np.maximum(-scores[side], _SMALLEST_PROBABILITY)) if multiplies else scores[side]
        # A truth that no limit can cover counts as far above the others.
        finite = values[np.isfinite(values)]
        ceiling = -np.log(_SMALLEST_PROBABILITY) if multiplies else 10 * np.abs(finite).max(initial=0) + 1
        by_cell = [np.minimum(np.sort(values[rows]), ceiling) for rows in rows_by_cell]
        groups = OverlappingGroups(memberships, by_cell)

        out_of_reach = [int(np.count_nonzero(scores[side][rows] == np.inf)) for rows in rows_by_cell]
        limits = np.full(cells.known, -np.inf)
        for alpha in sorted(alphas, reverse=True):
            own = groups.limits(alpha / len(sides))
            own[own >= ceiling] = np.inf
            if multiplies:
                own = np.where(own < np.inf, -np.exp(-own), own)
            # Levels stay nested.
            limits = np.maximum(limits, own)
            for fit, limit, cell_scores, lost in zip(fits, limits.tolist(), by_cell, out_of_reach, strict=True):
                fit.limits[alpha, side] = Limit(limit, len(cell_scores), None, out_of_reach=lost)
    return fits


def _memberships(cells: Cells) -> Array:
    """A line for each cell, and a column for each value of each column, or class."""
    places: dict[str, int] = {}
    of_cells = []
    for cell in range(cells.known):
        of_cells.append(
            [places.setdefault(repr(one), len(places)) for one in single_values(Cell(**cells.naming(cell)))]
        )
    memberships = np.zeros((cells.known, len(places)))
    np.put_along_axis(memberships, np.array(of_cells), 1, axis=1)
    return memberships


def _common_cells(
    cells: Cells, tuning: Rows, calibration_rows: int, rows_needed: int, apart: Sequence[int] = ()
) -> Array:
    """A boolean for each known cell. Those `apart` have a rate of their own, and so are never pooled."""
    is_apart = np.isin(np.arange(cells.known), apart)
    if not tuning.count:
        return is_apart
    rows_for_one = calibration_rows / tuning.count
    tuning = cells.placed(replace(tuning))
    row_cells = cells.of_truth(tuning.first_cells, tuning.label, tuning.count)
    counts = np.bincount(row_cells, minlength=cells.known)[: cells.known]
    expected = rows_for_one * _expected_counts(cells, tuning, counts)
    enough = _COMMON_MARGIN * (rows_needed + 1)
    # The labels themselves must not speak against it.
    is_common = (expected >= enough) & (rows_for_one * counts >= rows_needed) | is_apart

    if is_common.all():
        return is_common
    pooled_rows = rows_for_one * counts[~is_common].sum()
    may_join = is_common & ~is_apart
    for cell in np.flatnonzero(may_join)[np.argsort(expected[may_join], kind="stable")]:
        if pooled_rows >= enough or expected[cell] > _SMALL_ENOUGH_TO_JOIN * enough:
            break
        is_common[cell] = False
        pooled_rows += rows_for_one * counts[cell]
    return is_common


def _expected_counts(cells: Cells, tuning: Rows, counts: Array) -> Array:
    if cells.slots is None or not isinstance(tuning, ClassRows) or tuning.probs is NOT_READ:
        # A small count may be luck.
        return counts - np.sqrt(counts)
    # Mean probabilities tell a rare class's share better than its few labels do.
    rows_of_group = counts.reshape(-1, cells.width).sum(axis=1)
    return np.outer(rows_of_group, tuning.probs.mean(axis=1, dtype=np.float64)).ravel()


# As the threshold file holds them


def as_entries(cells: Cells, fits: Sequence[CellFit]) -> list[Entry]:
    entries = []
    for cell, fit in zip(cells.calibrated, fits, strict=True):
        naming = cells.naming(cell)
        for (alpha, side), limit in fit.limits.items():
            entries.append(
                Entry(
                    side=side, alpha=alpha, n=limit.n, rank=limit.rank, draw=limit.draw, threshold=limit.value, **naming
                )
            )
    return sorted(entries, key=lambda entry: -entry.alpha)


def as_threshold(recipe: Recipe, entries: list[Entry]) -> Calibration:
    fields = {name: getattr(recipe, name) for name in Recipe.__struct_fields__}
    return Calibration(format_version=FORMAT_VERSION, thresholds=entries, guarantee="", **fields)


def _score_lists(sides: Sequence[Side | None], cells: Cells, fits: Sequence[CellFit]) -> list[ScoreList]:
    return [
        _as_list(fit.sorted_scores[side], side=side, **cells.naming(cell))
        for cell, fit in enumerate(fits)
        for side in sides
    ]


def residual_lists(cells: Cells, fits: Sequence[CellFit]) -> list[ScoreList]:
    return [
        _as_list(fit.sorted_scores[RESIDUALS], **cells.naming(cell))
        for cell, fit in enumerate(fits)
        if RESIDUALS in fit.sorted_scores
    ]


def _as_list(scores: SortedScores, **naming: Any) -> ScoreList:
    weights = None if scores.weights is None else scores.weights.tolist()
    return ScoreList(values=scores.values.tolist(), weights=weights, **naming)


def _window_lists(
    sides: Sequence[Side | None], cells: Cells, scores: Scores, row_cells: Array, alpha: float, seed: int
) -> list[ScoreList]:
    size = min(window_size(alpha / len(sides)), max(_WINDOW_BUDGET // cells.known, _SMALLEST_WINDOW))
    windows = []
    for cell, rows in enumerate(rows_of_cells(row_cells, cells.known)):
        for side in sides:
            ordered = np.sort(thinned(scores[side][rows], seed))
            if len(ordered):
                windows.append(ScoreList(side=side, values=window_sample(ordered, size), **cells.naming(cell)))
    return windows


def _drift_edges(values: Array | None, seed: int) -> Edges | None:
    if values is None:
        return None
    values = thinned(values, seed)
    edges, draws = bets.reference(values, seed)
    return Edges(n=len(values), values=[float(str(edge)) for edge in edges], draws=draws.round(9).tolist())


# Too few rows, and truths out of reach


def require_enough_rows(fit: Fit, units: str, effect: str, run: Run, no_limit: float = math.inf) -> None:
    """Cells that got `no_limit` are named with its `effect`. A level that has no other cell is an error."""
    threshold = fit.threshold
    in_the_way = threshold.pool_rare or threshold.each or threshold.clusters or threshold.columns.example
    remedy = ". --pool-rare lets them share one threshold" if takes(threshold, "--pool-rare") and not in_the_way else ""
    for name, alpha in threshold.class_alphas.items():
        needed = rows_needed(exact(alpha), fit.delta)
        own = [entry for entry in threshold.thresholds if entry.class_ == name and entry.threshold == no_limit]
        if small := [f"{describe(entry)} ({entry.n:,})" for entry in own]:
            run.warn(
                f"{needed:,} {units} are needed at --class-alpha {alpha:g}; with too few, the threshold is infinite "
                f"for {abridged(small)}. {effect}"
            )
    for alpha in threshold.alphas:
        level = [entry for entry in threshold.thresholds if entry.alpha == alpha]
        unlimited = [entry for entry in level if entry.threshold == no_limit]
        needed = rows_needed(exact(alpha) / len(fit.sides), fit.delta)
        need = f"{needed:,} {units} are needed at alpha {alpha:g}"
        if len(fit.sides) == 2:
            need += f" (each side uses {alpha / 2:g})"
        if threshold.delta:
            need += f" and delta {threshold.delta:g}"
        if len(unlimited) == len(level) and threshold.class_alphas:
            raise DataError(
                f"{fit.scored.name}: no class has enough {units} for its rate. Add some, or raise the rates"
            )
        unlimited = [entry for entry in unlimited if entry.class_ not in threshold.class_alphas]
        if len(unlimited) == len(level):
            raise DataError(f"{fit.scored.name}: {_why_too_few(fit, level, needed, need, units)}")
        if cells := _cells_worth_naming(threshold, level, unlimited, needed):
            run.warn(
                f"{need} in each cell; with too few, the threshold is infinite for {abridged(cells)}. {effect}{remedy}"
            )


def _cells_worth_naming(threshold: Calibration, level: list[Entry], unlimited: list[Entry], needed: int) -> list[str]:
    if threshold.each:
        rows = [(value, sum(entry.n for entry in entries)) for value, entries in promised_values(level)]
        small = [f"{describe(value)} ({count:,})" for value, count in rows if count < needed]
        # A combination that no row has may be one that cannot occur.
        return small or [f"{describe(entry)} ({entry.n:,})" for entry in unlimited if entry.n]
    unused = [entry for entry in unlimited if entry.pooled and not entry.n and _nothing_is_pooled(threshold)]
    weighted = threshold.columns.weight is not None or threshold.half_life is not None
    # With enough rows and no weights, the cause is truths out of reach, which have their own warning.
    too_small = [entry for entry in unlimited if weighted or entry.n < needed]
    return [f"{describe(entry)} ({entry.n:,})" for entry in too_small if entry not in unused]


def _nothing_is_pooled(threshold: Calibration) -> bool:
    cells = Cells.of(threshold)
    return len(cells.calibrated) == cells.known + 1


def _why_too_few(fit: Fit, level: list[Entry], needed: int, need: str, units: str) -> str:
    most = max(entry.n for entry in level)
    if most >= needed:
        return (
            f"the weights leave too few effective rows for a finite threshold ({need}). Lengthen --half-life, "
            "even out --weight, or raise --alpha"
        )
    size = f"{len(level):,} cells of at most {most:,}"
    several_cells = len(level) > len(fit.sides)
    if several_cells and (by := fit.threshold.columns.by):
        advice = "If it is an id, group by something coarser; COL:N makes N bins"
        return f"{need} in a cell, but --by {listed(by)} makes {size}. {advice}"
    if several_cells:
        return f"{need} in a cell, but there are {size}. Try --clustered"
    aside = f" after {fit.tuning_rows:,} were set aside for tuning" if fit.tuning_rows else ""
    return f"{need}, but there are {most:,}{aside}. Add {units}, or raise --alpha"


@dataclass(frozen=True)
class OutOfReach:
    """How a kind speaks of truths that no limit can cover. `problem` has a {count} and a {share} to fill in."""

    problem: str
    remedy: str
    from_lists: bool

    def review(self, fit: Fit, run: Run) -> None:
        """Refuse them where they use up alpha, or leave no cell a limit. Other cells may just lack the rows to tell."""
        threshold, delta = fit.threshold, fit.delta
        failed: list[tuple[Entry, Limit]] = []
        is_refused = False
        for alpha in threshold.alphas:
            entries = [entry for entry in threshold.thresholds if entry.alpha == alpha]
            level = list(zip(entries, (cell.limits[alpha, None] for cell in fit.cell_fits), strict=True))
            self._refuse_without_ranks(fit, level)
            has_a_limit = any(math.isfinite(entry.threshold) for entry in entries)
            for entry, limit in level:
                if not limit.out_of_reach or math.isfinite(limit.value):
                    continue
                if (usual := conformal_rank(limit.n, exact(alpha), delta)) <= limit.n:
                    failed.append((entry, limit))
                    is_refused |= not has_a_limit or usual > limit.n - limit.out_of_reach
        if is_refused:
            raise DataError(f"{fit.scored.name}: {self._explanation(failed, delta)}")
        if failed:
            groups = abridged(list(dict.fromkeys(describe(entry) for entry, _ in failed)))
            run.warn(f"everything is kept, and nothing promised, for {groups}: {self._explanation(failed, delta)}")

    def _explanation(self, failed: list[tuple[Entry, Limit]], delta: float | None) -> str:
        def is_reached(alpha: float) -> bool:
            return all(
                reaching_rank(limit.n, limit.out_of_reach, exact(alpha), delta, self.from_lists) <= limit.n
                for _, limit in failed
            )

        entry, limit = max(failed, key=lambda pair: (pair[1].out_of_reach / pair[1].n, -pair[0].alpha))
        remedy = self.remedy
        if (reachable := next(filter(is_reached, _ADVISED_LEVELS), None)) is not None:
            remedy += f", or pass --alpha {reachable:g}"
        return f"{self._problem(entry, limit)}, so no threshold is sure to reach {percent(entry.alpha)}%. {remedy}"

    def _refuse_without_ranks(self, fit: Fit, level: list[tuple[Entry, Limit]]) -> None:
        threshold = fit.threshold
        given = {"--each": threshold.each, "--weight": threshold.columns.weight, "--half-life": threshold.half_life}
        for flag in filter(given.get, given):
            for entry, limit in level:
                if limit.out_of_reach > _NEGLIGIBLE * entry.alpha * limit.n:
                    raise DataError(
                        f"{fit.scored.name}: {self._problem(entry, limit)}, and {flag} has no guarantee with so "
                        f"many. {self.remedy}, or leave {flag} out"
                    )

    def _problem(self, entry: Entry, limit: Limit) -> str:
        count = f"{round(limit.out_of_reach, 1):,.10g} of {limit.n:,}"
        where = f" for {describe(entry)}" if entry.group or entry.pooled else ""
        return self.problem.format(count=count, share=f"{limit.out_of_reach / limit.n:.1%}") + where
