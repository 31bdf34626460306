"""JSON Lines. The first lines settle each key's type; a value that would change under that type stays text."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json as arrow_json

from conformal_cli.errors import DataError, quoted
from conformal_cli.maths import Array
from conformal_cli.tables import text_stream
from conformal_cli.tables.arrays import as_batch, empty_batch, nulls, to_arrow, to_numpy
from conformal_cli.tables.chunk import BrokenRecord, Decoded, Piece, Request
from conformal_cli.tables.names import measures_among
from conformal_cli.tables.text_stream import Records, TextStream, count_lines, decode

# The name given to lines that are bare arrays, as Hugging Face pipelines return them.
BARE_ARRAYS = "scores"
# Arrow reads no spelling of infinity, so the largest float stands in for it while a piece is parsed.
_HUGE = "1.7976931348623157e308"
_SPECIAL_FLOATS = {"inf": _HUGE, "-inf": f"-{_HUGE}", "nan": "null"}
_SPECIAL_FLOATS |= {"Infinity": _HUGE, "-Infinity": f"-{_HUGE}", "NaN": "null"}
_SPARK_VECTOR = pa.struct(
    {"type": pa.int64(), "size": pa.int64(), "indices": pa.list_(pa.int64()), "values": pa.list_(pa.float64())}
)


class _Number(str):
    """A JSON number as it was written."""

    __slots__ = ()


def _parse(line: str) -> Any:
    return json.loads(line, parse_int=_Number, parse_float=_Number, parse_constant=_Number)


def _cut(data: bytes, final: bool, first_line: int) -> tuple[int, bool]:
    return len(data) if final else data.rfind(b"\n") + 1, False


def _common_type(values: list[Any]) -> pa.DataType:
    values = [value for value in values if value is not None]
    if values and all(isinstance(value, list) for value in values):
        return pa.list_(_common_type([item for value in values for item in value]))
    if values and all(isinstance(value, dict) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        # Spark leaves out the fields of a vector that its dense form lacks.
        if {"type", "values"} <= keys.keys() <= {field.name for field in _SPARK_VECTOR}:
            return _SPARK_VECTOR
        return pa.struct({key: _common_type([value.get(key) for value in values]) for key in keys})
    if values and all(isinstance(value, bool) for value in values):
        return pa.bool_()
    if values and all(isinstance(value, _Number) or value in list(_SPECIAL_FLOATS) for value in values):
        whole = [int(value) for value in values if value.lstrip("-").isdigit()]
        if len(whole) == len(values) and all(abs(value) < 2**63 for value in whole):
            return pa.int64()
        if all(abs(value) <= 2**53 for value in whole):
            return pa.float64()
    return pa.string()


def _column_type(values: list[Any], measure: bool) -> pa.DataType:
    """Many writers spell 1.0 as 1, so a model's output may be whole in the first lines by chance alone."""
    kind = _common_type(values)
    if pa.types.is_list(kind) and pa.types.is_integer(kind.value_type) and measure:
        return pa.list_(pa.float64())
    return _common_type([*values, _Number("0.5")]) if measure and pa.types.is_integer(kind) else kind


def _conformed(value: Any, kind: pa.DataType | None) -> str:
    """`value` as JSON that Arrow reads as `kind`; with no kind, as it was written."""
    if value is None:
        return "null"
    if kind is not None and pa.types.is_string(kind):
        return json.dumps(value if isinstance(value, str) else _conformed(value, None))
    if isinstance(value, list) and (kind is None or pa.types.is_list(kind)):
        return "[" + ",".join(_conformed(item, kind and kind.value_type) for item in value) + "]"
    if isinstance(value, dict) and (kind is None or pa.types.is_struct(kind)):
        return _conformed_object(value, None if kind is None else {field.name: field.type for field in kind}, False)
    if kind is None or (isinstance(value, bool) and pa.types.is_boolean(kind)):
        return value if isinstance(value, _Number) else json.dumps(value)
    if isinstance(value, str) and pa.types.is_floating(kind):
        if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", value):
            value = value if abs(float(value)) < np.inf else str(float(value))
            return _SPECIAL_FLOATS.get(value, value)
        if value in _SPECIAL_FLOATS:
            return _SPECIAL_FLOATS[value]
    whole = re.fullmatch(r"(-?(?:0|[1-9]\d{0,18}))(\.0+)?", value) if isinstance(value, str) else None
    if whole and pa.types.is_integer(kind) and abs(int(whole[1])) < 2**63:
        return whole[1]
    raise ValueError(
        f"has {quoted(value)} where the first lines have {kind} values. "
        "Write each key with one type, or leave it out with --keep"
    )


def _conformed_object(value: dict[str, Any], kinds: dict[str, pa.DataType] | None, ignore_others: bool) -> str:
    pairs = []
    for key, item in value.items():
        if kinds is None or key in kinds:
            pairs.append(f"{json.dumps(key)}:{_conformed(item, kinds and kinds[key])}")
        elif not ignore_others and item is not None:
            raise ValueError(
                f"has the key {quoted(key)}, which the first lines lack. Write it on every line, as null if need be, "
                "or choose the columns with --keep"
            )
    return "{" + ",".join(pairs) + "}"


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
                rows.append(_parse(line))
            except (ValueError, RecursionError):
                continue
        rows = [row for row in rows if isinstance(row, dict)]
        keys = dict.fromkeys(key for row in rows for key in row)
        if not keys or (self._bare and not self._head.lstrip().split(b"\n")[0].rstrip().endswith(b"]")):
            raise DataError(
                f"{stream.name} is empty or is not JSON Lines, which has one whole object on each line. "
                "`jq -c '.[]'` converts an array; --from names another format"
            )
        measures = measures_among(keys)
        self.schema = pa.schema({key: _column_type([row.get(key) for row in rows], key in measures) for key in keys})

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
                row = _parse(line)
                if not isinstance(row, dict):
                    raise json.JSONDecodeError("", line, 0)
                good.append(_conformed_object(row, kinds, ignore_others))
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
    return re.sub(rb'("interval_[^"]*": ?)"(-?)inf"', rb"\1\g<2>" + _HUGE.encode(), data)


def _read(data: bytes, schema: pa.Schema, ignore_others: bool) -> pa.RecordBatch:
    if not data or data.isspace():
        return empty_batch(schema)
    read = arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    parse = arrow_json.ParseOptions(schema, unexpected_field_behavior="ignore" if ignore_others else "error")
    batch = as_batch(arrow_json.read_json(pa.BufferReader(data), read, parse))
    for place, column in enumerate(batch.columns):
        if pa.types.is_floating(column.type) and (huge := np.abs(values := to_numpy(column)) == float(_HUGE)).any():
            restored = to_arrow(np.where(huge, np.copysign(np.inf, values), values), nulls(column))
            batch = batch.set_column(place, schema.field(place), restored)
    return batch


def _lines(data: bytes, first_line: int) -> Array:
    # Arrow also reads several objects from one line; the last line then stands for them.
    numbers = [number for number, line in enumerate(data.split(b"\n"), first_line) if line.strip()]
    return np.pad(numbers, (0, data.count(b"{")), mode="edge")
