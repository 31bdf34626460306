"""A run of rows that knows where it came from, so that a fault can name its place."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.errors import DataError, quoted
from conformal_cli.formats.pieces import BrokenRecord
from conformal_cli.values.buffers import texts, to_arrow

Result = TypeVar("Result")

REJECT_FIELDS = [
    pa.field("reject_file", pa.string()),
    pa.field("reject_row", pa.int64()),
    pa.field("reject_reason", pa.string()),
    pa.field("reject_text", pa.string()),
]
_REJECTS_HINT = "--rejects FILE sets bad rows aside and goes on"


@dataclass(frozen=True)
class _Fault:
    rows: Array
    column: str | None
    reason: str

    @property
    def reject_reason(self) -> str:
        if self.column is None:
            return self.reason
        return f"column {quoted(self.column)} {self.reason}"


@dataclass
class Chunk:
    batch: pa.RecordBatch
    file: str = "data"
    # Which of the source's files this is from.
    part: int = 0
    # How many rows come before it: in the whole source, and in its file.
    start: int = 0
    start_in_file: int = 0
    # Works out each row's line number, in a text file.
    lines: Callable[[], Array] | None = None
    decimal: str = "."
    # Whether bad rows are set aside, as with --rejects.
    tolerant: bool = False
    # Whether the caller has --rejects to turn to.
    offers_rejects: bool = True
    tally: Counter[str] = field(default_factory=Counter)
    rejected: list[pa.RecordBatch] = field(default_factory=list)
    # For a column that was joined from another file: makes a fault's reason true of that file.
    rewording: dict[str, Callable[[str], str]] = field(default_factory=dict)
    # The digest of the calibration that predicted these rows, if their file carries one.
    calibration: str | None = None
    # How many of the rows before it a selection has skipped: in the whole source, and in its file.
    skipped_before: int = 0
    skipped_before_in_file: int = 0
    _kept: Array | None = None
    # The positions of its own skipped rows.
    _skipped: list[Array] = field(default_factory=list)
    # The rows behind each count of `count_rows`, by position.
    _counted: dict[str, Array] = field(default_factory=dict)
    _faults: list[_Fault] = field(default_factory=list)

    def __len__(self) -> int:
        return int(self.batch.num_rows)

    @property
    def positions(self) -> Array:
        """Each row's place in the batch as it was read."""
        return np.arange(len(self)) if self._kept is None else self._kept

    @property
    def selected_numbers(self) -> Array:
        """Each row's number in the source, had the skipped rows never been there."""
        numbers = self.start - self.skipped_before + self.positions
        for skipped in self._skipped:
            numbers -= np.searchsorted(skipped, self.positions)
        return numbers

    @property
    def selected_before_in_file(self) -> int:
        return self.start_in_file - self.skipped_before_in_file

    def count_rows(self, name: str, where: Array) -> None:
        """Tallies rows of the batch as it was read. Those that are skipped later come off the count again."""
        self.tally[name] += int(np.count_nonzero(where))
        self._counted[name] = where

    def skip(self, where: Array) -> int:
        """Drops these rows as if they were absent, and says how many they are."""
        if not where.any():
            return 0
        skipped = self.positions[where]
        self._skipped.append(skipped)
        self.tally["rows"] -= len(skipped)
        self.tally["skipped"] += len(skipped)
        for name, counted in self._counted.items():
            self.tally[name] -= int(np.count_nonzero(counted[skipped]))
        self._keep(~where)
        return len(skipped)

    def _keep(self, where: Array) -> None:
        self._kept = self.positions[where]
        self.batch = pc.filter(self.batch, to_arrow(where))

    @property
    def faulty(self) -> bool:
        return bool(self._faults)

    def fault(self, where: Array, column: str | None, reason: str) -> None:
        """`reason` follows the value in the message, and ends with the remedy."""
        rows = np.flatnonzero(where) if where.dtype == bool else where
        if not len(rows):
            return
        if column in self.rewording:
            reason = self.rewording[column](reason)
        self._faults.append(_Fault(rows, column, reason))

    def stop_at(self, where: Array, column: str, reason: str) -> None:
        """As `fault`, for a value that casts doubt on the other rows too, so that --rejects must not go on."""
        if where.any():
            raise DataError(self._describe(_Fault(np.flatnonzero(where), column, reason)))

    def checked(self, extract: Callable[["Chunk"], Result]) -> Result:
        """What `extract` makes of the good rows. A bad one stops the run or, if tolerant, is set aside."""
        while True:
            result = extract(self)
            if not self._faults:
                return result
            if not self.tolerant:
                fault = min(self._faults, key=lambda fault: fault.rows.min())
                hint = f". ({_REJECTS_HINT}.)" if self.offers_rejects else ""
                raise DataError(self._describe(fault) + hint)
            self._set_aside()

    def place(self, row: int) -> str:
        row = int(self.positions[row])
        line = f" (line {self.lines()[row]})" if self.lines else ""
        return f"{self.file}, row {self.start_in_file + row + 1}{line}"

    def _describe(self, fault: _Fault) -> str:
        row = int(fault.rows.min())
        if fault.column is None:
            return f"{self.place(row)}: {fault.reason}"
        value = self.batch.column(fault.column)[row].as_py()
        shown = "the empty value" if value in (None, "") else quoted(value)
        return f"{self.place(row)}, column {quoted(fault.column)}: {shown} {fault.reason}"

    def _set_aside(self) -> None:
        # Each row's first fault, or -1.
        causes = np.full(len(self), -1)
        for index, fault in reversed(list(enumerate(self._faults))):
            causes[fault.rows] = index
        reasons = texts([fault.reject_reason for fault in self._faults])
        bad = np.flatnonzero(causes >= 0)
        row_numbers = to_arrow(self.positions[bad] + self.start_in_file + 1)
        row_reasons = pc.take(reasons, to_arrow(causes[bad]))
        self._reject(pc.take(self.batch, to_arrow(bad)), row_numbers, row_reasons, pa.nulls(len(bad), pa.string()))
        self._keep(causes < 0)
        self._faults = []

    def refuse(self, broken: list[BrokenRecord]) -> None:
        """Records that could not be split into this file's columns."""
        if not self.tolerant:
            record = broken[0]
            shown = quoted(record.text)
            raise DataError(f"{self.file}, line {record.line}: {shown} {record.reason}. ({_REJECTS_HINT}.)")
        self.tally["broken"] += len(broken)
        schema = self.batch.schema
        cells = pa.RecordBatch.from_arrays([pa.nulls(len(broken), kind) for kind in schema.types], names=schema.names)
        reasons = texts([f"line {record.line} {record.reason}" for record in broken])
        self._reject(cells, pa.nulls(len(broken), pa.int64()), reasons, texts([record.text for record in broken]))

    def _reject(self, cells: pa.RecordBatch, *details: pa.Array) -> None:
        files = texts([self.file] * cells.num_rows)
        names = cells.schema.names + [extra.name for extra in REJECT_FIELDS]
        self.rejected.append(pa.RecordBatch.from_arrays([*cells.columns, files, *details], names=names))
