"""The type of a JSON key, and values rewritten so that Arrow reads them as that type without changing them."""

import json
import re
from typing import Any

import numpy as np
import pyarrow as pa

from conformal_cli.errors import quoted

# Arrow reads no spelling of infinity, so the largest float stands in for it while a piece is parsed.
HUGE = "1.7976931348623157e308"
_SPECIAL_FLOATS = {"inf": HUGE, "-inf": f"-{HUGE}", "nan": "null"}
_SPECIAL_FLOATS |= {"Infinity": HUGE, "-Infinity": f"-{HUGE}", "NaN": "null"}
_SPARK_VECTOR = pa.struct(
    {"type": pa.int64(), "size": pa.int64(), "indices": pa.list_(pa.int64()), "values": pa.list_(pa.float64())}
)


class _Number(str):
    """A JSON number as it was written."""

    __slots__ = ()


def parse_line(line: str) -> Any:
    return json.loads(line, parse_int=_Number, parse_float=_Number, parse_constant=_Number)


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


def column_type(values: list[Any], measure: bool) -> pa.DataType:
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
        return conformed_object(value, None if kind is None else {field.name: field.type for field in kind}, False)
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


def conformed_object(value: dict[str, Any], kinds: dict[str, pa.DataType] | None, ignore_others: bool) -> str:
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
