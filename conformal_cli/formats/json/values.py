"""JSON values as their key's type, or refused where that would change them."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from conformal_cli.errors import quoted
from conformal_cli.values.numbers import EXACT_WHOLE
from conformal_cli.values.stored_types import UNSETTLED

SPECIAL_FLOATS = {"inf": math.inf, "-inf": -math.inf, "nan": None}
SPECIAL_FLOATS |= {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": None}
# Metadata of a field that the step reads as numbers, which may therefore be rounded or stand in quotes.
AS_NUMBERS = {b"json": b"numbers"}
MOVE_UP = "Move this line to the top of the file"
# Arrow cannot store much deeper types.
_MOST_LEVELS = 50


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
    if isinstance(value, str) and pa.types.is_floating(kind) and value in SPECIAL_FLOATS:
        return SPECIAL_FLOATS[value]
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
