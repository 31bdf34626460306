"""Everyday work on Arrow arrays. `pa.array`, `pa.scalar` and `to_numpy` would import pandas, so buffers are used."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array


def to_arrow(values: Array, missing: Array | None = None) -> pa.Array:
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    valid = None
    if missing is not None and missing.any():
        valid = _bits(~missing)
    data = _bits(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [valid, data])


def _bits(mask: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(mask, bitorder="little"))


def to_numpy(array: pa.Array, fill: float = 0) -> Array:
    """Booleans, numbers, or times as integers, with `fill` for nulls. The result may share memory with `array`."""
    kind = array.type
    data = np.frombuffer(array.buffers()[1] or b"", np.uint8)
    start = array.offset
    end = start + len(array)
    if pa.types.is_boolean(kind):
        bits = np.unpackbits(data, count=end, bitorder="little")
        values = bits[start:].view(bool)
    else:
        values = data[start * kind.byte_width : end * kind.byte_width].view(_numpy_type(kind))
    if array.null_count:
        return np.where(nulls(array), values.dtype.type(fill), values)
    return values


def _numpy_type(kind: pa.DataType) -> str:
    if pa.types.is_floating(kind):
        return f"f{kind.byte_width}"
    if pa.types.is_unsigned_integer(kind):
        return f"u{kind.byte_width}"
    return f"i{kind.byte_width}"


def nulls(array: pa.Array) -> Array:
    return to_numpy(pc.is_null(array)) if array.null_count else np.zeros(len(array), bool)


def with_nulls_of(values: pa.Array, text: pa.Array) -> pa.Array:
    """`text`, but null wherever `values` is."""
    return pc.if_else(pc.is_null(values), pa.nulls(len(values), pa.string()), text)


def texts(values: Sequence[str]) -> pa.Array:
    encoded = [value.encode(errors="replace") for value in values]
    offsets = np.zeros(len(encoded) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, encoded), np.int32, len(encoded)), out=offsets[1:])
    return pa.StringArray.from_buffers(len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


@lru_cache(maxsize=256)
def literal(text: str) -> pa.Scalar:
    return texts([text])[0]


def joined(*parts: pa.Array | str, separator: str = "") -> pa.Array:
    """Row by row; a null counts as empty."""
    arguments = [literal(part) if isinstance(part, str) else part for part in (*parts, separator)]
    return pc.binary_join_element_wise(*arguments, null_handling="replace")


def text_parts(array: pa.Array) -> tuple[Array, Array]:
    """The bytes of a string array, and the offset of each value in them."""
    _, offset_buffer, data_buffer = array.buffers()
    if not len(array):
        return np.empty(0, np.uint8), np.zeros(1, np.int32)
    offsets = np.frombuffer(offset_buffer, np.int32, count=len(array) + 1, offset=array.offset * 4)
    data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    if offsets[0]:
        # A slice shares the buffers of the whole array.
        offsets = offsets - offsets[0]
    return data, offsets


def holds_any(array: pa.Array, characters: bytes) -> bool:
    data = text_parts(array)[0].tobytes()
    return any(character in data for character in characters)


def list_parts(array: pa.Array) -> tuple[Array, pa.Array]:
    """The length of each list (0 for a null), and all their items."""
    if pa.types.is_map(array.type):
        array = pc.cast(array, pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
    return to_numpy(pc.list_value_length(array)), pc.list_flatten(array)


def lists(sizes: Array, items: pa.Array, missing: Array | None = None) -> pa.Array:
    offsets = np.zeros(len(sizes) + 1, np.int32)
    np.cumsum(sizes, out=offsets[1:])
    mask = to_arrow(missing) if missing is not None and missing.any() else None
    return pa.ListArray.from_arrays(to_arrow(offsets), items, mask=mask)


def coded(codes: Array, values: pa.Array) -> pa.Array:
    """Dictionary-encoded `values[codes]`; a negative code is a null."""
    return pa.DictionaryArray.from_arrays(to_arrow(codes, codes < 0), values, safe=False)


def is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return is_text(kind.value_type)
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind))


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def value_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def blank(array: pa.Array) -> Array:
    """Where a value is null or empty text."""
    missing = nulls(array)
    if not pa.types.is_string(array.type):
        return missing
    _, offsets = text_parts(array)
    return missing | (np.diff(offsets) == 0)


def matches(array: pa.Array, pattern: str | bytes) -> Array:
    return to_numpy(pc.match_substring_regex(array, pattern))


def replaced(array: pa.Array, where: Array, values: pa.Array) -> pa.Array:
    return pc.replace_with_mask(array, to_arrow(where), values)


def conformed(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """With the declared types, where columns travelled as dictionary codes or in another form."""

    def converted(column: pa.Array, kind: pa.DataType) -> pa.Array:
        if pa.types.is_dictionary(column.type) and not pa.types.is_dictionary(kind):
            return pc.take(pc.cast(column.dictionary, kind), column.indices)
        return column if column.type == kind else pc.cast(column, kind)

    if batch.schema.equals(schema):
        return batch
    return pa.RecordBatch.from_arrays(list(map(converted, batch.columns, schema.types)), schema=schema)


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def as_batch(table: pa.Table) -> pa.RecordBatch:
    return table.combine_chunks().to_batches()[0] if table.num_rows else empty_batch(table.schema)
