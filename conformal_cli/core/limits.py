"""Cells, which are the sets of rows that each have a limit, and the limit that each row's score is compared with."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, ClassVar, TypeAlias

import numpy as np
from msgspec import Struct

from conformal_cli.core import Array, Side
from conformal_cli.core.lazy import lazy
from conformal_cli.core.stored import StoredScores

LimitTables: TypeAlias = dict[float, dict[Side | None, Array]]
# The calibration scores that were kept, by side or by name.
StoredLists: TypeAlias = Callable[[str | None], StoredScores]


class CellGrid:
    """cell = group * width + slot, where a slot is a class or a cluster. One more group stands for all unseen ones."""

    def __init__(self, groups: int, slots: Array | None) -> None:
        """`slots` has the slot of each class, if classes have cells of their own."""
        self.slots = slots
        self.width = 1 if slots is None else int(slots.max()) + 1
        self.known = groups * self.width
        self.count = self.known + self.width
        # Where rare cells are pooled: for each cell, itself or the shared one, which is the first of the unseen.
        self.owners: Array | None = None
        self.covers_unseen = False

    def pool(self, has_own_limit: Array) -> None:
        """For each of the known cells."""
        self.owners = np.full(self.count, self.known)
        self.owners[: self.known][has_own_limit] = np.flatnonzero(has_own_limit)

    @property
    def calibrated(self) -> Sequence[int]:
        """The cells that get a limit."""
        return range(self.known) if self.owners is None else np.unique(self.owners).tolist()

    def of_truth(self, first_cells: Array | None, labels: Array | None, rows: int) -> Array:
        """The cell of each row's true label; `count` where that label has no cell."""
        cells = np.zeros(rows, np.int8) if first_cells is None else first_cells
        if self.slots is not None and labels is not None:
            cells = np.where(labels < 0, self.count, cells + self.slots[np.maximum(labels, 0)])
        return cells if self.owners is None else np.append(self.owners, self.count).take(cells)

    def unseen_rows(self, first_cells: Array | None) -> int:
        """How many rows are of a group that calibration never saw, and that has no limit."""
        if first_cells is None or self.covers_unseen:
            return 0
        return int(np.count_nonzero(first_cells == self.known))


def limit_tables(limits: Iterable[tuple[float, Side | None, int, float]], cells: int, unseen: float) -> LimitTables:
    """From (alpha, side, cell, limit). A cell that has none gets `unseen`."""
    tables: LimitTables = {}
    for alpha, side, cell, limit in limits:
        level = tables.setdefault(alpha, {})
        if side not in level:
            level[side] = np.full(cells, unseen)
        level[side][cell] = limit
    return dict(sorted(tables.items(), reverse=True))


class Limits(Struct, frozen=True, dict=True):
    """`loosest` has each cell's highest limit. If the limits are `fixed`, that is also its only one."""

    fixed: ClassVar[bool] = True
    loosest: Array

    def at(self, cells: Array | int, rows: Array) -> Array:
        return np.asarray(self.loosest[cells])

    @lazy
    def _derived(self) -> dict[tuple[Any, ...], Any]:
        return {}

    def derived(self, *how: Any) -> Any:
        """`how[0](self.loosest, *how[1:])`, worked out once, so that a call for one row does not pay for it."""
        if how not in self._derived:
            self._derived[how] = how[0](self.loosest, *how[1:])
        return self._derived[how]


class WeightedLimits(Limits, frozen=True):
    """Under covariate shift a row's limit rises with its own weight."""

    fixed: ClassVar[bool] = False
    stored: StoredScores
    alpha: float
    weights: Array

    @classmethod
    def of(cls, stored: StoredScores, alpha: float, weights: Array) -> "WeightedLimits":
        cells = np.arange(len(stored.totals))
        return cls(stored.quantile(cells, alpha, weights.max(initial=0)), stored, alpha, weights)

    def at(self, cells: Array | int, rows: Array) -> Array:
        return self.stored.quantile(np.broadcast_to(cells, rows.shape), self.alpha, self.weights[rows])


class DrawnLimits(Limits, frozen=True):
    """A row whose draw is above its cell's highest gets the limit that keeps ties out."""

    fixed: ClassVar[bool] = False
    without_ties: Array
    highest_draws: Array
    draws: Array

    def at(self, cells: Array | int, rows: Array) -> Array:
        return np.where(self.draws[rows] <= self.highest_draws[cells], self.loosest[cells], self.without_ties[cells])


class Timeline(Limits, frozen=True):
    """Limits that change from row to row. A change holds from its row on."""

    fixed: ClassVar[bool] = False
    span: int
    moments: Array
    values: Array

    @classmethod
    def of(cls, first: Array, span: int, cells: Array, rows: Array, values: Array) -> "Timeline":
        loosest = first.copy()
        np.maximum.at(loosest, cells, values)
        moments = np.concatenate([np.arange(len(first)) * span, cells * span + rows])
        order = np.argsort(moments, kind="stable")
        return cls(loosest, span, moments[order], np.concatenate([first, values])[order])

    @lazy
    def _by_moment(self) -> Array:
        return np.repeat(self.values, np.diff(self.moments, append=len(self.loosest) * self.span))

    def at(self, cells: Array | int, rows: Array) -> Array:
        moments = np.asarray(cells, np.int64) * self.span + rows
        # A table of every moment is quicker than a search, unless it is far longer than what is asked for.
        if len(self.loosest) * self.span <= 4 * moments.size:
            return self._by_moment[moments]
        return self.values[np.searchsorted(self.moments, moments, side="right") - 1]


class Widest(Limits, frozen=True):
    """For each row, the highest of several limits."""

    fixed: ClassVar[bool] = False
    parts: tuple[Limits, ...]

    @classmethod
    def of(cls, *parts: Limits) -> "Widest":
        return cls(np.maximum.reduce([part.loosest for part in parts]), parts)

    def at(self, cells: Array | int, rows: Array) -> Array:
        return np.maximum.reduce([part.at(cells, rows) for part in self.parts])


def nested(tables: LimitTables) -> LimitTables:
    """With each level's limits raised to those of the looser one before it."""
    for looser, stricter in pairwise(tables.values()):
        for side, table in stricter.items():
            np.maximum(table, looser[side], out=table)
    return tables
