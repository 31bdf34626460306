"""A forecast that is there twice would count twice."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.codes import KeyIndex
from conformal_cli.core.ranks import numbered
from conformal_cli.errors import DataError, listed
from conformal_cli.kinds.forecasts.dates import Dates
from conformal_cli.kinds.forecasts.past import Past
from conformal_cli.kinds.forecasts.placed import Placed
from conformal_cli.kinds.forecasts.reader import ForecastRows, time_column
from conformal_cli.kinds.forecasts.spec import Forecasts
from conformal_cli.threads import in_order
from conformal_cli.values.keys import split_key


def refuse_repeated_forecasts(past: Past, layout: Forecasts, name: str) -> None:
    repeated_series, repeated_dates = _repeats(past.parts, past.dates, past.threads)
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
    def of(cls, rows: ForecastRows) -> "SeenForecasts":
        placed = Placed(rows.series_codes.narrowed(), rows.series.keys, rows.date_codes.narrowed(), np.empty(0, int))
        return cls(placed, replace(rows.dates, steps=np.zeros_like(rows.dates.steps)))


def count_repeated_forecasts(chunks: Sequence[SeenForecasts], threads: int) -> int:
    if not chunks:
        return 0
    places, dates = Dates.merged([chunk.dates for chunk in chunks])
    parts = [replace(chunk.placed, date_of_code=own) for chunk, own in zip(chunks, places, strict=True)]
    return len(_repeats(parts, dates, threads)[0])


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
