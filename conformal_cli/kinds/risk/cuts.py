"""Calibrators for risk control: from one cell's items to its cut. The unit is the example."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.calibrators import TIE_DRAWS, ByRank, CellFit, Limit, Scores, reaching_rank
from conformal_cli.core.certify import Trials, loss_budget, raised_by_bets, recall_cut
from conformal_cli.core.evidence import BETS_SHARE
from conformal_cli.core.ranks import conformal_rank, exact, numbered, rows_of_cells
from conformal_cli.core.rows import Rows
from conformal_cli.core.ties import to_float64

# The arrays that risk control keeps of each row, as the fields of `Rows` that they are.
ITEM_ARRAYS = ("probs", "marks", "example", "unlisted", "labelled")


def item_arrays(rows: Rows) -> Scores:
    return {name: array for name in ITEM_ARRAYS if (array := getattr(rows, name)) is not None}


@dataclass(frozen=True)
class Items:
    """`examples` counts from 0 without gaps."""

    scores: Array
    positive: Array
    examples: Array
    count: int

    @classmethod
    def of(cls, arrays: Scores) -> "Items":
        probs = arrays["probs"]
        codes, distinct = numbered(example_keys(arrays))
        return cls(probs.reshape(-1), arrays["marks"].reshape(-1), np.tile(codes, len(probs)), len(distinct))

    @classmethod
    def positives(cls, arrays: Scores) -> "Items":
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
        items = Items.positives(scores)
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
        items = Items.of(scores)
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
        return Items.of(arrays).highest(slice(None))

    def fit(self, cell: int, scores: Scores, alphas: Sequence[float], delta: float | None) -> CellFit:
        assert delta is not None
        items = Items.of(scores)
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
