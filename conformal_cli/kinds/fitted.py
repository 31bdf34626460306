"""A threshold file made ready to apply: its cells, its limits as arrays, and the regions that they give."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.calibrators import RESIDUALS
from conformal_cli.core.conformal import LevelLimits, Scoring, fixed_levels
from conformal_cli.core.draws import Purpose, uniform
from conformal_cli.core.limits import DrawnLimits, LimitTables, WeightedLimits, limit_tables, nested
from conformal_cli.core.rows import Rows
from conformal_cli.core.stored import StoredScores
from conformal_cli.core.ties import below_ties
from conformal_cli.kinds.cells import Cells
from conformal_cli.schema.calibration import Calibration, Entry, ScoreList

Scorer = TypeVar("Scorer", bound=Scoring[Any], covariant=True)


class Predictor(Protocol):
    """It holds nothing of an input, so that it can be sent to another machine."""

    threshold: Calibration
    alphas: list[float]
    cells: Cells

    @property
    def task(self) -> Any:
        """The kind's arithmetic."""

    def predict(self, rows: Any) -> Sequence[Any]:
        """A region for each level, for rows that `cells` has placed."""


class SplitPredictor(Generic[Scorer]):
    """Split conformal prediction. `tables[alpha][side]` has each cell's limit."""

    def __init__(self, threshold: Calibration, task: Scorer, limits: Sequence[float] = ()) -> None:
        """`limits` stand in for the entries' thresholds, where scores are held in another form than the file shows."""
        self.threshold, self.alphas, self.task = threshold, threshold.alphas, task
        self.cells = Cells.of(threshold)
        entries = threshold.thresholds
        tables = self._tables(limits or [entry.threshold for entry in entries], task.unseen_limit)
        if threshold.breaks_ties:
            self._highest_draws = self._tables((1 if entry.draw is None else entry.draw for entry in entries), 1.0)
        # The levels of an adapted file may have crossed, each following its own misses.
        self.tables = nested(tables) if threshold.adapted else tables
        self._fixed = fixed_levels(self.tables)
        self._stored: dict[tuple[str | None, bool], StoredScores] = {}

    def _tables(self, values: Iterable[float], unseen: float) -> LimitTables:
        """From a value for each entry of the file."""
        pairs = zip(self.threshold.thresholds, values, strict=True)
        placed = ((entry.alpha, entry.side, self.cells.index(entry), value) for entry, value in pairs)
        tables = limit_tables(placed, self.cells.count, unseen)
        if (owners := self.cells.owners) is None:
            return tables
        return {alpha: {side: table[owners] for side, table in level.items()} for alpha, level in tables.items()}

    def predict(self, rows: Rows) -> Sequence[Any]:
        return self.task.regions(rows, {alpha: self.limits(rows, alpha) for alpha in self.tables})

    def region(self, rows: Rows, alpha: float) -> Any:
        """One level alone. Where each level has a score of its own, only `predict` makes them nest."""
        return self.task.regions(rows, {alpha: self.limits(rows, alpha)})[0]

    def limits(self, rows: Rows, alpha: float) -> LevelLimits:
        if rows.tie_keys is not None:
            return self._drawn_limits(rows.tie_keys, alpha)
        if rows.weights is None:
            return self._fixed[alpha]
        share = alpha / len(self.task.sides)
        return {side: WeightedLimits.of(self.scores(side), share, rows.weights) for side in self.task.sides}

    def _drawn_limits(self, tie_keys: Array, alpha: float) -> LevelLimits:
        draws = uniform(self.threshold.seed, Purpose.PREDICTION_TIES, tie_keys)
        return {
            side: DrawnLimits(table, below_ties(table, self.task.slack_unit), self._highest_draws[alpha][side], draws)
            for side, table in self.tables[alpha].items()
        }

    def scores(self, side: str | None, mirrored: bool = False) -> StoredScores:
        """The stored scores of one side, or the RESIDUALS. `mirrored` turns each into its negative."""
        if (side, mirrored) not in self._stored:
            if side == RESIDUALS:
                lists = self.threshold.residuals
            else:
                lists = [stored for stored in self.threshold.scores if stored.side == side]
            self._stored[side, mirrored] = self._as_arrays(lists, mirrored)
        return self._stored[side, mirrored]

    def _as_arrays(self, lists: Sequence[ScoreList], mirrored: bool) -> StoredScores:
        values: list[Array] = [np.empty(0)] * self.cells.count
        weights: list[Array | None] = [None] * self.cells.count
        step = -1 if mirrored else 1
        for stored in lists:
            cell = self.cells.index(stored)
            values[cell] = step * np.array(stored.values)[::step]
            if stored.weights is not None:
                weights[cell] = np.array(stored.weights)[::step]
        return StoredScores(values, weights)


class PlainForm:
    """For adapting limits that a file shows as they are held, and that have no slack for ties."""

    def limit(self, entry: Entry) -> float:
        return entry.threshold

    def shown(self, limit: float) -> dict[str, Any]:
        """An entry's fields for this limit: the inverse of `limit`."""
        return {"threshold": limit}

    def with_slack(self, values: Array) -> Array:
        """Limits as regions compare scores with them."""
        return values

    def as_compared(self, scores: Array) -> Array:
        """Lowering a score by the slack for ties is the same as raising its limit."""
        return scores


def highest_covered(limits: Array) -> Array:
    """By cell, with one more entry for labels that have no cell."""
    return np.append(limits, -np.inf)


def scores_covered(scores: Array, highest: Array) -> Array:
    """Whether the region would hold the truth that has this score. No region reaches an infinite score."""
    return (scores <= highest) & (scores < np.inf)


def cells_of_rows(rows: Rows) -> Array:
    """`first_cells`, or one cell that broadcasts over all rows."""
    return np.zeros(1, int) if rows.first_cells is None else rows.first_cells
