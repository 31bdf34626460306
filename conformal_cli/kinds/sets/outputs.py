"""The columns that `predict` adds for sets."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from conformal_cli.core import Array
from conformal_cli.core.calibrators import WEIGHTS
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import Rows
from conformal_cli.kinds.fitted import Fitted, cells_of_rows
from conformal_cli.kinds.level_columns import AUTO, DECISION, P_VALUE, REVIEW, ROUTE, set_columns
from conformal_cli.kinds.outputs import Column, OutputColumns
from conformal_cli.kinds.sets.candidates import BLOCK_ROWS
from conformal_cli.kinds.sets.routing import Router
from conformal_cli.kinds.sets.task import SetTask
from conformal_cli.options import PredictOptions, require
from conformal_cli.values.arrays import coded, texts, to_arrow

CALIBRATED = "calibrated"


class SetOutputs(OutputColumns):
    results_name = "sets"

    def __init__(self, fitted: Fitted, options: PredictOptions) -> None:
        super().__init__(fitted, options)
        require(not options.p_values or self.threshold.scores, "--p-values needs a threshold made with --keep-scores")
        self._classes = texts(self.threshold.classes or [])
        self._router = Router(fitted) if options.route or self.threshold.auto_lane else None

    def columns(self, rows: Rows, regions: Sequence[Sets]) -> Iterator[Column]:
        for suffix, sets in zip(self.suffixes, regions, strict=True):
            yield from self._set_columns(rows, sets, suffix)
        if self._router is not None:
            auto, decisions = self._router.routes(rows, *regions)
            yield ROUTE, coded(auto.view(np.int8), texts([REVIEW, AUTO]))
            yield DECISION, self._decisions(rows, decisions)
        if self.options.p_values:
            yield from self._p_value_columns(rows)
        if self.options.probabilities:
            yield from self.probability_columns(rows)

    def probability_columns(self, rows: Rows) -> Iterator[Column]:
        probs = self.fitted.task.prepared(rows).probs
        assert probs is not None
        return self.by_class(probs)

    def by_class(self, probs: Array) -> Iterator[Column]:
        for name, values in zip(self.threshold.classes or [], probs, strict=True):
            yield f"{CALIBRATED}_{name}", to_arrow(np.ascontiguousarray(values, np.float64))

    def _set_columns(self, rows: Rows, sets: Sets, suffix: str) -> Iterator[Column]:
        assert rows.probs is not None
        return set_columns(sets.filled(rows.probs) if self.options.non_empty else sets, self._classes, suffix)

    def _decisions(self, rows: Rows, decisions: Array) -> pa.Array:
        return coded(decisions, self._classes)

    def _p_value_columns(self, rows: Rows) -> Iterator[Column]:
        best = np.zeros(rows.count)
        second = np.zeros(rows.count)
        for name, p_values in zip(self.threshold.classes or [], self._p_values(rows), strict=True):
            second = np.maximum(second, np.minimum(best, p_values))
            best = np.maximum(best, p_values)
            yield f"{P_VALUE}_{name}", to_arrow(p_values)
        yield "confidence", to_arrow(1 - second)
        yield "credibility", to_arrow(best)

    def _p_values(self, rows: Rows) -> Array:
        """Of shape (classes, rows)."""
        task = self.fitted.task
        assert isinstance(task, SetTask)
        scores = task.every_score(rows)
        cells = cells_of_rows(rows)
        if (slots := self.fitted.cells.slots) is not None:
            cells = cells + slots[:, None]
        cells = np.broadcast_to(cells, scores.shape)
        p_values = np.empty(scores.shape)
        # A few classes at a time, which keeps to the cache and, under --per-class, to one cell.
        step = max(BLOCK_ROWS // max(rows.count, 1), 1)
        for start in range(0, len(scores), step):
            some = slice(start, start + step)
            lowered = task.as_compared(scores[some])
            p_values[some] = self.fitted.scores(None).p_values(cells[some], lowered, rows.numbers.get(WEIGHTS, 1.0))
        return p_values

    def ease(self, rows: Rows, strictest: Sets) -> Array:
        """Lowest for empty sets, then for the largest; among equal sizes, for the least confident row."""
        by_size = np.where(strictest.sizes == 0, -1e6, -strictest.sizes)
        return by_size + rows.output.astype(np.float32) / 2

    def empties(self, regions: Sequence[Sets]) -> list[Array]:
        return [sets.sizes == 0 for sets in regions]
