"""Arrow values as plain text, as ISO 8601 and as JSON, and text as numbers."""

import json
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.errors import DataError, quoted
from conformal_cli.values.arrays import (
    holds_any,
    is_list,
    is_number,
    is_text,
    joined,
    list_parts,
    lists,
    literal,
    matches,
    nulls,
    text_parts,
    texts,
    to_arrow,
    to_numpy,
    with_nulls_of,
)
from conformal_cli.values.stored_types import INTERVAL_PARTS, Opaque, Period, UtcTime

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# Arrow's calendar wraps round at the year 32,767.
_LAST_DAY = 30_000 * 365

# Up to here a float holds every whole number.
EXACT_WHOLE = 2**53
_NUMBER = r"(?i)^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?0*[12]?[0-9]?[0-9]|e-3[01][0-9])?|inf|infinity|nan)$"
MARKED_NUMBER = r"^[\s+-]*([0-9]+([.,'\s\x{a0}\x{202f}][0-9]{3})*([.,][0-9]+)?|[.,][0-9]+)([eE][+-]?[0-9]+)?\s*$"
MISSING_WORDS = r"(?i)^(|na|n/a|#n/a|null|none|\\n)$"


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
    """Without any encoding. Every kind of text becomes `string`, as do tagged types such as pandas' periods."""
    if pa.types.is_run_end_encoded(array.type):
        array = pc.run_end_decode(array)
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
        return with_nulls_of(values, _as_json(values))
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


def parse_numbers(values: pa.Array, decimal: str = ".") -> tuple[Array, Array | None]:
    """float32 or float64 values, NaN where missing; and where the text is not a number, if anywhere."""
    values = decoded(values)
    if values.type in (pa.float64(), pa.float32()):
        return to_numpy(values, np.nan), None
    if is_number(values.type) and not pa.types.is_decimal(values.type):
        return to_numpy(pc.cast(values, pa.float64(), safe=False), np.nan), None
    # Arrow does not round a decimal correctly unless it goes through text.
    text = as_text(values)
    if decimal == "," and pa.types.is_string(values.type):
        # Beside decimal commas a point may mark thousands, so it must not parse.
        text = pc.replace_substring(text, ".", "?")
        text = pc.replace_substring(text, ",", ".")
    try:
        return to_numpy(pc.cast(text, pa.float64()), np.nan), None
    except pa.ArrowInvalid:
        text = pc.utf8_trim_whitespace(text)
    readable = matches(text, _NUMBER)
    numbers = np.full(len(text), np.nan)
    numbers[readable] = to_numpy(pc.cast(pc.filter(text, to_arrow(readable)), pa.float64()))
    wrong = ~readable & ~nulls(text)
    wrong[wrong] = ~matches(pc.filter(text, to_arrow(wrong)), MISSING_WORDS)
    return numbers, wrong


def _time_text(values: pa.Array) -> pa.Array:
    kind = values.type
    if pa.types.is_duration(kind):
        return _duration_text(values)
    if pa.types.is_interval(kind):
        return _interval_text(values)
    try:
        if isinstance(kind, pa.ExtensionType):
            return _period_text(values)
        return _moment_text(values)
    except ValueError as error:
        raise NoText.of(f"times that have no date here ({error})") from None


def _moment_text(values: pa.Array) -> pa.Array:
    """Dates and timestamps. DuckDB stores infinity as the largest count, and -infinity as its negative."""
    kind = values.type
    counts = to_numpy(values)
    largest = int(np.iinfo(counts.dtype).max)
    last = min(_LAST_DAY * _counts_per_day(kind), largest)
    far = (counts > last) | (counts < -last)
    if not far.any():
        return pc.cast(values, pa.string())
    if (np.abs(counts[far]) != largest).any():
        raise ValueError("more than 30,000 years away")
    near = to_arrow(counts, far | nulls(values)).view(kind)
    infinities = pc.if_else(to_arrow(counts > 0), literal("infinity"), literal("-infinity"))
    return pc.if_else(to_arrow(far), infinities, pc.cast(near, pa.string()))


def _duration_text(values: pa.Array) -> pa.Array:
    """Such as PT1H30M. Hours are not carried into days, which a calendar may make longer or shorter."""
    counts = to_numpy(values)
    clock = _clock(np.abs(counts).view(np.uint64), _PER_SECOND[values.type.unit])
    text = joined(_where(counts < 0, "-"), "PT", clock, _where(counts == 0, "0S"))
    return with_nulls_of(values, text)


def _interval_text(values: pa.Array) -> pa.Array:
    """Such as P1M3DT12H. Each part has a sign of its own."""
    parts = np.frombuffer(values.buffers()[1] or b"", INTERVAL_PARTS, count=len(values), offset=16 * values.offset)
    months = parts["months"]
    days = parts["days"]
    nanoseconds = parts["nanoseconds"]
    clock = _clock(np.abs(nanoseconds).view(np.uint64), 10**9, _where(nanoseconds < 0, "-"))
    nothing = _where((months == 0) & (days == 0) & (nanoseconds == 0), "0D")
    text = joined("P", _counted(months, "M"), _counted(days, "D"), _where(nanoseconds != 0, "T"), clock, nothing)
    return with_nulls_of(values, text)


def _period_text(values: pa.Array) -> pa.Array:
    """pandas' periods. ISO 8601 has no quarters or fiscal years, so those become first day/last day."""
    import pandas as pd

    frequency = json.loads(values.type.__arrow_ext_serialize__())["freq"]
    encoded = pc.dictionary_encode(values.storage)
    periods = pd.PeriodIndex.from_ordinals(to_numpy(encoded.dictionary), freq=frequency)
    if frequency in ("Y-DEC", "M", "D", "h", "min", "s", "ms", "us", "ns"):
        names = [str(period) for period in periods]
    else:
        unit = "s" if frequency.endswith(("h", "min", "s")) else "D"
        names = [f"{period.asfreq(unit, 'start')}/{period.asfreq(unit, 'end')}" for period in periods]
    return pc.take(texts(names), encoded.indices)


def _counts_per_day(kind: pa.DataType) -> int:
    if pa.types.is_date32(kind):
        return 1
    unit = kind.unit if pa.types.is_timestamp(kind) else "ms"
    return 86_400 * _PER_SECOND[unit]


def _clock(counts: Array, per_second: int, sign: pa.Array | str = "") -> pa.Array:
    seconds, fraction = np.divmod(counts, np.uint64(per_second))
    minutes, seconds = np.divmod(seconds, np.uint64(60))
    hours, minutes = np.divmod(minutes, np.uint64(60))
    # Adding a whole second keeps the fraction's leading zeros.
    digits = _digits(fraction + np.uint64(per_second))
    decimals = pc.replace_substring_regex(digits, r"^1(\d*?)0*$", r"\1")
    with_seconds = joined(sign, _digits(seconds), _where(fraction > 0, "."), decimals, "S")
    seconds_text = pc.if_else(to_arrow((seconds > 0) | (fraction > 0)), with_seconds, literal(""))
    return joined(_counted(hours, "H", sign), _counted(minutes, "M", sign), seconds_text)


def _digits(counts: Array) -> pa.Array:
    return pc.cast(to_arrow(counts), pa.string())


def _counted(counts: Array, unit: str, sign: pa.Array | str = "") -> pa.Array:
    return pc.if_else(to_arrow(counts != 0), joined(sign, _digits(counts), unit), literal(""))


def _where(mask: Array, text: str) -> pa.Array:
    return pc.if_else(to_arrow(mask), literal(text), literal(""))


def _extension_text(values: pa.Array) -> pa.Array:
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


def json_objects(names: list[str], columns: list[pa.Array], closing: str, whole: Collection[str] = ()) -> pa.Array:
    """An object for each row. `closing` is its final brace, with anything that is to follow."""
    parts: list[pa.Array | str] = []
    for name, column in zip(names, columns, strict=True):
        opening = "," if parts else "{"
        key = json.dumps(name, ensure_ascii=False)
        try:
            parts += [f"{opening}{key}:", _as_json(column, name in whole)]
        except NoText as error:
            raise error.in_column(name) from None
    return joined(*parts, closing)


def _as_json(values: pa.Array, whole: bool = False) -> pa.Array:
    """Numbers that JSON lacks become the strings "inf", "-inf" and "nan"."""
    if pa.types.is_dictionary(values.type) and len(values.dictionary) <= len(values):
        text = pc.take(_as_json(values.dictionary), values.indices)
        return pc.coalesce(text, literal("null"))
    values = decoded(values)
    kind = values.type
    if pa.types.is_struct(kind):
        text = json_objects([field.name for field in kind], values.flatten(), "}")
    elif is_list(kind) or pa.types.is_map(kind):
        sizes, items = list_parts(values)
        contents = pc.binary_join(lists(sizes, _as_json(items)), literal(","))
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
