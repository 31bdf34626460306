"""How large a series' errors have lately been, as that was known at any time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.lazy import lazy
from conformal_cli.core.ranks import numbered, places_among
from conformal_cli.threads import in_order

# The mean square is this much that of recent errors, whose weight halves every few periods, and else that of all.
_RECENT_SHARE = 0.75
_HALF_LIFE = 7
# Errors further back than this weigh less than a float can show.
_LONGEST_MEMORY = 512
_FEWEST_PERIODS = 3
# Entries that stay in the cache together.
_BLOCK = 2**16
# The lines of `SeriesErrors.sums`, named as in the threshold file. The first two fade with time.
SUMS = ("recent_squares", "recent_rows", "squares", "rows", "periods")
BEFORE_ALL = -(2**62)


@dataclass(frozen=True)
class SeriesErrors:
    """An entry for each series and time that has a label, in that order.

    `times` are distinct and sorted. An entry's key is its series times their number, plus the place of its time.
    """

    times: Array
    keys: Array
    sums: Sequence[Array]

    @classmethod
    def of(cls, times: Array, keys: Array, squares: Array, rows: Array) -> "SeriesErrors":
        return cls(times, keys, [squares, rows, squares, rows, np.broadcast_to(1.0, len(rows))])

    def series_and_times(self, entries: Array | slice = slice(None)) -> tuple[Array, Array]:
        series, places = np.divmod(self.keys[entries].astype(np.int64), len(self.times))
        return series, self.times[places]

    @lazy
    def starts(self) -> Array:
        """Where each series' entries begin, up to the last series that has any. Then where they all end."""
        count = int(self.keys[-1]) // len(self.times) + 1 if len(self.keys) else 0
        return np.searchsorted(self.keys, np.arange(count + 1, dtype=self.keys.dtype) * len(self.times))

    def after(self, time: int) -> "SeriesErrors":
        later = self.times > time
        entries = later[self.keys % len(later)] if later.any() else slice(0)
        return SeriesErrors(self.times, self.keys[entries], [line[entries] for line in self.sums])

    def joined(self, other: "SeriesErrors") -> "SeriesErrors":
        times = np.union1d(self.times, other.times)
        codes, keys = numbered(np.append(self._keys_among(times), other._keys_among(times)))
        sums = [np.bincount(codes, np.append(*both)) for both in zip(self.sums, other.sums, strict=True)]
        # Two entries for one time are still one period.
        sums[-1] -= np.bincount(codes) - 1
        return SeriesErrors(times, keys, sums)

    def _keys_among(self, times: Array) -> Array:
        series, own_times = self.series_and_times()
        return series * len(times) + places_among(times, own_times)


class Scales:
    """A series' scale is NaN while it is new, and 0 while all its errors are.

    `summed` has one entry for all that each series had up to the time `summed_until`.
    """

    def __init__(self, errors: SeriesErrors, summed_until: int = BEFORE_ALL, threads: int = 1) -> None:
        self._errors = errors
        # After each entry. The last stands for every series that has none.
        self._scales = np.full(len(errors.keys) + 1, np.nan, np.float32)
        self._starts = np.append(errors.starts, len(errors.keys))
        self._first_keys = np.zeros(len(errors.starts), np.int64)
        has_entries = np.flatnonzero(np.diff(self._starts))
        self._first_keys[has_entries] = errors.keys[self._starts[has_entries]]

        last_summed = self.latest_entries(has_entries, self.moments(np.array([summed_until])))
        is_summed = last_summed >= 0
        sums = self._follow(last_summed[is_summed], threads)
        self.summed = SeriesErrors(np.array([summed_until]), has_entries[is_summed], list(sums))

    def _follow(self, wanted: Array, threads: int) -> Array:
        """Fills in the scales, a few whole series at a time. Gives the running sums at the `wanted` entries."""
        starts = self._errors.starts

        def block(first_series: int, end_series: int) -> Array:
            own_starts = starts[first_series : end_series + 1]
            start, end = own_starts[[0, -1]]
            positions = np.arange(start, end) - np.repeat(own_starts[:-1], np.diff(own_starts))
            running = np.array([line[start:end] for line in self._errors.sums], np.float64)
            _accumulate(running, positions)
            self._scales[start:end] = _scales(running)
            own_wanted = wanted[slice(*np.searchsorted(wanted, [start, end]))]
            return running[:, own_wanted - start]

        cuts = np.searchsorted(starts, np.arange(0, starts[-1], _BLOCK))
        cuts = np.union1d(cuts, [len(starts) - 1]).tolist()
        jobs = (partial(block, *ends) for ends in pairwise(cuts))
        return np.hstack([np.empty((len(SUMS), 0)), *in_order(jobs, threads)])

    def moments(self, times: Array) -> Array:
        """How many of the errors' times are known at each of these."""
        return places_among(self._errors.times, times, strict=True)

    def latest_entries(self, series: Array, moments: Array) -> Array:
        """Each series' last entry that is known at its moment, or -1. Series -1 is an unknown one."""
        keys = self._errors.keys
        unknown = len(self._first_keys) - 1
        series = np.where((series < 0) | (series > unknown), unknown, series)
        asked = series * len(self._errors.times) + moments - 1
        first = self._starts.take(series)
        # This is right unless the series has gaps, which put it too far on.
        latest = np.minimum(first + asked - self._first_keys.take(series), self._starts.take(series + 1) - 1)
        latest[latest < first] = -1
        if len(keys):
            too_far = np.flatnonzero((keys.take(latest) > asked) & (latest >= 0))
            latest[too_far] = np.searchsorted(keys, asked[too_far].astype(keys.dtype), side="right") - 1
        return latest

    def at(self, series: Array, moments: Array) -> Array:
        return self._scales.take(self.latest_entries(series, moments))

    def of_rows(self, series_codes: Array, series_of_code: Array, moments: Array) -> Array:
        """As `at`. The steps of one forecast mostly stand together, and share a scale."""
        starts_run = np.ones(len(moments), bool)
        starts_run[1:] = (series_codes[1:] != series_codes[:-1]) | (moments[1:] != moments[:-1])
        starts = np.flatnonzero(starts_run)
        series = series_of_code.take(series_codes.take(starts)).astype(np.int64)
        return np.repeat(self.at(series, moments.take(starts)), np.diff(starts, append=len(moments)))


def _accumulate(sums: Array, positions: Array) -> None:
    """Each round doubles how far back an entry's sum reaches. No sum is touched by a later entry or another series."""
    earlier = np.empty(len(positions))
    for reach in (2**power for power in range(int(positions.max(initial=0)).bit_length())):
        weights = (positions[reach:] >= reach).astype(np.float64)
        fading = weights * (0.5 ** (reach / _HALF_LIFE) if reach < _LONGEST_MEMORY else 0)
        for line, own_weights in zip(sums, (fading, fading, weights, weights, weights), strict=True):
            line[reach:] += np.multiply(line[:-reach], own_weights, out=earlier[reach:])


def _scales(running: Array) -> Array:
    recent_squares, recent_rows, squares, rows, periods = running
    mean_square = _RECENT_SHARE * recent_squares / recent_rows + (1 - _RECENT_SHARE) * squares / rows
    # In float32, so that the order in which errors were added does not show.
    return np.where(periods < _FEWEST_PERIODS, np.nan, np.sqrt(mean_square)).astype(np.float32)
