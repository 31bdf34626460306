"""A Venn-Abers threshold made ready to apply."""

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.ranks import runs_by_value
from conformal_cli.core.rows import ClassRows
from conformal_cli.kinds.fitted import cells_of_rows
from conformal_cli.kinds.sets.probability_figures import positive_place
from conformal_cli.kinds.sets.task import SetTask, load_sets
from conformal_cli.kinds.venn_abers.isotonic import NOTHING_KNOWN, Steps
from conformal_cli.kinds.venn_abers.task import positive_probability
from conformal_cli.schema.calibration import Calibration, Cell


class VennAbersPredictor:
    def __init__(self, threshold: Calibration, task: SetTask) -> None:
        self.sets = sets = load_sets(threshold, task)
        self.threshold, self.alphas, self.cells, self.task = threshold, sets.alphas, sets.cells, task
        self.predict, self.region, self.limits = sets.predict, sets.region, sets.limits
        # By the first cell of their group.
        self._steps: dict[int, Steps] = {}
        for stored in threshold.probability_steps:
            steps = Steps(np.array(stored.cuts), np.array(stored.low), np.array(stored.high))
            self._steps[self.cells.index(Cell(group=stored.group))] = steps

    def pair(self, rows: ClassRows) -> tuple[Array, Array]:
        """The low and the high probability of the positive class."""
        scores = positive_probability(self.threshold, rows)
        low = np.empty(rows.count)
        high = np.empty(rows.count)
        for cell, own in runs_by_value(np.broadcast_to(cells_of_rows(rows), rows.count)):
            low[own], high[own] = self._steps.get(cell, NOTHING_KNOWN).at(scores[own])
        return low, high

    def calibrated(self, prepared: ClassRows) -> Array:
        return self.merged(*self.pair(prepared))

    def merged(self, low: Array, high: Array) -> Array:
        """One probability for each class, of shape (classes, rows)."""
        positive = high / (1 - low + high)
        return np.stack([1 - positive, positive] if positive_place(self.threshold) else [positive, 1 - positive])
