"""The error of all series together, which gives a scale to a series whose own errors say nothing."""

from dataclasses import dataclass

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.codes import Tally, merged
from conformal_cli.core.lazy import lazy
from conformal_cli.core.ranks import places_among

# Errors grow more slowly than the level of a series does.
_GROWTH_WITH_LEVEL = 0.75


@dataclass(frozen=True)
class TypicalErrors:
    """For all series together, by time. The errors above 0 count, by their fourth roots, so that no few decide."""

    times: Array
    roots: Array
    rows: Array

    @classmethod
    def of(cls, times: Array, roots: Array, rows: Array) -> "TypicalErrors":
        by_time = merged(Tally(times, rows, roots))
        return cls(by_time.keys, by_time.sums, by_time.counts)

    def joined(self, other: "TypicalErrors") -> "TypicalErrors":
        return self.of(*(np.append(getattr(self, name), getattr(other, name)) for name in ("times", "roots", "rows")))

    def summed_until(self, time: int) -> "TypicalErrors":
        return self.of(np.maximum(self.times, time), self.roots, self.rows)

    @lazy
    def _so_far(self) -> Array:
        typical = ((np.cumsum(self.roots) / np.maximum(np.cumsum(self.rows), 1)) ** 4).astype(np.float32)
        # With no error yet, any unit is as good as another.
        return np.append(np.float32(1), np.where(typical > 0, typical, np.float32(1)))

    def at(self, times: Array) -> Array:
        return self._so_far.take(places_among(self.times, times, strict=True))


def scale_from_level(levels: Array, typical: Array) -> Array:
    """For a series whose own errors say nothing. `levels` are the sizes of its predictions."""
    return typical * (1 + levels / typical.astype(np.float64)) ** _GROWTH_WITH_LEVEL
