"""The type of each JSON key, from the values seen under it. The order in which they are seen makes no difference."""

from typing import Any

import pyarrow as pa

from conformal_cli.formats.json.values import SPECIAL_FLOATS, Number
from conformal_cli.names import measures_among
from conformal_cli.values.numbers import EXACT_WHOLE
from conformal_cli.values.stored_types import UNSETTLED

_SPARK_VECTOR = pa.struct(
    {"type": pa.int64(), "size": pa.int64(), "indices": pa.list_(pa.int64()), "values": pa.list_(pa.float64())}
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
            self._kinds.add("fraction" if value in SPECIAL_FLOATS else "text")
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
