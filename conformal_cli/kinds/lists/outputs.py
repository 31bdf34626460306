"""The columns that `predict` adds for lists of candidates."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.membership import Sets
from conformal_cli.io.scan import Run
from conformal_cli.kinds.empties import EmptyResults
from conformal_cli.kinds.fitted import Predictor
from conformal_cli.kinds.level_columns import DECISION, SET, SIZE, suffixes_for
from conformal_cli.kinds.lists.reader import ListRows
from conformal_cli.kinds.outputs import Column, Job
from conformal_cli.kinds.sets.outputs import ease_of_sets, route_column, router_for
from conformal_cli.values.arrays import lists, to_arrow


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
