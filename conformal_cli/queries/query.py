"""One SELECT over one table, built from named steps and joins that each keep one row for each input row."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlglot import Dialect, exp

from conformal_cli.errors import DataError, UsageError
from conformal_cli.queries.engines import Engine
from conformal_cli.queries.terms import Operand, Term, all_of, case, constant

# Of every name that the query makes up, so that none hides a column or table of the user's.
PREFIX = "_cf_"
MOST_VALUES = 1_000_000
_ROWS = "scores"
_MOST_NODES_WRITTEN_OUT = 100_000
_MOST_NODES_REPEATED = 500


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
