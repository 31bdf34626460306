"""Setting tuning rows aside, to learn from them what the recipe leaves open and which method `auto` takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs

from conformal_cli import limits
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import repeats_in
from conformal_cli.core import Array
from conformal_cli.core.draws import Purpose, stable_order, uniform
from conformal_cli.core.evidence import FEWEST_TRIALS, clear_winner
from conformal_cli.core.ranks import bin_edges, exact, rows_needed
from conformal_cli.core.rows import Rows
from conformal_cli.io.scan import Run, fold
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.cells import too_many_cells
from conformal_cli.kinds.kind import Comparable, Plan, Sample
from conformal_cli.kinds.method import AUTO_METHOD, TUNING
from conformal_cli.kinds.reader import Labels, Reader
from conformal_cli.kinds.table import reader_of, scoring_of, spec_of
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Recipe
from conformal_cli.values.keys import Categories

MOST_TUNING_ROWS = 50_000
_MOST_TUNING_VALUES = 4_000_000
_ROWS_TO_SPARE = 5
_FOLDS = 4
_ENOUGH_TO_JUDGE = 10_000


@dataclass(frozen=True)
class Tuned:
    """The rows that were set aside, if any, the recipe as learned from them, and why its method was chosen."""

    finder: Finder
    recipe: Recipe
    reader: Reader[Any]
    sample: Sample[Any] | None = None
    choice: str | None = None

    @property
    def rows(self) -> Any:
        return self.sample.rows if self.sample else None

    def with_recipe(self, recipe: Recipe) -> "Tuned":
        # The columns stay those of the first pass, so that each row has the same key and side of the cut.
        learned: Any = reader_of(recipe, self.reader.layout, "unused")
        reader = replace(self.reader, draws=learned.draws, checks=learned.checks)
        return replace(self, recipe=recipe, reader=reader)


def calibration_reader(plan: Plan, keyed: bool = False) -> Reader[Any]:
    recipe, flags = plan.recipe, plan.finder.flags
    labels: Labels = "required" if flags.truth is None else "optional"
    # A lone probability takes its two classes from the labels, unless --classes names them.
    strict = recipe.columns.shape != "single" or flags.classes is None
    return replace(reader_of(recipe, spec_of(recipe), labels, keyed), strict_labels=strict)


def tuning_share(recipe: Recipe, learns: bool = False) -> float:
    """0 unless the kind `learns` something, or a method, bins or a pool are to be chosen."""
    if learns or recipe.method == AUTO_METHOD or recipe.bins or recipe.pool_rare:
        return float(recipe.params.get(TUNING.name, TUNING.default))
    return 0


def set_aside(plan: Plan, run: Run, share: float | None = None, most_rows: int | None = None) -> Tuned:
    """Draw the tuning rows, and learn the edges of any bins from them."""
    recipe, source = plan.recipe, plan.finder.source
    reader = calibration_reader(plan)
    if share is None:
        share = tuning_share(recipe)
    if not share:
        return Tuned(plan.finder, recipe, reader)
    reader = _with_own_keys(reader, source, run)
    size = most_rows or min(MOST_TUNING_ROWS, _MOST_TUNING_VALUES // len(recipe.classes or [""]))
    sample = draw_sample(source, reader, recipe.seed, share, size, run.preliminary())
    return Tuned(plan.finder, learned_bins(recipe, plan.bins, sample.rows), reader, sample)


def _with_own_keys(reader: Reader[Any], source: Source, run: Run) -> Reader[Any]:
    """A reader that gives each row a key: its example, its id or, if any id repeats, its place in the input."""
    layout = reader.layout
    if layout.example is None and layout.key and repeats_in(source, layout.key, run):
        layout = layout.with_key(())
    return replace(reader, layout=layout, keyed=True)


@dataclass(frozen=True)
class _Drawn:
    sample: Sample[Any]
    draws: Array

    def thinned(self, size: int, cut: float) -> "_Drawn":
        """At most `size` rows, whose draws are all below `cut`."""
        if len(self.draws) > size:
            cut = min(cut, float(np.partition(self.draws, size)[size]))
        inside = self.draws < cut
        if inside.all():
            return _Drawn(structs.replace(self.sample, cut=cut), self.draws)
        return _Drawn(structs.replace(self.sample, rows=self.sample.rows.take(inside), cut=cut), self.draws[inside])


def _joined(pieces: Sequence[_Drawn], size: int, by: Sequence[str]) -> _Drawn:
    samples = [piece.sample for piece in pieces]
    rows = Rows.concat([sample.rows for sample in samples])
    _refuse_too_many_groups(rows, by)
    cut = min(sample.cut for sample in samples)
    least = [min(own) for own in zip(*(sample.least_predictions for sample in samples), strict=True)]
    whole = Sample(rows, cut, least, sum(sample.labelled_in_all for sample in samples))
    return _Drawn(whole, np.concatenate([piece.draws for piece in pieces])).thinned(size, cut)


def draw_sample(source: Source, reader: Reader[Any], seed: int, share: float, size: int, run: Run) -> Sample[Any]:
    def draw(chunk: Chunk) -> list[_Drawn]:
        rows = chunk.checked(reader.extract)
        least = [float(values.min(initial=np.inf)) for values in rows.predictions]
        rows = rows.with_labels()
        rows.by = [column.used() if isinstance(column, Categories) else column for column in rows.by]
        rows.features = [column.used() if isinstance(column, Categories) else column for column in rows.features]
        draws = uniform(seed, Purpose.TUNING, rows.keys)
        return [_Drawn(Sample(rows, share, least, rows.count), draws).thinned(size, share)]

    def merge(earlier: list[_Drawn], later: list[_Drawn]) -> list[_Drawn]:
        first, *others = earlier
        others += [piece.thinned(size, min(first.sample.cut, piece.sample.cut)) for piece in later]
        # Joining only now and then keeps the copying in proportion to the input.
        if sum(len(piece.draws) for piece in others) < len(first.draws):
            return [first, *others]
        return [_joined([first, *others], size, reader.layout.by)]

    drawn = _joined(fold(source, reader.request(), draw, merge, run), size, reader.layout.by)
    # Positive floats are in the order of their bits.
    order = stable_order(drawn.draws.view(np.uint64))
    return structs.replace(drawn.sample, rows=drawn.sample.rows.take(order))


def affordable(sample: Sample[Any], recipe: Recipe, options: CalibrateOptions) -> Sample[Any]:
    """`auto` may take more than the usual share to choose by, but not where that would leave too few to calibrate."""
    needed = rows_needed(exact(min(options.alpha)) / 2, options.delta)
    enough_left = sample.labelled_in_all - sample.rows.count >= _ROWS_TO_SPARE * needed
    if enough_left or TUNING.name in recipe.params or sample.cut <= float(TUNING.default):
        return sample
    drawn = _Drawn(sample, uniform(recipe.seed, Purpose.TUNING, sample.rows.keys))
    return drawn.thinned(sample.rows.count, float(TUNING.default)).sample


def _refuse_too_many_groups(rows: Rows, by: Sequence[str]) -> None:
    """Thinning keeps the names of the groups that it drops, so these are the groups of all the rows read."""
    for column in rows.by:
        if isinstance(column, Categories) and len(column.keys) > limits.CELLS:
            raise too_many_cells(by, len(column.keys))


def learned_bins(recipe: Recipe, counts: dict[str, int], tuning: Rows) -> Recipe:
    columns = zip(recipe.columns.by, tuning.by, strict=True)
    edges = {name: bin_edges(values, counts[name]) for name, values in columns if not isinstance(values, Categories)}
    return recipe.changed(bins=edges)


def tune(plan: Plan, methods: Comparable[Any], options: CalibrateOptions, run: Run) -> Tuned:
    """Set rows aside, and learn from them whatever the recipe leaves open."""
    tuned = set_aside(plan, run, methods.tuning_share(plan.recipe))
    if tuned.sample is None:
        return tuned
    if plan.recipe.method != AUTO_METHOD:
        return tuned.with_recipe(methods.learn(tuned.recipe, tuned.sample.rows))
    sample = affordable(tuned.sample, plan.recipe, options)
    recipe, choice = _choose(methods, learned_bins(plan.recipe, plan.bins, sample.rows), sample, options.alpha)
    return replace(tuned, sample=sample, choice=choice).with_recipe(methods.learn(recipe, sample.rows))


def _choose(
    methods: Comparable[Any], recipe: Recipe, sample: Sample[Any], alphas: Sequence[float]
) -> tuple[Recipe, str]:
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
    methods: Comparable[Any], recipe: Recipe, folds: list[tuple[Rows, Rows]], alphas: Sequence[float]
) -> Array:
    costs = [_costs(methods, methods.learn(recipe, learning), judged, alphas) for learning, judged in folds]
    return np.concatenate(costs)


def _costs(methods: Comparable[Any], recipe: Recipe, rows: Rows, alphas: Sequence[float]) -> Array:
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


def _has_rows_for_both_sides(methods: Comparable[Any], recipe: Recipe, sample: Sample[Any], alpha: float) -> bool:
    """A threshold for each side needs more rows than the default, above all under --delta or weights."""
    if len(scoring_of(recipe).sides) == 1 or recipe.each:
        return True
    # Tried on no more rows than will be left to calibrate.
    trial_rows = min(sample.rows.count, sample.labelled_in_all - sample.rows.count)
    if not trial_rows:
        return False
    rows = sample.rows.take(np.arange(trial_rows))
    fitted = methods.fit(recipe, rows, [alpha], rows)
    return any(math.isfinite(entry.threshold) for entry in fitted.threshold.thresholds)
