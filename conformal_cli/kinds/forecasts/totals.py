"""Running totals: each row's forecast and actual value, summed from step 1 within its series and origin."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.codes import Codes
from conformal_cli.core.ranks import numbered
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.forecasts.periods import Dates, days_open, period_of_forecasts, steps_between
from conformal_cli.schema.calibration import Period


class Summands(NamedTuple):
    """One chunk's rows. `values` has a line for each thing to sum."""

    file: int
    rows_in_file: Array
    series_codes: Codes
    series_keys: Array
    date_codes: Codes
    dates: Dates
    values: Array


@dataclass(frozen=True)
class RunningTotals:
    """For every row of one input, by its place there, so a forecast's rows may stand in any order and any files."""

    file_starts: Array
    sums: Array
    # False where the row of an earlier step is missing.
    complete: Array

    @classmethod
    def of(cls, chunks: Sequence[Summands], period: Period | None, calendar: bool) -> "RunningTotals":
        places, dates = Dates.merged([chunk.dates for chunk in chunks])
        date_of_row = np.concatenate([chunk.date_codes.spread(own) for chunk, own in zip(chunks, places, strict=True)])
        keys = np.unique(np.concatenate([chunk.series_keys for chunk in chunks]))
        series = np.concatenate([one.series_codes.spread(np.searchsorted(keys, one.series_keys)) for one in chunks])
        order, positions = _in_forecasts(series, date_of_row, dates)

        file_sizes = np.zeros(chunks[-1].file + 1, np.int64)
        for chunk in chunks:
            file_sizes[chunk.file] = chunk.rows_in_file[-1] + 1
        file_starts = np.append(0, np.cumsum(file_sizes))
        rows = np.concatenate([file_starts[chunk.file] + chunk.rows_in_file for chunk in chunks])[order]
        sums = np.zeros((len(chunks[0].values), file_starts[-1]))
        for line, own in enumerate(sums):
            own[rows] = _accumulated(np.concatenate([chunk.values[line] for chunk in chunks])[order], positions)
        complete = np.zeros(file_starts[-1], bool)
        for steps in _readings_of_steps(dates, period, calendar):
            complete[rows] |= steps[date_of_row[order]] == positions + 1
        return cls(file_starts, sums, complete)

    def of_chunk(self, chunk: Chunk) -> tuple[Array, Array]:
        rows = self.file_starts.take(chunk.part, mode="clip") + rows_in_file(chunk)
        return self.sums.take(rows, axis=1), self.complete.take(rows)


def rows_in_file(chunk: Chunk) -> Array:
    return chunk.start_in_file + chunk.positions


def _in_forecasts(series: Array, date_of_row: Array, dates: Dates) -> tuple[Array, Array]:
    """The order that puts each forecast's rows together, by time, and then how many of its rows come before each."""
    time_of_date, times = numbered(dates.times)
    time_of_row = time_of_date[date_of_row]
    if dates.origins.any() or not dates.steps.any():
        origins = numbered(dates.origins)[0][date_of_row]
    else:
        # With steps alone, a forecast starts so many of its series' times earlier.
        origins = numbered(numbered(series * len(times) + time_of_row)[0] - dates.steps[date_of_row])[0]
    forecasts = numbered(series * (origins.max() + 1) + origins)[0]
    keys = forecasts * len(times) + time_of_row
    order = np.argsort(keys, kind="stable")
    # A forecast that was issued again has totals of its own.
    issues = _places_in_runs(keys[order])
    forecasts = forecasts[order] * (issues.max() + 1) + issues
    by_issue = np.argsort(forecasts, kind="stable")
    return order[by_issue], _places_in_runs(forecasts[by_issue])


def _places_in_runs(keys: Array) -> Array:
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    return np.arange(len(keys)) - np.repeat(starts, np.diff(starts, append=len(keys)))


def _accumulated(values: Array, positions: Array) -> Array:
    """Each round doubles how far back a sum reaches. One long cumsum would lose small series among large ones."""
    for reach in (2**power for power in range(int(positions.max()).bit_length())):
        values[reach:] += np.where(positions[reach:] >= reach, values[:-reach], 0)
    return values


def _readings_of_steps(dates: Dates, period: Period | None, calendar: bool) -> list[Array]:
    """How many rows the total at each date must have. Holidays have none."""
    period = period or (period_of_forecasts(dates.origins, dates.times, calendar) if not dates.steps.any() else None)
    if period is None:
        return [dates.steps]
    steps = dates.steps if dates.steps.any() else steps_between(period, dates.origins, dates.times)
    if period.unit != "weekday" or not dates.origins.any():
        return [steps]
    return [steps, days_open(steps, dates.origins, dates.times, np.unique(dates.times))]
