"""`calibrate`: plan, learn from the tuning rows, score the others, and take each cell's rank."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import asdict

from conformal_cli import limits
from conformal_cli.calibration.own_pass import by_own_pass
from conformal_cli.calibration.planning import Plan, plan_calibration
from conformal_cli.checks import Agreement
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import count_repeats, dependent_rows, keys_to_count
from conformal_cli.columns.models import model_column
from conformal_cli.columns.rows import RowReader
from conformal_cli.core.calibrators import WEIGHTS
from conformal_cli.core.draws import Purpose, uniform
from conformal_cli.core.rows import Rows
from conformal_cli.core.stored import effective_rows
from conformal_cli.errors import DataError, counted, listed
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.fitted import Fitted
from conformal_cli.kinds.promise import Calibrating
from conformal_cli.kinds.sample import Sample
from conformal_cli.kinds.scored import Scored
from conformal_cli.kinds.sets.routing import learn_auto_lane
from conformal_cli.kinds.steps.checking import check_calibration, check_groups, sample_of
from conformal_cli.kinds.steps.choosing import choose
from conformal_cli.kinds.steps.digests import Digester
from conformal_cli.kinds.steps.fitting import fit_threshold, scored_rows
from conformal_cli.kinds.steps.models import count_models, with_models
from conformal_cli.kinds.steps.provenance import provenance
from conformal_cli.kinds.steps.tuning import affordable, draw_sample, learned_bins, with_own_keys
from conformal_cli.kinds.steps.writing import drift_edges, has_windows
from conformal_cli.kinds.table import columns_of, kind_of, promise_of, task_of
from conformal_cli.options import CalibrateOptions, ColumnOptions
from conformal_cli.schema.calibration import Recipe, Reference
from conformal_cli.threads import in_order
from conformal_cli.threshold import Threshold
from conformal_cli.threshold.guarantee import guarantee

_FEWEST_TUNING_ROWS = 10
_MANY_TIES = 0.01
_PROBE_ROWS = 64
_PROBE_NUMBERS = 1000


def calibrate_source(source: Source, flags: ColumnOptions, options: CalibrateOptions, run: Run) -> Threshold:
    if not len(source.sample(source.schema.names[:1])):
        raise DataError(f"{source.name} has a header but no rows to calibrate on. Check the step that wrote it")
    plan = plan_calibration(source, flags, options, run)
    model = model_column(plan.finder)
    if kind_of(plan.recipe).own_pass is None:
        threshold = _by_scores(plan, options, run, model)
    else:
        threshold = by_own_pass(plan, options, run, model)
    if model is not None:
        threshold = threshold.changed(columns=with_models(threshold.columns, model, run.tally, source.name))
    check_groups(source.name, (entry.group for entry in threshold.thresholds), run)
    _warn_of_repeated_ids(threshold, source.name, flags, run)
    threshold = threshold.changed(provenance=threshold.provenance.changed(allowed=sorted(run.allowed)))
    if unlabelled := threshold.provenance.unlabelled_rows:
        where = "" if flags.truth is None else " in --truth"
        run.warn(f"left out {counted(unlabelled, 'row')} of {source.name} that had no label{where}")
    return threshold.changed(guarantee=guarantee(threshold))


def _warn_of_repeated_ids(threshold: Threshold, name: str, flags: ColumnOptions, run: Run) -> None:
    if not (repeats := threshold.provenance.repeated_ids):
        return
    warning = (
        f"{counted(repeats, 'row')} of {name} repeat the {listed(threshold.columns.key)} of another, and copies or "
        "related rows skew the threshold. Remove any copies"
    )
    if kind_of(threshold).measure.has_each and threshold.columns.fold is None:
        warning += ". Name related rows with --example COL"
    if flags.truth is None:
        warning += ". If the rows are independent, pass --id none"
    run.warn(warning)


def _by_scores(plan: Plan, options: CalibrateOptions, run: Run, model: str | None) -> Threshold:
    source = plan.finder.source
    tuned = _tuned(plan, options, run)
    scored = _score(source, tuned, options, run, model)
    agreement = check_calibration(source.name, tuned.recipe, scored.samples, run)
    repeats = _repeated_ids(source, tuned.recipe, scored, options)
    if _ids_break_ties(scored, repeats):
        tuned = replace(tuned, recipe=tuned.recipe.changed(draws="id"), reader=replace(tuned.reader, draws="id"))
        scored = _score(source, tuned, options, run.preliminary())
    scored = columns_of(tuned.recipe).completed(scored, plan.finder, tuned.reader, run)
    if not scored.count:
        raise DataError(f"{source.name} has no usable rows left to calibrate on. Add labelled rows")
    return _with_agreement(_finished(plan.finder, tuned, scored, repeats, options, run), agreement)


def _with_agreement(threshold: Threshold, agreement: Agreement | None) -> Threshold:
    """A classifier's limits do not show how often it errs, which the check of later rows must know."""
    if agreement is None or agreement.expected is None:
        return threshold
    origin = threshold.provenance.changed(sampled_rows=agreement.rows, sampled_errors=agreement.errors)
    return threshold.changed(provenance=origin)


@dataclass(frozen=True)
class _Tuned:
    """A recipe with nothing left to learn, the rows that were set aside for that, and why its method was chosen."""

    recipe: Recipe
    reader: RowReader
    sample: Sample | None = None
    choice: str | None = None


def _tuned(plan: Plan, options: CalibrateOptions, run: Run) -> _Tuned:
    task = task_of(plan.recipe)
    if not task.needs_tuning(options):
        return _Tuned(plan.recipe, plan.reader())
    source = plan.finder.source
    reader = with_own_keys(plan.reader(), source, run)
    sample = draw_sample(source, reader, plan.recipe.seed, task.tuning_share, task.most_tuning_rows, run.preliminary())
    if task.chooses:
        sample = affordable(sample, task, options)
    recipe = learned_bins(plan.recipe, plan.bins, sample.rows)
    choice = None
    if task.chooses:
        recipe, choice = choose(recipe, sample, options)
    else:
        recipe = task_of(recipe).tuned(sample.rows, options)
    # The same columns as in the first pass, so that each row has the same key and is on the same side of the cut.
    draws = reader.draws if recipe.randomised else None
    return _Tuned(recipe, replace(reader, draws=draws, checks=columns_of(recipe).checks()), sample, choice)


def _score(source: Source, tuned: _Tuned, options: CalibrateOptions, run: Run, model: str | None = None) -> Scored:
    """The values of the `model` column are counted on the way."""
    recipe, reader = tuned.recipe, tuned.reader
    columns = columns_of(recipe)
    digester = Digester.of(recipe.columns)
    tuning_cut = tuned.sample.cut if tuned.sample else None
    # In a long table the unit is the example, whatever ids its items have.
    key = recipe.columns.key if recipe.columns.example is None else ()

    def score(chunk: Chunk) -> Scored:
        rows = reader.read(chunk)
        if rows.labelled is not None:
            chunk.tally["unlabelled"] += rows.count - int(np.count_nonzero(rows.labelled))
        if model is not None:
            count_models(chunk, model, rows.labelled)
        sample = sample_of(rows, chunk)
        has_negative_labels = rows.label is not None and bool((rows.label < 0).any())
        rows = columns.task.calibration_rows(rows)
        if tuning_cut is not None and rows.keys is not None:
            rows = rows.take(uniform(recipe.seed, Purpose.TUNING, rows.keys) >= tuning_cut)
        if chunk.selected_before_in_file < limits.RECOGNISED_ROWS:
            chunk.tally["digest"] += digester(chunk)
        ids = [keys_to_count(chunk, key)] if key else []
        probe = _probe(rows) if not chunk.selected_before_in_file else None
        scored = scored_rows(columns.task, rows, options)
        return replace(scored, ids=ids, samples=[sample], has_negative_labels=has_negative_labels, probe=probe)

    request = reader.request(*recipe.columns.key, model)
    return Scored.gathered(scan(source, request, score, run), recipe.columns.by)


def _probe(rows: Rows) -> Rows | None:
    if not rows.count or rows.lists is not None:
        return None
    if rows.probs is not None:
        return rows.take(np.arange(min(rows.count, _PROBE_ROWS)))
    # Plain numbers cost little, so more of them are taken, from all over the chunk.
    return rows.take(np.arange(0, rows.count, max(rows.count // _PROBE_NUMBERS, 1)))


def _repeated_ids(source: Source, recipe: Recipe, scored: Scored, options: CalibrateOptions) -> int:
    repeats = count_repeats(scored.ids)
    if repeats and (recipe.delta or options.max_auto_error):
        needed_by = "--delta" if recipe.delta else "--max-auto-error"
        raise dependent_rows(source.name, recipe.columns.key, repeats, needed_by, joined=bool(source.join.key))
    if repeats and recipe.breaks_ties:
        raise DataError(
            f"{source.name}: {counted(repeats, 'row')} repeat the {listed(recipe.columns.key)} of another, but "
            "ties=random needs a draw for each row. Name a key that tells rows apart with --id"
        )
    return repeats


def _ids_break_ties(scored: Scored, repeated_ids: int) -> bool:
    """Rows with equal outputs share a draw, and so over-cover. Where that is common, ids give each row its own."""
    every_row_has_one = sum(map(len, scored.ids)) >= scored.count and not repeated_ids
    if "draw_keys" not in scored.notes or not every_row_has_one:
        return False
    return count_repeats([scored.notes["draw_keys"]]) > _MANY_TIES * scored.count


def _finished(
    finder: Finder, tuned: _Tuned, scored: Scored, repeats: int, options: CalibrateOptions, run: Run
) -> Threshold:
    name = finder.source.name
    recipe = tuned.recipe
    task = task_of(recipe)
    tuning = tuned.sample.rows if tuned.sample else None
    if tuning is not None and tuning.count < _FEWEST_TUNING_ROWS:
        run.warn(f"only {counted(tuning.count, 'row')} could be set aside for tuning, so little was learned. Add rows")
    # Each of these is a sort, so they run side by side.
    jobs: list[Callable[[], Any]] = [
        partial(fit_threshold, task, scored, options.alpha, tuning, options.keep_scores, has_windows(task)),
        partial(drift_edges, task.watched(scored.scores), recipe.seed),
        partial(drift_edges, scored.notes.get("output"), recipe.seed),
    ]
    fit, score_edges, output_edges = in_order(jobs, run.threads)
    weights = scored.scores.get(WEIGHTS)
    origin = provenance(finder, recipe.columns, run.tally).changed(
        tuning_rows=tuning.count if tuning else 0,
        repeated_ids=repeats,
        effective_rows=None if weights is None else round(effective_rows(weights), 1),
        choice=tuned.choice,
    )
    threshold = Threshold(**asdict(fit.threshold.changed(provenance=origin)))
    has_truth_file = finder.flags.truth is not None
    calibrating = Calibrating(
        name, Fitted(threshold, task), fit.cells, scored, fit.row_cells, fit.delta, has_truth_file
    )
    covered = promise_of(recipe).review(calibrating, run)
    origin = origin.changed(hints=promise_of(recipe).hints(calibrating))
    # `report` would get the same count only if it judged the same rows by the same limits and draws.
    same_draws = (not recipe.randomised or recipe.draws == "output") and not recipe.breaks_ties
    if tuning is None and weights is None and same_draws:
        origin = origin.changed(covered=covered)
    # The rows of one example are not independent, so `drift` cannot watch them.
    reference = Reference(scores=score_edges, outputs=output_edges) if recipe.columns.example is None else Reference()
    if options.max_auto_error is not None and tuning is not None:
        threshold = threshold.changed(auto_lane=learn_auto_lane(calibrating, tuning, options.max_auto_error))
    return threshold.changed(provenance=origin, reference=reference, **task.file_fields(scored, tuning, options, name))
