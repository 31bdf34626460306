"""Whether one sample plainly lies below another."""

import math

import numpy as np

from conformal_cli.core import Array

_CLEAR_Z = 2.5


def clearly_lower(values: Array, others: Array) -> bool:
    """The Mann-Whitney test, and a margin that makes the difference matter."""
    if not len(values) or not len(others):
        return False
    others = np.sort(others)
    twice_the_ranks = np.searchsorted(others, values) + np.searchsorted(others, values, side="right")
    share_below = twice_the_ranks.mean() / 2 / len(others)
    spread = math.sqrt((len(others) + len(values) + 1) / (12 * len(others) * len(values)))
    return bool(share_below < min(0.4, 0.5 - _CLEAR_Z * spread))
