"""Forecasts in SQL: each row's step is counted from its times, and its series' scale is looked up."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from conformal_cli import limits
from conformal_cli.columns.finder import NO_KEY
from conformal_cli.columns.selection import flagged_time
from conformal_cli.columns.times import ORDINAL, PER_SECOND
from conformal_cli.core import Array
from conformal_cli.core.rows import summary
from conformal_cli.kinds.forecasts.periods import DAY, DAYS_SINCE_MONDAY, HOUR
from conformal_cli.kinds.forecasts.predicting import ForecastPredictor
from conformal_cli.kinds.forecasts.reader import LARGEST_FORECAST, Forecasts, last_label_times, time_column
from conformal_cli.kinds.forecasts.scales import scale_from_level
from conformal_cli.kinds.forecasts.scoring import HISTORIES, KNOWN, NEW, histories_of
from conformal_cli.kinds.level_columns import INTERVAL_LOWER, INTERVAL_REJECTED, INTERVAL_UPPER
from conformal_cli.layout import SIGMA, converted
from conformal_cli.options import require
from conformal_cli.queries.form import Added, Sql, Translation, finite_number
from conformal_cli.queries.intervals import BandTerms, checked_numbers
from conformal_cli.queries.query import Lookup, Query, lookup_by_keys
from conformal_cli.queries.terms import Term, all_of, case, clipped
from conformal_cli.schema.calibration import ForecastHistory, Period
from conformal_cli.values.keys import split_key
from conformal_cli.values.text import EXACT_WHOLE

COUNTED_UNITS = ("tick", "day", "weekday", "month")


def can_read_times(layout: Forecasts) -> bool:
    return layout.time_format in (None, ORDINAL, *PER_SECOND)


def time_term(query: Query, layout: Forecasts, name: str, column: str) -> Term:
    kind = time_column(layout, column)
    if kind.spelling == ORDINAL:
        time = query.step(name, query.number(column))
        query.require(time.equals(time.floor()))
    elif kind.unit is not None:
        time = query.step(name, (query.number(column) * (1e6 / PER_SECOND[kind.unit]) + 0.5).floor())
    else:
        engine = query.engine
        template = engine.zoned_microseconds if kind.zoned else engine.local_microseconds
        time = query.step(name, query.column(column).within(template).cast("double"))
    query.require(abs(time) < float(EXACT_WHOLE))
    return time


def steps_term(query: Query, period: Period, origin: Term, time: Term) -> Term:
    lead = query.step("lead", time - origin)
    if period.unit == "tick":
        units = lead
    elif period.unit == "month":
        units = _months(query, _days(query, period, origin), _days(query, period, time))
    else:
        if period.whole_days:
            lead = query.step("lead", case(((lead % DAY).equals(float(HOUR)), lead - float(HOUR)), otherwise=lead))
        units = query.step("days", -(-lead // DAY))
        if period.unit == "weekday":
            day = _days(query, period, time)
            units = _weekdays(query, day - 1) + 1 - _weekdays(query, day - units)
    if period.count > 1:
        units = -(-units // period.count)
    return clipped(query.step("periods", units), 1.0, None)


def _days(query: Query, period: Period, time: Term) -> Term:
    return query.step("day", (time + float(period.shift)) // DAY)


def _weekdays(query: Query, day: Term) -> Term:
    since_monday = query.step("since_monday", day + DAYS_SINCE_MONDAY)
    return since_monday // 7 * 5 + clipped(since_monday % 7, None, 4.0)


def _months(query: Query, origin: Term, time: Term) -> Term:
    def parts(day: Term) -> list[Term]:
        date = query.step("date", day.within(query.engine.date))
        return [date.within(part).cast("double") for part in query.engine.date_parts]

    first_year, first_month, first_day = parts(origin)
    year, month, day = parts(time)
    _, _, next_day = parts(origin + 1)
    # A month's last day stands for the later ones that it lacks.
    later_in_month = case(((day > first_day) & (next_day > 1), 1), otherwise=0)
    return (year - first_year) * 12 + (month - first_month) + later_in_month


_NAME_THE_STEPS = "Name the steps with --step COL"


def _added(translation: Translation) -> Added:
    return Added(dict(_ForecastTerms(translation).columns()), rejected=INTERVAL_REJECTED)


class _ForecastTerms:
    def __init__(self, translation: Translation) -> None:
        self._translation = translation
        self.query, self.threshold = translation.query, translation.threshold
        self.layout = converted(translation.layout, Forecasts)
        self.flags = translation.flags
        self.fitted: ForecastPredictor = translation.fitted
        self.numbers = checked_numbers(translation)

    def columns(self) -> Iterator[tuple[str, Term]]:
        """As in `predict`, forecasts that have no origin or step get the history's."""
        self._require_rows()
        if self.layout.origin is not None and self._origin_column is None and self._implied_origins is not None:
            yield self.layout.origin, self._written_origin(self._implied_origins)
        if self.layout.step is not None and self._step_column is None:
            yield self.layout.step, self._step.cast("bigint")
        band = BandTerms(self._translation, self.numbers | {SIGMA.name: self._scale()})
        for alpha, suffix in self._translation.levels:
            yield from zip((INTERVAL_LOWER + suffix, INTERVAL_UPPER + suffix), self._ends(band, alpha), strict=True)

    def _require_rows(self) -> None:
        query = self.query
        query.require(*(abs(number) <= LARGEST_FORECAST for number in self.numbers.values()))
        query.require(*(~query.text(name).equals("") for name in self.layout.series))
        if not can_read_times(self.layout):
            require(
                self._told_step is not None and self.flags.origin_at is None,
                f"SQL cannot read times in the format {self.layout.time_format}. {_NAME_THE_STEPS}, or calibrate on "
                "dates",
            )
            query.require(~query.text(self._time_column).equals(""))
            return
        time = self._time
        if self._origin is not None:
            query.require(time > self._origin)

    # Series

    @property
    def _history(self) -> ForecastHistory:
        assert self.threshold.series_history is not None
        return self.threshold.series_history

    def _of_series(self, name: str, values: Array) -> Term:
        """The last of the values is for a new series."""
        return self._series.of(name, values) if self.layout.series else self.query.constant(values[0])

    @cached_property
    def _series(self) -> Lookup:
        columns = self.layout.series
        keys = [[value or "" for value in split_key(name, len(columns))] for name in self._history.series.names]
        return lookup_by_keys(self.query, "series", columns, keys)

    # Origins and steps

    @property
    def _time_column(self) -> str:
        assert self.layout.time is not None
        return self.layout.time

    @cached_property
    def _time(self) -> Term:
        return time_term(self.query, self.layout, "time", self._time_column)

    @property
    def _origin_column(self) -> str | None:
        given = self.flags.origin
        if self.flags.origin_at is not None:
            require(given in (None, NO_KEY), "--origin-at is for a table with no origins. Leave out --origin")
            return None
        return None if given == NO_KEY else given or self.layout.origin

    @property
    def _step_column(self) -> str | None:
        given = self.flags.step
        if given is None:
            return self.layout.step
        return None if given == NO_KEY or given.isdecimal() else given

    @cached_property
    def _implied_origins(self) -> Array | None:
        """For each series, where the table has no origins."""
        last_labels = last_label_times(self._history)
        if (when := self.flags.origin_at) is not None:
            origin = flagged_time("--origin-at", when, time_column(self.layout, self._time_column))
            return np.full(len(last_labels), origin)
        return last_labels if self._told_step is None else None

    @cached_property
    def _origin(self) -> Term | None:
        if self._origin_column is not None:
            return time_term(self.query, self.layout, "origin", self._origin_column)
        origins = self._implied_origins
        return None if origins is None else self._of_series("origin", origins.astype(np.float64))

    def _written_origin(self, origins: Array) -> Term:
        column = time_column(self.layout, self._time_column)
        written = np.array(column.written(origins, pa.string()).to_pylist())
        origin = self._of_series("origin_shown", written)
        if written.dtype.kind != "U":
            return origin
        return origin.within(self.query.engine.zoned_time if column.zoned else self.query.engine.local_time)

    @cached_property
    def _told_step(self) -> Term | None:
        if self._step_column is not None:
            step = finite_number(self.query, "step", self._step_column)
            self.query.require(step.equals(step.floor()), step >= 1, step <= limits.CELLS)
            return step
        given = self.flags.step
        if given is None or given == NO_KEY:
            return None
        require(1 <= int(given) <= limits.CELLS, f"--step counts from 1; got {given}")
        return self.query.constant(int(given))

    @cached_property
    def _step(self) -> Term:
        if self._told_step is not None:
            return self._told_step
        period = self._history.period
        require(
            self._history.period_gives_steps,
            f"calibration was told its steps, and they cannot be counted from the times. {_NAME_THE_STEPS}",
        )
        require(period.unit in COUNTED_UNITS, f"SQL cannot count a {period.unit} exactly. {_NAME_THE_STEPS}")
        assert self._origin is not None
        return self.query.step("step", steps_term(self.query, period, self._origin, self._time))

    # Cells

    @cached_property
    def _judged_as(self) -> Array:
        """For each cell, the one whose limit it takes. One more entry stands for unseen groups and later steps."""
        cells = np.arange(self.fitted.grid.count)
        judged = np.where(self.fitted.by_block.counts_as_new, cells - cells % len(HISTORIES) + NEW, cells)
        # Step 0 has no scores.
        return np.append(judged, NEW)

    @cached_property
    def _cells(self) -> Lookup:
        grid = self.fitted.grid
        scales, _ = self.fitted.latest
        histories = histories_of(scales)
        keys = [self._step, self._of_series("history", histories)]
        if self.layout.by:
            keys.append(self._translation.of_group("group", self._translation.first_cells))
        places = {}
        for group in range(len(self.fitted.cells.groups)):
            for step in range(1, grid.last_step + 1):
                first = int(grid.blocks_of(np.array(group), np.array(step))) * len(HISTORIES)
                for history in np.unique(histories).tolist():
                    places[(step, history, group)[: len(keys)]] = first + history
        return Lookup(self.query, "cell", keys, places)

    def _scale(self) -> Term:
        scales, typical = self.fitted.latest
        numbers: Any = self.numbers
        centre: Any = summary(numbers, 0)
        level: Any = self.query.step("level", abs(centre)).rounded_to_float32()
        from_level: Any = scale_from_level(level, typical[0])
        own = self._of_series("own_scale", np.nan_to_num(scales.astype(np.float64)))
        has_own = self._cells.of("has_own_scale", self._judged_as % len(HISTORIES) == KNOWN)
        return case((has_own, own), otherwise=from_level)

    def _ends(self, band: BandTerms, alpha: float) -> tuple[Term, Term]:
        """An interval beyond --min or --max shrinks to that end."""
        tables = {side: table[self._judged_as] for side, table in self.fitted.by_block.tables[alpha].items()}
        limits = {side: self._cells.of("limit", table) for side, table in tables.items()}
        lower, upper, holds_any = band.ends(tables, limits)
        if holds_any is None:
            return lower, upper
        filled = all_of([*holds_any, lower <= upper])
        least, most = self.threshold.min, self.threshold.max
        return case((filled, clipped(lower, least, most))), case((filled, clipped(upper, least, most)))


SQL = Sql(
    _added,
    methods=("absolute", "signed", "cqr"),
    column_keys=("pred", "lower", "upper", "series", "time", "origin", "step", "fixed_step", "time_format", "clock"),
    keys=("side", "min", "max", "series_history"),
    params=("symmetric",),
)
