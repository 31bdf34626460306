"""Scoring true classes, and building prediction sets, a cache-sized block at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.limits import Limits
from conformal_cli.core.membership import FEW_CLASSES, Sets, SmallSets
from conformal_cli.core.ties import SLACK, rounded_down, with_tie_slack
from conformal_cli.kinds.sets.candidates import BLOCK_ROWS, Block, Candidates
from conformal_cli.kinds.sets.methods import SetMethod, Settings

_BLOCK_CELLS = 2**22
_RANKED_CELLS = 2**17
_FEW_PAIRS = 2**16
# Picks a column with a value for each class, which broadcasts over a block.
_EVERY_CLASS: Any = np.s_[:, None]


class Grid(NamedTuple):
    """Where a candidate finds its limit: cell = the row's first cell + the class's slot."""

    first_cells: Array | None
    slots: Array | None

    def cells(self, rows: Array | slice, labels: Any) -> Array | int:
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


def _blocks(method: SetMethod, probs: Array, draws: Array | None) -> Iterator[tuple[slice, Block]]:
    # Among few classes nearly every pair is a candidate, and ranking one takes some hundred bytes.
    crowded = method.ranked and len(probs) <= FEW_CLASSES
    step = min(BLOCK_ROWS, max(256, (_RANKED_CELLS if crowded else _BLOCK_CELLS) // len(probs)))
    for start in range(0, probs.shape[1], step):
        rows = slice(start, start + step)
        of_block = np.ascontiguousarray(probs[:, rows]) if crowded else probs[:, rows]
        yield rows, Block(of_block, None if draws is None else draws[rows])


def _candidates(method: SetMethod, block: Block, floor: Array) -> Candidates:
    # Lowered so that values which are equal in float32 enter together.
    floor = np.minimum(floor, 2.0) * (1 - SLACK) - (1e-44 if method.ranked else 0)
    return Candidates.above(block, rounded_down(floor, block.probs.dtype), method.ranked)


def true_scores(method: SetMethod, settings: Settings, probs: Array, draws: Array | None, labels: Array) -> Array:
    """Each row's score for its true class; infinite where that class has no column (a negative label)."""
    scores = np.empty(len(labels))
    for rows, block in _blocks(method, probs, draws):
        known = np.maximum(labels[rows], 0)
        truth = Candidates.at(block, known)
        if method.ranked:
            ahead = _candidates(method, block, truth.p)
            scores[rows] = method.score(ahead, settings)[ahead.label == known[ahead.row]]
        else:
            scores[rows] = method.score(truth, settings)
    scores[labels < 0] = np.inf
    return scores


def all_scores(method: SetMethod, settings: Settings, probs: Array, draws: Array | None) -> Array:
    scores = np.empty(probs.shape)
    for rows, block in _blocks(method, probs, draws):
        if method.ranked:
            every = _candidates(method, block, np.zeros(1))
            scores[every.label, every.row + rows.start] = method.score(every, settings)
        else:
            scores[:, rows] = method.score(Candidates.every(block), settings)
    return scores


def prediction_sets(
    method: SetMethod, settings: Settings, probs: Array, draws: Array | None, grid: Grid, limits: Limits
) -> Sets:
    few_classes = len(probs) <= FEW_CLASSES
    if (few_classes or probs.size <= _FEW_PAIRS) and limits.fixed and not method.ranked:
        return Sets.of_marks(_every_pair(method, settings, probs, draws, grid, limits))
    pairs = _pairs_inside(method, settings, probs, draws, grid, limits)
    if few_classes:
        marks = np.zeros(probs.shape, bool)
        for rows, near, inside in pairs:
            marks.reshape(-1)[near.label * len(marks[0]) + (near.row + rows.start)] = inside
        return SmallSets(marks)
    sizes = np.empty(probs.shape[1], np.int64)
    members = [np.empty(0, np.int32)]
    for rows, near, inside in pairs:
        # A row and a class pack into one key, so that one sort puts the members in order.
        keys = np.sort((near.row << 16 | near.label).astype(np.uint32)[inside])
        sizes[rows] = np.bincount(keys >> 16, minlength=len(sizes[rows]))
        members.append((keys & 0xFFFF).view(np.int32))
    return Sets(sizes, np.concatenate(members))


def _comparable_limits(limits: Array, slack_unit: float, dtype: np.dtype[np.floating]) -> Array:
    return rounded_down(with_tie_slack(limits, slack_unit), dtype)


def _every_pair(
    method: SetMethod, settings: Settings, probs: Array, draws: Array | None, grid: Grid, limits: Limits
) -> Array:
    """Marks of shape (classes, rows). With few classes or rows, scoring every pair is faster than picking some out."""
    marks = np.empty_like(probs, bool)
    for rows, block in _blocks(method, probs, draws):
        scores = method.score(Candidates.every(block), settings)
        table = limits.derived(_comparable_limits, method.slack_unit, scores.dtype)
        np.less_equal(scores, table[grid.cells(rows, _EVERY_CLASS)], out=marks[:, rows])
    return marks


def _pairs_inside(
    method: SetMethod, settings: Settings, probs: Array, draws: Array | None, grid: Grid, limits: Limits
) -> Iterator[tuple[slice, Candidates, Array]]:
    """For each block: its rows, the pairs that reach the method's floor, and which of those are in the set."""
    loosest = limits.derived(with_tie_slack, method.slack_unit)
    for rows, block in _blocks(method, probs, draws):
        floor = method.floor(block, grid.loosest(loosest, rows, method.ranked), settings)
        near = _candidates(method, block, floor)
        row = near.row + rows.start if rows.start else near.row
        yield rows, near, within_limits(method, method.score(near, settings), limits, grid.cells(row, near.label), row)


def within_limits(method: SetMethod, scores: Array, limits: Limits, cells: Array | int, rows: Array) -> Array:
    """For each score, with its cell and its row."""
    if limits.fixed:
        limit = limits.derived(with_tie_slack, method.slack_unit)[cells]
    else:
        limit = with_tie_slack(limits.at(cells, rows), method.slack_unit)
    return scores <= rounded_down(limit, scores.dtype)
