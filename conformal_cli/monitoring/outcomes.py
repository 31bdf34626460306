"""What labels say of earlier predictions. `adapt` and `drift --tolerance` both read them so."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import keys_in
from conformal_cli.columns.rows import RowReader
from conformal_cli.columns.times import TimeColumn
from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.draws import Purpose, combine, value_keys
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError
from conformal_cli.formats.pieces import Request
from conformal_cli.layout import Layout
from conformal_cli.monitoring.first_ledger import FirstPrints
from conformal_cli.monitoring.identity import RowPrints, output_keys
from conformal_cli.monitoring.labels import count_routes, note_unknown_labels, refuse_routed_labels
from conformal_cli.monitoring.trackers import Track, require_adaptable
from conformal_cli.sources.chunk import Chunk
from conformal_cli.sources.scan import Run, scan
from conformal_cli.sources.source import Source
from conformal_cli.tasks.binding import bind, group_columns
from conformal_cli.tasks.cells import recipe_groups
from conformal_cli.tasks.columns import Misses, TaskColumns
from conformal_cli.tasks.intervals.echoes import refuse_echoed_labels
from conformal_cli.tasks.level_columns import LevelColumns, route_columns
from conformal_cli.tasks.table import columns_of, task_of
from conformal_cli.threshold import Threshold
from conformal_cli.values.keys import Categories


@dataclass(frozen=True)
class Outcomes:
    """A chunk's labelled rows. `misses` is empty for raw scores, and `scores` without the model's output."""

    part: int
    file: str
    rows: Rows
    groups: Categories | None
    times: Array | None
    prints: RowPrints
    first_prints: FirstPrints | None
    misses: dict[Track, Array]
    scores: Scores
    can_shrink: Array | None
    # The groups of the rows that have no label yet, and how many those are.
    awaiting_groups: Categories | None
    awaiting: int


@dataclass(frozen=True)
class OutcomeReader:
    threshold: Threshold
    columns: TaskColumns
    reader: RowReader
    levels: list[LevelColumns]
    time: TimeColumn | None
    route: str | None
    # Whether the model's output is there, so that rows can be scored.
    scored: bool
    keeps_scores: bool = True

    @classmethod
    def find(cls, finder: Finder, threshold: Threshold, calendar: bool) -> "OutcomeReader":
        """For what `predict` wrote or, if the file has no predictions, for raw scores."""
        levels = columns_of(threshold).levels(finder, threshold)
        if levels:
            threshold = columns_of(threshold).resolved(threshold, levels[0])
        require_adaptable(threshold)
        if 0 < len(levels) < len(threshold.alphas):
            raise finder.error("a level of the threshold has no predictions. Give all that predict wrote")
        finder.needed("label", "the labels")
        time = TimeColumn.find(finder, calendar)
        if levels:
            layout = _with_model_output(finder, threshold)
        else:
            threshold, layout = bind(threshold, finder, labelled=True)
        columns = columns_of(threshold)
        if layout is not None:
            reader = columns.reader(layout, "optional")
        else:
            without_output = replace(
                columns.with_truth(finder).without_model_output(), by=group_columns(finder, threshold)
            )
            reader = replace(columns.reader(without_output, "optional"), draws=None)
        refuse_echoed_labels(finder, reader.layout.truth_columns, levels)
        routes = route_columns(finder, levels, always_routed=threshold.auto_lane is not None)
        return cls(threshold, columns, reader, levels, time, routes[0] if routes else None, layout is not None)

    def scan(self, source: Source, run: Run) -> Iterator[Outcomes]:
        names = [name for level in self.levels for name in level.columns]
        request = self.reader.request(*self.reader.layout.key, self.time.name if self.time else None, self.route)
        numeric = [name for level in self.levels for name in level.numeric_columns]
        request = Request({*(request.columns or ()), *names}, {*request.numeric, *numeric}, request.repetitive)
        yield from scan(source, request, self._read, run)
        refuse_routed_labels(source.name, run.tally)

    def _extract(self, chunk: Chunk) -> tuple[Rows, Array | None, Array | None, list[Misses]]:
        rows = self.reader.extract(chunk)
        note_unknown_labels(chunk, self.reader, rows)
        key = self.reader.layout.key
        ids = keys_in(chunk, key) if key else None
        times = self.time.read(chunk) if self.time else None
        return rows, ids, times, [self.columns.misses(chunk, self.reader, rows, level) for level in self.levels]

    def _read(self, chunk: Chunk) -> Outcomes:
        rows, ids, times, by_level = chunk.checked(self._extract)
        assert rows.label is not None and rows.labelled is not None
        if self.route is not None:
            count_routes(chunk, self.route, rows.labelled)
        groups = recipe_groups(self.threshold, rows.by)
        outputs = output_keys(rows) if self.scored else None
        issued = None if self.scored else reduce(combine, [level.result_keys() for level in by_level])
        prints = RowPrints.of(chunk, ids, groups, times, outputs, issued, value_keys(rows.label))
        first_prints = self._first_prints(chunk, rows, ids, groups, times, by_level) if self.threshold.counted else None
        labelled: Any = slice(None) if rows.labelled.all() else rows.labelled
        misses = {
            (level.alpha or 0, side): marks[labelled]
            for level, missed in zip(self.levels, by_level, strict=True)
            for side, marks in missed.by_side.items()
        }
        sizes = by_level[0].sizes if by_level else None
        awaiting = np.flatnonzero(~rows.labelled)
        rows = rows.with_labels()
        assert rows.label is not None
        return Outcomes(
            chunk.part,
            chunk.file,
            Rows(rows.count, label=rows.label if self.threshold.classes else None),
            groups and groups[labelled],
            None if times is None else times[labelled],
            prints[labelled],
            first_prints and first_prints[labelled],
            misses,
            self.columns.task.scores(rows, Purpose.PREDICTION) if self.scored and self.keeps_scores else {},
            None if sizes is None else sizes[labelled] != 1,
            groups and groups[awaiting],
            len(awaiting),
        )

    def _first_prints(
        self,
        chunk: Chunk,
        rows: Rows,
        ids: Array | None,
        groups: Categories | None,
        times: Array | None,
        by_level: list[Misses],
    ) -> FirstPrints:
        prints = FirstPrints.of(chunk, rows, ids, groups, times)
        for missed in by_level:
            if ids is None and times is None and missed.sizes is not None:
                contents = combine(prints.contents, value_keys(missed.sizes + missed.by_side[None] / 2))
                prints = replace(prints, contents=contents)
        return prints


def _with_model_output(finder: Finder, threshold: Threshold) -> Layout | None:
    """predict drops probabilities unless it is told to keep them."""
    if task_of(threshold).ready_made and not task_of(threshold).gives_intervals:
        return None
    try:
        return bind(threshold, finder, labelled=True)[1]
    except DataError:
        return None
