"""Retrieval: keep enough of each query's items that one of them is relevant."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import Keys
from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import ByRank, CellFit, Scores
from conformal_cli.core.codes import KeyIndex
from conformal_cli.core.evidence import FEWEST_TRIALS, clear_winner
from conformal_cli.core.limits import Limits
from conformal_cli.core.membership import Ragged
from conformal_cli.core.ranks import at_rank, conformal_rank, exact, numbered
from conformal_cli.core.rows import ItemRows
from conformal_cli.core.ties import to_float64
from conformal_cli.errors import DataError, quoted
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.kind import Discovery, Kind, Plan, check_class_scores
from conformal_cli.kinds.measure import (
    Check,
    Findings,
    Keyed,
    Measured,
    Slices,
    Slicing,
    Totals,
    coverage_figures,
    coverage_tests,
)
from conformal_cli.kinds.method import Param, by_name
from conformal_cli.kinds.options import NO_TABLE_FOR_EACH, OWN_CANDIDATES, Accepted, output_columns, taking
from conformal_cli.kinds.predictor import FirstPass, SplitPredictor, WholeInput
from conformal_cli.kinds.promise import (
    WHOLE_LIST,
    Description,
    assumption_on_lists,
    counts_as_miss,
    units_of,
    usual_guarantee,
)
from conformal_cli.kinds.risk.calibrating import refuse_divided_examples, require_negatives, score_items, whole_examples
from conformal_cli.kinds.risk.columns import ItemReader, find_items, locate_items, locate_marks
from conformal_cli.kinds.risk.kind import RiskOutputs
from conformal_cli.kinds.risk.report import RiskMeasure, kept_figures, written_items
from conformal_cli.kinds.risk.scoring import (
    Items,
    ItemScores,
    RiskMethod,
    RiskScoring,
    at_least_the_cut,
    item_arrays,
    risk_claim,
)
from conformal_cli.kinds.steps.fitting import OutOfReach, finish, require_enough_rows, split_conformal
from conformal_cli.kinds.steps.scoring import score_rows
from conformal_cli.kinds.steps.tuning import set_aside, tuning_share
from conformal_cli.kinds.sums import Figures, Sums, gate, ratio
from conformal_cli.layout import Layout
from conformal_cli.options import CalibrateOptions, PredictOptions
from conformal_cli.schema.calibration import Calibration, Recipe
from conformal_cli.schema.strict import must

_SIGN_BIT = np.uint32(2**31)
_LARGEST_FLOAT32 = np.finfo(np.float32).max
_AUTO_SCORE = "auto"
SCORE = Param("score", _AUTO_SCORE, words=("raw", "relative", "rank", _AUTO_SCORE))
_MOST_TUNING_ITEMS = 500_000
_EACH_EXAMPLE = "group or example"


def _narrowed(scores: Array) -> Array:
    # Adding zero turns -0.0 into 0.0.
    return np.clip(scores, -_LARGEST_FLOAT32, _LARGEST_FLOAT32).astype(np.float32, copy=False) + np.float32(0)


def _falling(bits: Array) -> Array:
    """From a float32's bits to an integer that falls as the float rises, and back again."""
    return np.where(bits < _SIGN_BIT, bits ^ (_SIGN_BIT - np.uint32(1)), bits)


def _sort_keys(codes: Array, scores: Array) -> Array:
    """They sort by example, and then best first."""
    return codes.astype(np.int64, copy=False) << 32 | _falling(_narrowed(scores).view(np.uint32))


class Leaders:
    """The best scores of each example, by which an item's score is made relative, or turned into its rank.

    Scores are compared in float32, so that every file format gives the same order and the same gaps. With a `depth`,
    only that many of each example's items are held. Any other then ranks just behind them.
    """

    def __init__(self, examples: Array, scores: Array, depth: int | None = None) -> None:
        codes, self._examples = numbered(examples)
        keys = np.sort(_sort_keys(codes, scores))
        held = Ragged(np.bincount(codes))
        if depth is not None:
            starts = held.starts
            held = Ragged(np.minimum(held.sizes, depth))
            keys = keys[np.repeat(starts, held.sizes) + held.places]
        self._keys = keys
        self._sizes = held.sizes
        self._starts = held.starts

    def __len__(self) -> int:
        return len(self._keys)

    @classmethod
    def joined(cls, parts: Sequence["Leaders"], depth: int) -> "Leaders":
        examples = np.concatenate([np.repeat(part._examples, part._sizes) for part in parts])
        return cls(examples, np.concatenate([_scores_in(part._keys) for part in parts]), depth)

    def index(self) -> KeyIndex:
        """From an example's key to the code that `gaps` and `ranks` take."""
        return KeyIndex(self._examples)

    def gaps(self, codes: Array, scores: Array) -> Array:
        """Each score less its example's best."""
        best = _scores_in(self._keys.take(self._starts.take(codes)))
        return np.subtract(_narrowed(scores), best, dtype=np.float64)

    def ranks(self, codes: Array, scores: Array) -> Array:
        """1 more than the number of the example's items that score higher, so tied items share a rank."""
        return np.searchsorted(self._keys, _sort_keys(codes, scores)) - self._starts.take(codes) + 1.0


def _scores_in(keys: Array) -> Array:
    return _falling(keys.astype(np.uint32)).view(np.float32)


@dataclass(frozen=True)
class Merit:
    """How an item is rated, from its example's leaders and code and its own score. Higher means keep."""

    rate: Callable[[Leaders, Array, Array], Array]
    # How many of an example's best items decide what reaches a cut.
    depth: Callable[[float], int]


# The first is what `auto` keeps unless another is clearly better. A raw score is its own merit.
_MERITS = {
    "relative": Merit(Leaders.gaps, depth=lambda cut: 1),
    "raw": None,
    "rank": Merit(lambda leaders, codes, scores: -leaders.ranks(codes, scores), depth=lambda cut: math.ceil(-cut)),
}


def _merits_among(merit: Merit | None, examples: Array, scores: Array, chosen: Array | slice) -> Array:
    """Of the `chosen` items, where whole examples are at hand."""
    if merit is None:
        return to_float64(scores[chosen])
    leaders = Leaders(examples, scores)
    return merit.rate(leaders, leaders.index().find(examples[chosen]), scores[chosen])


@dataclass(frozen=True)
class HitCuts:
    """The conformal rank of each example's best positive item."""

    merit: Merit | None

    def positives(self, scores: Scores) -> ItemScores:
        """With their merits as scores."""
        examples, positive = scores["example"], scores["marks"][0]
        codes, distinct = numbered(examples)
        merits = _merits_among(self.merit, examples, scores["probs"][0], positive)
        return ItemScores(merits, np.ones(len(merits), bool), codes[positive], len(distinct))

    def fit(self, cell: int, scores: Scores, alphas: Sequence[float], delta: float | None) -> CellFit:
        positives = self.positives(scores)
        by_rank = ByRank((None,), from_lists=True).fit(cell, {None: -positives.highest(slice(None))}, alphas, delta)
        return CellFit({key: positives.with_cut(limit, 0.0 - limit.value) for key, limit in by_rank.limits.items()})


@dataclass(frozen=True, kw_only=True)
class HitMethod(RiskMethod):
    """Its calibrator is made from the merit that its parameter names."""


_HIT_METHODS = by_name(
    HitMethod(
        "hit",
        "keep a positive item in 1 - alpha of the examples",
        paper=(
            "Li, Park, Lee and Bastani (2024), TRAQ: Trustworthy Retrieval Augmented Question Answering via "
            "Conformal Prediction"
        ),
        params=(SCORE,),
        calibrator=HitCuts,
        keeps=at_least_the_cut,
        claim="At least one kept item is positive in at least {levels} of new examples",
        controlled="coverage",
        unseen_limit=-math.inf,
        needs_example=True,
    )
)


def _merit_of(recipe: Recipe) -> Merit | None:
    """None where an item's own score is its merit, whatever else its example holds."""
    return _MERITS.get(str(recipe.params[SCORE.name]))


def _hit_scoring(recipe: Recipe, method: RiskMethod) -> RiskScoring:
    """A repeated item changes the ranks of the others."""
    return RiskScoring(recipe, method, counts_items=recipe.params[SCORE.name] == "rank")


def _hit_options(recipe: Recipe) -> Accepted:
    return (
        taking("--delta")
        | output_columns(recipe)
        | NO_TABLE_FOR_EACH
        | {"sets()": OWN_CANDIDATES if _merit_of(recipe) else None}
    )


def _find_hits(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery[Items]:
    return replace(find_items(finder, shared, _HIT_METHODS["hit"]), may_omit_truth=True)


def _locate_hits(finder: Finder, threshold: Calibration, layout: Items) -> Items:
    if _merit_of(threshold) is not None and layout.example is None:
        raise finder.error(
            f"each item is judged beside the others of its {quoted(threshold.columns.example)}, and that column is "
            "missing. Add it under that name"
        )
    return locate_items(finder, threshold, layout)


def _check_hits(file: Calibration) -> None:
    check_class_scores(file)
    must(file.columns.example and file.columns.positive, "the columns are not those of a long table")
    must(file.params[SCORE.name] != _AUTO_SCORE, "the score was never chosen")


def _calibrate_retrieval(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    method, params = _HIT_METHODS[plan.recipe.method], plan.recipe.params
    chooses = params[SCORE.name] == _AUTO_SCORE
    tuned = set_aside(plan, run, tuning_share(plan.recipe, chooses), _MOST_TUNING_ITEMS)
    if chooses and tuned.rows is not None:
        params = params | {SCORE.name: _best_merit(method, tuned.rows, options.alpha)}
        tuned = tuned.with_recipe(tuned.recipe.changed(params=params))
    recipe, merit = tuned.recipe, _MERITS[str(params[SCORE.name])]

    scored = score_rows(tuned, partial(score_items, recipe), options, run)
    # A hit rests on the positives, but it also needs the examples that have none.
    if run.tally["rejected"]:
        require_negatives(scored, run)
    scored = whole_examples(tuned, scored, merit is _MERITS["rank"], run)
    refuse_divided_examples(recipe, scored)

    fit = split_conformal(recipe, scored, (None,), method.calibrator(merit), options.alpha, tuned.rows)
    problem = "no positive item is listed in {count} examples ({share})"
    OutOfReach(problem, "Retrieve more items for each", from_lists=True).review(fit, run)
    require_enough_rows(fit, "examples", f"Those examples get {WHOLE_LIST}", run, no_limit=method.unseen_limit)
    return finish(tuned, fit, None, run)


def _best_merit(method: RiskMethod, tuning: ItemRows, alphas: Sequence[float]) -> str:
    assert tuning.example is not None
    winner = 0
    if len(numbered(tuning.example)[1]) >= FEWEST_TRIALS:
        winner = clear_winner(np.array([_items_kept(method, merit, tuning, alphas) for merit in _MERITS.values()]))
    return list(_MERITS)[winner]


def _items_kept(method: RiskMethod, merit: Merit | None, tuning: ItemRows, alphas: Sequence[float]) -> Array:
    """How many items each tuning example keeps, averaged over the levels."""
    assert tuning.example is not None
    codes, _ = numbered(tuning.example)
    merits = _merits_among(merit, tuning.example, tuning.probs[0], slice(None))
    # At the usual rank: so few examples could seldom show that the lists are long enough.
    scores = np.sort(-HitCuts(merit).positives(item_arrays(tuning)).highest(slice(None)))
    cuts = [-at_rank(scores, conformal_rank(len(scores), exact(alpha))) for alpha in alphas]
    kept = [method.keeps(merits, Limits(np.array([cut])), np.zeros(1, int)) for cut in cuts]
    return np.bincount(codes, np.mean(kept, axis=0))


def _retrieval_guarantee(threshold: Calibration, adapting: bool) -> str:
    claim = risk_claim(threshold, _HIT_METHODS[threshold.method])
    unlisted = counts_as_miss("An example that lists no positive", threshold, "examples")
    return usual_guarantee(threshold, adapting, claim, _EACH_EXAMPLE, unlisted, assumption_on_lists(threshold))


def _describe(threshold: Calibration) -> Description:
    return Description(WHOLE_LIST, units_of(threshold), _EACH_EXAMPLE)


def _hit_first_pass(threshold: Calibration, options: PredictOptions) -> FirstPass | None:
    merit = _merit_of(threshold)
    return None if merit is None else partial(AmongLeaders, merit=merit)


class AmongLeaders:
    """A predictor that rates each item beside the best of its example."""

    def __init__(self, predictor: SplitPredictor[Any], whole: WholeInput, merit: Merit) -> None:
        self.threshold, self.alphas = predictor.threshold, predictor.alphas
        self.cells, self.scoring = predictor.cells, predictor.scoring
        self._predictor, self._merit = predictor, merit
        cuts = np.concatenate([table[None] for table in predictor.tables.values()])
        depth = max(merit.depth(float(cuts[np.isfinite(cuts)].min(initial=0))), 1)

        def lead(rows: ItemRows) -> list[Leaders]:
            assert rows.example is not None
            return [Leaders(rows.example, rows.probs[0], depth)]

        def merge(earlier: list[Leaders], later: list[Leaders]) -> list[Leaders]:
            parts = earlier + later
            # Joining only now and then keeps the sorting in proportion to the input.
            return [Leaders.joined(parts, depth)] if sum(map(len, parts)) > 4 * len(parts[0]) + 2**18 else parts

        self._leaders = Leaders.joined(whole.folded(lead, merge), depth)
        self._index = self._leaders.index()

    def predict(self, rows: ItemRows) -> Sequence[Array]:
        return self._predictor.predict(self._rated(rows) if rows.count else rows)

    def _rated(self, rows: ItemRows) -> ItemRows:
        assert rows.example is not None
        codes = self._index.find(rows.example)
        if codes.min() < 0:
            raise DataError("the input gave other examples when it was read again. Save it, and pass the saved rows")
        return replace(rows, probs=self._merit.rate(self._leaders, codes, rows.probs[0])[None])


class HitMeasure:
    def __init__(self, finder: Finder, measured: Measured[ItemReader]) -> None:
        self.measured = measured
        self._items = RiskMeasure(finder, measured)

    def request(self) -> Request:
        return self._items.request()

    def add(self, chunk: Chunk, rows: ItemRows, slices: Slices) -> Keyed[Totals, Keys]:
        return self._items.add(chunk, rows, slices)

    def finish(self, totals: Keyed[Totals, Keys], slicing: Slicing, source: Source, run: Run) -> Findings:
        return self._items.findings(totals, "hits", _hit_figures, slicing, source)

    def check(self, check: Check) -> dict[str, Any]:
        return gate(coverage_tests(check, _hits), check.false_alarm_rate)


def _hits(sums: Sums, side: Side | None) -> tuple[Array, Array]:
    return sums.count("labelled", "found"), sums.count("labelled")


def _hit_figures(sums: Sums) -> Figures:
    # Recall would leave out the positives that only --truth has, and so flatter.
    kept = {name: values for name, values in kept_figures(sums).items() if not name.startswith("recall")}
    unlisted = {"unlisted": kept["no_positive"], "unlisted_rate": ratio(kept["no_positive"], sums.count("labelled"))}
    return coverage_figures(sums, _hits) | kept | unlisted


RETRIEVAL = Kind(
    name="retrieval",
    title="A method for retrieval (a long table, with --example)",
    methods=_HIT_METHODS,
    options=_hit_options,
    scoring=_hit_scoring,
    spec=Items,
    find=_find_hits,
    locate=_locate_hits,
    locate_labels=locate_marks,
    check_file=_check_hits,
    reader=ItemReader.of,
    first_pass=_hit_first_pass,
    outputs=RiskOutputs,
    calibrate=_calibrate_retrieval,
    guarantee=_retrieval_guarantee,
    describe=_describe,
    written=written_items,
    measure=HitMeasure,
)
