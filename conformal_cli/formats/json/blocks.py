"""Many JSON lines at once, at Arrow's speed."""

import json
import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow_json

from conformal_cli.formats.json.values import AS_NUMBERS
from conformal_cli.values.arrays import as_batch, empty_batch
from conformal_cli.values.buffers import nulls, to_arrow, to_numpy
from conformal_cli.values.numbers import EXACT_WHOLE

# Arrow reads no spelling of infinity, so the largest float stands in for it while a piece is parsed.
_HUGE = b"1.7976931348623157e308"
_LONG_WHOLE = rb"[:,\[]\s*-?\d{16,}\s*[,\]}]"


def read_unchanged(data: bytes, schema: pa.Schema, ignore_others: bool) -> pa.RecordBatch | None:
    """None if some line does not fit the schema, may have been rounded, or is longer than the 1 MB that Arrow takes."""
    if any(name.startswith("interval_") for name in schema.names) and b'inf"' in data:
        # Unbounded ends as `predict` writes them.
        data = re.sub(rb'("interval_[^"]*": ?)"(-?)inf"', rb"\1\g<2>" + _HUGE, data)
    try:
        batch = _read_block(data, schema, ignore_others)
    except pa.ArrowInvalid:
        return None
    exact = [column for field, column in zip(schema, batch.columns, strict=True) if field.metadata != AS_NUMBERS]
    if any(map(_has_vast_floats, exact)) and re.search(_LONG_WHOLE, data):
        return None
    return batch


def _read_block(data: bytes, schema: pa.Schema, ignore_others: bool) -> pa.RecordBatch:
    if not data or data.isspace():
        return empty_batch(schema)
    read = arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    parse = arrow_json.ParseOptions(schema, unexpected_field_behavior="ignore" if ignore_others else "error")
    batch = as_batch(arrow_json.read_json(pa.BufferReader(data), read, parse))
    for place, column in enumerate(batch.columns):
        if not pa.types.is_floating(column.type):
            continue
        values = to_numpy(column)
        huge = np.abs(values) == float(_HUGE)
        if huge.any():
            # The largest float stood in for infinity.
            restored = to_arrow(np.where(huge, np.copysign(np.inf, values), values), nulls(column))
            batch = batch.set_column(place, schema.field(place), restored)
    return batch


def _has_vast_floats(column: pa.Array) -> bool:
    """Whether some value is so large that it may be a whole number that was rounded."""
    if pa.types.is_list(column.type):
        return _has_vast_floats(column.values)
    if pa.types.is_struct(column.type):
        return any(_has_vast_floats(column.field(place)) for place in range(column.type.num_fields))
    if not pa.types.is_floating(column.type):
        return False
    values = to_numpy(column)
    if values.max(initial=0) < EXACT_WHOLE and values.min(initial=0) > -EXACT_WHOLE:
        return False
    return bool((np.isfinite(values) & (np.abs(values) >= EXACT_WHOLE)).any())


def has_only_keys(data: bytes, keys: list[str]) -> bool:
    """A quick proof for the usual file, whose lines all have these keys in this order. False proves nothing."""
    codes = np.frombuffer(data, np.uint8)
    colons = np.flatnonzero(codes == ord(":"))
    before = codes[colons - 1]
    key_ends = colons[(before == ord('"')) | (before <= ord(" "))]
    if not len(key_ends) or len(key_ends) % len(keys):
        return False
    for place, key in enumerate(keys):
        spelt = f'"{key}"'.encode(errors="replace")
        starts = key_ends[place :: len(keys)] - len(spelt)
        if starts[0] < 0:
            return False
        # The stretch of the key's length that begins at each byte.
        stretches = np.ndarray(len(data) - len(spelt) + 1, f"V{len(spelt)}", data, strides=1)
        if stretches[starts].tobytes() != spelt * len(starts):
            return False
    return True


def possible_keys(data: bytes) -> set[str]:
    """Every key at any depth, and a few texts that only look like one."""
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    if len(quotes) < 2:
        return set()
    # What stands from each quote up to the next.
    stretches = pa.Array.from_buffers(
        pa.large_binary(), len(quotes) - 1, [None, pa.py_buffer(quotes.astype(np.int64)), pa.py_buffer(data)]
    )
    after = codes.take(quotes[1:] + 1, mode="clip")
    ends_key = (after == ord(":")) | (after <= ord(" "))
    keys = set()
    for stretch in pc.unique(pc.filter(stretches, to_arrow(ends_key))).to_pylist():
        with suppress(ValueError):
            keys.add(json.loads(stretch + b'"'))
    return keys
