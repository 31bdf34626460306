"""A table that can be scanned: the interface, and tables that are already in memory."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, Protocol

import pyarrow as pa

from conformal_cli.errors import DataError, listed
from conformal_cli.formats.metadata import calibration_of
from conformal_cli.formats.pieces import Decoded, Piece, Request
from conformal_cli.formats.sizes import SAMPLE_ROWS, batch_rows
from conformal_cli.layout import Layout
from conformal_cli.sources.chunk import Chunk
from conformal_cli.values.arrays import as_batch, empty_batch
from conformal_cli.values.kinds import is_list
from conformal_cli.values.stored_types import range_indexes

_NEVER_SPLIT_ROWS = 16


def index_name(level: int) -> str:
    return f"__index_level_{level}__"


class Selection(Protocol):
    """Which rows count. `scan` applies it to each chunk, before any work."""

    @property
    def columns(self) -> list[str]: ...

    def widened(self, request: Request) -> Request:
        """With the columns that the selection reads."""

    def apply(self, chunk: Chunk) -> None: ...

    def warnings(self, name: str, tally: Counter[str]) -> Iterator[str]:
        """After a whole pass."""


class Source:
    name = "the data"
    # The format, as a person would call it.
    title = "Arrow"
    schema: pa.Schema
    decimal = "."
    headerless = False
    # Names that stand twice in the header.
    repeated: Collection[str] = ()
    # Partition columns that the user spelt out in the path: usable, but not passed through unasked.
    implied: Collection[str] = ()
    files: Collection[str] = ()
    # Whether its rows keep the order in which they were written, as those of a Delta or Iceberg table do not.
    ordered = True
    # How many columns come from --truth.
    joined_columns = 0
    # How they were joined, for the threshold to remember.
    join = Layout()
    # So few rows that starting a thread would take longer than the work.
    run_inline = False
    selection: Selection | None = None
    # The first selected rows, where they are not simply the first.
    selected_sample: pa.RecordBatch | None = None

    def _describe_as(self, inner: "Source") -> None:
        """For a source that adds columns to another."""
        self.name = inner.name
        self.title = inner.title
        self.decimal = inner.decimal
        self.headerless = inner.headerless
        self.repeated = inner.repeated
        self.implied = inner.implied

    @property
    def rereadable(self) -> bool:
        """Whether it can be scanned more than once, and on this machine."""
        return False

    def pieces(self, request: Request) -> Iterator[Piece | None]:
        """None says that no more rows are at hand for now."""
        raise NotImplementedError

    def pieces_of(self, part: int, request: Request) -> Iterator[Piece | None]:
        """Of one file alone."""
        raise NotImplementedError

    @property
    def stored(self) -> "Source":
        """Without the columns that are worked out from others."""
        return self

    def sample(self, columns: Collection[str]) -> Chunk:
        """Some of the first selected rows, for finding columns. They are read again by `pieces`."""
        if self.selected_sample is None:
            return self.first_rows(columns)
        batch = self.selected_sample.select(Request(columns).among(self.schema))
        return Chunk(batch, self.name, decimal=self.decimal)

    def first_rows(self, columns: Collection[str]) -> Chunk:
        """Some of the first rows, selected or not."""
        raise NotImplementedError

    def calibration(self, part: int) -> str | None:
        """The digest of the calibration that predicted this part's rows, if it carries one."""
        return calibration_of(self.schema)

    def examples(self, name: str) -> pa.Array | None:
        """Values that show what a column holds, where `sample` may not. They belong to no row of the sample."""
        return None

    def hidden_index(self) -> dict[str, pa.ChunkedArray | range]:
        """An unnamed pandas index that is no column, by the names that Parquet would give its levels.

        pandas keeps an evenly spaced index in the metadata alone. Of several files, this is the first one's.
        """
        ids = range_indexes(self.schema).get(None)
        return {} if ids is None else {index_name(0): ids}

    def complete(self, chunk: Chunk) -> None:
        """Add what depends on the chunk's place in the table."""

    def finish(self, tally: Counter[str]) -> None:
        """Check what can be checked only after a whole pass."""

    def close(self) -> None:
        pass


class RemoteSource(Source):
    """A table that is worked on where it lies, as on Spark's executors."""

    def run(
        self, request: Request, work: Callable[[Chunk], Any], merge: Callable[[Any, Any], Any] | None
    ) -> tuple[list[Any], Counter[str]]:
        """The results in the table's order, and the chunks' summed tallies."""
        raise NotImplementedError

    def follow(self, paths: Any) -> None:
        """Gain a column for each of the `sources.nested.Paths`."""
        raise NotImplementedError


class MemorySource(Source):
    """A table, or a stream of batches that can be read once."""

    def __init__(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], decimal: str | None = None) -> None:
        if twice := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise DataError(f"{self.name} has more than one column named {listed(twice)}. Rename or drop one")
        self.schema = schema
        self.decimal = decimal or "."
        later_batches = iter(batches)
        first_batch = next((batch for batch in later_batches if batch.num_rows), None)
        self._first = empty_batch(schema) if first_batch is None else first_batch
        self._batches: Iterable[pa.RecordBatch]
        if isinstance(batches, list):
            self._batches = batches
            self.run_inline = len(batches) == 1 and self._first.num_rows <= batch_rows(len(schema))
        else:
            self._batches = chain([self._first], later_batches)

    @property
    def rereadable(self) -> bool:
        return isinstance(self._batches, list)

    def first_rows(self, columns: Collection[str]) -> Chunk:
        names = Request(columns).among(self.schema)
        if isinstance(self._batches, list) and self._batches and self._first.num_rows < SAMPLE_ROWS:
            table = pa.Table.from_batches([batch.select(names) for batch in self._batches[:SAMPLE_ROWS]])
            return Chunk(as_batch(table.slice(0, SAMPLE_ROWS)), decimal=self.decimal)
        return Chunk(self._first.select(names).slice(0, SAMPLE_ROWS), decimal=self.decimal)

    def pieces(self, request: Request) -> Iterator[Piece | None]:
        names = request.among(self.schema)
        for batch in self._batches:
            if batch.schema.names != self.schema.names:
                raise DataError(
                    f"a batch of {self.name} has other columns than the first: {listed(batch.schema.names)}"
                )
            if len(names) < batch.num_columns:
                batch = batch.select(names)
            step = _NEVER_SPLIT_ROWS
            if batch.num_rows > _NEVER_SPLIT_ROWS:
                step = batch_rows(_values_per_row(batch))
            for start in range(0, batch.num_rows, step):
                yield Piece(partial(Decoded, batch.slice(start, step)), file=self.name)
            if not isinstance(self._batches, list):
                # The next batch may be long in coming.
                yield None


def _values_per_row(batch: pa.RecordBatch) -> float:
    """A nested column counts as one value for each 8 bytes."""
    nested = [place for place, kind in enumerate(batch.schema.types) if is_list(kind) or pa.types.is_struct(kind)]
    return batch.num_columns + sum(batch.column(place).nbytes for place in nested) / 8 / batch.num_rows
