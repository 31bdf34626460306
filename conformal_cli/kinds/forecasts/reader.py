"""A chunk as forecasts: each row's series, origin, time and step."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli import limits
from conformal_cli.columns.probabilities import finite_numbers
from conformal_cli.columns.times import TimeColumn
from conformal_cli.core import Array
from conformal_cli.core.codes import Codes, KeyIndex
from conformal_cli.core.draws import text_keys
from conformal_cli.core.lazy import lazy
from conformal_cli.core.rows import NumberRows, as_type
from conformal_cli.errors import DataError, counted, quoted
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run, fold, scan
from conformal_cli.io.source import Chunk, RemoteSource, Source
from conformal_cli.kinds.forecasts.periods import (
    Dates,
    days_open,
    distinct_rows,
    origins_before,
    rows_out_of_step,
    steps_between,
    within_horizon,
)
from conformal_cli.kinds.forecasts.totals import RunningTotals, Summands, rows_in_file
from conformal_cli.kinds.intervals.columns import NumberSettings, number_request, read_numbers
from conformal_cli.kinds.reader import shared_request
from conformal_cli.kinds.sums import whole
from conformal_cli.layout import PRED, Clock, Parts, Predictions, as_parts, converted
from conformal_cli.options import require
from conformal_cli.schema.calibration import Calibration, ForecastHistory, Period, Recipe
from conformal_cli.values.arrays import blank, coded, text_parts, texts, to_arrow, to_numpy
from conformal_cli.values.keys import Categories, with_plain_numbers, with_plain_spaces, without_case_and_zeros
from conformal_cli.values.text import EXACT_WHOLE, as_text, decoded


@dataclass(frozen=True, kw_only=True)
class Forecasts(Predictions):
    time: str
    # With none, there is only one series.
    series: tuple[str, ...] = ()
    origin: str | None = None
    step: str | None = None
    # The step of every row.
    fixed_step: int | None = None
    # What --origin-at says of the file at hand.
    origin_at: int | None = None
    time_format: str | None = None
    clock: Clock = "local"

    @property
    def forecast_columns(self) -> tuple[str, ...]:
        return (*self.series, *(name for name in (self.time, self.origin, self.step) if name is not None))

    @property
    def taken(self) -> set[str]:
        return super().taken | set(self.forecast_columns)

    @property
    def is_told_steps(self) -> bool:
        return self.step is not None or self.fixed_step is not None

    @property
    def parts(self) -> Parts:
        single = {"time": self.time, "origin": self.origin, "step": self.step}
        return super().parts | as_parts(single) | {"series": self.series}


def keys_of_series(names: pa.Array) -> Array:
    return text_keys(*text_parts(with_plain_numbers(with_plain_spaces(names))))


class SeriesNumbers:
    """In order of first appearance. New series get theirs only when the series have grown by half, or on `settle`."""

    def __init__(self, names: pa.Array) -> None:
        self.names = names
        self._keys = keys_of_series(names)
        self._index = KeyIndex(self._keys)
        self._waiting: list[tuple[pa.Array, Array]] = []
        self._waiting_count = 0

    def find(self, keys: Array) -> Array:
        """-1 for a series that has no number yet. A number never changes, so other threads may ask at any time."""
        return self._index.find(keys)

    def add(self, names: pa.Array, keys: Array) -> None:
        self._waiting.append((names, keys))
        self._waiting_count += len(keys)
        if self._waiting_count > len(self.names) / 2:
            self.settle()

    def settle(self) -> None:
        if not self._waiting_count:
            return
        names, keys = zip(*self._waiting, strict=True)
        waiting = np.concatenate(keys)
        is_first = KeyIndex(waiting).find(waiting) == np.arange(len(waiting))
        is_new = is_first & (self.find(waiting) < 0)
        self.names = pa.concat_arrays([self.names, pc.filter(pa.concat_arrays(names), to_arrow(is_new))])
        if len(self.names) > limits.SERIES:
            raise DataError(f"there are more than {limits.SERIES:,} series, which is the limit. Check --series")
        self._keys = np.append(self._keys, waiting[is_new])
        self._index = KeyIndex(self._keys)
        self._waiting = []
        self._waiting_count = 0


class KnownSeries:
    """A series has a place in the threshold's list. A new one has -1."""

    def __init__(self, history: ForecastHistory) -> None:
        self._names = texts(history.series.names)
        self._index = KeyIndex(keys_of_series(self._names))
        self.last_times = last_label_times(history)
        # A series' labels are late if another has later ones, or if forecasts were made from its last one already.
        self.late_until = max(self.last_times[-1] - 1, history.latest_origin or self.last_times[-1] - 1)

    def places(self, keys: Array) -> Array:
        return self._index.find(keys)

    def are_respelt(self, names: pa.Array, places: Array) -> Array:
        """Which names are new, but differ from a known one only in letter case or leading zeros."""
        respelt = np.zeros(len(names), bool)
        if (is_new := places < 0).any():
            respelt[is_new] = self._loose_index.find(_loose_keys(pc.filter(names, to_arrow(is_new)))) >= 0
        return respelt

    @lazy
    def _loose_index(self) -> KeyIndex:
        keys = _loose_keys(self._names)
        # Where the history itself has such pairs, case and zeros do tell series apart.
        has_pairs = len(np.unique(keys)) < len(keys)
        return KeyIndex(keys[:0] if has_pairs else keys)


@dataclass(frozen=True)
class ChunkSeries:
    """The series that a chunk's rows name, each once. Nothing is `known` at calibration."""

    names: pa.Array
    known: KnownSeries | None

    @lazy
    def keys(self) -> Array:
        return keys_of_series(self.names)

    @lazy
    def places(self) -> Array:
        assert self.known is not None
        return self.known.places(self.keys)

    @lazy
    def last_times(self) -> Array:
        assert self.known is not None
        return self.known.last_times.take(self.places)


def last_label_times(history: ForecastHistory) -> Array:
    """Where a forecast with no origin starts: at its series' last label or, for a new series, at the last of all."""
    times = np.array(history.times)[history.series.last_time]
    return np.append(times, times.max())


def _loose_keys(names: pa.Array) -> Array:
    return keys_of_series(without_case_and_zeros(names))


class Spans(NamedTuple):
    """The series of an input by their sorted keys, with the first and last time of each; and every distinct time."""

    keys: Array
    firsts: Array
    lasts: Array
    times: Array

    @classmethod
    def of(cls, keys: Array, firsts: Array, lasts: Array, times: Array) -> "Spans":
        """A key may come several times."""
        order = np.argsort(keys, kind="stable")
        distinct, starts = np.unique(keys[order], return_index=True)
        ends = np.minimum.reduceat(firsts[order], starts), np.maximum.reduceat(lasts[order], starts)
        return cls(distinct, *ends, np.unique(times))

    def joined(self, other: "Spans") -> "Spans":
        return self.of(*map(np.append, self, other))


# Errors are held in float32.
LARGEST_FORECAST = 1e30
_OTHER_STEP = "lies another number of periods after its origin than --step says. Leave --step out, to count them"
_OUT_OF_STEP = (
    "is later than another time of its series and origin, but its step is no higher. Give each row its own step, "
    "counted from 1 after the origin, or calibrate without --step to have them counted"
)
_STEP_ZERO = (
    "is not a step, since the first period after the origin is step 1. If the column counts steps from 0, add 1 to "
    "it; if it numbers the folds of a backtest, count the periods within each fold"
)


@dataclass(kw_only=True)
class ForecastRows(NumberRows):
    """Each row has a code for one of the `series`, and a code for one of the `dates`."""

    series_codes: Codes
    series: ChunkSeries
    date_codes: Codes
    dates: Dates
    # Where the numbers are running totals: which rows have all their earlier steps. The others have no label.
    complete: Array | None = None

    @lazy
    def times(self) -> Array:
        return self.date_codes.spread(self.dates.times)

    @lazy
    def origins(self) -> Array:
        return self.date_codes.spread(self.dates.origins)

    @lazy
    def steps(self) -> Array:
        return self.date_codes.spread(self.dates.steps)


@dataclass(frozen=True)
class ForecastReader(NumberSettings[Forecasts]):
    period: Period | None = None
    known: KnownSeries | None = None
    # Whether a step that the file is told must be the one that its origin and time show.
    checks_steps: bool = False
    # The first and last of those that were calibrated.
    step_range: tuple[int, int] = (1, limits.CELLS)
    cumulative: bool = False
    # What `for_input` has found.
    spans: Spans | None = None
    implied_origins: Array | None = None
    totals: RunningTotals | None = None

    def for_input(self, source: Source, run: Run) -> "ForecastReader":
        """Origins, holidays and totals depend on a forecast's other rows, so each may take a pass over the input."""
        reader = self
        counts_weekdays = self.period is not None and self.period.unit == "weekday" and self.has_origins
        if self._implies_origins or counts_weekdays:
            reader = replace(reader, spans=self._spans_of_input(source, run))
        if self._implies_origins:
            reader = replace(reader, implied_origins=reader._origins_of_series(run))
        return replace(reader, totals=reader._running_totals(source, run)) if self.cumulative else reader

    def overtaken_start(self, source: Source, run: Run) -> str | None:
        """The first time, as --until takes it, of the forecasts with no origin that the known labels have reached.

        Rows that span more steps than were calibrated are no such forecast: they may begin with fitted past values.
        """
        if not self._implies_origins:
            return None
        assert self.known is not None and self.period is not None
        spans, (first_step, last_step) = self._spans_of_input(source, run), self.step_range
        overtaken = spans.firsts <= self.known.last_times.take(self.known.places(spans.keys))
        if not overtaken.any():
            return None
        starts, ends = spans.firsts[overtaken], spans.lasts[overtaken]
        origins = origins_before(self.period, starts, np.full(len(starts), first_step))
        if (replace(self, spans=spans)._counted_steps(origins, ends) > last_step).any():
            return None
        first = int(starts.min())
        return str(first) if self.layout.clock == "numbers" else f"{np.datetime64(first, 'us')}Z"

    def _spans_of_input(self, source: Source, run: Run) -> Spans:
        request = Request([*self.layout.series, self.layout.time], repetitive=self.layout.series)
        return fold(source, request, lambda chunk: chunk.checked(self._spans), Spans.joined, run.preliminary())

    @property
    def _implies_origins(self) -> bool:
        layout = self.layout
        is_told = layout.origin is not None or layout.origin_at is not None or layout.is_told_steps
        return not is_told and self.known is not None

    def _spans(self, chunk: Chunk) -> Spans:
        names, times = self._series_names(chunk), self._times(chunk, self.layout.time)
        firsts = np.full(len(names.keys), np.iinfo(np.int64).max)
        lasts = np.full(len(names.keys), np.iinfo(np.int64).min)
        np.minimum.at(firsts, names.codes, times)
        np.maximum.at(lasts, names.codes, times)
        used = firsts <= lasts
        return Spans.of(
            keys_of_series(names.keys)[used], firsts[used], lasts[used], to_numpy(pc.unique(to_arrow(times)))
        )

    def _origins_of_series(self, run: Run) -> Array:
        """A series' last label, unless later ones are late: its forecast then starts just before its first row."""
        assert self.spans is not None and self.known is not None and self.period is not None
        spans, period, (first_step, last_step) = self.spans, self.period, self.step_range
        labels = self.known.last_times.take(self.known.places(spans.keys))
        starts = origins_before(period, spans.firsts, np.full(len(labels), first_step))
        leaves_gap = steps_between(period, labels, spans.firsts) > first_step
        is_late = leaves_gap & (labels <= self.known.late_until)
        overshoots = self._counted_steps(labels, spans.lasts) > last_step
        seems_late = leaves_gap & ~is_late & overshoots & (self._counted_steps(starts, spans.lasts) <= last_step)
        if count := int(np.count_nonzero(seems_late)):
            show = time_column(self.layout, "").show
            run.warn(
                f"the labels end at {show(labels[seems_late].max())}, too early for {counted(count, 'forecast')} with "
                f"no origin, so those count as made just before their first time ({show(starts[seems_late].max())}). "
                "If they were made earlier, say when with --origin-at WHEN"
            )
        return np.where(is_late | seems_late, starts, labels)

    def _running_totals(self, source: Source, run: Run) -> RunningTotals | None:
        require(not isinstance(source, RemoteSource), "totals need all of a forecast's rows on one machine. Use files")

        def summands(chunk: Chunk) -> Summands:
            rows = chunk.checked(self.extract)
            values = [*rows.predictions, *([rows.label] if rows.has_labels else [])]
            dates = rows.dates
            if self.layout.origin is None and self.layout.is_told_steps:
                dates = replace(dates, origins=np.zeros_like(dates.origins))
            series, lines = rows.series_codes.narrowed(), np.array(values).reshape(len(values), rows.count)
            return Summands(
                chunk.part, rows_in_file(chunk), series, rows.series.keys, rows.date_codes.narrowed(), dates, lines
            )

        chunks = [own for own in scan(source, self.request(), summands, run.preliminary()) if len(own.rows_in_file)]
        return RunningTotals.of(chunks, self.period, self.layout.clock != "numbers") if chunks else None

    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        own = number_request(self)
        own = replace(own, repetitive=[*own.repetitive, *self.layout.series])
        request = shared_request(self, own, (*others, *self.layout.forecast_columns), passed)
        if self.layout.origin is None or self.layout.origin_at is None:
            return request
        return replace(request, optional=[self.layout.origin])

    @property
    def has_steps(self) -> bool:
        return self.layout.is_told_steps or (self.period is not None and self.has_origins)

    @property
    def has_origins(self) -> bool:
        layout = self.layout
        if layout.origin is not None or layout.origin_at is not None:
            return True
        return (self.period if layout.is_told_steps else self.known) is not None

    def extract(self, chunk: Chunk) -> ForecastRows:
        plain = NumberRows(len(chunk))
        read_numbers(self, chunk, plain)
        for role, name in self.layout.roles.items():
            if role.name in plain.numbers:
                _note_too_large(chunk, name, plain.numbers[role.name])
        if self.layout.quantiles:
            _note_too_large(chunk, self.layout.quantiles[-1], np.abs(plain.quantiles[[0, -1]]).max(axis=0))
        for name in self.label_columns:
            _note_too_large(chunk, name, plain.label)

        names = self._series_names(chunk)
        series = ChunkSeries(names.keys, self.known)
        date_codes, dates = self._coded_dates(chunk, names.codes, series)
        if self.layout.is_told_steps and self.layout.origin is not None and not chunk.faulty:
            chunk.stop_at(rows_out_of_step(names.codes, date_codes, dates), self.layout.time, _OUT_OF_STEP)
        series_codes = Codes.in_runs(names.codes)
        rows = as_type(
            plain, ForecastRows, series_codes=series_codes, series=series, date_codes=date_codes, dates=dates
        )
        if self.totals is None or chunk.faulty:
            return rows
        sums, complete = self.totals.of_chunk(chunk)
        rows = replace(rows, complete=complete, numbers={PRED.name: sums[0]} if rows.predictions else {})
        if rows.has_labels:
            rows.label = np.where(complete, sums[-1], np.nan)
            rows.labelled = ~np.isnan(rows.label)
        return rows

    def _series_names(self, chunk: Chunk) -> Categories:
        columns = [Categories.of(_with_few_unused(chunk.batch.column(name))) for name in self.layout.series]
        for name, column in zip(self.layout.series, columns, strict=True):
            if (empty := np.diff(text_parts(column.keys)[1]) == 0).any():
                chunk.fault(empty[column.codes], name, "stands where a series is needed. Fill it in, or remove the row")
        return reduce(Categories.crossed, columns) if columns else whole(len(chunk))

    def _coded_dates(self, chunk: Chunk, series_codes: Array, series: ChunkSeries) -> tuple[Codes, Dates]:
        layout = self.layout
        batch = chunk.batch.select([name for name in (layout.time, layout.origin, layout.step) if name is not None])
        columns = batch.columns
        implied = None
        if layout.origin_at is not None:
            implied = np.full(len(chunk), layout.origin_at)
        elif self._implies_origins:
            implied = self._implied(series).take(series_codes)
            columns.append(to_arrow(implied))

        with suppress(DataError, pa.ArrowNotImplementedError):
            codes, some_row = distinct_rows(columns)
            distinct = Chunk(pc.take(batch, to_arrow(some_row)), decimal=chunk.decimal)
            dates = self._dates(distinct, None if implied is None else implied[some_row])
            if not distinct.faulty:
                return codes, dates
        # Row by row, so that each fault names its own.
        return Codes.plain(np.arange(len(chunk))), self._dates(chunk, implied)

    def _implied(self, series: ChunkSeries) -> Array:
        if self.spans is None or self.implied_origins is None or not len(self.implied_origins):
            return series.last_times
        return self.implied_origins.take(np.searchsorted(self.spans.keys, series.keys), mode="clip")

    def _origins(self, chunk: Chunk, name: str) -> Array:
        """--origin-at is for the rows that have none, such as a hold-out's beside nightly outputs."""
        if self.layout.origin_at is None:
            return self._times(chunk, name)
        origins, times = (as_text(chunk.batch.column(own)) for own in (name, self.layout.time))
        missing = blank(origins)
        readable = pa.record_batch([pc.if_else(to_arrow(missing), times, origins)], names=[name])
        return np.where(missing, self.layout.origin_at, self._times(replace(chunk, batch=readable), name))

    def _counted_steps(self, origins: Array, times: Array) -> Array:
        assert self.period is not None
        steps = steps_between(self.period, origins, times)
        if self.period.unit != "weekday" or self.spans is None:
            return steps
        return within_horizon(steps, days_open(steps, origins, times, self.spans.times), self.step_range[1])

    def _dates(self, chunk: Chunk, implied_origins: Array | None) -> Dates:
        layout, period = self.layout, self.period
        times = self._times(chunk, layout.time)
        origins = implied_origins if layout.origin is None else self._origins(chunk, layout.origin)
        if origins is not None:
            chunk.fault(times <= origins, layout.time, self._why_no_forecast)

        steps = self._steps(chunk)
        if chunk.faulty:
            period = None
        if period is not None and origins is not None:
            if steps is None:
                steps = self._counted_steps(origins, times)
            elif self.checks_steps:
                chunk.stop_at(steps != self._counted_steps(origins, times), layout.time, _OTHER_STEP)
        if period is not None and origins is None and steps is not None:
            origins = origins_before(period, times, steps)
        unknown = np.zeros(len(times), np.int64)
        return Dates(unknown if origins is None else origins, times, unknown if steps is None else steps)

    @property
    def _why_no_forecast(self) -> str:
        if self.layout.origin is not None:
            return f"is not after its {quoted(self.layout.origin)}, so the row is no forecast. Correct it, or remove it"
        if self.layout.origin_at is not None:
            return "is not after --origin-at, so the row is no forecast. Leave such rows out with --since WHEN"
        return (
            "is not after the last label that calibration saw, where a forecast with no origin starts. Say when it "
            "was made with --origin-at WHEN, or leave out the rows of the past with --since WHEN"
        )

    def _times(self, chunk: Chunk, name: str) -> Array:
        column = time_column(self.layout, name)
        column.refuse_other_zone(chunk)
        times = column.read(chunk)
        if times.dtype.kind == "f":
            return _whole_numbers(chunk, name, times, "is not a whole number, so periods cannot be counted. Correct it")
        return times

    def _steps(self, chunk: Chunk) -> Array | None:
        name = self.layout.step
        if name is None:
            return None if self.layout.fixed_step is None else np.full(len(chunk), self.layout.fixed_step)
        reason = "is not a step, which counts periods from the origin: 1, 2, 3. Correct it, or name another --step"
        steps = _whole_numbers(chunk, name, finite_numbers(chunk, name), reason)
        chunk.stop_at(steps == 0, name, _STEP_ZERO)
        chunk.fault((steps < 1) | (steps > limits.CELLS), name, reason)
        return np.clip(steps, 1, limits.CELLS)


def forecast_reader(recipe: Recipe, method: Any, layout: Forecasts) -> ForecastReader:
    reader = replace(ForecastReader.of(recipe, method, layout), cumulative=recipe.cumulative)
    history = recipe.series_history
    if history is None:
        return reader
    # Predictions that are read back may be older than this threshold, so its last labels say nothing of them.
    known = KnownSeries(history) if layout.roles or layout.quantiles else None
    # Steps that calibration was told may follow a calendar of their own, which skips holidays.
    was_told = converted(recipe.columns, Forecasts).is_told_steps
    if isinstance(recipe, Calibration):
        steps = [entry.step or 1 for entry in recipe.thresholds]
        reader = replace(reader, step_range=(min(steps), max(steps)))
    return replace(reader, period=history.period, known=known, checks_steps=not was_told)


def _with_few_unused(column: pa.Array) -> pa.Array:
    """A batch of Parquet comes with the dictionary of its whole row group, of which it mostly uses one stretch."""
    if not pa.types.is_dictionary(column.type) or column.null_count or not len(column):
        return column
    codes = to_numpy(column.indices)
    first, last = int(codes.min()), int(codes.max())
    if last - first > len(codes):
        return decoded(column)
    return coded(codes - codes.dtype.type(first), column.dictionary.slice(first, last - first + 1))


def time_column(layout: Forecasts, name: str) -> TimeColumn:
    return TimeColumn.as_before(name, layout.time_format, layout.clock)


def _whole_numbers(chunk: Chunk, name: str, numbers: Array, reason: str) -> Array:
    fits = (numbers == np.rint(numbers)) & (np.abs(numbers) < EXACT_WHOLE)
    chunk.fault(~fits, name, reason)
    return np.where(fits, numbers, 1).astype(np.int64)


def _note_too_large(chunk: Chunk, name: str, numbers: Array) -> None:
    # A NaN fails this comparison too.
    if len(numbers) and not -LARGEST_FORECAST < numbers.min() <= numbers.max() < LARGEST_FORECAST:
        chunk.fault(
            np.abs(numbers) > LARGEST_FORECAST,
            name,
            f"is beyond {LARGEST_FORECAST:g}, the limit for forecasts. Rescale it",
        )
