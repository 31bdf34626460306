"""Whether the flags or the names of the columns say that the rows are forecasts."""

from collections.abc import Collection

from conformal_cli import names as known
from conformal_cli.columns.finder import NO_KEY, Finder
from conformal_cli.errors import pasted
from conformal_cli.options import ColumnOptions, flag_name, require

# Flags that only forecasts take. One of the first three makes the rows forecasts.
FORECAST_FLAGS = ("series", "origin", "step", "origin_at")


def asks_for_forecasts(flags: ColumnOptions) -> bool:
    return any(getattr(flags, name) is not None for name in FORECAST_FLAGS)


def refuse_forecast_flags(flags: ColumnOptions) -> None:
    for name in FORECAST_FLAGS:
        require(getattr(flags, name) is None, f"{flag_name(name)} needs a threshold that was made with --series")


def refuse_unasked_forecasts(finder: Finder, by: Collection[str]) -> None:
    """Rows that are named as forecasts depend on each other, so the promise for exchangeable rows is not theirs."""
    series = finder.named(known.SERIES)
    places = {*series, *finder.named(known.ORIGINS)} - set(by)
    if places and finder.named(known.TIMES) and finder.flags.example is None:
        raise finder.error(
            "its columns are those of forecasts. For intervals by series and step, calibrate with "
            f"--series {pasted(series[0]) if series else NO_KEY}"
        )
