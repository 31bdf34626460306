"""JSON Lines. The first lines settle each key's type; a value that would change under that type stays text."""

import json
import re
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.json as arrow_json

from conformal_cli.errors import DataError
from conformal_cli.maths import Array
from conformal_cli.tables import text_stream
from conformal_cli.tables.arrays import as_batch, empty_batch, nulls, to_arrow, to_numpy
from conformal_cli.tables.chunk import BrokenRecord, Decoded, Piece, Request
from conformal_cli.tables.json_values import HUGE, column_type, conformed_object, parse_line
from conformal_cli.tables.names import measures_among
from conformal_cli.tables.text_stream import Records, TextStream, count_lines, decode

# The name given to lines that are bare arrays, as Hugging Face pipelines return them.
BARE_ARRAYS = "scores"


def _cut(data: bytes, final: bool, first_line: int) -> tuple[int, bool]:
    return len(data) if final else data.rfind(b"\n") + 1, False


class JsonLinesReader:
    def __init__(self, stream: TextStream) -> None:
        self._stream = stream
        self._head = stream.head.removeprefix(b"\xef\xbb\xbf")
        self._bare = self._head.lstrip().startswith(b"[")
        self._first_lines = self._head[: _cut(self._head, stream.ended, 1)[0]]
        text = decode(self._wrapped(self._first_lines), stream.name)
        rows = []
        for line in text.split("\n"):
            try:
                rows.append(parse_line(line))
            except (ValueError, RecursionError):
                continue
        rows = [row for row in rows if isinstance(row, dict)]
        keys = dict.fromkeys(key for row in rows for key in row)
        if stream.ended and not text.strip():
            raise DataError(
                f"{stream.name} is empty, so it names no columns. Check the step that wrote it; where a file may "
                "have no rows, use CSV or Parquet, which keep their columns"
            )
        if not keys or (self._bare and not self._head.lstrip().split(b"\n")[0].rstrip().endswith(b"]")):
            raise DataError(
                f"{stream.name} is not JSON Lines, which has one whole object on each line. "
                "`jq -c '.[]'` converts an array; --from names another format"
            )
        measures = measures_among(keys)
        self.schema = pa.schema({key: column_type([row.get(key) for row in rows], key in measures) for key in keys})

    def _wrapped(self, data: bytes) -> bytes:
        if not self._bare:
            return data
        opening = b'{"%b":[' % BARE_ARRAYS.encode()
        lines = b"\n" + data.replace(b"\r", b"") + b"\n"
        return lines.replace(b"\n[", b"\n" + opening).replace(b"]\n", b"]}\n")[1:-1]

    def sample(self, request: Request) -> pa.RecordBatch:
        data = self._first_lines
        return self._decode(Records(data, 1, count_lines(data), False, False), *self._plan(request)).batch

    def pieces(self, request: Request) -> Iterator[Piece | None]:
        plan = self._plan(request)
        for records in self._stream.records(self._head, 1, _cut, text_stream.BLOCK_BYTES):
            yield None if records is None else Piece(partial(self._decode, records, *plan), self._stream.done)

    def _plan(self, request: Request) -> tuple[pa.Schema, bool]:
        numeric = set(request.numeric)
        fields = [self.schema.field(name) for name in request.among(self.schema)]
        fields = [f.with_type(pa.float64()) if f.name in numeric and pa.types.is_integer(f.type) else f for f in fields]
        return pa.schema(fields), len(fields) < len(self.schema)

    def _decode(self, records: Records, schema: pa.Schema, ignore_others: bool) -> Decoded:
        data = self._wrapped(records.data)
        if not data.isascii():
            decode(data, self._stream.name, records.first_line)
        try:
            batch = _read(_bare_infinities(data), schema, ignore_others)
            return Decoded(batch, partial(_lines, data, records.first_line))
        except pa.ArrowInvalid:
            pass
        kinds = dict(zip(schema.names, schema.types, strict=True))
        good, lines, broken = [], [], []
        for number, line in enumerate(data.decode().split("\n"), records.first_line):
            if not line.strip():
                continue
            try:
                row = parse_line(line)
                if not isinstance(row, dict):
                    raise json.JSONDecodeError("", line, 0)
                good.append(conformed_object(row, kinds, ignore_others))
                lines.append(number)
            except (json.JSONDecodeError, RecursionError):
                broken.append(BrokenRecord(number, line, "is not one whole JSON object. The file may be cut short"))
            except ValueError as error:
                broken.append(BrokenRecord(number, line, str(error)))
        try:
            return Decoded(_read("\n".join(good).encode(), schema, False), lambda: np.array(lines), broken)
        except pa.ArrowInvalid as error:
            raise DataError(f"{self._stream.name}, line {records.first_line} or below: {error}") from None


def _bare_infinities(data: bytes) -> bytes:
    """Unbounded ends as `predict` writes them, as numbers."""
    if b'inf"' not in data:
        return data
    return re.sub(rb'("interval_[^"]*": ?)"(-?)inf"', rb"\1\g<2>" + HUGE.encode(), data)


def _read(data: bytes, schema: pa.Schema, ignore_others: bool) -> pa.RecordBatch:
    if not data or data.isspace():
        return empty_batch(schema)
    read = arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    parse = arrow_json.ParseOptions(schema, unexpected_field_behavior="ignore" if ignore_others else "error")
    batch = as_batch(arrow_json.read_json(pa.BufferReader(data), read, parse))
    for place, column in enumerate(batch.columns):
        if pa.types.is_floating(column.type) and (huge := np.abs(values := to_numpy(column)) == float(HUGE)).any():
            restored = to_arrow(np.where(huge, np.copysign(np.inf, values), values), nulls(column))
            batch = batch.set_column(place, schema.field(place), restored)
    return batch


def _lines(data: bytes, first_line: int) -> Array:
    # Arrow also reads several objects from one line; the last line then stands for them.
    numbers = [number for number, line in enumerate(data.split(b"\n"), first_line) if line.strip()]
    return np.pad(numbers, (0, data.count(b"{")), mode="edge")
