"""The (row, class) pairs that may enter a set, with the terms that set scores are written in.

Probability matrices are class-major, of shape (classes, rows).
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.lazy import lazy
from conformal_cli.core.membership import top_classes
from conformal_cli.core.ranks import positions_within_runs

BLOCK_ROWS = 2**16
# Running sums in fixed point are exact, so they cannot depend on where a batch begins.
_MASS_UNIT = 2.0**45
_TOP_BITS = np.uint32(0x7FFFFFFF)


class RowTerms(Protocol):
    """What a score may ask of a candidate's row."""

    @property
    def draws(self) -> Array | None: ...

    @property
    def top(self) -> Array: ...

    @property
    def runner_up(self) -> Array: ...


@dataclass
class Block:
    """At most BLOCK_ROWS rows, so that a row and a class pack into one sort key."""

    probs: Array
    draws: Array | None

    @lazy
    def top(self) -> Array:
        return self.probs.max(axis=0).astype(np.float64)

    def at(self, labels: Array, rows: Array) -> Array:
        if not self.probs.flags.c_contiguous:
            return self.probs[labels, rows]
        return self.probs.reshape(-1).take(labels * np.intp(self.probs.shape[1]) + rows)

    @lazy
    def runner_up(self) -> Array:
        is_top = self.probs == self.top.astype(self.probs.dtype)
        below = (self.probs * ~is_top).max(axis=0)
        return np.where(is_top.sum(axis=0, dtype=np.int32) > 1, self.top, below)

    def lowest_on_the_way(self, order: Array) -> Array:
        """For each class, the smallest probability from the row's likeliest class to it, going along `order`."""
        lowest = self.probs.take(order, axis=0)
        top = top_classes(lowest)
        classes = len(lowest)
        for label in range(1, classes):
            np.minimum(lowest[label], lowest[label - 1], out=lowest[label], where=top < label)
        for label in reversed(range(classes - 1)):
            np.minimum(lowest[label], lowest[label + 1], out=lowest[label], where=top > label)
        return lowest.take(np.argsort(order), axis=0)

    @lazy
    def total(self) -> Array:
        return self.probs.sum(axis=0).astype(np.float64)

    def largest(self, rank: Array) -> Array:
        """For each row, a probability that its `rank` best classes all reach."""
        classes, rows = self.probs.shape
        deepest = int(np.clip(np.max(rank), 1, classes))
        if deepest == 1:
            return self.top
        if classes < 8 * deepest:
            return np.zeros(rows)
        # Ranking the maxima of a few disjoint runs gives a bound without sorting the row.
        runs = 4 * deepest
        maxima = self.probs[: classes // runs * runs].reshape(runs, -1, rows).max(axis=1)
        return np.partition(np.ascontiguousarray(maxima.T), runs - deepest, axis=1)[:, runs - deepest]


@dataclass
class Candidates:
    block: RowTerms
    row: Array
    label: Array
    p: Array
    ranked: bool = False

    @classmethod
    def at(cls, block: Block, labels: Array) -> "Candidates":
        rows = np.arange(len(labels))
        return cls(block, rows, labels, block.at(labels, rows).astype(np.float64))

    @classmethod
    def every(cls, block: Block) -> "Candidates":
        """All pairs, as arrays that broadcast to the block's shape. `p` keeps the file's precision."""
        classes, rows = block.probs.shape
        return cls(block, np.arange(rows), np.arange(classes)[:, None], block.probs)

    @classmethod
    def above(cls, block: Block, floor: Array, ranked: bool) -> "Candidates":
        """The pairs whose probability reaches `floor`; if `ranked`, ordered by row and then best first."""
        width = block.probs.shape[1]
        flat = np.flatnonzero(block.probs >= floor)
        label = flat // width
        row = flat - label * width
        p = block.probs.reshape(-1).take(flat) if block.probs.flags.c_contiguous else block.probs[label, row]
        if not ranked:
            return cls(block, row, label, p.astype(np.float64))
        return cls.in_rank_order(block, row, label, p)

    @classmethod
    def in_rank_order(cls, block: RowTerms, row: Array, label: Array, p: Array) -> "Candidates":
        # Ranking in float32 gives one order whatever the file's precision; ties go by class order.
        falling = ~p.astype(np.float32).view(np.uint32) & _TOP_BITS
        keys = np.sort(row << 47 | falling.astype(np.int64) << 16 | label)
        p = (~(keys >> 16).astype(np.uint32) & _TOP_BITS).view(np.float32)
        return cls(block, keys >> 47, keys & 0xFFFF, p.astype(np.float64), ranked=True)

    @lazy
    def before(self) -> Array:
        """How many classes of the row are ranked ahead."""
        assert self.ranked
        return positions_within_runs(self.row)

    @property
    def mass_before(self) -> Array:
        mass = (self.p * _MASS_UNIT).astype(np.int64)
        running = np.cumsum(mass) - mass
        return (running - running[np.arange(len(mass)) - self.before]) / _MASS_UNIT

    @property
    def u(self) -> Array | float:
        """The row's random draw; 0 for a deterministic score."""
        return 0.0 if self.block.draws is None else self.block.draws[self.row]

    @property
    def top(self) -> Array:
        return self.block.top[self.row]

    @property
    def best_other(self) -> Array:
        top = self.top
        return np.where(self.p == top, self.block.runner_up[self.row], top)

    def lowest_on_the_way(self, order: Array | None) -> Array:
        assert isinstance(self.block, Block)
        lowest = self.block.lowest_on_the_way(np.arange(len(self.block.probs)) if order is None else order)
        return lowest if self.p.ndim == 2 else lowest[self.label, self.row].astype(np.float64)
