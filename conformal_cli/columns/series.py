"""Finding the columns that place a forecast: its series, time, origin and step."""

import re
from collections.abc import Collection
from dataclasses import replace

from conformal_cli import names as known
from conformal_cli.columns.finder import NO_KEY, Finder, Wanted, joined_list
from conformal_cli.columns.times import ISO_TIME
from conformal_cli.errors import pasted
from conformal_cli.options import ColumnOptions, flag_name, require

# Flags that only forecasts take. One of the first three makes the rows forecasts.
FORECAST_FLAGS = ("series", "origin", "step", "origin_at")


def asks_for_forecasts(flags: ColumnOptions) -> bool:
    return any(getattr(flags, name) is not None for name in FORECAST_FLAGS)


def refuse_forecast_flags(flags: ColumnOptions) -> None:
    for name in FORECAST_FLAGS:
        require(getattr(flags, name) is None, f"{flag_name(name)} needs a threshold that was made with --series")


def series_columns(finder: Finder) -> tuple[str, ...]:
    """Empty for a file of one series."""
    given = finder.flags.series
    if given == NO_KEY and finder.lookup(NO_KEY) is None:
        return ()
    if given is not None:
        return tuple(finder.matching(given, "--series"))
    if finder.remembered.time is not None:
        return tuple(finder.column(name, "--series") for name in finder.remembered.series)
    return tuple(finder.named(known.SERIES))


def time_of_value(finder: Finder) -> str:
    if (column := finder.role("time", known.TIMES)) is not None:
        return column
    if sum(bool(re.match(ISO_TIME, name)) for name in finder.names) > 1:
        raise finder.error(
            "it has a column for each time or origin. Give each forecast a row of its own, as pandas' melt does, and "
            "name the columns ds and cutoff"
        )
    time = finder.wanted("time", "the time at which each value falls")
    raise finder.missing(time | wanted_origin(finder) | finder.wanted_label())


def wanted_origin(finder: Finder) -> Wanted:
    """Empty if something says how far ahead each forecast was made, or if a threshold can count that."""
    if finder.remembered.time or finder.flags.step or finder.role("origin", known.ORIGINS):
        return {}
    return {"how far ahead each forecast was made": ["--origin COL", "--step COL"]}


def with_forecast_flags(finder: Finder) -> ColumnOptions:
    """The flags, with what --since and --truth need to know of forecasts."""
    flags = finder.flags
    time = time_of_value(finder)
    flags = replace(flags, time=time, time_format=flags.time_format or finder.remembered.time_format)
    if flags.truth is None:
        return flags
    require(
        flags.until is not None or (flags.missing_label or finder.remembered.missing_label) is None,
        "--missing-label would also label the times that are still to come. Say where the actual values end with "
        "--until WHEN",
    )
    if not flags.id and finder.remembered.truth_id:
        return flags
    key = [*series_columns(finder), time]
    named = [name for name, _ in finder.key_pairs()]
    if flags.id and not set(key) & set(named):
        # Another key, or none.
        return flags
    return replace(flags, id=(*(joined_list([name]) for name in key if name not in named), *flags.id))


def refuse_unasked_forecasts(finder: Finder, by: Collection[str]) -> None:
    """Rows that are named as forecasts depend on each other, so the promise for exchangeable rows is not theirs."""
    series = finder.named(known.SERIES)
    places = {*series, *finder.named(known.ORIGINS)} - set(by)
    if places and finder.named(known.TIMES) and finder.flags.example is None:
        raise finder.error(
            "its columns are those of forecasts. For intervals by series and step, calibrate with "
            f"--series {pasted(series[0]) if series else NO_KEY}"
        )
