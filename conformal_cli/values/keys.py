"""When two labels, groups or ids are the same one, whatever file type they came in."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace

from conformal_cli.checks import folded
from conformal_cli.core import Array
from conformal_cli.core.draws import text_keys
from conformal_cli.values.arrays import (
    holds_any,
    joined,
    literal,
    matches,
    nulls,
    replaced,
    text_parts,
    texts,
    to_arrow,
    to_numpy,
)
from conformal_cli.values.text import as_text, decoded

_WHOLE = r"^(-?(?:0|[1-9][0-9]*))\.0+$"
_EXPONENT = r"^-?[0-9](?:\.[0-9]+)?[eE][+-][0-9][0-9]$"
_TIME = r"^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:\.0+)?$"
_MIDNIGHT = r"^(\d{4}-\d\d-\d\d) 00:00:00$"
_DIGITS = re.compile(r"([0-9]+)")
_BOOLEANS = ("True", "TRUE", "False", "FALSE")
# As most engines print them, as PostgreSQL exports them, and as SQLite stores them.
BOOLEAN_SPELLINGS = (("true", "t", "1"), ("false", "f", "0"))
# As Python and Arrow, spreadsheets and Java print a float. 1e5 and 2E-1 are names.
_SCIENTIFIC = re.compile(r"-?[1-9]((\.[0-9]+)?(e[+-][0-9]{1,3}|E[+-][0-9]{2,3})|\.[0-9]+E-?[0-9]{1,3})")
NO_BREAK_SPACES = "\u00a0\u202f"
_SEPARATOR = "\x1f"
_LONGEST_INTEGER = 18

# A plain integer is its own token, and a time is _EPOCH plus its microseconds. Only a digest can stand for two values.
_PLAIN_INTEGERS = 10**18
_MISSING = np.uint64(2**61)
_EPOCH = 2**62
_FARTHEST_TIME = 2**60
FIRST_DIGEST = np.uint64(2**63)

UTC_NAMES = ("UTC", "Etc/UTC", "GMT", "Z", "+00:00")
# Arrow's parser stops at the first impossible date, so only real ones may reach it.
_MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DAY = rf"(\d{{4}}-({_MONTH_AND_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = r"[T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,9})?)?"
_ZONE = r"(Z| UTC|[+-]([01]\d|2[0-3])(:?[0-5]\d)?)"
IN_UTC = r"(Z|UTC|[+-]00(:?00)?)$"
_FLOAT_TEXT = r"^\s*-?(\d+\.0+|\d(\.\d+)?[eE]\+\d\d)\s*$"
_EXACT_DIGITS = 15


def match_keys(values: pa.Array) -> pa.Array:
    """Equal values spelt alike: trimmed, NFC, plain spaces, 1.0 as 1, True as true, 00:00 as a day."""
    values = decoded(values)
    if pa.types.is_floating(values.type):
        return _float_keys(values)
    keys = as_text(values)
    if keys.null_count:
        keys = pc.coalesce(keys, literal(""))
    if pa.types.is_integer(values.type):
        return keys
    return _in_one_spelling(keys)


def _float_keys(values: pa.Array) -> pa.Array:
    numbers = to_numpy(values, np.nan)
    whole = (numbers == np.rint(numbers)) & (np.abs(numbers, dtype=np.float64) < 1e18)
    integers = pc.cast(to_arrow(numbers[whole].astype(np.int64)), pa.string())
    text = as_text(to_arrow(numbers, np.isnan(numbers)))
    return pc.coalesce(replaced(text, whole, integers), literal(""))


def _in_one_spelling(keys: pa.Array) -> pa.Array:
    """Each rewrite is slow, so it runs only if the column holds a byte that it needs."""
    data, _ = text_parts(keys)
    if not len(data):
        return keys
    raw = data.tobytes()
    is_ascii = data.max() < 128
    if not is_ascii or data.min() <= ord(" "):
        keys = pc.utf8_trim_whitespace(keys)
    if not is_ascii:
        keys = with_plain_spaces(keys)
    # Not Arrow's utf8_normalize, whose NFC does not compose in older releases.
    if not is_ascii and not unicodedata.is_normalized("NFC", raw.decode(errors="replace")):
        keys = _respelt(keys, partial(unicodedata.normalize, "NFC"))
    if b"." in raw:
        keys = pc.replace_substring_regex(keys, _WHOLE, r"\1")
    if b"+" in raw:
        has_exponent = matches(keys, _EXPONENT)
        if has_exponent.any():
            written_out = _respelt(pc.filter(keys, to_arrow(has_exponent)), _without_exponent)
            keys = replaced(keys, has_exponent, written_out)
    if b":" in raw:
        keys = pc.replace_substring_regex(keys, _TIME, r"\1 \2")
        keys = pc.replace_substring_regex(keys, _MIDNIGHT, r"\1")
    if b"T" in raw or b"F" in raw:
        is_boolean = pc.is_in(keys, value_set=texts(_BOOLEANS))
        keys = pc.if_else(is_boolean, pc.ascii_lower(keys), keys)
    return keys


def with_plain_spaces(keys: pa.Array) -> pa.Array:
    """Spreadsheets and web pages put no-break spaces where a person typed spaces."""
    data = text_parts(keys)[0].tobytes()
    for space in NO_BREAK_SPACES:
        if space.encode() in data:
            keys = pc.replace_substring(keys, space, " ")
    return keys


def _respelt(keys: pa.Array, change: Callable[[str], str]) -> pa.Array:
    spellings = pc.dictionary_encode(keys)
    return pc.take(texts([change(text) for text in spellings.dictionary.to_pylist()]), spellings.indices)


def _without_exponent(text: str) -> str:
    number = Decimal(text)
    return str(int(number)) if number == int(number) else text


def with_plain_numbers(keys: pa.Array) -> pa.Array:
    """1e-05 as 0.00001, in any part of a joined key. Match keys keep it, since draws and joins rest on them."""
    data = text_parts(keys)[0].tobytes()
    if not any(mark in data for mark in (b"e-", b"e+", b"E")):
        return keys
    found = matches(keys, f"(^|{_SEPARATOR}){_SCIENTIFIC.pattern}($|{_SEPARATOR})")
    if not found.any():
        return keys
    return replaced(keys, found, _respelt(pc.filter(keys, to_arrow(found)), plain_numbers))


def plain_numbers(key: str) -> str:
    parts = key.split(_SEPARATOR)
    return join_key([f"{Decimal(part).normalize():f}" if _SCIENTIFIC.fullmatch(part) else part for part in parts])


def boolean_keys(keys: Collection[str]) -> dict[str, str]:
    """For each spelling of a boolean that is not among these keys, the one that is."""
    # Beside other keys, a t or a 1 did not come from a boolean.
    if not set(keys) <= {"", *BOOLEAN_SPELLINGS[0], *BOOLEAN_SPELLINGS[1]}:
        return {}
    meant: dict[str, str] = {}
    for spellings in BOOLEAN_SPELLINGS:
        if known := [key for key in spellings if key in keys]:
            meant |= {other: known[0] for other in spellings if other not in known}
    return meant


class Spellings:
    """The keys that calibration saw in one column, which another format may print in another way."""

    def __init__(self, known: Iterable[str]) -> None:
        self._known = set(known)
        numbers = sorted(key for key in self._known if _is_number(key))
        self._meant = {plain_numbers(key): key for key in numbers} | boolean_keys(self._known)

    @property
    def may_differ(self) -> bool:
        return bool(self._meant)

    def known_as(self, key: str) -> str:
        return key if key in self._known else self._meant.get(plain_numbers(key), key)


def _is_number(key: str) -> bool:
    return key.removeprefix("-").replace(".", "", 1).isdecimal() or _SCIENTIFIC.fullmatch(key) is not None


def keys_of(names: Sequence[str]) -> list[str]:
    return list(match_keys(texts(names)).to_pylist())


def loose(key: str) -> str:
    """What is left of a name without case and punctuation, to spot a near miss. In a number, all of it counts."""
    if re.fullmatch(r"-?[0-9.]+", key):
        return key
    return folded(key, ignoring=r"[\W_]+")


def without_case_and_zeros(keys: pa.Array) -> pa.Array:
    """Spreadsheets and databases often change letter case and drop leading zeros, in any part of a joined key."""
    keys = pc.utf8_ltrim(pc.utf8_lower(keys), "0")
    if holds_any(keys, _SEPARATOR.encode()):
        return pc.replace_substring_regex(keys, f"{_SEPARATOR}0+", _SEPARATOR)
    return keys


def places_in(keys: pa.Array, known: pa.Array) -> Array:
    """The position of each key in `known`, or -1."""
    return to_numpy(pc.index_in(keys, value_set=known), -1)


def integer_keys(keys: pa.Array) -> Array:
    """The value of each key that is a plain non-negative integer, or -1. `007` is not one."""
    data, offsets = text_parts(keys)
    lengths = np.diff(offsets)
    if not len(data):
        return np.full(len(keys), -1)
    leading = data[np.minimum(offsets[:-1], len(data) - 1)]
    padded = (leading == ord("0")) & (lengths > 1)
    plain = (leading >= ord("0")) & (leading <= ord("9")) & ~padded & (lengths <= _LONGEST_INTEGER)
    if plain.any():
        plain &= to_numpy(pc.ascii_is_decimal(keys))
    if plain.all():
        return to_numpy(pc.cast(keys, pa.int64()))
    values = np.full(len(keys), -1)
    values[plain] = to_numpy(pc.cast(pc.filter(keys, to_arrow(plain)), pa.int64()))
    return values


def row_keys(ids: pa.Array) -> tuple[Array, Array]:
    """A 64-bit key for each id (a plain integer stands for itself), and where the id is missing."""
    if pa.types.is_dictionary(ids.type) and not ids.null_count and len(ids.dictionary) < len(ids):
        digests, missing = row_keys(ids.dictionary)
        codes = to_numpy(ids.indices)
        return digests.take(codes), missing.take(codes)
    ids = decoded(ids)
    if pa.types.is_integer(ids.type):
        values = to_numpy(ids)
        if not len(values) or (values.min() >= 0 and int(values.max()) < 10**_LONGEST_INTEGER):
            return values.astype(np.int64, copy=False).view(np.uint64), nulls(ids)
    keys = match_keys(ids)
    data, offsets = text_parts(keys)
    integers = integer_keys(keys)
    digests = integers.view(np.uint64)
    if (integers < 0).any():
        # The top bit keeps the digest of a text apart from every plain integer.
        text_digests = text_keys(data, offsets) | np.uint64(2**63)
        digests = np.where(integers < 0, text_digests, digests)
    return digests, np.diff(offsets) == 0


class Categories(Struct, frozen=True):
    """A column of few distinct values: row i has `keys[codes[i]]`. Keys may repeat or be unused."""

    codes: Array
    keys: pa.Array

    @classmethod
    def of(cls, values: pa.Array) -> "Categories":
        if pa.types.is_nested(values.type) or pa.types.is_null(values.type) or pa.types.is_float16(values.type):
            values = as_text(values)
        encoded = values if pa.types.is_dictionary(values.type) else pc.dictionary_encode(decoded(values))
        keys = match_keys(encoded.dictionary)
        if encoded.indices.null_count:
            # Nulls get the empty key, placed last.
            codes = to_numpy(pc.cast(encoded.indices, pa.int32()), fill=len(keys))
            return cls(codes, pa.concat_arrays([keys, texts([""])]))
        return cls(to_numpy(encoded.indices), keys)

    @classmethod
    def concat(cls, parts: Sequence["Categories"]) -> "Categories":
        vocabulary = Vocabulary()
        codes = [vocabulary.add(part.keys)[part.codes] for part in parts]
        return cls(np.concatenate(codes), vocabulary.keys)

    def __getitem__(self, rows: Array) -> "Categories":
        return Categories(self.codes[rows], self.keys)

    def places_in(self, known: pa.Array) -> Array:
        """`known` may come from a threshold file, which can hold no-break spaces."""
        return places_in(self.keys, with_plain_spaces(known)).take(self.codes)

    def places_by_value(self, known: pa.Array, columns: Sequence[Spellings]) -> Array:
        """As `places_in`, however a number or boolean is printed. `columns` are those that the keys are joined from."""

        def as_known(key: str) -> str:
            parts = zip(columns, split_key(key, len(columns)), strict=True)
            return join_key([column.known_as(value or "") for column, value in parts])

        known = with_plain_spaces(known)
        places = places_in(self.keys, known)
        if (is_new := places < 0).any() and any(column.may_differ for column in columns):
            places = places.copy()
            places[is_new] = places_in(_respelt(pc.filter(self.keys, to_arrow(is_new)), as_known), known)
        return places.take(self.codes)

    def places_among(self, values: Sequence[str]) -> Array:
        """`places_by_value` for a few values of one column."""
        return self.places_by_value(texts(values), [Spellings(values)])

    def used(self) -> "Categories":
        present = np.bincount(self.codes, minlength=len(self.keys)) > 0
        if present.all():
            return self
        new_codes = np.cumsum(present) - 1
        return Categories(new_codes[self.codes], pc.filter(self.keys, to_arrow(present)))

    def counts(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        used = self.used()
        for key, count in zip(used.keys.to_pylist(), np.bincount(used.codes).tolist(), strict=True):
            totals[key] = totals.get(key, 0) + count
        return totals

    def crossed(self, other: "Categories") -> "Categories":
        """A category for each pair that occurs. `split_key` takes its key apart again."""
        width = max(len(other.keys), 1)
        pairs = pc.dictionary_encode(to_arrow(self.codes.astype(np.int64) * width + other.codes))
        left_codes, right_codes = np.divmod(to_numpy(pairs.dictionary), width)
        left_keys = pc.take(self.keys, to_arrow(left_codes))
        right_keys = pc.take(other.keys, to_arrow(right_codes))
        keys = joined(left_keys, right_keys, separator=_SEPARATOR)
        return Categories(to_numpy(pairs.indices), keys)


def join_key(values: Sequence[str | None]) -> str:
    return _SEPARATOR.join(value or "" for value in values)


def split_key(key: str, parts: int) -> list[str | None]:
    return [value or None for value in key.split(_SEPARATOR, parts - 1)]


def natural_order(text: str) -> list[str | tuple[int, str]]:
    """A sort key that puts part-2 before part-10."""
    # The split gives text and digits in turn.
    key: list[Any] = _DIGITS.split(text)
    for place in range(1, len(key), 2):
        digits = key[place].lstrip("0")
        key[place] = (len(digits), digits)
    return key


class Vocabulary:
    """Numbers the keys in order of first appearance."""

    def __init__(self) -> None:
        self.keys = texts([])

    def add(self, keys: pa.Array) -> Array:
        codes = places_in(keys, self.keys)
        new = codes < 0
        if new.any():
            self.keys = pa.concat_arrays([self.keys, pc.unique(pc.filter(keys, to_arrow(new)))])
            codes = places_in(keys, self.keys)
        return codes


class KeyValues(Struct, frozen=True):
    tokens: Array
    # The text behind the tokens, if any of them is a digest.
    spellings: pa.Array | None = None
    # Where a value is a float too large to tell neighbouring integers apart.
    rounded: Array | None = None
    # Whether there are times with no zone, and times in a zone other than UTC.
    zoneless: bool = False
    offset: bool = False
    # If given, row i has value `codes[i]`, and some values may be unused. Otherwise each row has its own.
    codes: Array | None = None

    def by_row(self, of_values: Array) -> Array:
        return of_values if self.codes is None else of_values.take(self.codes)

    @property
    def rows(self) -> int:
        return len(self.tokens if self.codes is None else self.codes)

    @property
    def missing(self) -> Array:
        missing = self.tokens == _MISSING
        return self.by_row(missing) if missing.any() else np.zeros(self.rows, bool)


def key_values(column: pa.Array, repetitive: bool = False) -> KeyValues:
    """`repetitive` says that each distinct value is best worked on once."""
    if not repetitive or pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return _of_each(decoded(column))
    if pa.types.is_integer(column.type) and len(column) and not column.null_count:
        numbers = to_numpy(column)
        lowest, highest = numbers.min(), numbers.max()
        # Listing a short range whole spares the hashing.
        if lowest >= 0 and highest - lowest < len(column) // 4 and highest < _PLAIN_INTEGERS:
            tokens = np.arange(int(lowest), int(highest) + 1, dtype=np.uint64)
            return KeyValues(tokens, codes=(numbers - lowest).astype(np.min_scalar_type(len(tokens))))
    if not pa.types.is_dictionary(column.type) or column.null_count or len(column.dictionary) > len(column):
        column = pc.dictionary_encode(decoded(column), null_encoding="encode")
    return replace(_of_each(decoded(column.dictionary)), codes=to_numpy(column.indices))


def loosely_spelt(values: KeyValues) -> KeyValues:
    """The values `without_case_and_zeros`."""
    if values.spellings is None:
        return values
    loose = without_case_and_zeros(values.spellings)
    changed = (values.tokens >= FIRST_DIGEST) & to_numpy(pc.not_equal(loose, values.spellings))
    if not changed.any():
        return values
    loose = pc.filter(loose, to_arrow(changed))
    # Nothing is left of 000.
    loose = match_keys(pc.if_else(pc.equal(loose, literal("")), literal("0"), loose))
    tokens = values.tokens.copy()
    tokens[changed] = _of_text(loose).tokens
    return replace(values, tokens=tokens, spellings=replaced(values.spellings, changed, loose))


def _of_each(values: pa.Array) -> KeyValues:
    kind = values.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return _of_times(values)
    if pa.types.is_integer(kind):
        numbers = to_numpy(values)
        if numbers.min(initial=0) >= 0 and int(numbers.max(initial=0)) < _PLAIN_INTEGERS:
            return KeyValues(_with_missing(numbers.astype(np.int64, copy=False).view(np.uint64), values))
    keys = match_keys(values)
    return replace(_of_text(keys), rounded=_rounded(values, keys))


def _with_missing(tokens: Array, values: pa.Array) -> Array:
    return np.where(nulls(values), _MISSING, tokens) if values.null_count else tokens


def _of_times(values: pa.Array) -> KeyValues:
    zone = getattr(values.type, "tz", None)
    if getattr(values.type, "unit", None) == "ns":
        counts = to_numpy(values)
        micros = counts // 1000
        instants = _of_instants(micros, counts - micros * 1000)
    else:
        micros = to_numpy(pc.cast(values, pa.timestamp("us", zone), safe=False))
        instants = _of_instants(micros, np.zeros(len(micros), np.int16))
    tokens = _with_missing(instants.tokens, values)
    return replace(instants, tokens=tokens, zoneless=zone is None, offset=zone not in (None, *UTC_NAMES))


def _of_instants(micros: Array, nanos: Array) -> KeyValues:
    tokens = (micros + _EPOCH).view(np.uint64)
    if not nanos.any() and micros.min(initial=0) > -_FARTHEST_TIME and micros.max(initial=0) < _FARTHEST_TIME:
        return KeyValues(tokens)
    too_fine_or_far = (nanos != 0) | (micros >= _FARTHEST_TIME) | (micros <= -_FARTHEST_TIME)
    # Match keys are trimmed, so none begins with a space as these do.
    digits = [pc.cast(to_arrow(part), pa.string()) for part in (micros, nanos)]
    spellings = joined("", *digits, separator=" ")
    return KeyValues(np.where(too_fine_or_far, _digests(spellings), tokens), spellings)


def _digests(spellings: pa.Array) -> Array:
    return text_keys(*text_parts(spellings)) | FIRST_DIGEST


def _of_text(keys: pa.Array) -> KeyValues:
    integers = integer_keys(keys)
    if (integers >= 0).all():
        return KeyValues(integers.view(np.uint64))
    data, offsets = text_parts(keys)
    lengths = np.diff(offsets)
    tokens = np.where(integers >= 0, integers.view(np.uint64), _digests(keys))
    tokens[lengths == 0] = _MISSING
    # A look at the byte after the year spares most ids the slow pattern.
    if not len(data) or not (data.take(offsets[:-1] + 4, mode="clip") == ord("-")).any():
        return KeyValues(tokens, keys)
    zoneless = matches(keys, f"^{_DAY}({_CLOCK})?$")
    zoned = matches(keys, f"^{_DAY}{_CLOCK}{_ZONE}$")
    offset = zoned.any() and (zoned & ~matches(keys, IN_UTC)).any()
    for rows, zone in ((zoneless, None), (zoned, "UTC")):
        if rows.any():
            times = _of_written_times(pc.filter(keys, to_arrow(rows)), zone)
            tokens[rows] = times.tokens
            if times.spellings is not None:
                keys = replaced(keys, rows, times.spellings)
    return KeyValues(tokens, keys, zoneless=bool(zoneless.any()), offset=bool(offset))


def _of_written_times(text: pa.Array, zone: str | None) -> KeyValues:
    if zone is not None:
        text = pc.replace_substring(text, " UTC", "Z")
    nanos = np.zeros(len(text), np.int64)
    if holds_any(text, b"."):
        padded = pc.replace_substring_regex(text, r"(\.\d+)", r"\100000000")
        last_digits = pc.extract_regex(padded, r"\.\d{6}(?P<nanos>\d{3})").flatten()[0]
        nanos = to_numpy(pc.cast(last_digits, pa.int64()))
        text = pc.replace_substring_regex(text, r"(\.\d{6})\d+", r"\1")
    return _of_instants(to_numpy(pc.cast(text, pa.timestamp("us", zone))), nanos)


def _rounded(values: pa.Array, keys: pa.Array) -> Array | None:
    if pa.types.is_floating(values.type):
        numbers = to_numpy(values)
        return np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    if not pa.types.is_string(values.type):
        return None
    long = np.diff(text_parts(keys)[1]) > _EXACT_DIGITS
    if not long.any() or not holds_any(values, b".+"):
        return None
    rounded = long & matches(values, _FLOAT_TEXT)
    numbers = pc.cast(pc.filter(keys, to_arrow(rounded)), pa.float64())
    rounded[rounded] = np.abs(to_numpy(numbers)) >= 2.0**53
    return rounded


def category_keys(categories: Categories) -> Array:
    return text_keys(*text_parts(categories.keys))[categories.codes]
