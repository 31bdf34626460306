"""Outliers in SQL: a cut for each level, and a join that finds the p-value among the calibration scores."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.rows import ScoreRows
from conformal_cli.core.ties import to_float64
from conformal_cli.kinds.level_columns import OUTLIER, P_VALUE
from conformal_cli.kinds.outliers import DIRECTION, OutlierScoring
from conformal_cli.kinds.predictor import SplitPredictor
from conformal_cli.layout import SCORE
from conformal_cli.queries.form import Added, Cuts, Sql, Translation, finite_number
from conformal_cli.queries.query import refuse_many_values
from conformal_cli.queries.terms import Operand, Term, all_of, case

# Most engines join on a range by trying every pair, so the scores are cut into bands, on which they can hash.
_MOST_BANDS = 256
_FEWEST_IN_BAND = 16


def _added(translation: Translation) -> Added:
    return Added(dict(_OutlierTerms(translation).columns()))


class _OutlierTerms:
    def __init__(self, translation: Translation) -> None:
        self.query, self.threshold, self.levels = translation.query, translation.threshold, translation.levels
        self.first_cells, self.of_group = translation.first_cells, translation.of_group
        self.fitted: SplitPredictor[OutlierScoring] = translation.fitted
        self._scoring, self._column = self.fitted.scoring, translation.layout.roles[SCORE]

    def columns(self) -> Iterator[tuple[str, Term]]:
        score = finite_number(self.query, "score", self._column)
        oddness = self.query.step("oddness", -score if self._scoring.low_is_odd else score)
        yield P_VALUE, self._p_value(oddness)
        for alpha, suffix in self.levels:
            cuts = self._cuts_past(self.fitted.tables[alpha][None][self.first_cells])
            yield OUTLIER + suffix, oddness >= cuts.term(self.query, self._column, partial(self.of_group, "cut"))

    def _cuts_past(self, scores: Array) -> Cuts:
        """The least oddness that is above each score, and no tie with it."""

        def is_past(oddness: Array) -> Array:
            numbers = to_float64(-oddness if self._scoring.low_is_odd else oddness)
            return self._scoring.least_oddness(ScoreRows(len(scores), score=numbers)) > scores

        return Cuts.of(is_past, scores.shape)

    def _p_value(self, oddness: Term) -> Term:
        """The table has a row for each stretch between two scores of a cell, so each oddness lies in just one."""
        query = self.query
        by_cell = {self.fitted.cells.index(stored): stored.values for stored in self.threshold.scores}
        edges = _band_edges(list(by_cell.values()))
        tops = [np.union1d(by_cell.get(cell, []), [*edges, np.inf]) for cell in self.first_cells.tolist()]
        cells = np.repeat(self.first_cells, [len(own) for own in tops])
        refuse_many_values(len(cells))
        top = np.concatenate(tops)
        bottom = np.concatenate([np.append(-np.inf, own[:-1]) for own in tops])

        keys = {"band": (self._band(oddness, self._cuts_past(edges), 0, len(edges)), np.searchsorted(edges, top))}
        if self.threshold.columns.by:
            keys["cell"] = (self.of_group("cell", self.first_cells), cells)
        own = {name: query.step(name, query.constant(key)) for name, (key, _) in keys.items()}
        table = query.table("p_values", [oddness, *own.values()])
        matches = [own[name].equals(table.column(f"{name}_is", values.tolist())) for name, (_, values) in keys.items()]

        def end(name: str, scores: Array) -> Term:
            return self._cuts_past(scores).term(query, self._column, lambda cuts: table.column(name, cuts.tolist()))

        table.on = all_of([*matches, oddness >= end("from", bottom), oddness < end("before", top)])
        return table.column("p_value", self.fitted.scores(None).p_values(cells, top, 1.0).tolist()).as_double()

    def _band(self, oddness: Term, edges: Cuts, first: int, last: int) -> Operand:
        """A binary search."""
        if first == last:
            return first
        middle = (first + last) // 2
        is_below = oddness < edges[middle].term(self.query, self._column)
        lower = self._band(oddness, edges, first, middle)
        return case((is_below, lower), otherwise=self._band(oddness, edges, middle + 1, last))


def _band_edges(scores_by_cell: list[list[float]]) -> Array:
    scores = np.unique(np.concatenate(scores_by_cell))
    bands = int(np.clip(len(scores) // (len(scores_by_cell) * _FEWEST_IN_BAND), 2, _MOST_BANDS))
    return np.unique(scores[np.arange(1, bands) * len(scores) // bands])


SQL = Sql(_added, methods=("outlier",), column_keys=(SCORE.name,), params=(DIRECTION.name,))
