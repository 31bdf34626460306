"""Parquet: read a batch at a time however large its row groups are, and written on a thread of its own."""

import base64
import json
import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from conformal_cli.errors import DataError, quoted
from conformal_cli.io.formats.incoming import Incoming, damage_errors
from conformal_cli.io.formats.pieces import SAMPLE_ROWS, Contents, Decoded, Piece, Request, batch_rows
from conformal_cli.io.formats.table import Pending, Writing, kept_metadata
from conformal_cli.threads import default_threads, in_order
from conformal_cli.values.arrays import coded, conformed, empty_batch, is_text, nulls, text_parts, to_arrow, to_numpy
from conformal_cli.values.stored_types import (
    Opaque,
    RangeIndex,
    UtcTime,
    refuse_repeated_names,
    retyped,
    true_types,
    whole_schema,
    with_pandas_tag,
    with_types,
)

# More columns than WIDE, in row groups of LONG rows or more, repay threads.
_WIDE = 64
_LONG = 2**13
_VALUES_AT_ONCE = 2**17
_WORTH_COPYING_ROWS = 2**15

_ROW_GROUP_ROWS = 2**18
_ROW_GROUP_BYTES = 2**25
# Such groups take long to encode, so the most that may wait are always waiting.
_ROW_GROUP_BYTES_OF_NAMES = 2**23
_GROUPS_AHEAD = 2
_SAMPLED_ROWS = 4096


def read_parquet(incoming: Incoming) -> Contents:
    # The footer comes last, so Parquet cannot be read as it arrives.
    return Contents(ParquetReader(incoming.path or incoming.seekable(), incoming.name))


class ParquetReader:
    def __init__(self, file: str | IO[bytes], name: str) -> None:
        # Arrow guards each seek and read with its wrapper's lock, so all threads must share one wrapper.
        self._file = file if isinstance(file, str | pa.NativeFile) else pa.PythonFile(file, mode="r")
        self._name = name
        with self._errors():
            self._parquet = self._open(metadata=None, as_dictionary=[], buffer=0)
            self._stored = self._parquet.schema_arrow
            metadata = self._parquet.metadata
            self._groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
        self.rows: int = metadata.num_rows
        refuse_repeated_names(self._stored, name)
        self._index = RangeIndex.find(self._stored, lambda: self.rows)
        self._types = _stored_types(self._parquet, self._stored)
        self.schema = whole_schema(self._stored, self._types, self._index)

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

    def _errors(self) -> AbstractContextManager[None]:
        return damage_errors(self._name, "Parquet")

    def sample(self, request: Request) -> pa.RecordBatch:
        for batch, _ in self._batches(request, SAMPLE_ROWS):
            return self._checked(batch).batch
        return empty_batch(self.schema).select(request.among(self.schema))

    def pieces(self, request: Request) -> Iterator[Piece | None]:
        for batch, rows in self._batches(request, None):
            yield Piece(partial(self._checked, batch), rows / max(self.rows, 1))

    def _checked(self, batch: pa.RecordBatch) -> Decoded:
        """Arrow does not check that a file's text is UTF-8."""
        with self._errors():
            for place, kind in enumerate(batch.schema.types):
                if not pa.types.is_primitive(kind):
                    batch.column(place).validate(full=True)
        return Decoded(batch)

    def _batches(self, request: Request, size: int | None) -> Iterator[tuple[pa.RecordBatch, int]]:
        """Each batch, and the number of rows up to its end."""
        wanted = request.among(self.schema)
        index = None
        stored = wanted
        if self._index and self._index.name in wanted:
            index = self._index
            stored = [name for name in wanted if name != index.name]
        if not stored:
            # Some column must be read to count the rows.
            stored = self._stored.names[:1]
        with self._errors():
            rows = 0
            for batch in self._stored_batches(stored, request, size):
                if index:
                    batch = index.added_to(batch, rows)
                batch = with_types(batch, self._types)
                rows += batch.num_rows
                if batch.schema.names != wanted:
                    batch = batch.select(wanted)
                yield batch, rows

    def _stored_batches(self, columns: list[str], request: Request, size: int | None) -> Iterator[pa.RecordBatch]:
        """With no `size`, the whole file is wanted."""
        encoded = self._encoded_leaves(request)
        # On a narrow file, Arrow's own threads only take memory and cores from the workers.
        threaded = len(columns) > _WIDE and self.rows >= _LONG * len(self._groups)
        if size is None:
            width = self._values_per_row(columns)
            size = batch_rows(width)
            if _cheaper_by_columns(self._groups, len(columns), width):
                readers = self._readers(encoded, default_threads() if threaded else 1)
                for group in range(len(self._groups)):
                    yield from read_by_columns(readers, group, columns, set(request.numeric)).to_batches(size)
                return
        parquet = self._reopened(encoded, self._buffer_bytes(len(columns)))
        for groups in self._groups_read_together(encoded):
            yield from parquet.iter_batches(size, groups, columns, use_threads=threaded)

    def _readers(self, encoded: list[str], count: int) -> list[pq.ParquetFile]:
        """One for each thread."""
        readers = [self._reopened(encoded, buffer=0)]
        while len(readers) < count:
            readers.append(self._open(self._parquet.metadata, encoded, buffer=0))
        return readers

    def _groups_read_together(self, encoded: list[str]) -> list[list[int]]:
        """Dictionaries differ between row groups, and Arrow cannot join two inside a list."""
        groups = list(range(len(self._groups)))
        has_nested_dictionary = any(
            "dictionary" in str(kind) for kind in self._stored.types if pa.types.is_nested(kind)
        )
        if encoded or has_nested_dictionary:
            return [[group] for group in groups]
        return [groups]

    def _reopened(self, encoded: list[str], buffer: int) -> pq.ParquetFile:
        if not encoded and not buffer:
            return self._parquet
        return self._open(self._parquet.metadata, encoded, buffer)

    def _buffer_bytes(self, columns: int) -> int:
        """A buffer for each column keeps a large row group out of memory, and only slows a small one."""
        if all(group.total_byte_size <= 2**16 * group.num_columns for group in self._groups):
            return 0
        # A small buffer spares a copy of each page, but would cost a store too many requests.
        if isinstance(self._file, str):
            return 2**14
        return 2**19 if columns <= _WIDE else 2**16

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
        """A vector column counts for its length, as the first row group with rows has it."""
        group = next((group for group in self._groups if group.num_rows), None)
        if group is None:
            return len(columns)
        wanted = set(columns)
        total = 0.0
        for leaf, path in enumerate(self._parquet.reader.column_paths):
            if path[0] in wanted:
                is_nested = len(path) > 1
                total += group.column(leaf).num_values / group.num_rows if is_nested else 1
        return total


def _stored_types(parquet: pq.ParquetFile, schema: pa.Schema) -> dict[str, pa.DataType]:
    """The columns that must be given another type than Arrow read."""
    # Wide files are nearly all floats.
    floats = {pa.float32().id, pa.float64().id}
    schema = pa.schema([schema.field(place) for place, kind in enumerate(schema.types) if kind.id not in floats])
    types = true_types(schema, lambda field: _with_variant_tag(with_pandas_tag(field)))
    # Most writers mark every time of day as UTC, while DuckDB marks only those that have a zone.
    zones_are_meant = (parquet.metadata.created_by or "").startswith("DuckDB")
    leaves = parquet.schema
    names_to_check = set(schema.names)
    for place, path in enumerate(parquet.reader.column_paths):
        if path[0] not in names_to_check:
            continue
        leaf = leaves.column(place)
        name = path[0]
        nested = len(path) > 1
        if leaf.physical_type == "FIXED_LEN_BYTE_ARRAY" and leaf.converted_type == "INTERVAL":
            kind = schema.field(name).type
            types[name] = Opaque(kind, b"nested INTERVAL") if nested else pa.month_day_nano_interval()
        elif zones_are_meant and _is_utc_time(leaf.logical_type):
            kind = schema.field(name).type
            types[name] = Opaque(kind, b"nested TIME WITH TIME ZONE") if nested else UtcTime(kind, b"")
    return types


def _is_utc_time(logical: pq.ParquetLogicalType) -> bool:
    return logical.type == "TIME" and json.loads(logical.to_json())["isAdjustedToUTC"]


def _with_variant_tag(field: pa.Field) -> pa.Field:
    """Arrow does not show the mark of a VARIANT, so it is known by the fields that the format lays down."""
    if not pa.types.is_struct(field.type):
        return field
    inner = {child.name: child.type for child in field.type}
    binary = inner.get("metadata") == inner.get("value") == pa.binary()
    if binary and inner.keys() <= {"metadata", "value", "typed_value"}:
        return field.with_type(Opaque(field.type, b"VARIANT"))
    return field


def _cheaper_by_columns(groups: Sequence[pq.RowGroupMetaData], columns: int, values_per_row: float) -> bool:
    """Streaming holds a dictionary and two pages for every column, which in a wide file can be thrice the values."""
    if columns <= _WIDE or not groups:
        return False
    rows = max(group.num_rows for group in groups)
    stored_bytes = max(group.total_byte_size for group in groups)
    # Either count can mislead alone: values may be long texts, and bytes may be codes for far more.
    values_fit = values_per_row * rows <= max(2**17 * columns, 2**25)
    bytes_fit = stored_bytes <= max(2**20 * columns, 2**27)
    # Small row groups are better joined into one batch.
    return values_fit and bytes_fit and 4 * rows >= batch_rows(values_per_row)


def read_by_columns(readers: Sequence[pq.ParquetFile], group: int, names: list[str], numeric: set[str]) -> pa.Table:
    """Each reader takes a share of the columns, on a thread of its own. `numeric` ones do not pass to the output."""
    shares = [names[place :: len(readers)] for place in range(len(readers))]
    jobs = [partial(_columns, reader, group, share, numeric) for reader, share in zip(readers, shares, strict=True)]
    columns = {name: column for share in in_order(jobs, len(jobs)) for name, column in share.items()}
    return pa.Table.from_arrays([columns[name] for name in names], names)


def _columns(parquet: pq.ParquetFile, group: int, names: list[str], numeric: set[str]) -> dict[str, pa.ChunkedArray]:
    rows = parquet.metadata.row_group(group).num_rows
    columns = {}
    # Arrow leaves a long column in a buffer of up to twice its size, so floats are copied close together. Only the
    # part of `room` that they fill takes memory. A column that outlived its batch would keep all of it.
    room = np.empty(len(names) * rows if rows >= _WORTH_COPYING_ROWS else 0)
    step = max(_VALUES_AT_ONCE // max(rows, 2**11), 1)
    for start in range(0, len(names), step):
        table = parquet.read_row_group(group, names[start : start + step], use_threads=False)
        for name, column in zip(table.column_names, table.columns, strict=True):
            if len(room) and name in numeric and _plain_floats(column):
                values = to_numpy(column.chunk(0))
                copy = room.view(values.dtype)[:rows]
                room = room[math.ceil(values.nbytes / room.itemsize) :]
                copy[:] = values
                column = to_arrow(copy)
            columns[name] = column
    return columns


def _plain_floats(column: pa.ChunkedArray) -> bool:
    return pa.types.is_floating(column.type) and column.num_chunks == 1 and not column.null_count


class ParquetWriter:
    def __init__(self, writing: Writing) -> None:
        _refuse_unkept(writing.schema)
        self._output = writing.output
        self._schema = writing.schema
        self._pages = Pending()
        self._writer: pq.ParquetWriter | None = None
        self._waiting: list[pa.RecordBatch] = []
        self._rows = self._bytes = 0
        self._group_bytes = 0
        self._thread = ThreadPoolExecutor(1)
        self._writing: deque[Future[None]] = deque()

    def encode(self, batch: pa.RecordBatch) -> Any:
        # Sets of few classes come as codes for whole lists, which Parquet has only for their members.
        for place, kind in enumerate(batch.schema.types):
            if pa.types.is_dictionary(kind) and pa.types.is_list(kind.value_type):
                batch = batch.set_column(place, batch.field(place).name, _each_rows_list(batch.column(place)))
            elif pa.types.is_dictionary(kind) and batch.column(place).dictionary.null_count:
                batch = batch.set_column(place, batch.field(place), _with_nulls_as_codes(batch.column(place)))
        return batch

    def write(self, encoded: pa.RecordBatch) -> None:
        if not encoded.num_rows:
            return
        if not self._group_bytes:
            has_names = any(map(_holds_rare_names, encoded.columns))
            self._group_bytes = _ROW_GROUP_BYTES_OF_NAMES if has_names else _ROW_GROUP_BYTES
        self._waiting.append(encoded)
        self._rows += encoded.num_rows
        self._bytes += encoded.get_total_buffer_size()
        if self._rows >= _ROW_GROUP_ROWS or self._bytes >= self._group_bytes:
            self._flush()

    def _flush(self) -> None:
        while len(self._writing) >= _GROUPS_AHEAD:
            self._writing.popleft().result()
        self._writing.append(self._thread.submit(self._write_group, self._waiting))
        self._waiting = []
        self._rows = self._bytes = 0
        self._pages.move_to(self._output)

    def finish(self) -> None:
        self._flush()
        for group in self._writing:
            group.result()
        self._thread.shutdown()
        assert self._writer is not None
        # Text may have travelled as dictionary codes; readers get the declared types.
        metadata = kept_metadata(self._schema)
        declared = base64.b64encode(self._schema.with_metadata(metadata).serialize())
        self._writer.add_key_value_metadata({b"ARROW:schema": declared, **metadata})
        self._writer.close()
        self._pages.move_to(self._output)

    def _write_group(self, batches: list[pa.RecordBatch]) -> None:
        if self._writer is None:
            self._writer = self._open(batches[0] if batches else None)
        schema = self._writer.schema
        if batches:
            table = pa.Table.from_batches([conformed(batch, schema) for batch in batches], schema)
            self._writer.write_table(table, table.num_rows)

    def _open(self, first_batch: pa.RecordBatch | None) -> pq.ParquetWriter:
        fields = []
        dictionary = []
        deltas = {}
        uncompressed = set()
        for field in self._schema:
            column = first_batch.column(field.name) if first_batch is not None else pa.nulls(0, field.type)
            kind = column.type
            holds_text = is_text(kind.value_type if pa.types.is_list(kind) else kind)
            # Text is written in the form that it arrives in, which may be dictionary codes.
            fields.append(field.with_type(kind) if holds_text else field)
            if _holds_rare_names(column):
                # Neither a dictionary nor Snappy pays on the names of a large vocabulary.
                uncompressed.add(f"{field.name}.list.element")
            elif pa.types.is_list(kind) and holds_text:
                dictionary.append(f"{field.name}.list.element")
            elif pa.types.is_integer(kind):
                deltas[field.name] = "DELTA_BINARY_PACKED"
                uncompressed.add(field.name)
            elif _repeats(column) and not _repeats_in_stretches(column):
                dictionary.append(field.name)
            elif pa.types.is_floating(kind) and not _repeats(column):
                # Snappy saves next to nothing on floats that do not repeat.
                uncompressed.add(field.name)
        schema = pa.schema(fields)
        leaves = _leaf_paths(schema)
        with_statistics = [
            field.name for field in fields if pa.types.is_integer(field.type) or pa.types.is_temporal(field.type)
        ]
        return pq.ParquetWriter(
            self._pages,
            schema,
            use_dictionary=dictionary,
            column_encoding=deltas,
            compression={leaf: "none" if leaf in uncompressed else "snappy" for leaf in leaves},
            write_statistics=with_statistics,
            write_page_checksum=True,
            write_batch_size=2**14,
            max_rows_per_page=2**17,
            store_schema=False,
        )


def _refuse_unkept(schema: pa.Schema) -> None:
    """Refuses columns that Parquet cannot hold unchanged, before any row is written."""
    for column in schema:
        # `retyped` is used here only to visit every nested field.
        retyped(column, partial(_checked, column=column.name))


def _checked(field: pa.Field, column: str) -> pa.Field:
    kind = field.type
    if isinstance(kind, Opaque):
        what = f"{kind.detail.decode()} values"
        other_remedy = ""
    elif isinstance(kind, UtcTime):
        what = "times of day with a zone"
        other_remedy = ", or write CSV or JSON Lines"
    elif pa.types.is_interval(kind):
        what = "INTERVAL values"
        other_remedy = ", or write CSV, JSON Lines or Arrow"
    elif pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind) or kind == pa.struct([]):
        what = f"{kind} values"
        other_remedy = ", or write Arrow"
    else:
        return field
    raise DataError(
        f"column {quoted(column)} holds {what}, which cannot be written to Parquet unchanged. Leave it out "
        f"with --keep{other_remedy}"
    )


def _each_rows_list(sets: pa.DictionaryArray) -> pa.Array:
    """Arrow takes strings twice as fast as lists, so each distinct set goes as a string of a byte for each member."""
    members = sets.dictionary.values
    codes = pa.py_buffer(to_numpy(members.indices).astype(np.int8))
    strings = pa.Array.from_buffers(pa.binary(), len(sets.dictionary), [None, sets.dictionary.buffers()[1], codes])
    data, offsets = text_parts(pc.take(strings, sets.indices))
    return pa.ListArray.from_arrays(to_arrow(offsets), coded(data.view(np.int8), members.dictionary))


def _with_nulls_as_codes(column: pa.DictionaryArray) -> pa.Array:
    """Parquet cannot write a null that stands among a dictionary's values."""
    is_null = nulls(column.dictionary)
    old_codes = to_numpy(column.indices)
    new_codes = (np.cumsum(~is_null) - 1).astype(old_codes.dtype)
    codes = to_arrow(new_codes.take(old_codes), nulls(column.indices) | is_null.take(old_codes))
    return pa.DictionaryArray.from_arrays(codes, pc.drop_null(column.dictionary), ordered=column.type.ordered)


def _holds_rare_names(column: pa.Array) -> bool:
    """Whether it has lists of names that seldom repeat, as candidates from a large vocabulary are."""
    if not pa.types.is_list(column.type):
        return False
    items = column.flatten()
    is_name = is_text(items.type) or pa.types.is_integer(items.type)
    return is_name and len(items) >= _SAMPLED_ROWS and not _repeats(items)


def _repeats(column: pa.Array) -> bool:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return True
    if not (is_text(kind) or pa.types.is_primitive(kind)) or pa.types.is_float16(kind):
        return False
    counts = to_numpy(pc.value_counts(column.slice(0, _SAMPLED_ROWS)).field("counts"))
    # One common value, such as 0 or infinity, says nothing of the others.
    return int(np.count_nonzero(counts > 1)) >= 0.1 * len(counts)


def _repeats_in_stretches(column: pa.Array) -> bool:
    """As the dates and labels of forecasts do. Snappy alone then saves nearly as much as a dictionary, and sooner."""
    if not (pa.types.is_floating(column.type) or pa.types.is_timestamp(column.type)):
        return False
    sample = to_numpy(column.slice(0, _SAMPLED_ROWS))
    return len(sample) == _SAMPLED_ROWS and len(pa.compress(sample, "snappy")) <= sample.nbytes / 5


def _leaf_paths(schema: pa.Schema) -> list[str]:
    if not any(pa.types.is_nested(kind) for kind in schema.types):
        return list(schema.names)
    footer = pa.BufferOutputStream()
    pq.write_metadata(schema, footer)
    stored = pq.read_metadata(pa.BufferReader(footer.getvalue())).schema
    return [stored.column(leaf).path for leaf in range(len(stored))]
