"""A forecast's score: its error over its series' recent scale, pooled with the others of its step."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from conformal_cli import limits
from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.codes import Tally, merged
from conformal_cli.core.conformal import Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.lazy import lazy
from conformal_cli.core.ranks import conformal_ranks, numbered, places_among
from conformal_cli.core.rows import NumberRows
from conformal_cli.errors import DataError, counted
from conformal_cli.kinds.cells import Cells
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.scoring import INTERVAL_METHODS, IntervalMethod, IntervalScoring, signed
from conformal_cli.kinds.method import by_name
from conformal_cli.schema.calibration import Cell, Recipe, ScoreCounts, ShortHistory
from conformal_cli.threads import in_order

TASK_NAME = "forecast"
_PAPER = "Stankevičiūtė, Alaa and van der Schaar (2021), Conformal Time-Series Forecasting"


def _for_forecasts(name: str, summary: str, **changes: Any) -> IntervalMethod:
    return replace(INTERVAL_METHODS[name], summary=summary, **changes)


FORECAST_METHODS = by_name(
    _for_forecasts("absolute", "prediction +- a multiple of the series' recent error", paper=_PAPER, formula=signed),
    _for_forecasts("signed", "the same, with each side on its own"),
    _for_forecasts("cqr", "corrects the model's own quantiles, --lower and --upper"),
)


class ForecastScoring:
    unseen_limit = math.inf
    slack_unit = 0.0

    def __init__(self, recipe: Recipe, method: IntervalMethod) -> None:
        self.recipe, self.method = recipe, method
        columns = replace(recipe.columns, sigma="the series' scale")
        self.intervals = IntervalScoring(recipe.changed(columns=columns, min=None, max=None, whole=False), method)
        self.sides, self.tracks_logarithm = self.intervals.sides, self.intervals.tracks_logarithm
        self.learned = self.intervals.learned

    def scores(self, rows: NumberRows, stage: Purpose) -> Scores:
        return self.intervals.scores(rows, stage)

    def regions(self, rows: NumberRows, levels: Levels) -> list[Intervals]:
        scoring = self.intervals
        unclipped = (scoring.region(scoring.at_level(rows, alpha), limits) for alpha, limits in levels.items())
        return scoring.nested([self._within_range(intervals) for intervals in unclipped])

    def _within_range(self, intervals: Intervals) -> Intervals:
        """An interval beyond --min or --max shrinks to that end rather than to nothing: a series may sit there."""
        least, most = self.recipe.min, self.recipe.max
        if least is not None or most is not None:
            intervals = Intervals(np.clip(intervals.lower, least, most), np.clip(intervals.upper, least, most))
        return intervals.in_whole_numbers() if self.recipe.whole else intervals

    def centres(self, rows: NumberRows, alpha: float) -> Array:
        return self.intervals.centres(rows, alpha)

    def errors(self, rows: NumberRows, alphas: Sequence[float]) -> tuple[Array, Array, Scores]:
        """In float32: each row's distance from the centre, the size of that centre, and its scores before scaling."""
        gaps = {name: scores.astype(np.float32) for name, scores in self.intervals.level_scores(rows, alphas).items()}
        if self.tracks_logarithm:
            # The score is that distance already.
            return gaps[None], self.levels(rows), gaps
        return np.abs(rows.label - rows.output).astype(np.float32), self.levels(rows), gaps

    def score_names(self, alphas: Sequence[float]) -> list[str | None]:
        return list(dict.fromkeys(self.intervals.score_name(alpha, side) for alpha in alphas for side in self.sides))

    def levels(self, rows: NumberRows) -> Array:
        return np.abs(rows.output, dtype=np.float32)


# A series has errors to go by, is new, or has had no error at all.
HISTORIES: tuple[ShortHistory | None, ...] = (None, "new", "flat")
KNOWN, NEW, FLAT = range(len(HISTORIES))


def histories_of(scales: Array) -> Array:
    return np.isnan(scales) * np.int8(NEW) + (scales == 0) * np.int8(FLAT)


class StepGrid:
    """A block is a group and a step, with a cell for each history. Step 0 stands for all those past the last."""

    def __init__(self, recipe: Recipe, groups: Sequence[str], last_step: int) -> None:
        self.groups = Cells(recipe, groups)
        self.last_step = last_step
        if len(groups) * last_step * len(HISTORIES) > limits.CELLS:
            raise DataError(
                f"{counted(last_step, 'step')} in {counted(len(groups), 'group')} make more than {limits.CELLS:,} "
                "cells, which is the limit. Look for a stray time, as one can make the period very short; name the "
                "steps with --step COL; or group more coarsely"
            )
        self.blocks = self.groups.count * (last_step + 1)
        self.count = self.blocks * len(HISTORIES)

    def blocks_of(self, groups: Array | None, steps: Array) -> Array:
        steps = np.where(steps > self.last_step, 0, steps)
        return steps if groups is None else groups * (self.last_step + 1) + steps

    def index(self, cell: Cell | ScoreCounts) -> int:
        assert cell.step is not None
        block = self.groups.index(Cell(group=cell.group)) * (self.last_step + 1) + cell.step
        return block * len(HISTORIES) + HISTORIES.index(cell.history)

    def naming(self, index: int) -> dict[str, Any]:
        block, history = divmod(index, len(HISTORIES))
        group, step = divmod(block, self.last_step + 1)
        return {"group": self.groups.naming(group)["group"], "step": step, "history": HISTORIES[history]}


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


# The scores of each cell as counts in narrow bins, and the cell's limit as it stood at any time.
#
# Counts can be stored, added and wound back, however long the history. A score is rounded up by under 0.8%.


# A bin is the first 16 bits of a float32.
_BIN_BITS = 16
BINS = 2**_BIN_BITS
ZERO_BIN = BINS // 2


def bins_of(scores: Array) -> Array:
    """From 0, in the order of the scores."""
    with np.errstate(over="ignore"):
        bits = scores.astype(np.float32, copy=False).view(np.int32)
    if bits.min(initial=0) >= 0:
        return ZERO_BIN + ((bits + (BINS - 1)) >> _BIN_BITS)
    sizes = bits & np.int32(2**31 - 1)
    return ZERO_BIN + np.where(bits < 0, -(sizes >> _BIN_BITS), (sizes + (BINS - 1)) >> _BIN_BITS)


def tops_of(bins: Array) -> Array:
    """The highest score in each bin."""
    sizes = (np.abs(bins - ZERO_BIN).astype(np.int32) << _BIN_BITS).view(np.float32)
    return np.where(bins < ZERO_BIN, -sizes, sizes).astype(np.float64)


@dataclass(frozen=True)
class Pool:
    """How many scores of a cell fell in a bin at a time, in order of cell and time."""

    cells: Array
    times: Array
    bins: Array
    counts: Array

    def joined(self, other: "Pool") -> "Pool":
        cells, times, bins, counts = map(np.append, astuple(self), astuple(other))
        order = np.lexsort((times, cells))
        return Pool(cells[order], times[order], bins[order], counts[order])

    def limits(self, cells: Array, times: Array, alphas: Sequence[Fraction]) -> tuple[Array, Array]:
        """How many scores each cell had at each time, and a line of limits for each alpha."""
        places, distinct_times = numbered(self.times)
        width = len(distinct_times) + 1
        keys = self.cells * width + places
        starts = np.searchsorted(keys, cells * width)
        ends = np.searchsorted(keys, cells * width + np.searchsorted(distinct_times, times, side="right"))
        counts_before = _before(self.counts)
        sizes = counts_before[ends] - counts_before[starts]

        ranks = np.stack([conformal_ranks(sizes, alpha) for alpha in alphas])
        bins = _at_ranks(self.bins, self.counts, starts, ends, np.minimum(ranks, sizes))
        return sizes, np.where(ranks > sizes, np.inf, tops_of(bins))


def _before(values: Array) -> Array:
    return np.append(0, np.cumsum(values))


def _at_ranks(bins: Array, counts: Array, starts: Array, ends: Array, ranks: Array) -> Array:
    """The bin at each rank among the entries from `starts` to `ends`, for all stretches at once.

    One bit of the answer is found at a time (a wavelet matrix). Entries whose bit is 0 move to the front, in their
    order, so each stretch becomes two, and the search goes on in the one that holds its rank.
    """
    answers = np.zeros(ranks.shape, np.int64)
    for bit in reversed(range(_BIN_BITS)):
        is_low = (bins >> bit) & 1 == 0
        lows_before, low_counts_before = _before(is_low), _before(counts * is_low)
        low_counts = low_counts_before[ends] - low_counts_before[starts]
        is_high = ranks > low_counts
        answers[is_high] += 1 << bit
        ranks = ranks - low_counts * is_high
        starts = np.where(is_high, lows_before[-1] + starts - lows_before[starts], lows_before[starts])
        ends = np.where(is_high, lows_before[-1] + ends - lows_before[ends], lows_before[ends])
        order = np.argsort(~is_low, kind="stable")
        bins, counts = bins[order], counts[order]
    return answers
