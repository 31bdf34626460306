"""Past forecasts, gathered compactly from chunks, each of them once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.codes import Codes, KeyIndex
from conformal_cli.core.lazy import lazy
from conformal_cli.core.ranks import numbered
from conformal_cli.errors import DataError, listed
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.cells import group_order, recipe_groups
from conformal_cli.kinds.forecasts.periods import Dates
from conformal_cli.kinds.forecasts.reader import ForecastRows, Forecasts, SeriesNumbers, time_column
from conformal_cli.kinds.forecasts.scoring import ForecastScoring
from conformal_cli.threads import in_order
from conformal_cli.values.arrays import to_arrow
from conformal_cli.values.keys import Categories, split_key


@dataclass(frozen=True)
class Placed:
    # A code for each row, and the series or date that each code stands for.
    series_codes: Codes
    series_of_code: Array
    date_codes: Codes
    date_of_code: Array
    # Which of the input's files the rows are from.
    file: int = field(default=0, kw_only=True)

    @property
    def series(self) -> Array:
        return self.series_codes.spread(self.series_of_code)

    @property
    def dates(self) -> Array:
        return self.date_codes.spread(self.date_of_code)

    def of_dates(self, by_date: Array) -> Array:
        """For each row, its date's entry."""
        return self.date_codes.spread(by_date.take(self.date_of_code))

    def summed(self, by_series: Array, by_date: Array) -> Array:
        """For each row, its series' entry plus its date's."""
        total = self.series_codes.spread(by_series.take(self.series_of_code))
        total += self.of_dates(by_date)
        return total


Result = TypeVar("Result")

# Levels are kept in 16 bits, which rounds them down by under 0.4%.
_DROPPED_BITS = 15


@dataclass(frozen=True)
class Part(Placed):
    """One chunk's rows. An error is NaN where the row has no label yet."""

    groups: Categories | None
    # How far the label lies from the centre of the forecast, the size of that centre, and the scores before scaling.
    errors: Array
    short_levels: Array
    gaps: Scores

    @classmethod
    def of(cls, scoring: ForecastScoring, alphas: Sequence[float], rows: ForecastRows, series_of_code: Array) -> "Part":
        """Its dates are numbered only when all parts are in."""
        groups = recipe_groups(scoring.recipe, rows.by)
        if groups is not None:
            groups = groups.used()
            groups = Categories(groups.codes.astype(np.min_scalar_type(len(groups.keys))), groups.keys)
        errors, levels, gaps = scoring.errors(rows, alphas)
        return cls(
            rows.series_codes.narrowed(),
            series_of_code,
            rows.date_codes.narrowed(),
            np.empty(0, np.intp),
            groups,
            errors,
            (levels.view(np.uint32) >> _DROPPED_BITS).astype(np.uint16),
            gaps,
        )

    def levels(self, rows: Array | slice = slice(None)) -> Array:
        return np.left_shift(self.short_levels[rows], _DROPPED_BITS, dtype=np.uint32).view(np.float32)

    def labelled(self) -> "Part":
        return self.take(~np.isnan(self.errors))

    def take(self, chosen: Array) -> "Part":
        if chosen.all():
            return self
        return replace(
            self,
            series_codes=self.series_codes[chosen],
            date_codes=self.date_codes[chosen],
            groups=self.groups and self.groups[chosen],
            errors=self.errors[chosen],
            short_levels=self.short_levels[chosen],
            gaps={name: gaps[chosen] for name, gaps in self.gaps.items()},
        )


@dataclass(frozen=True)
class Past:
    names: pa.Array
    dates: Dates
    parts: list[Part]
    threads: int

    @classmethod
    def read(
        cls,
        source: Source,
        request: Request,
        extract: Callable[[Chunk], ForecastRows],
        scoring: ForecastScoring,
        alphas: Sequence[float],
        run: Run,
        earlier: pa.Array,
    ) -> "Past":
        """The `earlier` series keep their places among the names."""
        series = SeriesNumbers(earlier)

        def read(chunk: Chunk) -> tuple[Part, Dates, pa.Array, Array]:
            rows = extract(chunk)
            part = Part.of(scoring, alphas, rows, series.find(rows.series.keys))
            is_new = part.series_of_code < 0
            part = replace(part, file=chunk.part)
            return part, rows.dates, pc.filter(rows.series.names, to_arrow(is_new)), rows.series.keys[is_new]

        parts, own_dates, new_keys = [], [], []
        for part, dates, names, keys in scan(source, request, read, run):
            series.add(names, keys)
            parts.append(part)
            own_dates.append(dates)
            new_keys.append(keys)
        series.settle()
        # Arrow is done with its buffers, and NumPy gets memory sooner by reusing them.
        pa.default_memory_pool().release_unused()
        if not parts:
            return cls(series.names, Dates(*np.empty((3, 0), np.int64)), [], run.threads)
        for part, keys in zip(parts, new_keys, strict=True):
            part.series_of_code[part.series_of_code < 0] = series.find(keys)
        places, dates = Dates.merged(own_dates)
        parts = [replace(part, date_of_code=own) for part, own in zip(parts, places, strict=True)]
        return cls(series.names, dates, parts, run.threads)

    @property
    def rows(self) -> int:
        return sum(len(part.errors) for part in self.parts)

    def each(self, work: Callable[[Part], Result]) -> Iterator[Result]:
        return in_order((partial(work, part) for part in self.parts), self.threads)

    def only(self, choose: Callable[[Part], Array]) -> "Past":
        return replace(self, parts=list(self.each(lambda part: part.take(choose(part)))))

    def labelled(self) -> "Past":
        """It takes the parts away from this one, so that no row is held twice."""
        jobs = (self.parts.pop(0).labelled for _ in range(len(self.parts)))
        return replace(self, parts=list(in_order(jobs, self.threads)))

    def sums_by_date(self, amounts: Callable[[Part], Array]) -> Array:
        totals = np.zeros(len(self.dates.times))
        own_totals = self.each(lambda part: part.date_codes.sums(amounts(part), len(part.date_of_code)))
        for part, own in zip(self.parts, own_totals, strict=True):
            np.add.at(totals, part.date_of_code, own)
        return totals

    @lazy
    def rows_of_dates(self) -> Array:
        return self.sums_by_date(lambda part: np.broadcast_to(1.0, len(part.errors)))

    def group_keys(self) -> list[str]:
        if not self.parts or self.parts[0].groups is None:
            return [""]
        keys = [part.groups.used().keys for part in self.parts if part.groups is not None]
        return sorted(pc.unique(pa.concat_arrays(keys)).to_pylist(), key=group_order)


def refuse_repeated_forecasts(past: Past, layout: Forecasts, name: str) -> None:
    repeated_series, repeated_dates = _refused_repeats(past.parts, past.dates, past.threads)
    if not len(repeated_series):
        return
    series, date = int(repeated_series[0]), int(repeated_dates[0])
    show = time_column(layout, "").show
    names = split_key(past.names[series].as_py(), len(layout.series))
    of_series = f" of the series {listed(names)}" if layout.series else ""
    raise DataError(
        f"{name} has more than one forecast{of_series} for {show(past.dates.times[date])} from "
        f"{show(past.dates.origins[date])}. Name every column that tells series apart, as in --series store,item, or "
        "keep one model's rows, each once"
    )


@dataclass(frozen=True)
class SeenForecasts:
    """A chunk's rows, with keys for their series, and dates of their own."""

    placed: Placed
    dates: Dates

    @classmethod
    def of(cls, rows: ForecastRows, file: int) -> "SeenForecasts":
        placed = Placed(
            rows.series_codes.narrowed(), rows.series.keys, rows.date_codes.narrowed(), np.empty(0, int), file=file
        )
        return cls(placed, replace(rows.dates, steps=np.zeros_like(rows.dates.steps)))


def count_repeated_forecasts(chunks: Sequence[SeenForecasts], threads: int) -> int:
    if not chunks:
        return 0
    places, dates = Dates.merged([chunk.dates for chunk in chunks])
    parts = [replace(chunk.placed, date_of_code=own) for chunk, own in zip(chunks, places, strict=True)]
    return len(_refused_repeats(parts, dates, threads)[0])


# Two models' files, or a copy, repeat half of all the rows.
_MOST_ISSUED_AGAIN = 0.25


def _refused_repeats(parts: Sequence[Placed], dates: Dates, threads: int) -> tuple[Array, Array]:
    """Another file may issue a forecast again, as a model does on a night when its series has no new value."""
    repeats = _repeats(parts, dates, threads)
    if not 0 < len(repeats[0]) <= _MOST_ISSUED_AGAIN * sum(part.series_codes.rows for part in parts):
        return repeats
    in_files = [_repeats(list(own), dates, threads) for _, own in groupby(parts, lambda part: part.file)]
    series, repeated_dates = zip(*in_files, strict=True)
    return np.concatenate(series), np.concatenate(repeated_dates)


def _repeats(parts: Sequence[Placed], dates: Dates, threads: int) -> tuple[Array, Array]:
    """The series and date of each row that has those of another."""
    met = np.concatenate([part.series_of_code for part in parts])
    as_keys = met.astype(np.uint64, copy=False)
    numbers, first_met = numbered(KeyIndex(as_keys).find(as_keys))
    ends = np.cumsum([len(part.series_of_code) for part in parts])
    parts = [replace(part, series_of_code=own) for part, own in zip(parts, np.split(numbers, ends[:-1]), strict=True)]

    width = len(dates.times)
    span = len(first_met) * width
    by_series, by_date = np.arange(len(first_met)) * width, np.arange(width)
    by_origin_first = numbered(dates.origins)[0] * span + by_date
    # Libraries write a series at a time, or an origin at a time. Either order shows without a sort that none repeats.
    if any(_keys_rise(parts, by_series, of_dates, threads) for of_dates in (by_date, by_origin_first)):
        return met[:0], by_date[:0]

    by_series, by_date = (keys.astype(np.min_scalar_type(span)) for keys in (by_series, by_date))
    keys = np.concatenate(list(in_order((partial(part.summed, by_series, by_date) for part in parts), threads)))
    keys.sort()
    series, repeated_dates = np.divmod(keys[1:][keys[1:] == keys[:-1]].astype(np.int64), width)
    return met[first_met[series]], repeated_dates


def _keys_rise(parts: Sequence[Placed], by_series: Array, by_date: Array, threads: int) -> bool:
    def ends(part: Placed) -> Array | None:
        keys = part.summed(by_series, by_date)
        return np.append(keys[:1], keys[-1:]) if (keys[1:] > keys[:-1]).all() else None

    last = -1
    for own in in_order((partial(ends, part) for part in parts), threads):
        if own is None or (own <= last).any():
            return False
        last = own.max(initial=last)
    return True
