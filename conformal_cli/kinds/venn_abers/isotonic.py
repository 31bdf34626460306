"""The isotonic fit at a new score, after adding it to the calibration rows with label 0 and with label 1.

Plot the positives so far against the rows so far, in order of score. An isotonic fit is the slope of the lower convex
hull of these points, so the fits at all new scores follow from that one hull.
"""

from typing import NamedTuple

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.ranks import places_among


class Steps(NamedTuple):
    """`low` and `high` have a value before each cut, and one after the last. On a cut, the inner two hold."""

    cuts: Array
    low: Array
    high: Array

    def at(self, scores: Array) -> tuple[Array, Array]:
        before = places_among(self.cuts, scores)
        on_a_cut = np.append(self.cuts, np.inf).take(before) == scores
        return self.low.take(before + on_a_cut), self.high.take(before)


# With no calibration rows, the new one is its own fit.
NOTHING_KNOWN = Steps(np.empty(0), np.zeros(1), np.ones(1))


def fit_steps(scores: Array, positive: Array) -> Steps:
    distinct, rows = np.unique(scores, return_counts=True)
    positives_up_to = np.searchsorted(np.sort(scores[positive]), distinct, side="right")
    positives = np.diff(positives_up_to, prepend=0)
    high = _with_a_positive(rows, positives)
    # Adding a negative is adding a positive with the order and the labels both turned round.
    low = 1 - _with_a_positive(rows[::-1], (rows - positives)[::-1])[::-1]
    changes = (np.diff(low) > 0) | (np.diff(high) > 0)
    kept = np.append(True, changes)
    return Steps(distinct[changes], low[kept], high[kept])


def _with_a_positive(rows: Array, positives: Array) -> Array:
    """The fit at a new positive before each distinct score, and after the last.

    It moves the points to its left down and left by one. From each moved point, take the least slope to a later corner
    of the hull; the fit is the largest such slope so far.
    """
    x = np.append(0, np.cumsum(rows))
    y = np.append(0, np.cumsum(positives))
    corners = _lower_hull(x, y)
    corner_x, corner_y = x[corners] + 1, y[corners] + 1
    corner_of_point = np.repeat(np.arange(len(corners)), np.diff(corners, prepend=-1))
    slopes = (corner_y[corner_of_point] - y) / (corner_x[corner_of_point] - x)
    falling = np.arange(len(x))
    while len(falling):
        corner_of_point[falling] += 1
        onward = np.minimum(corner_of_point[falling], len(corners) - 1)
        next_slopes = (corner_y[onward] - y[falling]) / (corner_x[onward] - x[falling])
        is_lower = next_slopes < slopes[falling]
        falling = falling[is_lower]
        slopes[falling] = next_slopes[is_lower]
    return np.maximum.accumulate(slopes)


def _lower_hull(x: Array, y: Array) -> Array:
    """The places of its corners. In whole numbers this is exact, and done sooner than SciPy's solvers are imported."""
    corners = np.arange(len(x))
    while True:
        across, up = np.diff(x[corners]), np.diff(y[corners])
        bends_up = up[:-1] * across[1:] < up[1:] * across[:-1]
        if bends_up.all():
            return corners
        corners = corners[np.concatenate([[True], bends_up, [True]])]
