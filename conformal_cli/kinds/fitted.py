"""A threshold file made ready to apply: its task, its cells, and its limits as arrays."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import RESIDUALS
from conformal_cli.core.conformal import Conformal, LevelLimits
from conformal_cli.core.draws import Purpose, uniform
from conformal_cli.core.limits import DrawnLimits, LimitTables, limit_tables, nested
from conformal_cli.core.rows import Rows
from conformal_cli.core.stored import StoredScores
from conformal_cli.core.ties import below_ties
from conformal_cli.kinds.cells import Cells
from conformal_cli.kinds.task import Task
from conformal_cli.schema.calibration import Calibration, ScoreList


class Fitted(Conformal[Any]):
    task: Task[Any, Any]

    def __init__(self, threshold: Calibration, task: Task[Any, Any]) -> None:
        self.threshold, self.alphas = threshold, threshold.alphas
        self.cells = Cells.of(threshold)
        entries = threshold.thresholds
        tables = self._tables(map(task.limit, entries), task.unseen_limit)
        if threshold.breaks_ties:
            self._highest_draws = self._tables((1 if entry.draw is None else entry.draw for entry in entries), 1.0)
        # The levels of an adapted file may have crossed, each following its own misses.
        super().__init__(task, nested(tables) if threshold.adapted else tables, self.scores)
        self._stored: dict[tuple[str | None, bool], StoredScores] = {}

    def _tables(self, values: Iterable[float], unseen: float) -> LimitTables:
        """From a value for each entry of the file."""
        pairs = zip(self.threshold.thresholds, values, strict=True)
        placed = ((entry.alpha, entry.side, self.cells.index(entry), value) for entry, value in pairs)
        tables = limit_tables(placed, self.cells.count, unseen)
        if (owners := self.cells.owners) is None:
            return tables
        return {alpha: {side: table[owners] for side, table in level.items()} for alpha, level in tables.items()}

    def limits(self, rows: Rows, alpha: float) -> LevelLimits:
        if rows.tie_keys is None:
            return super().limits(rows, alpha)
        draws = uniform(self.threshold.seed, Purpose.PREDICTION_TIES, rows.tie_keys)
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

    def highest_covered(self, alpha: float, side: Side | None) -> Array:
        """The highest score that each cell covers, then one more entry for labels that have no cell."""
        return np.append(self.task.with_slack(self.tables[alpha][side]), -np.inf)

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


def cells_of_rows(rows: Rows) -> Array:
    """`first_cells`, or one cell that broadcasts over all rows."""
    return np.zeros(1, int) if rows.first_cells is None else rows.first_cells
