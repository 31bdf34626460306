"""One SELECT over one table, built from named steps and joins that each keep one row for each input row."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

import numpy as np
from sqlglot import Dialect, exp

from conformal_cli.core import Array
from conformal_cli.errors import DataError, UsageError
from conformal_cli.queries.engines import Engine
from conformal_cli.queries.terms import Operand, Term, all_of, call, case, constant
from conformal_cli.values.keys import BOOLEAN_SPELLINGS, NO_BREAK_SPACES, boolean_keys, keys_of
from conformal_cli.values.text import EXACT_WHOLE

# Of every name that the query makes up, so that none hides a column or table of the user's.
PREFIX = "_cf_"
MOST_VALUES = 1_000_000
_ROWS = "scores"
_MOST_NODES_WRITTEN_OUT = 100_000
_MOST_NODES_REPEATED = 500
_MOST_BRANCHES = 8
# No engine prints a number with a leading zero, so 007 is a name.
_NUMBER = re.compile(r"-?((0|[1-9][0-9]*)(\.[0-9]+)?(e[+-]?[0-9]+)?|inf|infinity)", re.IGNORECASE)
_PLAIN_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_LARGEST_WHOLE = 1e18
_SPACE = re.compile(f"[ {NO_BREAK_SPACES}]")
_DAY = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


def refuse_many_values(count: int) -> None:
    if count > MOST_VALUES:
        raise DataError(
            f"the query would list {count:,} values or more, past the limit of {MOST_VALUES:,}. Use predict, or "
            "calibrate with fewer groups, series or rows"
        )


@dataclass
class Joined:
    """A table of constants, of which at most one row may meet `on`."""

    query: "Query"
    name: str
    depth: int
    on: Term | None = None
    columns: dict[str, Sequence[Any]] = field(default_factory=dict)

    def column(self, name: str, values: Sequence[Any]) -> Term:
        engine = self.query.engine
        engine.refuse_past(engine.most_listed_rows, len(values), "rows in one list")
        self.query.values += len(values)
        refuse_many_values(self.query.values)
        name = self.query.fresh_name(name)
        self.columns[name] = values
        return Term(exp.column(name), engine, self.depth)

    def select(self) -> exp.Select:
        engine = self.query.engine
        records = zip(*self.columns.values(), strict=True)
        # Not as a tree, which would give each value a line of its own: engines limit the length of a query.
        written = Dialect.get_or_raise(engine.name).generator().sql
        rows = [[written(constant(engine, value).node) for value in record] for record in records]
        return exp.select("*").from_(exp.Var(this=engine.table_of(list(self.columns), rows)), copy=False)

    def join(self) -> exp.Join:
        assert self.on is not None
        return exp.Join(this=exp.table_(self.name), side="LEFT", on=self.on.node)


# The steps and the joins that can be taken together.
Stage = tuple[list[exp.Expr], list[Joined]]


class Query:
    def __init__(self, engine: Engine, kept: Sequence[str] | None) -> None:
        """`kept` are the columns to pass through; None for all."""
        self.engine, self.kept = engine, kept
        self.values = 0
        # Steps are layers of WITH where the last SELECT can leave them out. Else they are lateral, or written out.
        self._layered = engine.excludes or kept is not None
        self._names: set[str] = set()
        self._steps: list[tuple[str, Term]] = []
        self._tables: list[Joined] = []
        # The stages that hold a step too large to be copied into each of its uses.
        self._fenced: set[int] = set()
        self._checks: list[Term] = []

    def fresh_name(self, name: str) -> str:
        fresh, count = PREFIX + name, 1
        while fresh in self._names:
            count += 1
            fresh = f"{PREFIX}{name}_{count}"
        self._names.add(fresh)
        return fresh

    def constant(self, value: Operand) -> Term:
        return value if isinstance(value, Term) else constant(self.engine, value)

    def column(self, name: str) -> Term:
        # With its table, since SQLite takes an unknown name in quotes for text.
        return Term(exp.Column(this=self.engine.identifier(name), table=exp.to_identifier(_ROWS)), self.engine)

    def number(self, name: str) -> Term:
        return self.column(name).within(self.engine.number)

    def text(self, name: str) -> Term:
        return self.column(name).within(self.engine.text)

    def if_float32(self, names: Collection[str], narrow: Operand, wide: Operand) -> Term:
        """`narrow` if any of these columns has that type."""
        template = self.engine.is_float32
        if template is None:
            return self.constant(wide)
        return case(*((self.column(name).within(template), narrow) for name in names), otherwise=wide)

    @property
    def names_steps(self) -> bool:
        """If not, a step is written out at each use."""
        return self._layered or self.engine.has_lateral

    def step(self, name: str, term: Term) -> Term:
        """The term under a name, which must not be the user's text."""
        is_simple = isinstance(term.node, exp.Column | exp.Literal | exp.Boolean)
        if is_simple or not self.names_steps:
            return term
        name = self.fresh_name(name)
        self._steps.append((name, term))
        if term.size <= _MOST_NODES_REPEATED:
            return Term(exp.column(name), self.engine, term.depth + 1, term.size)
        self._fenced.add(term.depth + 1)
        return Term(exp.column(name), self.engine, term.depth + 1)

    @property
    def can_join(self) -> bool:
        return len(self._tables) < self.engine.most_joins

    def table(self, name: str, after: Sequence[Term]) -> Joined:
        """`after` are the terms that its condition will use."""
        self._tables.append(Joined(self, self.fresh_name(name), max(term.depth for term in after) + 1))
        return self._tables[-1]

    def require(self, *conditions: Term) -> None:
        """A row that does not meet them gets NULL in every added column."""
        self._checks += conditions

    def checked(self, added: Mapping[str, Term], rejected: str | None) -> dict[str, Term]:
        """The columns to add, under names that the engine allows. `rejected` names one that marks the NULL rows."""
        valid = self.step("valid", case((all_of(self._checks), True), otherwise=False))
        results = {self.engine.added_name(name): case((valid, term)) for name, term in added.items()}
        return results if rejected is None else results | {rejected: ~valid}

    def select(self, source: exp.Expr, results: Mapping[str, Term], dropped: Collection[str]) -> exp.Select:
        """`dropped` are left out of `*`, where the engine can."""
        if not self._layered and sum(term.size for term in results.values()) > _MOST_NODES_WRITTEN_OUT:
            raise UsageError(
                f"in {self.engine.name} this query would be too long beside `*`. Name the columns to pass through "
                "with --keep"
            )
        named = [exp.Alias(this=term.node, alias=self.engine.identifier(name)) for name, term in results.items()]
        ctes = [_cte(table.name, table.select()) for table in self._tables]
        add_steps: Callable[..., exp.Select] = self._in_layers if self._layered else self._side_by_side
        select = add_steps([*self._passed(dropped), *named], source, ctes)
        if self.kept is None:
            select.where(self._refusing_columns_named(results, source), copy=False)
        if ctes:
            select.set("with_", exp.With(expressions=ctes))
        return select

    def _refusing_columns_named(self, names: Collection[str], source: exp.Expr) -> exp.Expr:
        """Always true and reads no row, but an engine finds it ambiguous if the table has one of these columns."""
        identifiers = [self.engine.identifier(name) for name in names]
        constants = exp.select(*(exp.Alias(this=exp.Literal.number(1), alias=name) for name in identifiers))
        join = exp.Join(this=constants.subquery(PREFIX + "must_be_new"), kind="CROSS")
        select = _select([exp.Column(this=name.copy()) for name in identifiers], source, [join])
        return exp.Not(this=exp.Exists(this=select.where(exp.false())))

    def _passed(self, dropped: Collection[str]) -> list[exp.Expr]:
        if self.kept is not None:
            return [self.column(name).node for name in self.kept]
        if not self.engine.excludes:
            return [_all_from(_ROWS)]
        own = [name for name, _ in self._steps] + [name for table in self._tables for name in table.columns]
        names = [*map(self.engine.identifier, dropped), *map(exp.to_identifier, own)]
        return [exp.Star(except_=[exp.Column(this=name) for name in names])]

    def _stages(self) -> list[Stage]:
        last = max([0, *(term.depth + 1 for _, term in self._steps), *(table.depth for table in self._tables)])
        stages: list[Stage] = [([], []) for _ in range(last)]
        for name, term in self._steps:
            stages[term.depth][0].append(exp.Alias(this=term.node, alias=exp.to_identifier(name)))
        for table in self._tables:
            stages[table.depth - 1][1].append(table)
        return stages

    def _with_fence(self, stage: int, select: exp.Select) -> exp.Select:
        return select.offset(0, copy=False) if stage in self._fenced and self.engine.copies_steps else select

    def _in_layers(self, columns: list[exp.Expr], source: exp.Expr, ctes: list[exp.CTE]) -> exp.Select:
        stages = self._stages()
        for place, ((steps, tables), carried) in enumerate(zip(stages, self._carried(stages, columns), strict=True), 1):
            self.engine.refuse_past(self.engine.most_columns, len(carried) + len(steps), "columns in one step")
            name = self.fresh_name(f"stage_{place}")
            select = _select([*carried, *steps], source, [table.join() for table in tables])
            ctes.append(_cte(name, self._with_fence(place, select)))
            source = exp.table_(name)
        return _select(columns, source, [])

    def _carried(self, stages: list[Stage], columns: list[exp.Expr]) -> list[list[exp.Expr]]:
        """What each layer hands on beside its own steps. Where columns are limited, only those still to be used."""
        if self.engine.most_columns == math.inf:
            return [[_all_from(name) for name in (_ROWS, *(table.name for table in tables))] for _, tables in stages]
        carried: list[list[exp.Expr]] = []
        needed = _columns_in(columns)
        for steps, tables in reversed(stages):
            for step in steps:
                needed.pop(step.alias, None)
            carried.append(list(needed.values()))
            needed |= _columns_in([*steps, *(table.join() for table in tables)])
            for name in (name for table in tables for name in table.columns):
                needed.pop(name, None)
        return carried[::-1]

    def _side_by_side(self, columns: list[exp.Expr], source: exp.Expr, ctes: list[exp.CTE]) -> exp.Select:
        joins = []
        for place, (steps, tables) in enumerate(self._stages(), 1):
            self.engine.refuse_past(self.engine.most_columns, len(steps), "columns in one step")
            if steps:
                alias = exp.TableAlias(this=exp.to_identifier(self.fresh_name(f"stage_{place}")))
                lateral = exp.Lateral(
                    this=exp.Subquery(this=self._with_fence(place, exp.Select(expressions=steps))), alias=alias
                )
                joins.append(exp.Join(this=lateral, kind="CROSS"))
            joins += [table.join() for table in tables]
        return _select(columns, source, joins)


def _columns_in(nodes: Sequence[exp.Expr]) -> dict[str, exp.Expr]:
    return {column.name: column for node in nodes for column in node.find_all(exp.Column)}


def _all_from(table: str) -> exp.Expr:
    return exp.Column(this=exp.Star(), table=exp.to_identifier(table))


def _cte(name: str, select: exp.Select) -> exp.CTE:
    return exp.CTE(this=select, alias=exp.TableAlias(this=exp.to_identifier(name)))


def _select(columns: list[exp.Expr], source: exp.Expr, joins: list[exp.Join]) -> exp.Select:
    rows = source.copy()
    rows.set("alias", exp.TableAlias(this=exp.to_identifier(_ROWS)))
    return exp.Select(expressions=columns, from_=exp.From(this=rows), joins=joins)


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
    meant = boolean_keys(keys)
    for spellings in BOOLEAN_SPELLINGS:
        printed = spellings[0] if has_booleans else spellings[-1]
        if printed in meant:
            yield case((is_boolean & text.equals(printed), meant[printed]))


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


def _place_among(query: Query, name: str, column: str, keys: Sequence[str]) -> Term:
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
    return _place_among(query, f"{name}_part", column, list(codes)), [codes[value] for value in values]


def lookup_by_codes(query: Query, name: str, parts: Sequence[tuple[Term, Sequence[int]]]) -> Lookup:
    """Each part has the row's code in one column, and the code there of each place."""
    keys = zip(*(codes for _, codes in parts), strict=True)
    return Lookup(query, name, [term for term, _ in parts], {key: place for place, key in enumerate(keys)})
