"""Arrow values as plain text and as JSON, a column at a time."""

import json
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.errors import DataError, quoted
from conformal_cli.values.buffers import (
    holds_any,
    joined,
    list_parts,
    lists,
    literal,
    nulls,
    text_parts,
    texts,
    to_arrow,
    to_numpy,
    with_nulls_of,
)
from conformal_cli.values.kinds import is_list, is_number, is_text


class NoText(DataError):
    """Values that text cannot hold."""

    what = "values"

    @classmethod
    def of(cls, what: str, column: str | None = None) -> "NoText":
        holder = "a column" if column is None else f"column {quoted(column)}"
        error = cls(f"{holder} holds {what}, which cannot be written as text. Leave it out with --keep, or write Arrow")
        error.what = what
        return error

    def in_column(self, name: str) -> "NoText":
        return self.of(self.what, name)


def decoded(array: pa.Array) -> pa.Array:
    """Without dictionary encoding. Every kind of text becomes `string`, as do tagged types such as pandas' periods."""
    if pa.types.is_dictionary(array.type):
        array = pc.take(array.dictionary, array.indices)
    if isinstance(array.type, pa.ExtensionType):
        return _extension_text(array)
    if is_text(array.type) and not pa.types.is_string(array.type):
        return pc.cast(array, pa.string())
    return array


def as_text(values: pa.Array) -> pa.Array:
    """Nested values become JSON, and times ISO 8601. Nulls stay null."""
    if isinstance(values.type, pa.BaseExtensionType):
        return _extension_text(values)
    values = decoded(values)
    kind = values.type
    if pa.types.is_string(kind):
        return values
    if pa.types.is_nested(kind):
        return with_nulls_of(values, as_json(values))
    if pa.types.is_temporal(kind) and not pa.types.is_time(kind):
        return _time_text(values)
    try:
        return pc.cast(values, pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise NoText.of(f"values of type {kind}") from None


def as_written(values: pa.Array, whole: bool) -> pa.Array:
    """As `as_text`, but a whole float keeps its `.0`, unless the column is always `whole`.

    Readers choose a column's type from its first rows, and DuckDB then rounds later fractions without a word.
    """
    text = as_text(values)
    if whole or not pa.types.is_floating(values.type):
        return text
    numbers = to_numpy(values, np.nan)
    lacks_point = (numbers == np.trunc(numbers)) & np.isfinite(numbers)
    if not lacks_point.any():
        return text
    if holds_any(text, b"e"):
        lacks_point &= ~to_numpy(pc.match_substring(text, "e"))
    endings = pc.take(texts(["", ".0"]), to_arrow(lacks_point.view(np.int8)))
    return pc.binary_join_element_wise(text, endings, literal(""))


def _time_text(values: pa.Array) -> pa.Array:
    from conformal_cli.values import iso_text

    kind = values.type
    if pa.types.is_duration(kind):
        return iso_text.duration_text(values)
    if pa.types.is_interval(kind):
        return iso_text.interval_text(values)
    try:
        if isinstance(kind, pa.ExtensionType):
            return iso_text.period_text(values)
        return iso_text.moment_text(values)
    except ValueError as error:
        raise NoText.of(f"times that have no date here ({error})") from None


def _extension_text(values: pa.Array) -> pa.Array:
    from conformal_cli.values.stored_types import Opaque, Period, UtcTime

    kind = values.type
    if isinstance(kind, pa.UuidType):
        return _uuids(values)
    if isinstance(kind, Opaque):
        raise NoText.of(f"{kind.detail.decode()} values")
    if kind.extension_name == Period.TAG:
        return _time_text(values)
    text = as_text(values.storage)
    if isinstance(kind, UtcTime):
        return pc.replace_substring_regex(text, "(.)$", r"\1Z")
    return text


def _uuids(values: pa.Array) -> pa.Array:
    """Each 16 bytes as 32 hexadecimal digits and four hyphens."""
    raw = values.storage.buffers()[1].slice(values.offset * 16, len(values) * 16)
    digits = np.frombuffer(raw.hex().lower(), np.uint8).reshape(-1, 32)
    characters = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1)
    offsets = pa.py_buffer(np.arange(len(values) + 1, dtype=np.int32) * 36)
    text = pa.StringArray.from_buffers(len(values), offsets, pa.py_buffer(characters.reshape(-1)))
    return with_nulls_of(values, text)


def as_json(values: pa.Array, whole: bool = False) -> pa.Array:
    """Numbers that JSON lacks become the strings "inf", "-inf" and "nan"."""
    if pa.types.is_dictionary(values.type) and len(values.dictionary) <= len(values):
        text = pc.take(as_json(values.dictionary), values.indices)
        return pc.coalesce(text, literal("null"))
    values = decoded(values)
    kind = values.type
    if pa.types.is_struct(kind):
        text = json_objects([field.name for field in kind], values.flatten(), "}")
    elif is_list(kind) or pa.types.is_map(kind):
        sizes, items = list_parts(values)
        contents = pc.binary_join(lists(sizes, as_json(items)), literal(","))
        text = joined("[", contents, "]")
    elif pa.types.is_nested(kind):
        raise NoText.of(f"values of type {kind}")
    elif pa.types.is_floating(kind):
        text = as_written(values, whole)
        finite = np.isfinite(to_numpy(values))
        if not finite.all():
            text = pc.if_else(to_arrow(finite), text, joined('"', text, '"'))
    elif is_number(kind) or pa.types.is_boolean(kind):
        text = as_text(values)
    else:
        text = joined('"', _escaped(as_text(values)), '"')
    if values.null_count:
        return pc.if_else(to_arrow(nulls(values)), literal("null"), text)
    return text


def json_objects(names: list[str], columns: list[pa.Array], closing: str, whole: Collection[str] = ()) -> pa.Array:
    """An object for each row. `closing` is its final brace, with anything that is to follow."""
    parts: list[pa.Array | str] = []
    for name, column in zip(names, columns, strict=True):
        opening = "," if parts else "{"
        key = json.dumps(name, ensure_ascii=False)
        try:
            parts += [f"{opening}{key}:", as_json(column, name in whole)]
        except NoText as error:
            raise error.in_column(name) from None
    return joined(*parts, closing)


def _escaped(text: pa.Array) -> pa.Array:
    data, _ = text_parts(text)
    controls = ""
    if len(data) and data.min() < ord(" "):
        controls = np.unique(data[data < ord(" ")]).tobytes().decode()
    if controls or holds_any(text, b'\\"'):
        # The backslash goes first, since every other escape adds one.
        for character in '\\"' + controls:
            escape = json.dumps(character)[1:-1]
            text = pc.replace_substring(text, character, escape)
    return text
