"""The stored calibration scores of every cell: weighted quantiles, p-values, distributions and their CRPS."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.ranks import conformal_ranks, places_among

# Absorbs rounding in sums of weights, so that equal weights give the unweighted rank.
_SUM_TOLERANCE = 1 - 1e-12


def recency_weights(n: int, half_life: float) -> Array:
    return 0.5 ** (np.arange(n, 0, -1) / half_life)


def effective_rows(weights: Array) -> float:
    """How many equally weighted rows would say as much."""
    if not weights.any():
        return 0.0
    scaled = weights / weights.max()
    return float(scaled.sum() ** 2 / (scaled @ scaled))


class StoredScores:
    def __init__(self, scores: Sequence[Array], weights: Sequence[Array | None]) -> None:
        """`scores[cell]` is sorted; `weights[cell]` is in the same order, or None for all ones."""
        self.weighted = any(weight is not None for weight in weights)
        self._sizes = np.array([len(cell) for cell in scores])
        # Each cell takes one more place than it has scores: +inf after them, a weight of 0 before them.
        self._starts = np.concatenate([[0], np.cumsum(self._sizes + 1)])[:-1]
        self._scores = np.concatenate([np.append(cell, np.inf) for cell in scores])
        # For each score, the weight of those before it in its cell, and the same with its own.
        self._below = np.concatenate(
            [_running_weights(len(cell), weight) for cell, weight in zip(scores, weights, strict=True)]
        )
        self._up_to = np.roll(self._below, -1)
        self.totals = self._below[self._starts + self._sizes]

    def _search(self, ordered: Array, cells: Array, values: Array, strict: bool) -> Array:
        """The first place in each cell whose entry is at least the value (above it, if `strict`), else its last."""
        first_cell = int(cells.flat[0]) if cells.size else 0
        is_broadcast = not any(cells.strides)
        if is_broadcast or (cells == first_cell).all():
            start = self._starts[first_cell]
            entries = ordered[start : start + self._sizes[first_cell]]
            return start + places_among(entries, values, strict)
        # A binary search for every row at once, each within its cell.
        lies_before = np.less_equal if strict else np.less
        places = self._starts[cells]
        remaining = self._sizes[cells]
        for _ in range(int(self._sizes.max()).bit_length()):
            half = remaining >> 1
            onward = lies_before(ordered[places + half], values) & (remaining > 0)
            places = places + onward * (half + 1)
            remaining = np.where(onward, remaining - half - 1, half)
        return places

    def quantile(self, cells: Array, alpha: float, own_weight: Array | float) -> Array:
        """The least score whose running weight reaches 1 - alpha of the total, the new row's included."""
        needed = (1 - alpha) * (self.totals[cells] + own_weight) * _SUM_TOLERANCE
        return self._scores[self._search(self._up_to, cells, needed, strict=False)]

    def cell_quantiles(self, alpha: Fraction) -> Array:
        """Each cell's unweighted threshold, at the exact rank."""
        return self._scores[self._starts + conformal_ranks(self._sizes, alpha) - 1]

    def p_values(self, cells: Array, scores: Array, own_weight: Array | float) -> Array:
        total = self.totals[cells]
        at_least = total - self._below[self._search(self._scores, cells, scores, strict=False)]
        return _ratio(at_least + own_weight, total + own_weight)

    def share_above(self, cells: Array, scores: Array, own_weight: Array | float) -> Array:
        """One minus the conformal predictive distribution, with ties and the new row counted half."""
        under = self._below[self._search(self._scores, cells, scores, strict=False)]
        up_to = self._below[self._search(self._scores, cells, scores, strict=True)]
        return 1 - _ratio((under + up_to + own_weight) / 2, self.totals[cells] + own_weight)


def _running_weights(count: int, weights: Array | None) -> Array:
    if weights is None:
        return np.arange(count + 1.0)
    return np.append(0, np.cumsum(weights))


def _ratio(part: Array, whole: Array) -> Array:
    return np.divide(part, whole, out=np.ones(part.shape), where=whole > 0)


class ErrorDistribution:
    """With F its distribution function, the score of y is the integral of F^2 up to y and of (1 - F)^2 from y on."""

    def __init__(self, errors: Array, weights: Array | None) -> None:
        """`errors` are sorted."""
        self._errors = errors
        running = np.cumsum(np.ones(len(errors)) if weights is None else weights)
        # F below the first error, and from each on.
        self._shares = np.append(0, running / running[-1])
        gaps, between = np.diff(errors), self._shares[1:-1]
        self._below = np.append([0, 0], np.cumsum(gaps * between**2))
        self._above = np.append(np.cumsum((gaps * (1 - between) ** 2)[::-1])[::-1], [0, 0])

    def _integrals(self, values: Array) -> tuple[Array, Array]:
        places = places_among(self._errors, values, strict=True)
        shares = self._shares.take(places)
        from_previous = values - self._errors.take(places - 1, mode="clip")
        to_next = self._errors.take(places, mode="clip") - values
        return self._below.take(places) + from_previous * shares**2, self._above.take(places) + to_next * (
            1 - shares
        ) ** 2

    def scores(self, values: Array, least: Array | None, most: Array | None) -> Array:
        """What lies beyond `least` or `most` counts as lying there."""
        below, above = self._integrals(values)
        if least is not None:
            below -= self._integrals(np.minimum(least, values))[0]
        if most is not None:
            above -= self._integrals(np.maximum(most, values))[1]
        return below + above
