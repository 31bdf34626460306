"""The type of each JSON key, from the values seen under it, and each value as that type unless that would change it."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from conformal_cli.errors import quoted
from conformal_cli.names import measures_among
from conformal_cli.values.stored_types import UNSETTLED
from conformal_cli.values.text import EXACT_WHOLE

_SPECIAL_FLOATS = {"inf": math.inf, "-inf": -math.inf, "nan": None}
_SPECIAL_FLOATS |= {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": None}
# Metadata of a field that the step reads as numbers, which may therefore be rounded or stand in quotes.
AS_NUMBERS = {b"json": b"numbers"}
MOVE_UP = "Move this line to the top of the file"
# Arrow cannot store much deeper types.
_MOST_LEVELS = 50
_SPARK_VECTOR = pa.struct(
    {"type": pa.int64(), "size": pa.int64(), "indices": pa.list_(pa.int64()), "values": pa.list_(pa.float64())}
)


class Number(str):
    """A JSON number as it was written."""

    __slots__ = ()


def parse_line(line: str) -> dict[str, Any]:
    """The ValueError says what is wrong with the line."""
    too_deep = f"is nested more than {_MOST_LEVELS} levels deep, which is the limit"
    try:
        row = json.loads(line, parse_int=Number, parse_float=Number, parse_constant=Number)
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError:
        row = None
    if not isinstance(row, dict):
        raise ValueError("is not one whole JSON object. The file may be cut short")
    if line.count("[") + line.count("{") > _MOST_LEVELS and _is_deeper(row, _MOST_LEVELS):
        raise ValueError(too_deep)
    if re.search(r"\\u[dD]", line) and re.search("[\ud800-\udfff]", json.dumps(row, ensure_ascii=False)):
        raise ValueError("has half of a surrogate pair, which is no character. Mend the text")
    return row


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)


def objects_in(text: str) -> Iterator[dict[str, Any]]:
    """Without the broken lines, which are named when the rows are read."""
    for line in text.split("\n"):
        with suppress(ValueError):
            yield parse_line(line)


def conformed_object(value: dict[str, Any], fields: dict[str, pa.Field], ignore_others: bool) -> dict[str, Any]:
    conformed = {}
    for key, item in value.items():
        if key in fields:
            conformed[key] = _conformed(item, fields[key], key)
        elif not ignore_others and item is not None:
            raise ValueError(
                f"has the key {quoted(key)}, which the first lines lack. {MOVE_UP}, or choose the columns with --keep"
            )
    return conformed


def _conformed(value: Any, field: pa.Field, key: str) -> Any:
    """`value` as the Python value of the field's type."""
    kind = field.type
    if value is None:
        return None
    if pa.types.is_string(kind):
        if type(value) is not str and field.metadata == UNSETTLED:
            raise _misfit(value, key, "no")
        return value if isinstance(value, str) else _as_written(value)
    if isinstance(value, list) and pa.types.is_list(kind):
        item_field = kind.value_field
        if field.metadata == AS_NUMBERS:
            item_field = item_field.with_metadata(AS_NUMBERS)
        return [_conformed(item, item_field, key) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return conformed_object(value, {inner.name: inner for inner in kind}, ignore_others=False)
    if isinstance(value, bool) and pa.types.is_boolean(kind):
        return value
    if isinstance(value, str) and pa.types.is_floating(kind) and value in _SPECIAL_FLOATS:
        return _SPECIAL_FLOATS[value]
    if isinstance(value, str) and (number := _number(value, field)) is not None:
        return number
    raise _misfit(value, key, str(kind))


def _number(value: str, field: pa.Field) -> float | None:
    if not isinstance(value, Number) and field.metadata != AS_NUMBERS:
        return None
    if pa.types.is_integer(field.type):
        whole = re.fullmatch(r"(-?(?:0|[1-9]\d{0,18}))(\.0+)?", value)
        return int(whole[1]) if whole and abs(int(whole[1])) < 2**63 else None
    if not pa.types.is_floating(field.type) or not re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", value):
        return None
    digits = value.removeprefix("-")
    too_long = digits.isdigit() and (len(digits) > 19 or int(digits) > EXACT_WHOLE)
    if too_long and field.metadata != AS_NUMBERS:
        return None
    return float(value)


def _as_written(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ",".join(map(_as_written, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(key)}:{_as_written(item)}" for key, item in value.items()) + "}"
    return value if isinstance(value, Number) else json.dumps(value)


def _misfit(value: Any, key: str, usual: str) -> ValueError:
    return ValueError(
        f"has {quoted(_as_written(value))} under {quoted(key)}, where the first lines have {usual} values. "
        f"{MOVE_UP}, write each key with one type, or leave it out with --keep"
    )


class Seen:
    """The kinds of value found at one place in the lines. The lines themselves are the outermost place."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()
        self._items: Seen | None = None
        self.keys: dict[str, Seen] = {}

    def add(self, value: Any) -> None:
        if isinstance(value, Number):
            self._kinds.add(_number_kind(value))
        elif isinstance(value, str):
            self._kinds.add("fraction" if value in _SPECIAL_FLOATS else "text")
        elif isinstance(value, bool):
            self._kinds.add("boolean")
        elif isinstance(value, list):
            self._kinds.add("list")
            if self._items is None:
                self._items = Seen()
            for item in value:
                self._items.add(item)
        elif isinstance(value, dict):
            self._kinds.add("object")
            for key, item in value.items():
                if key not in self.keys:
                    self.keys[key] = Seen()
                self.keys[key].add(item)

    def key_count(self) -> int:
        """At every depth."""
        in_items = self._items.key_count() if self._items else 0
        return in_items + sum(1 + seen.key_count() for seen in self.keys.values())

    def schema(self, unsettled: pa.DataType) -> pa.Schema:
        """`unsettled` is the type of a place that has held only nulls."""
        measures = measures_among(self.keys)
        return pa.schema([seen.field(key, unsettled, key in measures) for key, seen in self.keys.items()])

    def field(self, name: str, unsettled: pa.DataType, measure: bool = False) -> pa.Field:
        if not self._kinds:
            return pa.field(name, unsettled, metadata=UNSETTLED)
        return pa.field(name, self._type(unsettled, measure))

    def _type(self, unsettled: pa.DataType, measure: bool) -> pa.DataType:
        if self._kinds == {"list"} and self._items:
            return pa.list_(self._items.field("item", unsettled, measure))
        if self._kinds == {"object"}:
            # Spark leaves out the fields of a vector that its dense form lacks.
            if {"type", "values"} <= self.keys.keys() <= {field.name for field in _SPARK_VECTOR}:
                return _SPARK_VECTOR
            return pa.struct([seen.field(key, unsettled, measure) for key, seen in self.keys.items()])
        if self._kinds == {"boolean"}:
            return pa.bool_()
        # Many writers spell 1.0 as 1, so a model's output may be whole in the first lines by chance alone.
        if self._kinds <= {"whole", "long"} and not measure:
            return pa.int64()
        if self._kinds <= {"whole", "fraction"}:
            return pa.float64()
        return pa.string()


def _number_kind(number: Number) -> str:
    """A "whole" number fits a float, a "long" one only 64 bits, and one that fits neither is kept as "text"."""
    digits = number.removeprefix("-")
    if not digits.isdigit():
        return "fraction"
    if len(digits) > 19 or int(digits) >= 2**63:
        return "text"
    return "whole" if int(digits) <= EXACT_WHOLE else "long"
