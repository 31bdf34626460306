"""A chunk of predictions and labels as sums for every slice of the report."""

from dataclasses import dataclass
from typing import Any

from conformal_cli.columns.ids import Keys, keys_to_count
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.measure import Keyed, Measure, Slicing
from conformal_cli.kinds.steps.checking import note_written_intervals
from conformal_cli.kinds.steps.digests import Digester


@dataclass(frozen=True)
class Evaluator:
    """Holds nothing of the source, so that it can be sent to another machine."""

    measure: Measure[Any]
    slicing: Slicing
    # The key that must not repeat, if the gate needs independent rows.
    key: tuple[str, ...] = ()
    # Sums the first `digested_rows` into the tally; a longer input is not the calibration file.
    digester: Digester | None = None
    digested_rows: int = 0

    def request(self) -> Request:
        reader, time = self.measure.measured.reader, self.slicing.time
        by, each = self.slicing.by, self.slicing.each
        for_rows = reader.request(*by, *each, time.name if time else None)
        for_measure = self.measure.request()
        names = {*(for_rows.columns or ()), *(for_measure.columns or ()), *reader.layout.truth_columns, *self.key}
        if self.digester is not None:
            names.update(self.digester.columns)
        numeric = {*for_rows.numeric, *for_measure.numeric} - {*by, *each}
        grouping = [name for name, edges in (by | each).items() if edges is None]
        return Request(names, numeric, {*for_rows.repetitive, *for_measure.repetitive, *grouping})

    def __call__(self, chunk: Chunk) -> Keyed[Any, Keys]:
        totals = chunk.checked(self._totals)
        ids = [keys_to_count(chunk, self.key)] if self.key else []
        if self.digester is not None and chunk.selected_before_in_file < self.digested_rows:
            chunk.tally["digest"] += self.digester(chunk)
        return Keyed(totals, ids)

    def _totals(self, chunk: Chunk) -> Any:
        measured = self.measure.measured
        rows = measured.reader.extract(chunk)
        predicts = not measured.written
        if chunk.faulty and predicts:
            # The chunk is refused, or comes again without its bad rows.
            return None
        slices = self.slicing.of(chunk)
        if measured.fitted is not None and (predicts or measured.gated):
            measured.fitted.cells.placed(rows)
            # Not added to, since a chunk with bad rows comes through here again.
            chunk.tally["unseen"] = measured.fitted.cells.unseen_rows(rows.first_cells)
        totals = self.measure.add(chunk, rows, slices)
        if measured.written:
            note_written_intervals(chunk, measured.reader.layout, rows, measured.written[0], measured.threshold)
        return totals
