"""A SQL expression that computes like an array, so that a formula written for NumPy gives its own SQL."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from sqlglot import exp

from conformal_cli.queries.engines import Engine

Operand: TypeAlias = "Term | float | str | np.generic"

# How tightly each operator binds. Any other is a comparison.
_BINDING: dict[type, int] = {
    exp.Or: 1,
    exp.And: 2,
    exp.Not: 3,
    exp.Add: 5,
    exp.Sub: 5,
    exp.DPipe: 5,
    exp.Mul: 6,
    exp.Div: 6,
}
_COMPARISON, _ATOM = 4, 7
# Engines limit the depth of an expression, and the arguments of a function.
_LONGEST_CHAIN = 32


def _operator(kind: type[exp.Expr], swapped: bool = False, **settings: Any) -> Callable[["Term", Operand], "Term"]:
    def apply(self: "Term", other: Operand) -> "Term":
        left, right = self, self.like(other)
        if swapped:
            left, right = right, left
        binding = _BINDING.get(kind, _COMPARISON)
        # Floats do not associate, so brackets on the right always stay.
        node = kind(this=_bound(left.node, binding), expression=_bound(right.node, binding + 1), **settings)
        return made(node, left, right)

    return apply


def _bound(node: exp.Expr, least: int) -> exp.Expr:
    is_operator = isinstance(node, exp.Binary | exp.Predicate) and not isinstance(node, exp.Pow)
    binding = _BINDING.get(type(node), _COMPARISON if is_operator else _ATOM)
    return node if binding >= least else exp.Paren(this=node)


@dataclass(frozen=True, eq=False)
class Term:
    """Terms share their nodes, which are copied apart only when the query is written."""

    node: exp.Expr
    engine: Engine
    # How many steps of the query must come before it.
    depth: int = 0
    # About how many nodes it has when written out.
    size: int = 1

    # So that a NumPy number on the left leaves the work to the term.
    __array_ufunc__ = None

    __add__, __radd__ = _operator(exp.Add), _operator(exp.Add, swapped=True)
    __sub__, __rsub__ = _operator(exp.Sub), _operator(exp.Sub, swapped=True)
    __mul__, __rmul__ = _operator(exp.Mul), _operator(exp.Mul, swapped=True)
    __truediv__ = _operator(exp.Div, typed=True)
    __lt__, __le__ = _operator(exp.LT), _operator(exp.LTE)
    __gt__, __ge__ = _operator(exp.GT), _operator(exp.GTE)
    __and__, __or__ = _operator(exp.And), _operator(exp.Or)
    equals = _operator(exp.EQ)
    is_like = _operator(exp.Like)
    followed_by = _operator(exp.DPipe)

    def __bool__(self) -> bool:
        raise TypeError("a SQL term has no truth value until the query runs")

    def __neg__(self) -> "Term":
        return made(exp.Neg(this=_bound(self.node, _ATOM)), self)

    def __invert__(self) -> "Term":
        return made(exp.Not(this=_bound(self.node, _ATOM)), self)

    def __abs__(self) -> "Term":
        return call("ABS", self)

    def __pow__(self, power: float) -> "Term":
        return call("POWER", self, power)

    def __floordiv__(self, divisor: float) -> "Term":
        """Exact for whole numbers below 2^53, and rounds down in every engine."""
        return (self / float(divisor)).floor()

    def __mod__(self, divisor: float) -> "Term":
        return self - self // divisor * float(divisor)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function is np.interp and not keywords:
            return _interpolated(*arguments)
        return NotImplemented

    def like(self, value: Operand) -> "Term":
        return value if isinstance(value, Term) else constant(self.engine, value)

    def within(self, template: str) -> "Term":
        node = self.engine.filled(template, _bound(self.node, _ATOM))
        return Term(node, self.engine, self.depth, self.size * template.count("x") + 3)

    def floor(self) -> "Term":
        return made(self.engine.filled(self.engine.floor, self.node), self)

    def is_null(self) -> "Term":
        return made(exp.Is(this=_bound(self.node, _ATOM), expression=exp.Null()), self)

    def is_in(self, values: Sequence[Operand]) -> "Term":
        listed = [self.like(value) for value in values]
        return made(exp.In(this=_bound(self.node, _ATOM), expressions=[term.node for term in listed]), self, *listed)

    def without_trailing(self, sign: str) -> "Term":
        return made(exp.Trim(this=self.node, expression=self.like(sign).node, position="TRAILING"), self)

    def cast(self, kind: str) -> "Term":
        return made(exp.Cast(this=self.node, to=exp.DataType.build(kind)), self)

    def as_double(self) -> "Term":
        """For a term that is made of literals alone."""
        return self if self.engine.has_double_literals else self.cast("double")

    def rounded_to_float32(self) -> "Term":
        """By Veltkamp's splitting, since a cast can overflow and some engines have no such type."""
        spread = self * (2.0**29 + 1)
        return spread - (spread - self)


def constant(engine: Engine, value: "float | str | np.generic") -> Term:
    return Term(engine.literal(value.item() if isinstance(value, np.generic) else value), engine)


def made(node: exp.Expr, *parts: Term) -> Term:
    return Term(node, parts[0].engine, max(part.depth for part in parts), 1 + sum(part.size for part in parts))


def call(function: str, first: Term, *others: Operand) -> Term:
    arguments = [first, *map(first.like, others)]
    return made(exp.Anonymous(this=function, expressions=[argument.node for argument in arguments]), *arguments)


def case(*branches: tuple[Term, Operand], otherwise: "Operand | None" = None) -> Term:
    """The value of the first condition that holds. With no `otherwise`, NULL if none does."""
    like = branches[0][0].like
    pairs = [(condition, like(value)) for condition, value in branches]
    last = [] if otherwise is None else [like(otherwise)]
    ifs = [exp.If(this=condition.node, true=value.node) for condition, value in pairs]
    node = exp.Case(ifs=ifs, default=last[0].node if last else None)
    return made(node, *(term for pair in pairs for term in pair), *last)


def array(members: Sequence[Term]) -> Term:
    return made(exp.Array(expressions=[member.node for member in members]), *members)


def chained(terms: Sequence[Term], join: Callable[[Term, Term], Term]) -> Term:
    """As `reduce`, in brackets where the chain is long."""
    if len(terms) > _LONGEST_CHAIN:
        return chained([chained(some, join) for some in _in_runs(terms)], join)
    return reduce(join, terms)


def all_of(terms: Sequence[Term]) -> Term:
    return chained(terms, operator.and_)


def any_of(terms: Sequence[Term]) -> Term:
    return chained(terms, operator.or_)


def total(terms: Sequence[Term]) -> Term:
    return chained(terms, operator.add)


def count_true(conditions: Sequence[Term]) -> Term:
    return total([case((condition, 1), otherwise=0) for condition in conditions])


def greatest(terms: Sequence[Term]) -> Term:
    """Engines differ on NULLs among them."""
    if len(terms) > _LONGEST_CHAIN:
        terms = [greatest(some) for some in _in_runs(terms)]
    return call(terms[0].engine.greatest, *terms) if len(terms) > 1 else terms[0]


def clipped(term: Term, least: float | None, most: float | None) -> Term:
    branches = [] if least is None else [(term < least, least)]
    if most is not None:
        branches.append((term > most, most))
    return case(*branches, otherwise=term) if branches else term


def _in_runs(terms: Sequence[Term]) -> list[Sequence[Term]]:
    return [terms[start : start + _LONGEST_CHAIN] for start in range(0, len(terms), _LONGEST_CHAIN)]


def _interpolated(term: Term, knots: Any, values: Any) -> Term:
    slopes = np.diff(values) / np.diff(knots)
    branches: list[tuple[Term, Operand]] = [(term < knots[0], values[0])]
    for place, slope in enumerate(slopes):
        branches.append((term < knots[place + 1], slope * (term - knots[place]) + values[place]))
    return case(*branches, otherwise=values[-1]).as_double()
