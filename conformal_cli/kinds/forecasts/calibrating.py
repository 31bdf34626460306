"""Calibrating forecasts: the history's scores in order of time, and what the threshold keeps of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.columns.selection import model_column
from conformal_cli.core import Array
from conformal_cli.core.codes import Tallier
from conformal_cli.core.limits import LimitTables
from conformal_cli.core.ranks import exact, numbered, rows_needed, runs_by_value
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError, abridged, counted
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.cells import describe
from conformal_cli.kinds.forecasts.past import Part, Past, refuse_repeated_forecasts
from conformal_cli.kinds.forecasts.periods import (
    off_the_period,
    origins_of_steps,
    period_between,
    period_in_words,
    period_of_forecasts,
    steps_between,
)
from conformal_cli.kinds.forecasts.reader import ForecastReader, ForecastRows, Forecasts, time_column
from conformal_cli.kinds.forecasts.scoring import (
    BINS,
    HISTORIES,
    SUMS,
    ZERO_BIN,
    ForecastScoring,
    Pool,
    Scales,
    SeriesErrors,
    StepGrid,
    TypicalErrors,
    bins_of,
    histories_of,
    scale_from_level,
)
from conformal_cli.kinds.intervals.scoring import SUBJECTS, IntervalScoring
from conformal_cli.kinds.kind import Plan
from conformal_cli.kinds.promise import (
    population,
    promised_levels,
)
from conformal_cli.kinds.steps.checking import check_calibration, sample_of
from conformal_cli.kinds.steps.fitting import as_threshold
from conformal_cli.kinds.steps.provenance import count_models, provenance
from conformal_cli.kinds.steps.tuning import MOST_TUNING_ROWS, calibration_reader, draw_sample, learned_bins
from conformal_cli.kinds.table import method_of
from conformal_cli.layout import converted
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import (
    Calibration,
    Cell,
    Entry,
    ErrorTable,
    ForecastHistory,
    Period,
    Recipe,
    ScoreCounts,
    SeriesTable,
    TypicalTable,
)
from conformal_cli.schema.strict import must
from conformal_cli.values.arrays import texts, to_arrow, to_numpy


@dataclass(frozen=True)
class History:
    errors: SeriesErrors
    scales: Scales
    typical: TypicalErrors
    pools: dict[str | None, Pool]

    @classmethod
    def of(
        cls,
        past: Past,
        grid: StepGrid,
        names: Sequence[str | None],
        summed_until: int,
        earlier: "History | None" = None,
    ) -> "History":
        """`past` has labelled rows alone. Scores up to `summed_until` are counted as of that time."""
        errors, typical = _errors(past), _typical_errors(past)
        if earlier is not None:
            errors = earlier.errors.joined(errors)
            typical = earlier.typical.joined(typical)
        scales = Scales(errors, summed_until, past.threads)
        pools = _pools(past, grid, names, scales, typical, summed_until)
        if earlier is not None:
            pools = {name: earlier.pools[name].joined(pools[name]) for name in names}
        return cls(errors, scales, typical, pools)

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


def _errors(past: Past) -> SeriesErrors:
    time_of_date, times = numbered(past.dates.times)
    first_keys = np.arange(len(past.names)) * len(times)

    def squares(part: Part) -> tuple[Array, Array]:
        return part.summed(first_keys, time_of_date), np.square(part.errors, dtype=np.float64)

    tallier = Tallier(len(past.names) * len(times), past.rows)
    for keys, amounts in past.each(squares):
        tallier.add(keys, amounts)
    tally = tallier.tally()
    return SeriesErrors.of(times, tally.keys, tally.sums, tally.counts)


def _typical_errors(past: Past) -> TypicalErrors:
    roots = past.sums_by_date(lambda part: np.sqrt(np.sqrt(part.errors)))
    rows_with_errors = past.sums_by_date(lambda part: part.errors > 0)
    labelled = past.rows_of_dates > 0
    return TypicalErrors.of(past.dates.times[labelled], roots[labelled], rows_with_errors[labelled])


def _pools(
    past: Past, grid: StepGrid, names: Sequence[str | None], scales: Scales, typical: TypicalErrors, summed_until: int
) -> dict[str | None, Pool]:
    """Each forecast is scored by the scale that its series had at its own origin."""
    dates = past.dates
    moment_of_date = scales.moments(dates.origins).astype(np.int32)
    # As of the label's time, since at the very first origin there has been no error yet.
    typical_of_date = typical.at(dates.times)
    time_of_date, times = numbered(np.maximum(dates.times, summed_until))

    keys_of_cell = len(times) * BINS
    keys_of_block = len(HISTORIES) * keys_of_cell
    key_of_date = grid.blocks_of(None, dates.steps) * keys_of_block + time_of_date * BINS

    def keys(part: Part) -> list[Array]:
        row_scales = scales.of_rows(part.series_codes.each(), part.series_of_code, part.of_dates(moment_of_date))
        first_keys = part.of_dates(key_of_date)
        if (groups := grid.groups.first_cells(part.groups)) is not None:
            first_keys += grid.blocks_of(groups, np.zeros(1, int)) * keys_of_block
        short = np.flatnonzero(~(row_scales > 0))
        first_keys[short] += histories_of(row_scales[short]).astype(np.int64) * keys_of_cell
        row_scales[short] = scale_from_level(part.levels(short), part.of_dates(typical_of_date)[short])
        with np.errstate(over="ignore"):
            return [first_keys + bins_of(part.gaps[name] / row_scales) for name in names]

    talliers = {name: Tallier(grid.count * len(times) * BINS, past.rows) for name in names}
    for of_part in past.each(keys):
        for name, own_keys in zip(names, of_part, strict=True):
            talliers[name].add(own_keys)

    pools = {}
    for name in names:
        tally = talliers[name].tally()
        cells, places = np.divmod(tally.keys // BINS, max(len(times), 1))
        pools[name] = Pool(cells, times[places], tally.keys % BINS, tally.counts)
    return pools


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


# The last labels stay apart in the file, so that a backtest can start before them, unless they are more than this.
_MOST_ROWS_APART = 250_000


def calibrate_forecasts(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    source, recipe = plan.finder.source, _with_bins(plan, run)
    scoring, layout = (
        ForecastScoring(recipe, method_of(recipe)),
        converted(converted(recipe.columns, Forecasts), Forecasts),
    )
    everything, samples = _read_history(plan, scoring, options.alpha, run)
    if not everything.rows:
        raise _no_labels(source.name)
    everything, period, period_gives_steps = _with_steps_and_origins(everything, layout)
    refuse_repeated_forecasts(everything, layout, source.name)
    all_rows_of_date = everything.rows_of_dates
    past = everything.labelled()
    if not past.rows:
        raise _no_labels(source.name)

    rows_of_date = past.rows_of_dates
    used = rows_of_date > 0
    last_time = int(past.dates.times[used].max())
    # Only labels that are overdue are worth a warning: a history ends in forecasts that await theirs.
    run.tally["unlabelled"] = int((all_rows_of_date - rows_of_date)[past.dates.times <= last_time].sum())
    summed_until = last_time - int((past.dates.times - past.dates.origins)[used].max())
    if rows_of_date[past.dates.times > summed_until].sum() > _MOST_ROWS_APART:
        summed_until = last_time

    grid = StepGrid(recipe, past.group_keys(), int(past.dates.steps[used].max()))
    history = History.of(past, grid, list(past.parts[0].gaps), summed_until)
    counted = Counted.of(past)
    # The rows take most of the memory, and are done with.
    del past
    entries = _entries(scoring.intervals, history, grid, last_time, options.alpha)
    _check_enough_rows(entries, len(scoring.sides), source.name, _about_the_period(period, layout), run)
    bounds = [_entries(own, history, grid, last_time, alphas) for own, alphas in scoring.intervals.quantile_tasks()]

    # A backtest gives no quantiles, so their scores need not be kept.
    history = replace(history, pools={name: history.pools[name] for name in scoring.score_names(options.alpha)})
    stored = stored_history(history, counted, grid, period, summed_until).changed(period_gives_steps=period_gives_steps)
    check_calibration(source.name, recipe, samples, run)
    origin = provenance(plan.finder, layout, run.tally).changed(first_rows=None, digests={})
    return as_threshold(recipe, entries).changed(
        quantile_bounds=list(chain(*bounds)), series_history=stored, provenance=origin
    )


def _with_bins(plan: Plan, run: Run) -> Recipe:
    """Edges follow the column alone, so no row need be set aside for them."""
    recipe = plan.recipe
    if not plan.bins:
        return recipe
    reader = calibration_reader(plan, keyed=True)
    reader = replace(reader, layout=reader.layout.with_key(()), labels="optional")
    sample = draw_sample(plan.finder.source, reader, recipe.seed, 1.0, MOST_TUNING_ROWS, run.preliminary())
    return learned_bins(recipe, plan.bins, sample.rows)


def _read_history(plan: Plan, scoring: ForecastScoring, alphas: Sequence[float], run: Run) -> tuple[Past, list[Rows]]:
    """Also a sample of each chunk for the checks. The models are counted on the way."""
    reader = replace(calibration_reader(plan), labels="optional")
    assert isinstance(reader, ForecastReader)
    model = model_column(plan.finder)
    samples: dict[int, Rows] = {}

    def extract(chunk: Chunk) -> ForecastRows:
        rows = chunk.checked(reader.extract)
        samples[chunk.start] = sample_of(rows, chunk)
        if model is not None:
            count_models(chunk, model, rows.labelled)
        return rows

    past = Past.read(plan.finder.source, reader.request(model), extract, scoring, alphas, run, texts([]))
    return past, [samples[start] for start in sorted(samples)]


def _no_labels(name: str) -> DataError:
    return DataError(f"{name} has no forecast with a label to calibrate on. Wait for the actual values")


def _with_steps_and_origins(past: Past, layout: Forecasts) -> tuple[Past, Period, bool]:
    """Also the period, and whether it can count the steps of a file that has none."""
    dates, calendar = past.dates, layout.clock != "numbers"
    if layout.origin is None:
        period = period_between(*_times_of_one_series(past), calendar, whole_days=calendar)
        dates = replace(dates, origins=origins_of_steps(period, dates.times, dates.steps, np.unique(dates.times)))
        # With a single step, the times may be several periods apart.
        return replace(past, dates=dates), period, bool(np.isin([1, 2], dates.steps).all())
    period = period_of_forecasts(dates.origins, dates.times, calendar)
    period = period.changed(on_grid=not off_the_period(period, dates.origins, dates.times).any())
    steps = steps_between(period, dates.origins, dates.times)
    if not layout.is_told_steps:
        return replace(past, dates=replace(dates, steps=steps)), period, True
    return past, period, bool((steps == dates.steps).all())


def _times_of_one_series(past: Past) -> tuple[Array, Array]:
    """Every distinct pair of a series' first time and a later one. Series may differ in their day of the week."""
    places, times = numbered(past.dates.times)
    first = np.full(len(past.names), len(times))
    for part in past.parts:
        np.minimum.at(first, part.series, places.take(part.dates))
    pairs = past.each(lambda part: numbered(first.take(part.series) * len(times) + places.take(part.dates))[1])
    earlier, later = np.divmod(np.unique(np.concatenate(list(pairs))), len(times))
    return times[earlier[earlier < later]], times[later[earlier < later]]


def _entries(
    scoring: IntervalScoring, history: History, grid: StepGrid, time: int, alphas: Sequence[float]
) -> list[Entry]:
    """For the cells that have scores."""
    cells = np.unique(next(iter(history.pools.values())).cells)
    sizes, tables = history.limits(scoring, cells, np.full(len(cells), time), sorted(alphas, reverse=True))
    return [
        Entry(alpha=alpha, side=side, n=size, rank=None, threshold=limit, **grid.naming(cell))
        for alpha in tables
        for side, table in tables[alpha].items()
        for cell, size, limit in zip(cells.tolist(), sizes.tolist(), table.tolist(), strict=True)
    ]


def _about_the_period(period: Period, layout: Forecasts) -> str:
    if layout.is_told_steps:
        return ""
    words = period_in_words(period, calendar=layout.clock != "numbers")
    return f". A step is {words}, the longest period that fits every time; if that is too short, correct the stray time"


def _check_enough_rows(entries: list[Entry], sides: int, name: str, about_period: str, run: Run) -> None:
    """A step is unbounded only if neither its known series nor its new ones have enough."""
    alpha = min(entry.alpha for entry in entries)
    most: dict[str, int] = {}
    for entry in entries:
        step = describe(Cell(group=entry.group, step=entry.step))
        most[step] = max(most.get(step, 0), entry.n if entry.history != "flat" else 0)
    needed = rows_needed(exact(alpha) / sides)
    need = f"{needed:,} past forecasts are needed for each step at alpha {alpha:g}"
    too_small = [f"{step} ({rows:,})" for step, rows in most.items() if rows < needed]
    if len(too_small) == len(most):
        raise DataError(
            f"{name}: {need}, but no step has more than {max(most.values()):,} that are alike. Add origins or series, "
            "or raise --alpha"
        )
    if too_small:
        run.warn(f"{need}; with too few, intervals are unbounded for {abridged(too_small)}{about_period}")


EACH_SERIES = "series or night"


def forecasts_guarantee(threshold: Calibration, adapting: bool) -> str:
    claim = f"{SUBJECTS[threshold.side]} for about {promised_levels(threshold)} of forecasts at each step"
    return (
        f"{claim}, {population(threshold, EACH_SERIES)}. "
        "This assumes that errors, divided by their series' recent scale, go on as they did in the history, and "
        "that the model had not seen the values that it forecast. Forecasts are not exchangeable, so this is no "
        "finite-sample guarantee: a shock makes many series miss at once, and a whole path is covered less often "
        "than one step."
    )


def forecasts_summary(threshold: Calibration) -> list[str]:
    history, layout = threshold.series_history, converted(threshold.columns, Forecasts)
    assert history is not None
    steps = counted(max(entry.step or 0 for entry in threshold.thresholds), "step")
    period = period_in_words(history.period, calendar=layout.clock != "numbers")
    last = time_column(layout, "").show(history.times[-1])
    return [f"{len(history.series.names):,} series, {steps} of {period}, with labels up to {last}."]
