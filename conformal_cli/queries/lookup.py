"""A row's key, and its entry in arrays that Python worked out: a constant, a short CASE, or a join."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

import numpy as np

from conformal_cli.core import Array
from conformal_cli.queries.query import Joined, Query
from conformal_cli.queries.terms import Term, all_of, call, case
from conformal_cli.values.keys import NO_BREAK_SPACES, keys_of
from conformal_cli.values.numbers import EXACT_WHOLE

_MOST_BRANCHES = 8
# No engine prints a number with a leading zero, so 007 is a name.
_NUMBER = re.compile(r"-?((0|[1-9][0-9]*)(\.[0-9]+)?(e[+-]?[0-9]+)?|inf|infinity)", re.IGNORECASE)
_PLAIN_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_LARGEST_WHOLE = 1e18
_SPACE = re.compile(f"[ {NO_BREAK_SPACES}]")
_DAY = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
# As most engines print them, as PostgreSQL exports them, and as SQLite stores them.
_BOOLEANS = (("true", "t", "1"), ("false", "f", "0"))
_OF_BOOLEANS = {"", *_BOOLEANS[0], *_BOOLEANS[1]}


class Lookup:
    """`places` has, for values of the `keys`, a place in the arrays. Any other row gets their last entry."""

    def __init__(self, query: Query, name: str, keys: Sequence[Term], places: Mapping[tuple[Any, ...], int]) -> None:
        self._query, self._name, self._places = query, name, places
        self._keys = [query.step(f"{name}_key", key) for key in keys]
        self._known: dict[tuple[str, bytes], Term] = {}

    def of(self, name: str, values: Array) -> Term:
        content = (values.dtype.str, values.tobytes())
        if content not in self._known:
            self._known[content] = self._term(name, values)
        return self._known[content]

    def _term(self, name: str, values: Array) -> Term:
        own, other = values[list(self._places.values())], values[-1]
        if (own == other).all():
            return self._query.constant(other)
        if self._table is None:
            branches = [(self._are(key), value) for key, value in zip(self._places, own, strict=True)]
            term = case(*branches, otherwise=other)
        else:
            term = call("COALESCE", self._table.column(f"{self._name}_{name}", own.tolist()), other)
        return self._query.step(name, term.as_double() if values.dtype.kind == "f" else term)

    def _are(self, values: Sequence[Any]) -> Term:
        return all_of([key.equals(value) for key, value in zip(self._keys, values, strict=True)])

    @cached_property
    def _table(self) -> Joined | None:
        if len(self._places) <= _MOST_BRANCHES or not self._query.can_join:
            return None
        table = self._query.table(f"{self._name}_table", self._keys)
        table.on = self._are([table.column(f"{self._name}_is", own) for own in zip(*self._places, strict=True)])
        return table


def key_term(query: Query, name: str, column: str, keys: Sequence[str]) -> Term:
    """The row's key, or one of its `spellings_of`.

    Engines and their exports each print a number, time or boolean in their own way. So a column of such a type is
    compared with the values that the keys stand for, and only other columns by their text.
    """
    text = query.text(column)
    if any(_SPACE.search(key) for key in keys):
        for space in NO_BREAK_SPACES:
            text = call("REPLACE", text, space, " ")
        text = call("TRIM", text)
    text = query.step(f"{name}_text", text)
    found = [
        *_number_keys(query, name, column, text, keys),
        *_time_keys(query, name, column, keys),
        *_boolean_keys(query, column, text, keys),
    ]
    if not found:
        return text
    # No value is given the empty key, so that stands for none.
    key = call("COALESCE", *(call("NULLIF", key, "") for key in found), text)
    if any(own.lower() == "nan" for own in keys):
        return key
    return case(
        (_has_type(query, column, query.engine.is_float) & call("LOWER", text).equals("nan"), ""), otherwise=key
    )


def _has_type(query: Query, column: str, test: str | None) -> Term:
    return query.constant(False) if test is None else query.column(column).within(test)


def _key_by_value(query: Query, name: str, value: Term, values: Mapping[str, float]) -> Term:
    """Empty for any other value. Keys with the same value, such as 1.1 and 1.10, were told apart by their text."""
    counts = Counter(values.values())
    keys = [key for key, own in values.items() if counts[own] == 1]
    lookup = Lookup(query, name, [value], {(values[key],): place for place, key in enumerate(keys)})
    return lookup.of(name, np.array([*keys, ""]))


def _number_keys(query: Query, name: str, column: str, text: Term, keys: Sequence[str]) -> Iterator[Term]:
    values = {key: float(key) for key in keys if _NUMBER.fullmatch(key)}
    if not values:
        return
    is_float = _has_type(query, column, query.engine.is_float)
    is_decimal = _has_type(query, column, query.engine.is_decimal)
    # Every engine prints an integer alike, so most rows of most tables need no parsing.
    may_differ = is_float | is_decimal | text.is_like("%.%0")
    number = query.step(f"{name}_number", case((may_differ, query.column(column).within(query.engine.key_number))))
    # A double cannot tell long decimals apart.
    typed = query.step(f"{name}_typed", case((is_float | (is_decimal & (abs(number) < float(EXACT_WHOLE))), number)))
    # Whole numbers are written out by the query, which keeps a long list of ids from being there twice.
    others = {key: value for key, value in values.items() if not _PLAIN_WHOLE.fullmatch(key)}
    plain = {value for key, value in values.items() if key not in others}
    others = {key: value for key, value in others.items() if value not in plain}
    if others:
        yield _key_by_value(query, f"{name}_by_number", typed, others)
    if plain:
        is_whole = (abs(number) < _LARGEST_WHOLE) & number.equals(number.floor())
        whole = query.step(f"{name}_whole", case((is_whole, number.cast("bigint").cast("text"))))
        yield case((~typed.is_null() | text.without_trailing("0").equals(whole.followed_by(".")), whole))


def _time_keys(query: Query, name: str, column: str, keys: Sequence[str]) -> Iterator[Term]:
    engine = query.engine
    if engine.is_time is None:
        return
    times = {key: time for key in keys if (time := _time_of(key)) is not None}
    for zone, template in ((None, engine.local_microseconds), (UTC, engine.zoned_microseconds)):
        start = datetime(1970, 1, 1, tzinfo=zone)
        own = {key: time for key, time in times.items() if (time.tzinfo is None) == (zone is None)}
        if own:
            value = case(
                (_has_type(query, column, engine.is_time), query.column(column).within(template).cast("bigint"))
            )
            microseconds = {key: (time - start) // timedelta(microseconds=1) for key, time in own.items()}
            yield _key_by_value(query, f"{name}_by_time", value, microseconds)


def _time_of(key: str) -> datetime | None:
    if not _DAY.match(key):
        return None
    try:
        return datetime.fromisoformat(key.replace(" UTC", "Z"))
    except ValueError:
        return None


def _boolean_keys(query: Query, column: str, text: Term, keys: Sequence[str]) -> Iterator[Term]:
    has_booleans = query.engine.has_booleans
    is_boolean = _has_type(query, column, query.engine.is_boolean)
    for spellings in _BOOLEANS:
        printed = spellings[0] if has_booleans else spellings[-1]
        known = [key for key in spellings if key in keys]
        # Beside other keys, a t or a 1 did not come from a boolean.
        if known and printed not in known and set(keys) <= _OF_BOOLEANS:
            yield case((is_boolean & text.equals(printed), known[0]))


def spellings_of(keys: Sequence[str]) -> dict[str, int]:
    """The texts that stand for each key, with its place. Only those count that `predict` takes for it."""
    keys = [_SPACE.sub(" ", key) for key in keys]
    tried = [(spelling, place) for place, key in enumerate(keys) for spelling in _likely_spellings(key)]
    meant = keys_of([spelling for spelling, _ in tried])
    others = {spelling: place for (spelling, place), key in zip(tried, meant, strict=True) if key == keys[place]}
    return others | {key: place for place, key in reversed(list(enumerate(keys)))}


def _likely_spellings(key: str) -> list[str]:
    spellings = [unicodedata.normalize("NFD", key)]
    if key in ("true", "false"):
        spellings += [key.title(), key.upper()]
    elif _DAY.match(key):
        moment = key if " " in key else f"{key} 00:00:00"
        spellings += [moment.replace(" ", mark) + zeros for mark in " T" for zeros in ("", ".000", ".000000")]
    return spellings


def lookup_by_key(query: Query, name: str, column: str, keys: Sequence[str]) -> Lookup:
    places = {(spelling,): place for spelling, place in spellings_of(keys).items()}
    return Lookup(query, name, [key_term(query, name, column, keys)], places)


def place_among(query: Query, name: str, column: str, keys: Sequence[str]) -> Term:
    """The place of a row's value, or the number of keys for any other."""
    return lookup_by_key(query, name, column, keys).of(name, np.arange(len(keys) + 1))


def lookup_by_keys(query: Query, name: str, columns: Sequence[str], keys: Sequence[Sequence[str]]) -> Lookup:
    """Each key has a value for each column."""
    if len(columns) == 1:
        return lookup_by_key(query, name, columns[0], [key[0] for key in keys])
    parts = [coded(query, name, column, [key[place] for key in keys]) for place, column in enumerate(columns)]
    return lookup_by_codes(query, name, parts)


def coded(query: Query, name: str, column: str, values: Sequence[str]) -> tuple[Term, list[int]]:
    """A code for the row's value, and the code of each of `values`."""
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return place_among(query, f"{name}_part", column, list(codes)), [codes[value] for value in values]


def lookup_by_codes(query: Query, name: str, parts: Sequence[tuple[Term, Sequence[int]]]) -> Lookup:
    """Each part has the row's code in one column, and the code there of each place."""
    keys = zip(*(codes for _, codes in parts), strict=True)
    return Lookup(query, name, [term for term, _ in parts], {key: place for place, key in enumerate(keys)})
