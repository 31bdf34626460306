"""`predict`: a plan that turns each chunk into output rows, and the ways to run it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from conformal_cli.errors import DataError, counted, listed
from conformal_cli.maths import Array
from conformal_cli.maths.draws import Purpose, shuffled
from conformal_cli.maths.risk import discovery_cut
from conformal_cli.options import Columns, Predicting, require
from conformal_cli.records import record
from conformal_cli.steps.additions import Additions, Issue, check_requests
from conformal_cli.steps.binding import bind
from conformal_cli.steps.rule import Rule
from conformal_cli.steps.scoring import row_reader
from conformal_cli.tables import kernels
from conformal_cli.tables.arrays import as_batch, conformed, empty_batch, to_arrow, value_type
from conformal_cli.tables.chunk import Chunk
from conformal_cli.tables.find_probs import family
from conformal_cli.tables.finder import Finder
from conformal_cli.tables.layout import Layout
from conformal_cli.tables.predictions import POSITION, SET_TYPE
from conformal_cli.tables.rows import RowReader, Rows
from conformal_cli.tables.scan import Run, fold, scan
from conformal_cli.tables.source import Source
from conformal_cli.threshold import Threshold

Encoded = TypeVar("Encoded")


@record
class Predictor:
    """Holds nothing of the source, so that it can be sent to another machine."""

    reader: RowReader
    additions: Additions
    passed: list[str]

    def __call__(self, chunk: Chunk) -> pa.RecordBatch:
        rows = self.reader.read(chunk)
        return self.output(chunk, rows, *self.issue(chunk, rows))

    def issue(self, chunk: Chunk, rows: Rows) -> tuple[Array | None, Issue]:
        rule = self.additions.rule
        first_cells = rule.first_cells(rows)
        if first_cells is not None:
            chunk.tally["unseen"] += int(np.count_nonzero(first_cells == rule.cells.known))
        return first_cells, self.additions.issue(rows, first_cells)

    def output(self, chunk: Chunk, rows: Rows, first_cells: Array | None, issue: Issue) -> pa.RecordBatch:
        names, added = zip(*self.additions.of(rows, first_cells, issue), strict=True)
        positions = self.passed == [POSITION]
        passed = [to_arrow(chunk.start + chunk.positions)] if positions else chunk.batch.select(self.passed).columns
        return pa.RecordBatch.from_arrays([*passed, *added], names=[*self.passed, *names])


class Prediction:
    """With `added_only`, the caller keeps the `passed` columns, and gets POSITION if rows can move or drop out."""

    def __init__(
        self,
        source: Source,
        threshold: Threshold,
        flags: Columns,
        options: Predicting,
        run: Run,
        added_only: bool = False,
    ) -> None:
        self._source, self._options, self._run = source, options, run
        self.finder = finder = Finder(source, flags, threshold.columns)
        require(options.online or flags.truth is None, "--truth is for --online; otherwise predict needs no labels")
        self.threshold, layout = bind(threshold, finder, labelled=options.online)
        check_requests(self.threshold, options)
        reader = row_reader(self.threshold, layout, "optional" if options.online else "unused", bool(options.hardest))
        additions = Additions(Rule(self.threshold), options, -1.0 if options.fdr else None)
        self.passed = _passed_columns(finder, layout, options)
        positions = [POSITION] if options.hardest or run.reject else []
        self.predictor = Predictor(reader, additions, positions if added_only else self.passed)
        self.request = reader.request(passed=() if added_only else self.passed)

        unread = empty_batch(pa.schema(map(source.schema.field, self.request.among(source.schema))))
        self.blank = self.predictor(Chunk(unread))
        fields, count = list(self.blank.schema), len(self.predictor.passed)
        added = [_declared(field) for field in fields[count:]]
        self.set_columns = [field.name for field in added if field.type == SET_TYPE]
        self.schema = pa.schema([*(field.with_nullable(True) for field in fields[:count]), *added])
        taken = {field.name.casefold() for field in added}
        if clashes := [name for name in self.passed if name.casefold() in taken]:
            raise DataError(
                f"{source.name} already has {listed(clashes)}, which predict would add. Rename it, or choose the "
                "columns to pass through with --keep"
            )

    def batches(self, encode: Callable[[pa.RecordBatch], Encoded]) -> Iterator[Encoded]:
        """The output in order. `encode` runs on the worker threads."""
        predictor = self._with_discovery_cut() if self._options.fdr else self.predictor
        if self._options.hardest:
            yield encode(self._hardest(self._options.hardest))
        else:
            yield from scan(self._source, self.request, lambda chunk: encode(predictor(chunk)), self._run)
        warn_of_unseen_groups(self.threshold, self._run.tally["unseen"], self._run)

    def _with_discovery_cut(self) -> Predictor:
        """A first pass counts the p-values, of which there are only as many as calibration rows."""
        reader, rule = self.predictor.reader, self.predictor.additions.rule

        def count(chunk: Chunk) -> tuple[Array, Array]:
            rows = reader.read(chunk)
            return np.unique(rule.p_values(rows, rule.first_cells(rows)), return_counts=True)

        def merge(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
            values, which = np.unique(np.append(first[0], second[0]), return_inverse=True)
            return values, np.bincount(which, np.append(first[1], second[1]), len(values))

        p_values, counts = fold(self._source, reader.request(), count, merge, self._run.preliminary())
        cut = discovery_cut(p_values, counts, self._options.fdr or 0)
        return replace(self.predictor, additions=replace(self.predictor.additions, discovery_cut=cut))

    def _hardest(self, wanted: int) -> pa.RecordBatch:
        predictor, seed, side = self.predictor, self.threshold.seed, self.threshold.side

        def best(keys: Array) -> Array:
            near = np.arange(keys.shape[1])
            if len(near) > wanted:
                near = np.flatnonzero(keys[-1] <= np.partition(keys[-1], wanted - 1)[wanted - 1])
            return near[np.lexsort(keys[:, near])[:wanted]]

        def rank(chunk: Chunk) -> tuple[Array, pa.RecordBatch]:
            rows = predictor.reader.read(chunk)
            first_cells, issue = predictor.issue(chunk, rows)
            assert rows.keys is not None
            keys = np.stack([shuffled(seed, Purpose.ORDER, rows.keys) >> np.uint64(11), _ease(rows, issue, side)])
            chosen = best(keys)
            output = kernels.take(predictor.output(chunk, rows, first_cells, issue), to_arrow(chosen))
            return keys[:, chosen], conformed(output, self.schema)

        def thinned(parts: list[tuple[Array, pa.RecordBatch]]) -> list[tuple[Array, pa.RecordBatch]]:
            keys = np.concatenate([part[0] for part in parts], axis=1)
            chosen, output = best(keys), pa.Table.from_batches([part[1] for part in parts])
            return [(keys[:, chosen], as_batch(kernels.take(output, to_arrow(chosen))))]

        parts = [(np.empty((2, 0)), empty_batch(self.schema))]
        for part in scan(self._source, self.request, rank, self._run):
            parts.append(part)
            if sum(keys.shape[1] for keys, _ in parts) > 2 * wanted:
                parts = thinned(parts)
        return thinned(parts)[0][1]


def _ease(rows: Rows, issue: Issue, side: str | None) -> Array:
    """Lowest for empty results, then for the largest; among equal sets, for the least confident row."""
    if issue.sets:
        sizes = issue.sets[-1].sizes
        return np.where(sizes == 0, -1e6, -sizes) + rows.output.astype(np.float32) / 2
    intervals = issue.intervals[-1]
    # With one end unbounded, the other's distance from the prediction tells the rows apart.
    widths = intervals.widths if side is None else np.abs(getattr(intervals, side) - rows.output)
    # In float32, so that rounding in the ends does not decide among equal widths.
    return np.where(intervals.empty, -np.inf, -np.minimum(widths, 1e38).astype(np.float32))


def _declared(field: pa.Field) -> pa.Field:
    """Text travels as dictionary codes, but is declared as text. A set is never null, which is faster to write."""
    kind = value_type(field.type)
    return pa.field(field.name, SET_TYPE, nullable=False) if pa.types.is_list(kind) else field.with_type(kind)


def _passed_columns(finder: Finder, layout: Layout, options: Predicting) -> list[str]:
    if options.keep:
        chosen = {name for choice in options.keep if choice for name in finder.matching(choice, "--keep")}
        return [name for name in finder.names if name in chosen]
    # An item's score is no class probability, and is what a reader of `keep` wants to see.
    dropped = {*(() if layout.example or finder.remembered.example else layout.probs), *finder.source.implied}
    if layout.positive is not None and layout.pattern is not None:
        dropped |= set(family(finder.names, layout.pattern).columns)
    return [name for name in finder.names if name not in dropped or name in layout.by]


def warn_of_unseen_groups(threshold: Threshold, rows: int, run: Run) -> None:
    if rows:
        effects = {"classification": "every class", "regression": "unbounded intervals"}
        effect = effects.get(
            threshold.task, "everything kept" if threshold.method == "recall" else "nothing kept or flagged"
        )
        run.warn(
            f"{counted(rows, 'row')} had a group of {listed(threshold.columns.by)} that calibration never saw, and "
            f"got {effect}. Calibrate again with rows from those groups"
        )
