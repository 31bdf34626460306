"""The wealth of bets that each get a new stake at every row: wealth = (wealth + stake) * payoff, without a loop.

Wealth is multiplied within a block of rows, and carried between blocks in logarithms.
"""

import math
from collections.abc import Callable

import numpy as np

from conformal_cli.core import Array

# Within a block, wealth may grow or shrink by the exponential of this, whose square still fits in float64.
_LOG_RANGE = 300
# NumPy takes a step for all blocks at once, and Python steps through a block's rows.
LONGEST_BLOCK = 64


def block_rows(lowest_payoff: float, highest_payoff: float) -> int:
    steepest = max(-math.log(lowest_payoff), math.log(highest_payoff))
    return min(math.ceil(_LOG_RANGE / steepest), LONGEST_BLOCK)


def _in_blocks(values: Array, block: int) -> Array:
    """Of shape (rows of a block, 1, blocks). The middle axis is for the bets. The last block is filled with zeros."""
    filled = np.append(values, np.zeros(-len(values) % block))
    return np.ascontiguousarray(filled.reshape(-1, 1, block).T)


def _accumulate(operation: np.ufunc, values: Array, out: Array) -> None:
    """Along the rows of each block. `operation.accumulate` would take one number at a time, and five times as long."""
    out[0] = values[0]
    for so_far, value, result in zip(out, values[1:], out[1:], strict=False):
        operation(so_far, value, out=result)


class Restarts:
    """`values` and `stakes` have one for each row, and `log_opening` is each bet's wealth so far.

    `payoffs_of` takes the values in blocks, and fills their middle axis with each bet's payoff.
    """

    def __init__(
        self, payoffs_of: Callable[[Array], Array], values: Array, stakes: Array, log_opening: Array, block: int
    ) -> None:
        self._rows, self._block = len(stakes), block
        payoffs = payoffs_of(_in_blocks(values, block))
        if in_last_block := self._rows % block:
            payoffs[in_last_block:, :, -1] = 1
        self._growth = payoffs
        # As one array, this memory is reused by the next call. As two, glibc returns it and must fault it in again.
        self._discounted, self._staked = np.empty((2, *payoffs.shape))
        # Each stake is discounted to the start of its block, so that all of them grow by the same product.
        _accumulate(np.multiply, payoffs, self._growth)
        stakes = _in_blocks(stakes, block)
        self._discounted[0] = stakes[0]
        np.divide(stakes[1:], self._growth[:-1], out=self._discounted[1:])
        _accumulate(np.add, self._discounted, self._staked)

        # These have an entry for the start of each block, and one for the end of the last.
        log_growth = np.cumsum(np.log(self._growth[-1]), axis=1)
        self._log_growth = np.column_stack([np.zeros(len(log_growth)), log_growth])
        log_staked = np.log(self._staked[-1]) - self._log_growth[:, :-1]
        log_discounted_totals = np.logaddexp.accumulate(np.column_stack([log_opening, log_staked]), axis=1)
        self._log_totals = self._log_growth + log_discounted_totals

    @property
    def log_closing(self) -> Array:
        """Each bet's wealth after the last row."""
        return self._log_totals[:, -1]

    def log_mixture(self, shares: Array, unstaked: Array) -> Array:
        """After each row: the sum of each bet's wealth times its share, plus what is not yet staked."""
        log_opening = self._log_totals[:, :-1]
        # Taking out each block's largest logarithm keeps exp from overflowing.
        shift = np.maximum(log_opening.max(axis=0), 0)
        from_earlier_blocks = np.einsum("rfb,fb->rb", self._growth, np.exp(log_opening - shift) * shares[:, None])
        from_this_block = np.einsum("rfb,rfb,f->rb", self._growth, self._staked, shares)
        from_this_block += _in_blocks(unstaked, self._block)[:, 0]
        mixture = shift + np.log(from_earlier_blocks + from_this_block * np.exp(-shift))
        return mixture.T.reshape(-1)[: self._rows]

    def best(self, log_best: Array, best_rows: Array, first_row: int) -> tuple[Array, Array]:
        """For each bet, the wealth and row of its best restart: the best so far, or the best of some new block."""
        bets = np.arange(len(log_best))
        of_blocks = np.log(self._discounted.max(axis=0)) - self._log_growth[:, :-1]
        blocks = of_blocks.argmax(axis=1)
        new_best = of_blocks[bets, blocks]
        new_rows = first_row + blocks * self._block + self._discounted[:, bets, blocks].argmax(axis=0)
        rows = np.where(new_best > log_best, new_rows, best_rows)
        return np.maximum(new_best, log_best) + self._log_growth[:, -1], rows
