"""A rule of `predict` on one number, as the cut that a column must reach. Slack and rounding are in the cut."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal_cli.columns.numbers import LARGEST
from conformal_cli.core import Array
from conformal_cli.core.ties import lowest_passing, rounded_down
from conformal_cli.queries.query import Query
from conformal_cli.queries.terms import Operand, Term, case


@dataclass(frozen=True)
class Cuts:
    """For a column of doubles, and for one of float32, which `predict` may read as decimals."""

    wide: Array
    narrow: Array

    @classmethod
    def of(
        cls, passes: Callable[[Array], Array], shape: Sequence[int], least: float = -LARGEST, most: float = LARGEST
    ) -> "Cuts":
        """`passes` takes values of this shape, and judges each on its own."""
        wide = lowest_passing(passes, np.full(shape, least), np.full(shape, most))
        largest = float(np.finfo(np.float32).max)
        ends = (np.full(shape, end, np.float32) for end in (max(least, -largest), min(most, largest)))
        narrow = lowest_passing(passes, *ends)
        serves_both = -rounded_down(-wide, np.dtype(np.float32)) == narrow
        return cls(wide, np.where(serves_both, wide, narrow))

    def __getitem__(self, place: Any) -> "Cuts":
        return Cuts(self.wide[place], self.narrow[place])

    def __neg__(self) -> "Cuts":
        return Cuts(-self.wide, -self.narrow)

    def term(self, query: Query, column: str, for_row: Callable[[Any], Operand] = float) -> Term:
        """The cut for this column. `for_row` picks a row's own, if there are several."""
        wide = query.constant(for_row(self.wide))
        if query.engine.is_float32 is None or np.array_equal(self.wide, self.narrow):
            return wide
        return query.if_float32([column], for_row(self.narrow), wide)


def finite_number(query: Query, name: str, column: str) -> Term:
    number = query.step(name, query.number(column))
    query.require(abs(number) < LARGEST)
    return number


def optional_number(query: Query, name: str, column: str) -> Term:
    number = query.step(name, query.number(column))
    query.require(~number.is_null() | query.text(column).equals(""))
    return number


def bin_of(query: Query, column: str, number: Term, edges: Cuts) -> Term:
    """How many of the edges the number reaches. NULL and NaN get one more than any number."""
    count = len(edges.wide)
    below = [(number < edges[place].term(query, column), place) for place in range(count)]
    # NaN fails this test both where it is the greatest number and where it is unordered.
    return case(*below, (number <= np.inf, count), otherwise=count + 1)
