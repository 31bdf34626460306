"""Times and steps in SQL, as `periods.py` counts them. Times are doubles, which hold microseconds until 2255."""

from conformal_cli.columns.times import ORDINAL, PER_SECOND
from conformal_cli.kinds.forecasts.periods import DAY, DAYS_SINCE_MONDAY, HOUR
from conformal_cli.kinds.forecasts.reader import time_column
from conformal_cli.kinds.forecasts.spec import Forecasts
from conformal_cli.queries.query import Query
from conformal_cli.queries.terms import Term, case, clipped
from conformal_cli.schema.calibration import Period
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
