"""A file may be told its steps in any calendar, but in each forecast they must rise with the time."""

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.codes import Codes
from conformal_cli.kinds.forecasts.dates import Dates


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
