"""When forecasts were made and when they fall: their dates, the period between them, and their steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.core.codes import Codes
from conformal_cli.core.ranks import numbered
from conformal_cli.errors import counted
from conformal_cli.schema.calibration import Period
from conformal_cli.values.arrays import to_arrow, to_numpy
from conformal_cli.values.text import decoded

HOUR = 3_600_000_000
DAY = 24 * HOUR
# From the last weekday of January to that of February.
_SHORTEST_MONTH = 26
_MONTHS: tuple[Literal["month", "business month"], ...] = ("month", "business month")
# Day 0, 1 January 1970, was a Thursday.
DAYS_SINCE_MONDAY = 3
# In one forecast, besides one for every ten weekdays.
_MOST_HOLIDAYS = 3


def period_of_forecasts(origins: Array, times: Array, calendar: bool) -> Period:
    """From every distinct pair of an origin and a time. The spacing within one forecast decides, if there is any."""
    order = np.lexsort((times, origins))
    origins, times = origins[order], times[order]
    whole_days = calendar and _are_whole_days(times - origins)
    same_forecast = (origins[1:] == origins[:-1]) & (times[1:] > times[:-1])
    if same_forecast.any():
        return period_between(times[:-1][same_forecast], times[1:][same_forecast], calendar, whole_days)

    distinct = np.unique(times)
    with_leads = period_between(np.append(origins, distinct[:-1]), np.append(times, distinct[1:]), calendar, whole_days)
    if len(distinct) == 1 or np.ptp(steps_between(with_leads, origins, times)) == 0:
        return with_leads
    # The origins are moments of their own, such as when a job ran.
    return period_between(distinct[:-1], distinct[1:], calendar, whole_days)


def period_between(earlier: Array, later: Array, calendar: bool, whole_days: bool) -> Period:
    """The longest period that fits a whole number of times between each pair."""
    gaps = later - earlier
    if not len(gaps):
        return Period(unit="day" if calendar else "tick")
    if not calendar or not _are_whole_days(gaps):
        return Period(unit="tick", count=int(np.gcd.reduce(gaps)))

    shift = 0
    if whole_days:
        shift = (HOUR - int(later.min()) + DAY // 2) % DAY - DAY // 2
    period = Period(unit="day", whole_days=whole_days, shift=shift)
    days = (gaps + DAY // 2) // DAY
    first, second = _Dates.of(period, earlier), _Dates.of(period, later)
    for unit in _MONTHS:
        if days.min() >= _SHORTEST_MONTH and first.same_place_in_month(second, unit).all():
            return period.changed(unit=unit, count=int(np.gcd.reduce(second.months - first.months)))

    count = int(np.gcd.reduce(days))
    on_weekdays = set(((np.append(first.days, second.days) + DAYS_SINCE_MONDAY) % 7).tolist()) == set(range(5))
    skips_weekends = (_weekdays(second.days) - _weekdays(first.days) < days).any()
    if count == 1 and on_weekdays and skips_weekends:
        return period.changed(unit="weekday")
    return period.changed(count=count)


def _are_whole_days(gaps: Array) -> bool:
    """Across a change of the clocks, a day has 23 or 25 hours."""
    rest = gaps % DAY
    fits = (rest == 0) | (rest == HOUR) | (rest == DAY - HOUR)
    return bool(fits.all() and (rest == 0).any() and gaps.min() >= DAY - HOUR)


def steps_between(period: Period, origins: Array, times: Array) -> Array:
    """From 1. A part of a period counts as a whole one, so an origin may be any moment."""
    leads = times - origins
    if period.unit == "tick":
        units = leads
    elif period.unit in _MONTHS:
        origin, time = _Dates.of(period, origins), _Dates.of(period, times)
        later_in_month = (time.day > origin.day) & ~origin.same_place_in_month(time, period.unit)
        units = time.months - origin.months + later_in_month
    else:
        if period.whole_days:
            leads = leads - HOUR * (leads % DAY == HOUR)
        units = -(-leads // DAY)
        if period.unit == "weekday":
            days = (times + period.shift) // DAY
            # A time that does fall on a weekend counts as Monday's, which is the safer.
            units = _weekdays(days - 1) + 1 - _weekdays(days - units)
    return np.maximum(-(-units // period.count), 1)


def days_open(weekdays: Array, origins: Array, times: Array, open_days: Array) -> Array:
    """Steps that count only `open_days`, where holidays can explain how many fewer those are than the `weekdays`."""
    days = np.searchsorted(open_days, times, side="right") - np.searchsorted(open_days, origins, side="right")
    return np.where(weekdays - days <= _MOST_HOLIDAYS + weekdays // 10, np.clip(days, 1, weekdays), weekdays)


def within_horizon(weekdays: Array, days: Array, last_step: int) -> Array:
    """A holiday counts as a step, since the world moves on, but takes no row past the last step."""
    return np.where(days <= last_step, np.minimum(weekdays, last_step), weekdays)


def origins_before(period: Period, times: Array, steps: Array) -> Array:
    """The inverse of `steps_between`."""
    units = steps * period.count
    if period.unit == "tick":
        return times - units
    if period.unit == "day":
        return times - units * DAY
    time = _Dates.of(period, times)
    if period.unit == "weekday":
        days = np.busday_offset(time.days.astype("M8[D]"), -units, roll="backward").view(np.int64)
    else:
        first, last = _first_days(time.months - units), _first_days(time.months - units + 1) - 1
        if period.unit == "month":
            days = np.where(time.ends_month, last, np.minimum(first + time.day, last))
        else:
            days = np.where(time.day < _SHORTEST_MONTH // 2, _rolled(first, "forward"), _rolled(last, "backward"))
    return times - (time.days - days) * DAY


def origins_of_steps(period: Period, times: Array, steps: Array, known_times: Array) -> Array:
    """A step may count only the times that occur, and skip a holiday. The earlier reading keeps later labels out."""
    origins = origins_before(period, times, steps)
    places = np.searchsorted(known_times, times) - steps
    return np.where(places >= 0, np.minimum(origins, known_times.take(places, mode="clip")), origins)


def off_the_period(period: Period, origins: Array, times: Array) -> Array:
    """Where a time is no whole number of periods after its origin."""
    if period.unit in _MONTHS:
        return ~_Dates.of(period, origins).same_place_in_month(_Dates.of(period, times), period.unit)
    whole = origins_before(period, times, steps_between(period, origins, times))
    weekend = period.unit == "weekday" and ~np.is_busday(((times + period.shift) // DAY).astype("M8[D]"))
    return (np.abs(whole - origins) > (0 if period.unit == "tick" else HOUR)) | weekend


def period_in_words(period: Period, calendar: bool) -> str:
    if not calendar:
        return str(period.count)
    larger_units = {
        "tick": (("hour", HOUR), ("minute", HOUR // 60), ("second", 10**6), ("microsecond", 1)),
        "day": (("week", 7), ("day", 1)),
        "weekday": (("weekday", 1),),
        "month": (("year", 12), ("quarter", 3), ("month", 1)),
        "business month": (("business month", 1),),
    }
    name, size = next((name, size) for name, size in larger_units[period.unit] if period.count % size == 0)
    return counted(period.count // size, name)


def _weekdays(days: Array) -> Array:
    """Counts Monday to Friday. A weekend has its Friday's number."""
    weeks, day_of_week = np.divmod(days + DAYS_SINCE_MONDAY, 7)
    return weeks * 5 + np.minimum(day_of_week, 4)


def _rolled(days: Array, towards: Literal["forward", "backward"]) -> Array:
    """To a weekday."""
    return np.busday_offset(days.astype("M8[D]"), 0, roll=towards).view(np.int64)


def _first_days(months: Array) -> Array:
    return months.astype("M8[M]").astype("M8[D]").view(np.int64)


@dataclass(frozen=True)
class _Dates:
    """`days` and `months` count from 1970, and `day` from the start of the month."""

    days: Array
    months: Array
    day: Array
    ends_month: Array

    @classmethod
    def of(cls, period: Period, times: Array) -> "_Dates":
        days = (times + period.shift) // DAY
        # The calendar is slow, so it is asked once for each day rather than for each row.
        codes, distinct = numbered(days)
        months = distinct.astype("M8[D]").astype("M8[M]").view(np.int64)
        day = distinct - _first_days(months)
        ends_month = distinct + 1 == _first_days(months + 1)
        return cls(days, months.take(codes), day.take(codes), ends_month.take(codes))

    def same_place_in_month(self, other: "_Dates", unit: str) -> Array:
        if unit == "business month":
            return np.logical_or.reduce(self._business_ends() & other._business_ends())
        # A month's last day stands for the later ones that it lacks.
        cut_short = (self.ends_month & (other.day > self.day)) | (other.ends_month & (self.day > other.day))
        return (self.day == other.day) | cut_short

    def _business_ends(self) -> Array:
        """Whether each is its month's first weekday, and whether its last."""
        first, last = _first_days(self.months), _first_days(self.months + 1) - 1
        return self.days == np.stack([_rolled(first, "forward"), _rolled(last, "backward")])


# A shorter cycle is taken several times over, as NumPy is slow on many short stretches.
_SHORTEST_CYCLE = 2**9
_LONGEST_CYCLE = 2**15


@dataclass(frozen=True)
class Dates:
    """Origins or steps are 0 while they are not known."""

    origins: Array
    times: Array
    steps: Array

    @property
    def columns(self) -> tuple[Array, Array, Array]:
        return self.origins, self.times, self.steps

    @classmethod
    def merged(cls, parts: Sequence["Dates"]) -> tuple[list[Array], "Dates"]:
        """For each part, its dates' places among the distinct ones. Those are in order of origin, then time."""
        columns = [np.concatenate(own) for own in zip(*(part.columns for part in parts), strict=True)]
        codes, some_row = distinct_rows([to_arrow(column) for column in columns])
        order = np.lexsort([column[some_row] for column in reversed(columns)])
        ends = np.cumsum([len(part.times) for part in parts])
        places = codes.spread(np.argsort(order))
        return np.split(places, ends[:-1]), cls(*(column[some_row[order]] for column in columns))


def distinct_rows(columns: Sequence[pa.Array]) -> tuple[Codes, Array]:
    """A code for each row's combination of values, and a row that has each code."""
    rows = len(columns[0])
    columns = [decoded(column) for column in columns]
    cycle = _cycle_length(columns)
    codes, some_row = _hashed_rows([column.slice(0, cycle) for column in columns])
    return Codes(codes, rows), some_row


def _cycle_length(columns: Sequence[pa.Array]) -> int:
    """Where all series have the same dates, those come round again and again. Otherwise the cycle is all the rows."""
    rows = len(columns[0])
    if rows < 2 * _SHORTEST_CYCLE:
        return rows
    later = [column.slice(_SHORTEST_CYCLE, _LONGEST_CYCLE) for column in columns]
    like_first = [to_numpy(pc.equal(values, column[0])) for values, column in zip(later, columns, strict=True)]
    cycle = _SHORTEST_CYCLE + int(np.argmax(np.logical_and.reduce(like_first)))
    comes_round = all(column.slice(cycle).equals(column.slice(0, rows - cycle)) for column in columns)
    return cycle if comes_round else rows


def _hashed_rows(columns: Sequence[pa.Array]) -> tuple[Array, Array]:
    codes = np.zeros(len(columns[0]), np.intp)
    count = 1
    for column in columns:
        encoded = pc.dictionary_encode(column, null_encoding="encode")
        codes *= len(encoded.dictionary)
        codes += to_numpy(encoded.indices)
        count *= len(encoded.dictionary)
        if count > len(codes):
            codes, distinct = numbered(codes)
            count = len(distinct)
    some_row = np.full(count, -1)
    some_row[codes] = np.arange(len(codes))
    occurs = some_row >= 0
    if occurs.all():
        return codes, some_row
    return (np.cumsum(occurs) - 1).take(codes), some_row[occurs]


def rows_out_of_step(series: Array, date_codes: Codes, dates: Dates) -> Array:
    """Where a row's step is no higher than that of an earlier time, of the same series and origin."""
    # Series may have calendars of their own. Mostly they share one, and the distinct dates settle it.
    if not _out_of_step(np.zeros(len(dates.times), int), dates).any():
        return np.zeros(len(series), bool)
    return _out_of_step(series, Dates(*map(date_codes.spread, dates.columns)))


def _out_of_step(series: Array, dates: Dates) -> Array:
    order = np.lexsort((dates.steps, dates.times, dates.origins, series))
    series, origins, times, steps = (column[order] for column in (series, *dates.columns))
    same_forecast = (series[1:] == series[:-1]) & (origins[1:] == origins[:-1])
    wrong = np.zeros(len(order), bool)
    wrong[order[1:]] = same_forecast & (times[1:] > times[:-1]) & (steps[1:] <= steps[:-1])
    return wrong
