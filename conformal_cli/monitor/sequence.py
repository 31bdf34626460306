"""Putting a whole input in the order of its times and then of a hash, without a second copy of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.draws import stable_order

# The monitors wait for each other after every slab.
_SLAB_ROWS = 2**19
_SAMPLE_STRIDE = 256


@dataclass(frozen=True)
class Series:
    """`order` is a hash of each row. Rows with a time are one row if they have the same hash and time."""

    order: Array
    times: Array | None
    values: dict[Any, Array]

    def __getitem__(self, chosen: Array | slice) -> "Series":
        times = None if self.times is None else self.times[chosen]
        return Series(self.order[chosen], times, {name: values[chosen] for name, values in self.values.items()})

    @classmethod
    def concat(cls, parts: Sequence["Series"]) -> "Series":
        times = [part.times for part in parts if part.times is not None]
        values = {name: np.concatenate([part.values[name] for part in parts]) for name in parts[0].values}
        return cls(np.concatenate([part.order for part in parts]), np.concatenate(times) if times else None, values)

    def in_order(self) -> "Series":
        if self.times is not None and (self.times[1:] > self.times[:-1]).all():
            return self
        places = stable_order(self.order)
        if self.times is not None:
            places = places[stable_order(self.times[places])]
        return self[places]

    def rows_before(self, cuts: "Series") -> list[int]:
        """For each cut. Both are in order."""
        if self.times is None or cuts.times is None:
            return np.searchsorted(self.order, cuts.order).tolist()
        starts = np.searchsorted(self.times, cuts.times)
        ends = np.searchsorted(self.times, cuts.times, side="right")
        for cut in np.flatnonzero(ends > starts):
            starts[cut] += np.searchsorted(self.order[starts[cut] : ends[cut]], cuts.order[cut])
        return starts.tolist()

    def each_once(self) -> "Series":
        if self.times is None:
            return self
        again = (self.order[1:] == self.order[:-1]) & (self.times[1:] == self.times[:-1])
        return self[np.flatnonzero(np.append(True, ~again))] if again.any() else self


def in_sequence(parts: Sequence[Series], prefer: Any = None) -> Iterator[Series]:
    """All rows in order, a slab at a time, from parts that are each in order.

    Of a row that is there twice, the copy whose value `prefer` is not NaN is kept.
    """
    if not parts:
        return
    sample = Series.concat([part[_SAMPLE_STRIDE - 1 :: _SAMPLE_STRIDE] for part in parts]).in_order()
    step = _SLAB_ROWS // _SAMPLE_STRIDE
    cuts = sample[step::step]
    bounds = [[0, *part.rows_before(cuts), len(part.order)] for part in parts]
    for slab in range(len(cuts.order) + 1):
        pieces = [part[ends[slab] : ends[slab + 1]] for part, ends in zip(parts, bounds, strict=True)]
        rows = Series.concat(pieces)
        if rows.times is not None and prefer in rows.values and (lacking := np.isnan(rows.values[prefer])).any():
            rows = rows[np.argsort(lacking, kind="stable")]
        yield rows.in_order().each_once()
