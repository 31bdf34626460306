"""Parquet, streamed a batch at a time however large its row groups are."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from conformal_cli.errors import DataError, listed
from conformal_cli.tables.arrays import empty_batch, is_text, to_arrow
from conformal_cli.tables.chunk import Decoded, Piece, Request
from conformal_cli.tables.parquet_wide import LONG, WIDE, cheaper_by_columns, read_by_columns
from conformal_cli.tables.scan import default_threads
from conformal_cli.tables.sizes import SAMPLE_ROWS, batch_rows
from conformal_cli.tables.storage import storage_errors


class ParquetReader:
    def __init__(self, file: str | IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        with self._errors():
            self._parquet = self._open(None, [], 0)
            self._stored, metadata = self._parquet.schema_arrow, self._parquet.metadata
            self._groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
        names = self._stored.names
        if len(set(names)) < len(names):
            twice = {name for name in names if names.count(name) > 1}
            raise DataError(f"{name} has more than one column named {listed(twice)}. Rename or drop one")
        self._index = self._named_range_index()
        self.schema = self._stored
        if self._index:
            self.schema = self.schema.insert(0, pa.field(self._index["name"], pa.int64()))

    def _open(self, metadata: Any, as_dictionary: list[str], buffer: int) -> pq.ParquetFile:
        return pq.ParquetFile(
            self._file,
            metadata=metadata,
            read_dictionary=as_dictionary or None,
            # The defaults hold the whole file in memory, and overflow on Spark's far dates.
            pre_buffer=False,
            buffer_size=buffer,
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
        )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        with storage_errors("read", self._name):
            try:
                yield
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeError, OSError) as error:
                if getattr(error, "errno", None) or "AWS Error" in str(error):
                    raise
                cause = str(error).strip().splitlines()[0]
                raise DataError(
                    f"{self._name} is cut short, damaged or not Parquet ({cause}). Write it again, or pass --from"
                ) from None

    def _named_range_index(self) -> dict[str, Any] | None:
        """pandas keeps an evenly spaced index, such as ids 5, 6, 7, in the metadata alone."""
        stored = (self._stored.metadata or {}).get(b"pandas", b"")
        if b'"range"' not in stored:
            return None
        for index in json.loads(stored).get("index_columns", []):
            if isinstance(index, dict) and isinstance(index.get("name"), str):
                whole = len(range(index["start"], index["stop"], index["step"])) == self._parquet.metadata.num_rows
                if whole and index["name"] not in self._stored.names:
                    return index
        return None

    def sample(self, request: Request) -> pa.RecordBatch:
        for batch, _ in self._batches(request, SAMPLE_ROWS):
            return batch
        return empty_batch(self.schema).select(request.among(self.schema))

    def pieces(self, request: Request) -> Iterator[Piece | None]:
        for batch, rows in self._batches(request, None):
            yield Piece(partial(Decoded, batch), rows / max(self._parquet.metadata.num_rows, 1))

    def _batches(self, request: Request, size: int | None) -> Iterator[tuple[pa.RecordBatch, int]]:
        wanted = request.among(self.schema)
        index = self._index if self._index and self._index["name"] in wanted else None
        stored = [name for name in wanted if not index or name != index["name"]] or self._stored.names[:1]
        with self._errors():
            start = 0
            for batch in self._stored_batches(stored, request, size):
                if index:
                    ids = index["start"] + index["step"] * np.arange(start, start + batch.num_rows)
                    batch = batch.add_column(0, index["name"], to_arrow(ids))
                start += batch.num_rows
                yield batch if batch.schema.names == wanted else batch.select(wanted), start

    def _stored_batches(self, columns: list[str], request: Request, size: int | None) -> Iterator[pa.RecordBatch]:
        """With no `size`, the whole file is wanted."""
        encoded = self._encoded_leaves(request)
        # On a narrow file, Arrow's own threads only take memory and cores from the workers.
        threaded = len(columns) > WIDE and self._parquet.metadata.num_rows >= LONG * len(self._groups)
        if size is None:
            width = self._values_per_row(columns)
            size = batch_rows(width)
            if cheaper_by_columns(self._groups, len(columns), width):
                others = range(default_threads() - 1 if threaded else 0)
                readers = [
                    self._reopened(encoded, 0),
                    *(self._open(self._parquet.metadata, encoded, 0) for _ in others),
                ]
                for group in range(len(self._groups)):
                    yield from read_by_columns(readers, group, columns, set(request.numeric)).to_batches(size)
                return
        parquet, every = self._reopened(encoded, self._buffer_bytes(len(columns))), list(range(len(self._groups)))
        # Dictionaries differ between row groups, and Arrow cannot join two inside a list.
        nested = any("dictionary" in str(kind) for kind in self._stored.types if pa.types.is_nested(kind))
        for span in [[group] for group in every] if encoded or nested else [every]:
            yield from parquet.iter_batches(size, span, columns, use_threads=threaded)

    def _reopened(self, encoded: list[str], buffer: int) -> pq.ParquetFile:
        return self._open(self._parquet.metadata, encoded, buffer) if encoded or buffer else self._parquet

    def _buffer_bytes(self, columns: int) -> int:
        """A buffer for each column keeps a large row group out of memory, and only slows a small one."""
        if all(group.total_byte_size <= 2**16 * group.num_columns for group in self._groups):
            return 0
        # A small buffer spares a copy of each page, but would cost a store too many requests.
        if isinstance(self._file, str):
            return 2**14
        return 2**19 if columns <= WIDE else 2**16

    def _encoded_leaves(self, request: Request) -> list[str]:
        """Repetitive text is read as codes, unless row groups are so small that each would be its own batch."""
        metadata = self._parquet.metadata
        if not request.repetitive or metadata.num_rows < 2**14 * max(metadata.num_row_groups, 1):
            return []
        leaves = []
        for path in self._parquet.reader.column_paths:
            if path[0] in request.repetitive:
                kind = self._stored.field(path[0]).type
                if is_text(kind.value_type if pa.types.is_list(kind) else kind):
                    leaves.append(".".join(path))
        return leaves

    def _values_per_row(self, columns: list[str]) -> float:
        """A vector column counts for its length."""
        group = next((group for group in self._groups if group.num_rows), None)
        if group is None:
            return len(columns)
        paths, wanted = self._parquet.reader.column_paths, set(columns)
        return sum(
            group.column(leaf).num_values / group.num_rows if len(path) > 1 else 1
            for leaf, path in enumerate(paths)
            if path[0] in wanted
        )
