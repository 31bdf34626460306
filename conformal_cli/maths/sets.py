"""Scoring true classes, and building prediction sets, a cache-sized block at a time."""

from collections.abc import Iterator

import numpy as np

from conformal_cli.maths import Array
from conformal_cli.maths.candidates import BLOCK_ROWS, Block, Candidates
from conformal_cli.maths.limits import Limits
from conformal_cli.maths.set_scores import SetScore, Settings
from conformal_cli.maths.ties import SLACK, loosened, rounded_down
from conformal_cli.records import record

_BLOCK_CELLS = 2**22


@record
class Sets:
    """A set of classes for each row, as (row, class) pairs ordered by row."""

    sizes: Array
    rows: Array
    members: Array

    @classmethod
    def of_sizes(cls, sizes: Array, members: Array) -> "Sets":
        # Counting the sets that end before each member is faster than np.repeat when sets are short.
        return cls(sizes, np.cumsum(np.bincount(np.cumsum(sizes), minlength=len(members) + 1)[:-1]), members)

    @classmethod
    def of_marks(cls, marks: Array) -> "Sets":
        rows, members = np.divmod(np.flatnonzero(marks.T), len(marks))
        return cls(np.bincount(rows, minlength=marks.shape[1]), rows, members.astype(np.int32))

    def hold(self, labels: Array) -> Array:
        held = np.zeros(len(self.sizes), bool)
        held[self.rows.take(np.flatnonzero(self.members == labels.take(self.rows)))] = True
        return held

    def filled(self, probs: Array) -> "Sets":
        """With the top class in each empty set."""
        empty = np.flatnonzero(self.sizes == 0)
        places = np.searchsorted(self.rows, empty)
        tops = top_classes(probs[:, empty])
        rows, members = np.insert(self.rows, places, empty), np.insert(self.members, places, tops)
        return Sets(np.maximum(self.sizes, 1), rows, members)


@record
class Grid:
    """Where a candidate finds its limit: cell = the row's first cell + the class's slot."""

    first_cells: Array | None
    slots: Array | None

    def cells(self, rows: Array, labels: Array) -> Array | int:
        cells = 0 if self.first_cells is None else self.first_cells[rows]
        return cells if self.slots is None else cells + self.slots[labels]

    def loosest(self, table: Array, rows: slice, ranked: bool) -> Array:
        """The highest limit of each row, or of each class, shaped to broadcast over a block."""
        if self.slots is None:
            return table[:1] if self.first_cells is None else table[self.first_cells[rows]]
        by_slot = table.reshape(-1, int(self.slots.max()) + 1)
        by_slot = by_slot[:1] if self.first_cells is None else by_slot[self.first_cells[rows] // by_slot.shape[1]]
        # A ranked score needs every class ahead of a candidate, so its floor cannot vary by class.
        return by_slot.max(axis=1) if ranked else by_slot.T[self.slots]


def top_classes(probs: Array) -> Array:
    return np.argmax(probs.astype(np.float32, copy=False), axis=0)


def _blocks(probs: Array, draws: Array | None) -> Iterator[tuple[slice, Block]]:
    step = min(BLOCK_ROWS, max(256, _BLOCK_CELLS // len(probs)))
    for start in range(0, probs.shape[1], step):
        rows = slice(start, start + step)
        yield rows, Block(probs[:, rows], None if draws is None else draws[rows])


def _candidates(method: SetScore, block: Block, floor: Array) -> Candidates:
    # Lowered so that values which are equal in float32 enter together.
    floor = np.minimum(floor, 2.0) * (1 - SLACK) - (1e-44 if method.ranked else 0)
    return Candidates.above(block, rounded_down(floor, block.probs.dtype), method.ranked)


def true_scores(method: SetScore, settings: Settings, probs: Array, draws: Array | None, labels: Array) -> Array:
    """Each row's score for its true class; infinite where that class has no column (a negative label)."""
    scores = np.empty(len(labels))
    for rows, block in _blocks(probs, draws):
        known = np.maximum(labels[rows], 0)
        truth = Candidates.at(block, known)
        if method.ranked:
            ahead = _candidates(method, block, truth.p)
            scores[rows] = method.score(ahead, settings)[ahead.label == known[ahead.row]]
        else:
            scores[rows] = method.score(truth, settings)
    scores[labels < 0] = np.inf
    return scores


def all_scores(method: SetScore, settings: Settings, probs: Array, draws: Array | None) -> Array:
    scores = np.empty(probs.shape)
    for rows, block in _blocks(probs, draws):
        every = _candidates(method, block, np.zeros(1))
        scores[every.label, every.row + rows.start] = method.score(every, settings)
    return scores


def prediction_sets(
    method: SetScore, settings: Settings, probs: Array, draws: Array | None, grid: Grid, limits: Limits
) -> Sets:
    loosest = loosened(limits.loosest, method.slack_unit)
    found_rows, found_members = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
    for rows, block in _blocks(probs, draws):
        near = _candidates(method, block, method.floor(block, grid.loosest(loosest, rows, method.ranked), settings))
        row = near.row + rows.start if rows.start else near.row
        cells = grid.cells(row, near.label)
        limit = loosest[cells] if limits.fixed else loosened(limits.at(cells, row), method.slack_unit)
        inside = method.score(near, settings) <= limit
        pairs = (near.row << 16 | near.label).astype(np.uint32)
        pairs = pairs if inside.all() else pairs[inside]
        pairs.sort()
        found_rows.append(np.add(pairs >> 16, rows.start, dtype=np.intp))
        found_members.append((pairs & 0xFFFF).view(np.int32))
    owners, members = (found[1] if len(found) == 2 else np.concatenate(found) for found in (found_rows, found_members))
    return Sets(np.bincount(owners, minlength=probs.shape[1]), owners, members)
