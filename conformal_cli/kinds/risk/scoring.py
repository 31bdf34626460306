"""Risk control: an item's score is the model's own, and the items that reach the cut are kept."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import TIE_DRAWS, ByRank, Calibrator, CellFit, Limit, Scores, reaching_rank
from conformal_cli.core.certify import Trials, loss_budget, raised_by_bets, recall_cut
from conformal_cli.core.conformal import Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.evidence import BETS_SHARE
from conformal_cli.core.limits import Limits
from conformal_cli.core.ranks import conformal_rank, exact, numbered, rows_of_cells
from conformal_cli.core.rows import ItemRows, Rows
from conformal_cli.core.ties import lowest_twin, reaches, to_float64, with_tie_slack
from conformal_cli.kinds.method import Method, by_name
from conformal_cli.kinds.predictor import cells_of_rows
from conformal_cli.kinds.promise import (
    EACH_GROUP,
    Description,
    counts_as_miss,
    promised_levels,
    units_of,
    usual_guarantee,
)
from conformal_cli.layout import ClassScores
from conformal_cli.schema.calibration import Calibration, Recipe, StoredLayout

# The arrays that risk control keeps of each row, as the fields of `Rows` that they are.
_ITEM_ARRAYS = ("probs", "marks", "example", "unlisted", "labelled")


@dataclass(frozen=True, kw_only=True)
class Items(ClassScores):
    """With `positive`, each row is one item. Otherwise each class of a row is."""

    # In the place of a label: one 0/1 column for each class.
    indicators: tuple[str, ...] = ()

    @property
    def truth_columns(self) -> tuple[str, ...]:
        return self.indicators or super().truth_columns

    @property
    def rows_are_items(self) -> bool:
        return self.example is not None

    def with_label(self, label: str | None) -> Self:
        return replace(self, label=label, indicators=())


def item_arrays(rows: Rows) -> Scores:
    return {name: array for name in _ITEM_ARRAYS if (array := getattr(rows, name)) is not None}


@dataclass(frozen=True)
class ItemScores:
    """`examples` counts from 0 without gaps."""

    scores: Array
    positive: Array
    examples: Array
    count: int

    @classmethod
    def of(cls, arrays: Scores) -> "ItemScores":
        probs = arrays["probs"]
        codes, distinct = numbered(example_keys(arrays))
        return cls(probs.reshape(-1), arrays["marks"].reshape(-1), np.tile(codes, len(probs)), len(distinct))

    @classmethod
    def positives(cls, arrays: Scores) -> "ItemScores":
        marks = arrays["marks"]
        scores = arrays["probs"][marks]
        keys = example_keys(arrays)[np.nonzero(marks)[1]]
        if (unlisted := arrays.get("unlisted")) is not None:
            # A true label with no column can never be recalled.
            scores = np.append(scores, np.full(unlisted.sum(), -np.inf, scores.dtype))
            keys = np.append(keys, np.repeat(example_keys(arrays), unlisted))
        codes, distinct = numbered(keys)
        return cls(scores, np.ones(len(scores), bool), codes, len(distinct))

    def highest(self, among: Array | slice) -> Array:
        """For each example."""
        best = np.full(self.count, -np.inf, self.scores.dtype)
        np.maximum.at(best, self.examples[among], self.scores[among])
        return best

    def limit(self, cut: float, rank: int | None, reachable_alpha: float | None = None) -> Limit:
        return self.with_cut(Limit(cut, self.count, rank, reachable_alpha), cut)

    def with_cut(self, limit: Limit, cut: float) -> Limit:
        """The cut is written as the decimal that a float32 score stands for."""
        return replace(limit, value=float(to_float64(np.array([cut], self.scores.dtype))[0]))


def example_keys(arrays: Scores) -> Array:
    """Outside a long table, each row is an example."""
    return arrays["example"] if "example" in arrays else np.arange(arrays["probs"].shape[-1])


@dataclass(frozen=True)
class RiskCalibrator:
    """`single_items` says that each example is one item, so that its loss is 0 or 1."""

    single_items: bool
    tuning: Rows | None


class RecallCuts(RiskCalibrator):
    """Conformal risk control; with a delta, the better of the Hoeffding-Bentkus bound and a bet, which share it."""

    def fit(self, cell: int, scores: Scores, alphas: Sequence[float], delta: float | None) -> CellFit:
        items = ItemScores.positives(scores)
        shares = 1 / np.bincount(items.examples)[items.examples]
        lost = float(shares[items.scores == -np.inf].sum())
        fit = CellFit({})
        for alpha in alphas:
            bets = delta * BETS_SHARE if delta is not None and not self.single_items else 0.0
            budget = loss_budget(items.count, exact(alpha), delta and delta - bets, self.single_items)
            reaching = reaching_rank(items.count, lost, exact(alpha), delta, from_lists=False)
            if reaching > conformal_rank(items.count, exact(alpha), delta):
                budget, bets = min(budget, items.count - reaching), 0.0
            cut = recall_cut(items.scores, shares, budget)
            if bets:
                cut = raised_by_bets(cut, items.scores, shares, items.examples, alpha, bets)
            rank = items.count - int(budget) if self.single_items else None
            fit.limits[alpha, None] = replace(items.limit(cut, rank), out_of_reach=lost)
        return fit


class ClaimCuts(RiskCalibrator):
    """The conformal rank of each answer's most confident false claim."""

    def fit(self, cell: int, scores: Scores, alphas: Sequence[float], delta: float | None) -> CellFit:
        items = ItemScores.of(scores)
        by_example: Scores = {None: items.highest(~items.positive)}
        if TIE_DRAWS in scores:
            by_example[TIE_DRAWS] = np.empty(items.count)
            by_example[TIE_DRAWS][items.examples] = scores[TIE_DRAWS]
        limits = ByRank((None,)).fit(cell, by_example, alphas, delta).limits
        return CellFit({key: items.with_cut(own, own.value) for key, own in limits.items()})


class PrecisionCuts(RiskCalibrator):
    """Learn-then-Test, over cuts that the tuning rows suggest."""

    @cached_property
    def _tuning_by_cell(self) -> list[Array | slice]:
        if self.tuning is None or self.tuning.first_cells is None:
            return []
        cells = self.tuning.first_cells
        return list(rows_of_cells(cells, int(cells.max(initial=0)) + 1))

    def _suggested_cuts(self, cell: int, dtype: np.dtype[Any]) -> Array:
        """The best score of each tuning example: of this cell's, if it has any."""
        if self.tuning is None or not self.tuning.count:
            return np.ones(1, dtype)
        arrays = item_arrays(self.tuning)
        if cell < len(self._tuning_by_cell):
            of_cell = {name: array[..., self._tuning_by_cell[cell]] for name, array in arrays.items()}
            arrays = of_cell if of_cell["probs"].size else arrays
        return ItemScores.of(arrays).highest(slice(None))

    def fit(self, cell: int, scores: Scores, alphas: Sequence[float], delta: float | None) -> CellFit:
        assert delta is not None
        items = ItemScores.of(scores)
        examples = None if self.single_items else items.examples
        suggested = self._suggested_cuts(cell, items.scores.dtype)
        trials = Trials.of(suggested, items.scores, ~items.positive, examples, items.count)
        fit = CellFit({})
        for alpha in alphas:
            if (best := trials.certify(alpha, delta)) is None:
                fit.limits[alpha, None] = items.limit(math.inf, None, trials.best_level(alpha, delta))
            else:
                fit.limits[alpha, None] = items.limit(float(trials.cuts[best]), None)
        return fit


@dataclass(frozen=True, kw_only=True)
class RiskMethod(Method):
    calibrator: Callable[..., Calibrator]
    # Which items are kept, given their scores, the cuts, and each row's cell.
    keeps: Callable[[Array, Limits, Array], Array]
    # The promise, with {levels} and {unit} to fill in; and how it reads where each row is one item.
    claim: str
    claim_for_rows: str | None = None
    # The report's figure that the promise is about.
    controlled: str
    # The cut that keeps the promise with no calibration rows.
    unseen_limit: float = math.inf
    needs_example: bool = False
    # Whether a draw for each example may break its ties.
    has_ties: bool = False


def at_least_the_cut(scores: Array, cuts: Limits, cells: Array) -> Array:
    return scores >= -with_tie_slack(-cuts.loosest)[cells]


def _above_the_cut(scores: Array, cuts: Limits, cells: Array) -> Array:
    """A claim that ties with the cut may be the false one that set it."""
    return scores > with_tie_slack(cuts.at(cells, np.arange(scores.shape[-1])))


def _from_the_very_cut(scores: Array, cuts: Limits, cells: Array) -> Array:
    """Only this cut was certified: a lower one keeps more, and may keep worse."""
    return reaches(scores, cuts.loosest[cells], cuts.derived(_lowest_twins)[cells])


def _lowest_twins(cuts: Array) -> Array:
    return np.array([lowest_twin(cut) for cut in cuts.tolist()])


RISK_METHODS = by_name(
    RiskMethod(
        "recall",
        "keep at least 1 - alpha of the positives",
        paper="Angelopoulos and others (2022), Conformal Risk Control",
        calibrator=RecallCuts,
        keeps=at_least_the_cut,
        claim="Mean recall is at least {levels} over new {unit}s that have a positive",
        claim_for_rows="At least {levels} of new positive rows are kept",
        controlled="recall",
        unseen_limit=-math.inf,
    ),
    RiskMethod(
        "precision",
        "at least 1 - alpha of what is kept is positive",
        paper="Angelopoulos and others (2021), Learn then Test",
        calibrator=PrecisionCuts,
        keeps=_from_the_very_cut,
        claim="Mean precision is at least {levels} over new {unit}s that keep anything",
        claim_for_rows="At least {levels} of the new rows that are kept are positive",
        controlled="precision",
        default_delta=0.05,
    ),
    RiskMethod(
        "claims",
        "every kept claim is true in 1 - alpha of the answers",
        paper="Mohri and Hashimoto (2024), Language Models with Conformal Factuality Guarantees",
        calibrator=ClaimCuts,
        keeps=_above_the_cut,
        claim="Every kept claim is true in at least {levels} of new answers",
        controlled="coverage",
        needs_example=True,
        has_ties=True,
    ),
)


def has_single_items(layout: Items | StoredLayout) -> bool:
    """Whether each row is one item and its own example, as in a binary file."""
    return layout.example is None and layout.positive is not None


class RiskScoring:
    """The region is a mark on each kept item, of shape (classes, rows)."""

    sides: tuple[Side | None, ...] = (None,)
    slack_unit = 0.0
    output_name = "the top probability"

    def __init__(self, recipe: Recipe, method: RiskMethod, counts_items: bool = False) -> None:
        self.recipe, self.method = recipe, method
        self.unseen_limit = method.unseen_limit
        # In a long table, whether an item that is listed twice would change the result.
        self.counts_items = counts_items or method.controlled in ("recall", "precision")

    def scores(self, rows: ItemRows, stage: Purpose) -> Scores:
        return item_arrays(rows)

    def regions(self, rows: ItemRows, levels: Levels) -> list[Array]:
        return [self.method.keeps(rows.probs, limits[None], cells_of_rows(rows)) for limits in levels.values()]

    def as_marks(self, region: Array) -> Array:
        return region


def risk_guarantee(threshold: Calibration, adapting: bool) -> str:
    method = RISK_METHODS[threshold.method]
    unscored = None
    if method.controlled == "recall" and threshold.columns.by and not has_single_items(threshold.columns):
        unscored = counts_as_miss("A positive with no score", threshold, units_of(threshold))
    return usual_guarantee(threshold, adapting, risk_claim(threshold, method), EACH_GROUP, unscored)


def risk_claim(threshold: Calibration, method: RiskMethod) -> str:
    for_rows = method.claim_for_rows if has_single_items(threshold.columns) else None
    unit = units_of(threshold).removesuffix("s")
    return (for_rows or method.claim).format(levels=promised_levels(threshold), unit=unit)


def risk_units(recipe: Recipe) -> str:
    is_recall = RISK_METHODS[recipe.method].controlled == "recall"
    return f"{units_of(recipe)} with a positive" if is_recall else units_of(recipe)


def describe_risk(threshold: Calibration) -> Description:
    keeps_all = RISK_METHODS[threshold.method].unseen_limit < 0
    return Description("everything kept" if keeps_all else "nothing kept or flagged", risk_units(threshold))
