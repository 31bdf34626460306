"""Sets from lists: a listed truth is scored as in a table of every class, and any other scores infinity."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from conformal_cli.columns.find_classes import given_classes
from conformal_cli.columns.find_probs import Found, check_class_names, find_probabilities
from conformal_cli.columns.finder import Finder, joined_list
from conformal_cli.columns.vectors import packed_shape
from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import ByRank, Scores, reaching_rank
from conformal_cli.core.conformal import Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.lazy import lazy
from conformal_cli.core.limits import Limits
from conformal_cli.core.membership import Ragged, Sets
from conformal_cli.core.ranks import exact
from conformal_cli.core.rows import NOT_READ, Rows
from conformal_cli.errors import DataError, listed
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.kind import Candidate, Comparable, Discovery, Kind, Plan, Sample, no_model_output, some_labels
from conformal_cli.kinds.level_columns import DECISION, SET, SIZE, suffixes_for, written_sets
from conformal_cli.kinds.lists.columns import CandidateLists, ListReader, ListRows, Lists, read_candidates, truth_places
from conformal_cli.kinds.measure import Check, Findings, Measured, Slices, Slicing, Totals
from conformal_cli.kinds.method import AUTO_METHOD, TIES, TUNING
from conformal_cli.kinds.options import OWN_CANDIDATES, Accepted, refusing
from conformal_cli.kinds.predictor import Column, EmptyResults, Job, Predictor, SplitPredictor
from conformal_cli.kinds.promise import WHOLE_LIST, Description, assumption_on_lists, counts_as_miss, units_of
from conformal_cli.kinds.sets.calibrating import (
    SetComparison,
    decisions,
    figures_of_sets,
    finish_sets,
    ids_should_break_ties,
    in_stored_form,
    score_again,
    scored_classes,
    set_candidates,
)
from conformal_cli.kinds.sets.columns import set_options
from conformal_cli.kinds.sets.kind import ease_of_sets, route_column, router_for
from conformal_cli.kinds.sets.methods import BLOCK_ROWS, SET_METHODS, Candidates, SetMethod, Settings, within_limits
from conformal_cli.kinds.sets.report import SetMeasure, TrueClasses
from conformal_cli.kinds.sets.scoring import (
    EACH_CLASS,
    SetForm,
    SetScoring,
    automatic_error,
    covered_rows,
    guarantee_of_sets,
    load_sets,
    score_draws,
)
from conformal_cli.kinds.steps.fitting import Fit, OutOfReach, require_enough_rows, split_conformal
from conformal_cli.kinds.steps.scoring import Scored, score_rows, with_scores
from conformal_cli.kinds.steps.tuning import tune, tuning_share
from conformal_cli.kinds.sums import by_number, whole
from conformal_cli.kinds.table import method_of
from conformal_cli.layout import ClassScores, Layout, converted
from conformal_cli.options import CalibrateOptions, require
from conformal_cli.schema.calibration import Calibration, Recipe
from conformal_cli.schema.strict import must
from conformal_cli.values.arrays import lists, to_arrow
from conformal_cli.values.keys import keys_of

# Working on this many entries at a time keeps the temporary arrays in the cache.
_BLOCK_ENTRIES = 2**16

# A method that learns a number for each class, or follows their order, needs to know them all.
LIST_METHODS = {name: method for name, method in SET_METHODS.items() if method.learn is None and not method.ordered}
NO_CLASSES = "needs the same classes in every row, and these rows list their own"
TASK_NAME = "candidate_lists"


@dataclass(frozen=True)
class _Block(Ragged):
    probs: Array
    draws: Array | None

    @lazy
    def top(self) -> Array:
        return self.reduced(np.maximum, self.probs).astype(np.float64)

    @lazy
    def runner_up(self) -> Array:
        """0 in a list of one, as if the classes that it leaves out had no probability."""
        is_top = self.probs == np.repeat(self.top, self.sizes)
        below = self.reduced(np.maximum, self.probs * ~is_top)
        return np.where(self.reduced(np.add, is_top.astype(np.int32)) > 1, self.top, below)


def _scored_blocks(
    method: SetMethod, settings: Settings, lists: Lists, draws: Array | None
) -> Iterator[tuple[slice, _Block, Array]]:
    """Each block's rows, and the score of each of its entries."""
    for rows, entries in lists.blocks(_BLOCK_ENTRIES, BLOCK_ROWS):
        block = _Block(lists.sizes[rows], lists.probs[entries], None if draws is None else draws[rows])
        if not method.ranked:
            # Only a method that learns looks at a candidate's class, and lists take none of those.
            yield rows, block, method.score(Candidates(block, block.rows, np.empty(0, int), block.probs), settings)
            continue
        class_places = lists.class_places[entries]
        ranked = Candidates.in_rank_order(block, block.rows, class_places, block.probs)
        starts = block.starts.take(block.rows)
        in_class_order = np.empty(len(starts))
        in_class_order[starts + ranked.label] = method.score(ranked, settings)
        yield rows, block, in_class_order.take(starts + class_places)


def true_scores(method: SetMethod, settings: Settings, lists: Lists, draws: Array | None, places: Array) -> Array:
    """Each row's score for its truth; infinite where that is not listed (a negative place)."""
    scores = np.full(len(places), np.inf)
    for rows, block, entry_scores in _scored_blocks(method, settings, lists, draws):
        listed = np.flatnonzero(places[rows] >= 0)
        scores[listed + rows.start] = entry_scores[block.starts[listed] + places[rows][listed]]
    return scores


def prediction_sets(
    method: SetMethod, settings: Settings, lists: Lists, draws: Array | None, cells: Array | None, limits: Limits
) -> Sets:
    sizes = np.zeros(len(lists.sizes), np.int64)
    members = [np.empty(0, np.int32)]
    for rows, block, scores in _scored_blocks(method, settings, lists, draws):
        entry_rows = block.rows + rows.start
        inside = within_limits(method, scores, limits, 0 if cells is None else cells[entry_rows], entry_rows)
        member_rows, places = block.located(np.flatnonzero(inside))
        sizes[rows] = np.bincount(member_rows, minlength=len(block.sizes))
        members.append(places.astype(np.int32))
    return Sets(sizes, np.concatenate(members))


class ListScoring:
    sides: tuple[Side | None, ...] = (None,)
    unseen_limit = math.inf
    tracks_logarithm = False
    output_name = SetScoring.output_name

    def __init__(self, recipe: Recipe, method: SetMethod) -> None:
        self.recipe, self.method, self.slack_unit = recipe, method, method.slack_unit
        self.form = SetForm(recipe, method)
        self._settings = Settings(recipe.params, {}, None)

    def scores(self, rows: ListRows, stage: Purpose) -> Scores:
        draws = score_draws(self.recipe, rows, stage)
        return {None: true_scores(self.method, self._settings, rows.lists, draws, rows.listed_at)}

    def regions(self, rows: ListRows, levels: Levels) -> list[Sets]:
        draws = score_draws(self.recipe, rows, Purpose.PREDICTION)
        return [
            prediction_sets(self.method, self._settings, rows.lists, draws, rows.first_cells, limits[None])
            for limits in levels.values()
        ]

    def watched(self, scores: Scores) -> Array:
        return scores[None]


def _list_options(recipe: Recipe) -> Accepted:
    by_class = ("--per-class", "--clustered", "--keep-scores", "--p-values")
    weighted = "--weight and --half-life can call for every class, which a partial list cannot give. Leave them out"
    return {
        **set_options(recipe),
        **refusing(by_class, f"{{flag}} {NO_CLASSES}. Leave it out"),
        **refusing(("--weight", "--half-life"), weighted),
        "--each": "--each has no guarantee where the truth may not be listed. Use --by",
        "sets()": OWN_CANDIDATES,
    }


def _find_lists(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery[CandidateLists]:
    method = options.method
    layout = converted(shared, CandidateLists, label=finder.role("label"), example=finder.role("example"), partial=True)
    found = find_probabilities(finder, some_labels(finder, layout.label), layout.taken)
    if found is None:
        raise no_model_output(finder, layout, ["--probs COL"])
    require(
        method in (None, AUTO_METHOD, *LIST_METHODS),
        f"--method {method} {NO_CLASSES}. Use one of {', '.join(LIST_METHODS)}",
    )
    require(finder.flags.positive is None, "--positive is for a single probability column, not lists. Leave it out")
    classes = given_classes(finder) or []
    check_class_names(finder, classes)
    layout = replace(_placed(layout, found), logits=finder.flags.logits, order=tuple(classes))
    return Discovery(method or next(iter(LIST_METHODS)), layout, may_omit_truth=True)


def _locate_lists(finder: Finder, threshold: Calibration, layout: CandidateLists) -> CandidateLists:
    """`layout` with this file's lists: the columns that calibration used, unless a flag names others."""
    flags = finder.flags
    require(flags.positive is None, "--positive is for a single probability column, not lists. Leave it out")
    given = given_classes(finder)
    require(
        given is None or keys_of(given) == keys_of(layout.order),
        "--classes differs from that of calibration, and the threshold holds only for those. Leave it out",
    )
    calibrated = finder.present(layout.probs) if finder.names_apply else []
    if flags.probs is None and not calibrated:
        raise finder.not_found(
            f"calibration used {listed(layout.probs)}, which is missing. If the same model's lists are here under "
            "another name, say so with --probs COL",
            ["--probs COL"],
        )
    finder = finder.with_flags(probs=flags.probs or joined_list(calibrated), partial=True)
    found = find_probabilities(finder, [], layout.taken)
    assert found is not None
    logits = flags.logits or (layout.logits and found.columns == calibrated)
    if found.shape == "single" and finder.type_of(found.columns[0]) != "number":
        # Text with no list among its first rows does not show its shape. The reader checks each row.
        candidates = layout.candidates and finder.needed("candidates", "the candidates", ())
        found = replace(found, shape=layout.shape, candidates=candidates)
    if found.shape != layout.shape:
        wanted = "named candidates" if layout.shape == "pairs" else "candidates that go by their position"
        raise finder.error(
            f"calibration had lists of {wanted}, which {listed(found.columns, 4)} does not hold. Correct --probs or "
            "--candidates"
        )
    return replace(_placed(layout, found), logits=logits)


def _placed(layout: CandidateLists, found: Found) -> CandidateLists:
    return replace(layout, shape=found.shape, probs=tuple(found.columns), candidates=found.candidates)


def _check_lists(file: Calibration) -> None:
    layout = file.columns
    must(
        converted(layout, ClassScores).has_lists and len(layout.probs) == 1 and not file.classes,
        "the columns are not those of lists",
    )
    must(layout.weight is None and layout.score_column is None, "lists have no weights or ready-made scores")


def _calibrate_lists(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    tuned = tune(plan, ListComparison(options), options, run)
    scored = score_rows(tuned, partial(_score_lists, _list_scoring(tuned.recipe), options), options, run)
    if ids_should_break_ties(scored):
        tuned = tuned.with_recipe(tuned.recipe.changed(draws="id"))
        scored = score_again(tuned, partial(_score_lists, _list_scoring(tuned.recipe), options), scored, run)
    scoring = _list_scoring(tuned.recipe)
    fit = _fit_lists(scoring, scored, options.alpha, tuned.rows).with_windows()

    units, longer = units_of(tuned.recipe), "Export longer lists"
    if np.isposinf(scored.scores[None]).all():
        longer = "Check that --label spells the classes as the lists do, or export longer lists"
    OutOfReach(f"the truth is not listed in {{count}} {units} ({{share}})", longer, from_lists=True).review(fit, run)
    require_enough_rows(fit, units, f"Those rows get {WHOLE_LIST}", run)
    fitted = load_sets(fit.threshold, scoring)
    return finish_sets(tuned, fit, fitted, int(covered_rows(fit, fitted).sum()), options, run)


def _list_scoring(recipe: Recipe) -> ListScoring:
    return ListScoring(recipe, method_of(recipe))


def _score_lists(scoring: ListScoring, options: CalibrateOptions, rows: ListRows) -> Scored:
    rows = rows.with_labels()
    scored = scored_classes(scoring.recipe, rows, scoring.scores(rows, Purpose.CALIBRATION))
    if options.max_auto_error is not None:
        scored.extras.update(decisions(rows.top_class, rows.listed_at))
    return scored


def _fit_lists(scoring: ListScoring, scored: Scored, alphas: Sequence[float], tuning: Rows | None) -> Fit:
    calibrator = ByRank(scoring.sides, slack_unit=scoring.method.slack_unit, from_lists=True)
    return in_stored_form(
        scoring.form, split_conformal(scoring.recipe, scored, scoring.sides, calibrator, alphas, tuning)
    )


def _compare_lists(plan: Plan, sample: Sample[ListRows], options: CalibrateOptions) -> Comparable[ListRows]:
    """Refuses rows on which no method could keep the promise."""
    alpha = min(options.alpha)
    unlisted = float((sample.rows.listed_at < 0).mean())
    calibrating = sample.rows.count // 2
    if unlisted and reaching_rank(calibrating, unlisted * calibrating, exact(alpha), None, True) > calibrating:
        raise DataError(
            f"{plan.finder.source.name}: the truth is not listed in {unlisted:.1%} of the rows, so no method is sure "
            f"to reach {(1 - alpha) * 100:g}%. Export longer lists, or raise --alpha well above {unlisted:.3f}"
        )
    return ListComparison(options)


class ListComparison:
    cost_name = SetComparison.cost_name
    cost_figure = SetComparison.cost_figure
    not_tried: str | None = None

    def __init__(self, options: CalibrateOptions) -> None:
        self._options = options

    def candidates(self, recipe: Recipe, sample: Sample[ListRows]) -> list[Candidate]:
        return set_candidates(recipe, LIST_METHODS)

    def tuning_share(self, recipe: Recipe) -> float:
        return tuning_share(recipe, self._options.max_auto_error is not None)

    def learn(self, recipe: Recipe, tuning: ListRows) -> Recipe:
        return recipe

    def fit(
        self, recipe: Recipe, rows: ListRows, alphas: Sequence[float], tuning: ListRows
    ) -> SplitPredictor[ListScoring]:
        scoring = _list_scoring(recipe)
        scored = with_scores(recipe, rows, scoring.scores(rows, Purpose.CALIBRATION))
        return load_sets(_fit_lists(scoring, scored, alphas, tuning).threshold, scoring)

    def costs(self, recipe: Recipe, region: Sets, rows: ListRows, alpha: float) -> Array:
        return region.sizes

    def figures(self, recipe: Recipe, region: Sets, rows: ListRows, alpha: float) -> dict[str, Array]:
        truth = rows.listed_at
        return figures_of_sets(region, truth) | {"unlisted_rate": truth < 0}


def _lists_guarantee(threshold: Calibration, adapting: bool) -> str:
    unlisted = "A truth that is not listed"
    if adapting:
        claims = [f"{unlisted} counts as a miss, so this holds only while the lists themselves hold it that often."]
    else:
        claims = [counts_as_miss(unlisted, threshold, units_of(threshold)), assumption_on_lists(threshold) or ""]
    return guarantee_of_sets(threshold, adapting, *claims, automatic_error(threshold, adapting))


def _describe(threshold: Calibration) -> Description:
    return Description(WHOLE_LIST, units_of(threshold), EACH_CLASS)


class ListOutputs:
    def __init__(self, predictor: Predictor, job: Job) -> None:
        self._alphas, self._non_empty = predictor.alphas, job.options.non_empty
        self._suffixes = suffixes_for(predictor.alphas)
        self._router = router_for(predictor, job.options)
        self._empties = EmptyResults(predictor, job.options, "sets")

    def columns(self, rows: ListRows, regions: Sequence[Sets], tally: Counter[str]) -> Iterator[Column]:
        self._empties.count(rows, (sets.sizes == 0 for sets in regions), tally)
        if rows.has_labels:
            tally["labels"] += int(np.count_nonzero(rows.labelled))
            tally["unlisted"] += int(np.count_nonzero(rows.labelled & (rows.listed_at < 0)))
        for suffix, sets in zip(self._suffixes, regions, strict=True):
            yield from self._set_columns(rows, sets, suffix)
        if self._router is not None:
            auto, decisions = self._router.routes(rows, *regions)
            yield route_column(auto)
            yield DECISION, rows.lists.names_at(np.where(decisions < 0, -1, rows.lists.starts + decisions))

    def _set_columns(self, rows: ListRows, sets: Sets, suffix: str) -> Iterator[Column]:
        if self._non_empty:
            empty = np.flatnonzero((sets.sizes == 0) & (rows.lists.sizes > 0))
            sets = sets.with_added(empty, rows.lists[empty].top_places)
        entries = np.repeat(rows.lists.starts, sets.sizes) + sets.members
        yield SET + suffix, lists(sets.sizes, rows.lists.names_at(entries))
        yield SIZE + suffix, to_arrow(sets.sizes.astype(np.int32))

    def warn(self, tally: Counter[str], run: Run) -> None:
        self._empties.warn(tally, run)
        alpha = min(self._alphas)
        # One label in a short run can pass alpha by itself, and says little.
        if tally["unlisted"] > alpha * tally["labels"] + 1:
            run.warn(
                f"the truth was not listed in {tally['unlisted']:,} of {tally['labels']:,} labelled rows, so no "
                f"threshold could have held the misses to {alpha * 100:g}%. Export longer lists"
            )

    def ease(self, rows: ListRows, strictest: Sets) -> Array:
        return ease_of_sets(rows, strictest)


class ListMeasure:
    def __init__(self, finder: Finder, measured: Measured[Any]) -> None:
        self._sets = SetMeasure(finder, measured)
        self.measured, self.reader = self._sets.measured, self._sets.reader
        threshold = measured.threshold
        self._passed = (
            _passed_lists(finder, converted(threshold.columns, CandidateLists))
            if threshold and measured.written
            else None
        )

    def request(self) -> Request:
        request = self._sets.request()
        names = [*(request.columns or ())]
        if self._passed is not None:
            names.append(self._passed.candidates or self._passed.probs[0])
        # A dictionary of the sets' members would grow with the vocabulary.
        sets = {level.columns[0] for level in self.measured.written}
        return Request(names, request.numeric, set(request.repetitive) - sets)

    def add(self, chunk: Chunk, rows: ListRows, slices: Slices) -> Totals:
        truth = self._truth(chunk, rows)
        if truth.codes is not None:
            rows.listed_at = truth.codes
        slices |= self.measured.gate_cells(rows)
        # Only --classes bounds how many lines a table by class would have.
        if self.reader.layout.label is not None and self.reader.layout.order:
            slices["classes"] = truth.names
        outcomes = self._sets.outcomes(chunk, rows, truth, self._sets.read(chunk), self.measured.predicted(rows))
        totals = Totals()
        for level, (sets, outcome) in enumerate(outcomes):
            totals.add(level, outcome, slices | {"sizes": by_number(sets.sizes)}, rows.example)
        return totals

    def _truth(self, chunk: Chunk, rows: ListRows) -> TrueClasses:
        if self.reader.layout.label is None:
            return TrueClasses(whole(rows.count))
        labels = self.reader.label_names(chunk)
        lists = rows.lists if self._passed is None else read_candidates(chunk, self._passed)
        if lists is NOT_READ:
            return TrueClasses(labels)
        places = truth_places(chunk, self.reader.layout, lists, labels)
        return TrueClasses(labels, places, places >= 0)

    def finish(self, totals: Totals, slicing: Slicing, source: Source, run: Run) -> Findings:
        findings = self._sets.findings(totals, slicing)
        overall = findings.content["levels"][-1]["overall"]
        labelled = overall["rows"] - overall["unlabelled"]
        if labelled and overall.get("unlisted") == labelled:
            run.warn(
                f"no label of {source.name} is in its row's list. Check that labels and candidates are spelt alike"
            )
        return findings

    def check(self, check: Check) -> dict[str, Any]:
        return self._sets.check(check)


def _passed_lists(finder: Finder, calibrated: CandidateLists) -> CandidateLists | None:
    """Where predictions still show each row's candidates, unless --keep left them out."""
    if candidates := finder.present([calibrated.candidates]):
        return replace(calibrated, candidates=candidates[0])
    probs = finder.present(calibrated.probs)
    if calibrated.candidates is not None or not probs:
        return None
    is_named = packed_shape(finder.sample(probs[0])) == "pairs"
    return replace(calibrated, probs=tuple(probs)) if is_named == (calibrated.shape == "pairs") else None


LISTS = Kind(
    name=TASK_NAME,
    title="Methods for lists of candidates, with --partial",
    methods=LIST_METHODS,
    options=_list_options,
    scoring=ListScoring,
    spec=CandidateLists,
    find=_find_lists,
    locate=_locate_lists,
    check_file=_check_lists,
    reader=ListReader.of,
    load=load_sets,
    outputs=ListOutputs,
    calibrate=_calibrate_lists,
    guarantee=_lists_guarantee,
    describe=_describe,
    comparable=_compare_lists,
    written=written_sets,
    measure=ListMeasure,
    params=(TUNING, TIES),
)
