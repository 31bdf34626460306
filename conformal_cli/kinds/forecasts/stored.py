"""A `History` to and from the threshold file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.core.ranks import numbered, runs_by_value
from conformal_cli.kinds.forecasts.grid import StepGrid
from conformal_cli.kinds.forecasts.history import History
from conformal_cli.kinds.forecasts.past import Part, Past
from conformal_cli.kinds.forecasts.pools import ZERO_BIN, Pool
from conformal_cli.kinds.forecasts.scales import SUMS, Scales, SeriesErrors
from conformal_cli.kinds.forecasts.typical import TypicalErrors
from conformal_cli.schema.calibration import ErrorTable, ForecastHistory, Period, ScoreCounts, SeriesTable, TypicalTable
from conformal_cli.schema.strict import must
from conformal_cli.values.arrays import to_arrow, to_numpy


@dataclass(frozen=True)
class Counted:
    """Which rows a history was made of: for each series, those up to its last origin."""

    names: pa.Array
    last_origins: Array
    rows: int

    @classmethod
    def of(cls, past: Past) -> "Counted":
        return cls(past.names, _last_origins(past), past.rows)


def _last_origins(past: Past) -> Array:
    place_of_date, origins = numbered(past.dates.origins)
    place_of_date = place_of_date.astype(np.int32)

    def peaks(part: Part) -> tuple[Array, Array]:
        """The series and origin of each row, unless the next row has that series and an origin no earlier."""
        codes = part.series_codes.each()
        places = part.of_dates(place_of_date)
        is_peak = np.ones(len(codes), bool)
        is_peak[:-1] = (codes[1:] != codes[:-1]) | (places[1:] < places[:-1])
        rows = np.flatnonzero(is_peak)
        return part.series_of_code.take(codes.take(rows)), places.take(rows)

    last = np.zeros(len(past.names), np.int32)
    for series, places in past.each(peaks):
        np.maximum.at(last, series, places)
    return origins[last]


def stored_history(
    history: History, counted: Counted, grid: StepGrid, period: Period, summed_until: int
) -> ForecastHistory:
    """The series are put in order, so that the rows' order does not show."""
    errors = history.scales.summed.joined(history.errors.after(summed_until))
    error_series, error_times = errors.series_and_times()
    typical = history.typical.summed_until(summed_until)
    names, last_origins = counted.names, counted.last_origins
    last_times = np.zeros(len(names), np.int64)
    last_entries = history.errors.starts[1:][np.diff(history.errors.starts) > 0] - 1
    labelled, times_of_last = history.errors.series_and_times(last_entries)
    last_times[labelled] = times_of_last
    in_order = labelled[to_numpy(pc.sort_indices(pc.take(names, to_arrow(labelled))))]
    new_places = np.zeros(len(names), np.int64)
    new_places[in_order] = np.arange(len(in_order))
    entries = np.argsort(new_places[error_series], kind="stable")
    times = np.unique(np.concatenate([[summed_until], typical.times, last_origins[labelled], last_times[labelled]]))

    def places(some_times: Array) -> list[int]:
        return np.searchsorted(times, some_times).tolist()

    return ForecastHistory(
        period=period,
        rows=counted.rows,
        times=times.tolist(),
        summed_until=int(np.searchsorted(times, summed_until)),
        series=SeriesTable(
            names=pc.take(names, to_arrow(in_order)).to_pylist(),
            last_time=places(last_times[in_order]),
            last_origin=places(last_origins[in_order]),
        ),
        errors=ErrorTable(
            series=new_places[error_series[entries]].tolist(),
            time=places(error_times[entries]),
            **{name: line[entries].tolist() for name, line in zip(SUMS, errors.sums, strict=True)},
        ),
        typical=TypicalTable(time=places(typical.times), roots=typical.roots.tolist(), rows=typical.rows.tolist()),
        scores=[counts for name, pool in history.pools.items() for counts in _score_counts(pool, name, grid, times)],
    )


def _score_counts(pool: Pool, name: str | None, grid: StepGrid, times: Array) -> Iterator[ScoreCounts]:
    places = np.searchsorted(times, pool.times)
    for key, entries in runs_by_value(pool.cells * len(times) + places):
        cell, place = divmod(key, len(times))
        bins = pool.bins[entries] - ZERO_BIN
        yield ScoreCounts(
            **grid.naming(cell), scores=name, time=place, bins=bins.tolist(), counts=pool.counts[entries].tolist()
        )


def stored_errors(file: ForecastHistory) -> tuple[SeriesErrors, TypicalErrors]:
    times = np.array(file.times)
    sums = [np.array(getattr(file.errors, name)) for name in SUMS]
    errors = SeriesErrors(times, np.array(file.errors.series) * len(times) + file.errors.time, sums)
    return errors, TypicalErrors(times[file.typical.time], np.array(file.typical.roots), np.array(file.typical.rows))


def loaded_history(file: ForecastHistory, grid: StepGrid, names: Sequence[str | None]) -> History:
    pools = {}
    for name in names:
        lists = [counts for counts in file.scores if counts.scores == name]
        lists.sort(key=lambda counts: (grid.index(counts), counts.time))
        lengths = [len(counts.bins) for counts in lists]
        pools[name] = Pool(
            cells=np.repeat([grid.index(counts) for counts in lists], lengths),
            times=np.repeat([file.times[counts.time] for counts in lists], lengths),
            bins=np.concatenate([counts.bins for counts in lists]) + ZERO_BIN,
            counts=np.concatenate([counts.counts for counts in lists]),
        )
    errors, typical = stored_errors(file)
    return History(errors, Scales(errors), typical, pools)


def check_history(file: ForecastHistory) -> None:
    """Raise ValueError if its tables do not fit each other."""
    for table in (file.series, file.errors, file.typical):
        lengths = {len(column) for column in msgspec.structs.astuple(table)}
        must(len(lengths) == 1 and 0 not in lengths, "the lists of a table in the history differ in length")
    must(all(0 < len(counts.bins) == len(counts.counts) for counts in file.scores), "bins and counts do not pair up")
    places = [file.series.last_time, file.series.last_origin, file.errors.time, file.typical.time]
    places += [[file.summed_until], [counts.time for counts in file.scores]]
    must(all(own and max(own) < len(file.times) for own in places), "the history names a time that it does not list")
    must(max(file.errors.series) < len(file.series.names), "the history names a series that it does not list")
    must(len(set(file.series.names)) == len(file.series.names), "a series is listed twice")
    entries = np.array(file.errors.series) * len(file.times) + file.errors.time
    must(
        all((np.diff(own) > 0).all() for own in (entries, file.times, file.typical.time)), "the history is out of order"
    )
    must(all(chain(file.errors.recent_rows, file.errors.rows)), "an entry has no rows")
