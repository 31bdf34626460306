"""All that the labels have shown, by time, and how the threshold file keeps it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.core.codes import Codes, Tallier, narrow
from conformal_cli.core.limits import LimitTables
from conformal_cli.core.ranks import exact, numbered
from conformal_cli.errors import DataError
from conformal_cli.kinds.forecasts.past import Part, Past
from conformal_cli.kinds.forecasts.periods import Dates
from conformal_cli.kinds.forecasts.pools import BINS, WEIGHT_BITS, ZERO_BIN, Pool, PoolCounter, bins_of
from conformal_cli.kinds.forecasts.scales import SUMS, Scales, SeriesErrors, TypicalSizes, by_periods, scale_from_level
from conformal_cli.kinds.forecasts.scoring import HISTORIES, StepGrid, histories_of
from conformal_cli.kinds.intervals.scoring import IntervalScoring
from conformal_cli.schema.calibration import (
    ErrorTable,
    ForecastHistory,
    PackedScores,
    Period,
    ScaleRule,
    SeriesTable,
    TypicalTable,
    packed,
    unpacked,
)
from conformal_cli.schema.strict import must
from conformal_cli.values.arrays import to_arrow, to_numpy
from conformal_cli.values.keys import split_key

# Steps whose errors are about as large as the first step's count as the same, which keeps a steady scale steady.
_PROFILE_NOISE = 1.1


@dataclass(frozen=True)
class History:
    errors: SeriesErrors
    scales: Scales
    typical: TypicalSizes
    typical_levels: TypicalSizes
    pools: dict[str | None, Pool]

    @classmethod
    def of(
        cls,
        past: Past,
        grid: StepGrid,
        names: Sequence[str | None],
        rule: ScaleRule,
        summed_until: int,
        earlier: "History | None" = None,
    ) -> "History":
        """`past` has labelled rows alone. Scores up to `summed_until` are counted as of that time."""
        typical, typical_levels = _typical_sizes(past, lambda part: part.errors), _typical_sizes(past, Part.levels)
        if earlier is not None:
            typical, typical_levels = earlier.typical.joined(typical), earlier.typical_levels.joined(typical_levels)
        error_profile = np.maximum(_profile(past, typical) / _PROFILE_NOISE, 1)
        errors = _errors(past, error_profile**rule.profile_power, _profile(past, typical_levels))
        if earlier is not None:
            errors = earlier.errors.joined(errors)
        scales = Scales(errors, rule, summed_until, past.threads)
        pools = _pools(past, grid, names, scales, typical, summed_until)
        if earlier is not None:
            pools = {name: earlier.pools[name].joined(pools[name]) for name in names}
        return cls(errors, scales, typical, typical_levels, pools)

    def limits(
        self, scoring: IntervalScoring, cells: Array, times: Array, alphas: Sequence[float]
    ) -> tuple[Array, LimitTables]:
        """How many scores each cell had at each time, and its limits. The sides share alpha equally."""
        tables: LimitTables = {alpha: {} for alpha in alphas}
        for side in scoring.sides:
            for name, same_scores in groupby(alphas, partial(scoring.score_name, side=side)):
                levels = list(same_scores)
                sizes, lines = self.pools[name].limits(
                    cells, times, [exact(alpha) / len(scoring.sides) for alpha in levels]
                )
                for alpha, line in zip(levels, lines, strict=True):
                    tables[alpha][side] = line
        return sizes, tables


def _typical_sizes(past: Past, sizes: Callable[[Part], Array]) -> TypicalSizes:
    roots = past.sums_by_date(lambda part: np.sqrt(np.sqrt(sizes(part))))
    rows_above_zero = past.sums_by_date(lambda part: sizes(part) > 0)
    labelled = past.rows_of_dates > 0
    return TypicalSizes.of(*(own[labelled] for own in (past.dates.times, past.dates.steps, roots, rows_above_zero)))


def _profile(past: Past, sizes: TypicalSizes) -> Array:
    labelled = past.rows_of_dates > 0
    profile = np.ones(len(labelled))
    profile[labelled] = sizes.profile(Dates(*(column[labelled] for column in past.dates.columns)))
    return profile


def _errors(past: Past, error_profile: Array, level_profile: Array) -> SeriesErrors:
    """Each step is brought to the size of the first, as a series' first periods have short steps alone."""
    time_of_date, times = numbered(past.dates.times)
    first_keys = np.arange(len(past.names)) * len(times)
    error_factors, level_factors = 1 / error_profile, 1 / level_profile

    def amounts(part: Part) -> tuple[Array, list[Array]]:
        errors, levels = part.of_dates(error_factors), part.of_dates(level_factors)
        errors *= part.errors
        levels *= part.levels()
        return part.summed(first_keys, time_of_date), [np.square(errors, out=errors), levels]

    tallier = Tallier(len(past.names) * len(times), past.rows, lines=2)
    for keys, own in past.each(amounts):
        tallier.add(keys, own)
    tally = tallier.tally()
    squares, levels = tally.sums
    return SeriesErrors.of(times, tally.keys, squares, levels, tally.counts)


def _pools(
    past: Past, grid: StepGrid, names: Sequence[str | None], scales: Scales, typical: TypicalSizes, summed_until: int
) -> dict[str | None, Pool]:
    """Each forecast is scored by the scale that its series had at its own origin."""
    dates = past.dates
    moment_of_date = scales.moments(dates.origins).astype(np.int32)
    # As of the label's time, since at the very first origin there has been no error yet.
    typical_of_date = typical.at(dates.times)
    time_of_date, times = numbered(np.maximum(dates.times, summed_until))

    keys_of_time = BINS << WEIGHT_BITS
    keys_of_cell = len(times) * keys_of_time
    keys_of_block = len(HISTORIES) * keys_of_cell
    key_of_date = grid.blocks_of(None, dates.steps) * keys_of_block + time_of_date * keys_of_time

    youth_factors, doublings = by_periods(scales.rule)

    def keys(part: Part) -> list[Array]:
        entries = scales.entries_of_rows(part.series_codes.each(), part.series_of_code, part.of_dates(moment_of_date))
        row_scales = entries.spread(scales.values)
        first_keys = part.of_dates(key_of_date)
        periods = Codes(scales.periods.take(entries.held), entries.rows, entries.runs)
        first_keys += periods.spread(doublings)
        if (groups := grid.groups.first_cells(part.groups)) is not None:
            first_keys += grid.blocks_of(groups, np.zeros(1, int)) * keys_of_block
        short = np.flatnonzero(~(row_scales > 0))
        first_keys[short] += histories_of(row_scales[short]).astype(np.int64) * keys_of_cell
        row_scales[short] = scale_from_level(part.levels(short), part.of_dates(typical_of_date)[short])
        factors = periods.spread(youth_factors)
        return [first_keys + (bins_of(_scores(part.gaps[name], row_scales, factors)) << WEIGHT_BITS) for name in names]

    counters = {name: PoolCounter(times, grid.count) for name in names}
    for of_part in past.each(keys):
        for name, own_keys in zip(names, of_part, strict=True):
            counters[name].add(own_keys)
    return {name: counter.pool() for name, counter in counters.items()}


def _scores(gaps: Array, scales: Array, youth_factors: Array) -> Array:
    """The factor of a young scale lowers no score to below 1.

    It falls as a series ages, so an error that is always the same would outgrow all its earlier scores, and miss.
    """
    with np.errstate(over="ignore"):
        scores = gaps / scales
        return np.maximum(scores, np.minimum(scores * youth_factors, 1), out=scores)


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
    typical, typical_levels = (sizes.summed_until(summed_until) for sizes in (history.typical, history.typical_levels))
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

    def table(sizes: TypicalSizes) -> TypicalTable:
        steps, roots, rows = (line.tolist() for line in (sizes.steps, sizes.roots, sizes.rows))
        return TypicalTable(time=places(sizes.times), step=steps, roots=roots, rows=rows)

    return ForecastHistory(
        rule=history.scales.rule,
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
        typical=table(typical),
        typical_levels=table(typical_levels),
        pools=[_packed_pool(pool.among(times), name, grid) for name, pool in history.pools.items()],
    )


def _packed_pool(pool: Pool, name: str | None, grid: StepGrid) -> PackedScores:
    lines = np.diff(pool.keys, prepend=0), pool.counts, pool.weights
    keys, counts, weights = (packed(line.astype(np.uint64)) for line in lines)
    return PackedScores(
        scores=name, groups=grid.groups.groups, last_step=grid.last_step, keys=keys, counts=counts, weights=weights
    )


def stored_errors(file: ForecastHistory) -> SeriesErrors:
    times = np.array(file.times)
    # Release 0.2 kept no levels, and its rule needs none.
    sums = [np.array(getattr(file.errors, name) or np.zeros(len(file.errors.rows))) for name in SUMS]
    return SeriesErrors(times, np.array(file.errors.series) * len(times) + file.errors.time, sums)


def stored_sizes(file: ForecastHistory, table: TypicalTable) -> TypicalSizes:
    steps = np.array(table.step or [1] * len(table.time))
    return TypicalSizes.of(np.array(file.times)[table.time], steps, np.array(table.roots), np.array(table.rows))


def loaded_history(file: ForecastHistory, grid: StepGrid, names: Sequence[str | None]) -> History:
    errors = stored_errors(file)
    typical, typical_levels = (stored_sizes(file, own or file.typical) for own in (file.typical, file.typical_levels))
    pools = {name: _pool_in_grid(file, name, grid) if file.pools else _listed_pool(file, name, grid) for name in names}
    return History(errors, Scales(errors, file.rule), typical, typical_levels, pools)


def _unpacked_pool(file: ForecastHistory, stored: PackedScores) -> Pool:
    """Raise ValueError if it is damaged."""
    damage = "the history's scores are damaged"
    try:
        gaps, counts, weights = (unpacked(text, np.uint64) for text in (stored.keys, stored.counts, stored.weights))
    except DataError:
        raise ValueError(damage) from None
    must(0 < len(gaps) == len(counts) == len(weights) and gaps.all() and counts.all() and weights.all(), damage)
    cells = len(stored.groups) * (stored.last_step + 1) * len(HISTORIES)
    must(gaps.sum(dtype=np.float64) < cells * len(file.times) * BINS, damage)
    return Pool(np.array(file.times), np.cumsum(gaps, dtype=np.int64), narrow(counts), narrow(weights))


def _pool_in_grid(file: ForecastHistory, name: str | None, grid: StepGrid) -> Pool:
    """`grid` may have more groups and steps than the file."""
    stored = next(pool for pool in file.pools if pool.scores == name)
    pool = _unpacked_pool(file, stored)
    keys_of_block = len(HISTORIES) * len(file.times) * BINS
    blocks, keys = np.divmod(pool.keys, keys_of_block)
    groups, steps = np.divmod(blocks, stored.last_step + 1)
    places = {key: place for place, key in enumerate(grid.groups.groups)}
    # A group that the grid lacks has no scores.
    groups = np.array([places.get(key, 0) for key in stored.groups]).take(groups)
    return Pool.of(pool.times, grid.blocks_of(groups, steps) * keys_of_block + keys, pool.counts, pool.weights)


def _listed_pool(file: ForecastHistory, name: str | None, grid: StepGrid) -> Pool:
    lists = [counts for counts in file.scores if counts.scores == name]
    keys = [(grid.index(own) * len(file.times) + own.time) * BINS + ZERO_BIN + np.array(own.bins) for own in lists]
    counts = np.concatenate([own.counts for own in lists])
    return Pool.of(np.array(file.times), np.concatenate(keys), counts, counts)


def check_history(file: ForecastHistory) -> None:
    """Raise ValueError if its tables do not fit each other."""
    sizes = [table for table in (file.typical, file.typical_levels) if table is not None]
    for table in (file.series, file.errors, *sizes):
        lengths = {len(column) for column in msgspec.structs.astuple(table)}
        # Release 0.2 has no packed pools, and lacks some of the lists.
        lengths -= set() if file.pools else {0}
        must(len(lengths) == 1 and 0 not in lengths, "the lists of a table in the history differ in length")
    must(bool(file.pools) != bool(file.scores), "the history must hold its scores once")
    must(all(0 < len(counts.bins) == len(counts.counts) for counts in file.scores), "bins and counts do not pair up")
    places = [file.series.last_time, file.series.last_origin, file.errors.time, *(table.time for table in sizes)]
    places += [[file.summed_until, *(counts.time for counts in file.scores)]]
    must(all(own and max(own) < len(file.times) for own in places), "the history names a time that it does not list")
    must(max(file.errors.series) < len(file.series.names), "the history names a series that it does not list")
    must(len(set(file.series.names)) == len(file.series.names), "a series is listed twice")
    entries = np.array(file.errors.series) * len(file.times) + file.errors.time
    must(all((np.diff(own) > 0).all() for own in (entries, file.times)), "the history is out of order")
    must(all(chain(file.errors.recent_rows, file.errors.rows, file.errors.latest_rows)), "an entry has no rows")


def cell_name(group: Mapping[str, str | None] | None, step: int | None, history: str | None, scores: str | None) -> str:
    return str((sorted((group or {}).items()), step, history, scores))


def scored_cells(file: ForecastHistory, by: Sequence[str]) -> Iterator[str]:
    """The `cell_name` of each cell that has scores."""
    for own in file.scores:
        yield cell_name(own.group, own.step, own.history, own.scores)
    for pool in file.pools:
        groups = [dict(zip(by, split_key(key, len(by)), strict=True)) if by else None for key in pool.groups]
        for cell in _unpacked_pool(file, pool).cells().tolist():
            block, history = divmod(cell, len(HISTORIES))
            group, step = divmod(block, pool.last_step + 1)
            yield cell_name(groups[group], step, HISTORIES[history], pool.scores)
