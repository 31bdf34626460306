"""A chunk of predictions and labels as sums for every slice of the report."""

from dataclasses import dataclass, field

from conformal_cli.columns.ids import keys_to_count
from conformal_cli.columns.rows import group_column
from conformal_cli.columns.times import TimeColumn, periods
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.cells import groups_of
from conformal_cli.kinds.measure import Measure, Slices, Totals
from conformal_cli.kinds.steps.checking import note_written_intervals
from conformal_cli.kinds.steps.digests import Digester
from conformal_cli.kinds.sums import by_number


def values_of(column: str) -> str:
    """The name of the dimension that --each gives a column."""
    return f"values of {column}"


@dataclass(frozen=True)
class Evaluator:
    """Holds nothing of the source, so that it can be sent to another machine."""

    measure: Measure
    # The columns to group by, each with its bin edges if it has any.
    by: dict[str, list[float] | None]
    time: TimeColumn | None
    every: str
    # The same for the columns that each have a table of their own.
    each: dict[str, list[float] | None] = field(default_factory=dict)
    # The key that must not repeat, if the gate needs independent rows.
    key: tuple[str, ...] = ()
    # Sums the first `digested_rows` into the tally; a longer input is not the calibration file.
    digester: Digester | None = None
    digested_rows: int = 0

    def request(self) -> Request:
        reader = self.measure.reader
        for_rows = reader.request(*self.by, *self.each, self.time.name if self.time else None)
        for_measure = self.measure.request()
        names = {*(for_rows.columns or ()), *(for_measure.columns or ()), *reader.layout.truth_columns, *self.key}
        if self.digester is not None:
            names.update(self.digester.columns)
        numeric = {*for_rows.numeric, *for_measure.numeric} - {*self.by, *self.each}
        grouping = [name for name, edges in (self.by | self.each).items() if edges is None]
        return Request(names, numeric, {*for_rows.repetitive, *for_measure.repetitive, *grouping})

    def __call__(self, chunk: Chunk) -> Totals:
        totals = chunk.checked(self._totals)
        if self.key:
            totals.ids.append(keys_to_count(chunk, self.key))
        if self.digester is not None and chunk.selected_before_in_file < self.digested_rows:
            chunk.tally["digest"] += self.digester(chunk)
        return totals

    def _totals(self, chunk: Chunk) -> Totals:
        measure, fitted = self.measure, self.measure.fitted
        totals = Totals()
        rows = measure.reader.extract(chunk)
        predicts = not measure.written
        if chunk.faulty and predicts:
            return totals
        slices = self._slices(chunk)
        regions = None
        if fitted is not None and (predicts or measure.measured.gated):
            fitted.cells.placed(rows)
            # Not added to, since a chunk with bad rows comes through here again.
            chunk.tally["unseen"] = fitted.cells.unseen_rows(rows.first_cells)
            regions = measure.predicted(rows) if predicts else None
        totals.row_examples = rows.example
        measure.add(chunk, rows, regions, slices, totals)
        totals.row_examples = None
        if measure.written:
            note_written_intervals(chunk, measure.reader.layout, rows, measure.written[0], measure.threshold)
        return totals

    def _slices(self, chunk: Chunk) -> Slices:
        slices = {}
        columns = [group_column(chunk, name, binned=edges is not None) for name, edges in self.by.items()]
        if (groups := groups_of(columns, list(self.by.values()))) is not None:
            slices["groups"] = groups
        for name, edges in self.each.items():
            values = groups_of([group_column(chunk, name, binned=edges is not None)], [edges])
            assert values is not None
            slices[values_of(name)] = values
        if self.time is not None:
            slices["periods"] = by_number(periods(self.time.read(chunk), self.every))
        return slices
