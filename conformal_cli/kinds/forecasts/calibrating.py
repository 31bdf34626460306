"""`calibrate` for forecasts, where a row's score depends on the rows before it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from conformal_cli.columns.selection import model_column
from conformal_cli.core import Array
from conformal_cli.core.ranks import exact, numbered, rows_needed
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError, abridged, counted
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.cells import describe
from conformal_cli.kinds.forecasts.history import Counted, History, stored_history
from conformal_cli.kinds.forecasts.past import Past, refuse_repeated_forecasts
from conformal_cli.kinds.forecasts.periods import (
    days_open,
    off_the_period,
    origins_of_steps,
    period_between,
    period_in_words,
    period_of_forecasts,
    steps_between,
    within_horizon,
)
from conformal_cli.kinds.forecasts.reader import ForecastReader, ForecastRows, Forecasts, time_column
from conformal_cli.kinds.forecasts.scales import RULE
from conformal_cli.kinds.forecasts.scoring import ForecastScoring, StepGrid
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
    Period,
    Recipe,
)
from conformal_cli.values.arrays import texts

# The last labels stay apart in the file, so that a backtest can start before them, unless they are more than this.
_MOST_ROWS_APART = 250_000


def calibrate_forecasts(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    source, recipe = plan.finder.source, _with_bins(plan, run)
    scoring, layout = ForecastScoring(recipe, method_of(recipe)), converted(recipe.columns, Forecasts)
    everything, samples = _read_history(plan, scoring, options.alpha, run)
    if not everything.rows:
        raise _no_labels(source.name)
    everything, period, period_gives_steps = _with_steps_and_origins(everything, layout)
    refuse_repeated_forecasts(everything, layout, source.name)
    all_rows_of_date = everything.rows_of_dates
    past = everything.labelled()
    if not past.rows:
        raise _no_totals(source.name) if recipe.cumulative else _no_labels(source.name)

    rows_of_date = past.rows_of_dates
    used = rows_of_date > 0
    last_time = int(past.dates.times[used].max())
    # Only labels that are overdue are worth a warning: a history ends in forecasts that await theirs.
    run.tally["unlabelled"] = int((all_rows_of_date - rows_of_date)[past.dates.times <= last_time].sum())
    summed_until = last_time - int((past.dates.times - past.dates.origins)[used].max())
    if rows_of_date[past.dates.times > summed_until].sum() > _MOST_ROWS_APART:
        summed_until = last_time

    grid = StepGrid(recipe, past.group_keys(), int(past.dates.steps[used].max()))
    history = History.of(past, grid, list(past.parts[0].gaps), RULE, summed_until)
    counted = Counted.of(past)
    # The rows take most of the memory, and are done with.
    del past
    entries = _entries(scoring.intervals, history, grid, last_time, options.alpha)
    _check_enough_rows(entries, len(scoring.sides), source.name, _about_the_period(period, layout), run)
    bounds = [_entries(own, history, grid, last_time, alphas) for own, alphas in scoring.intervals.quantile_tasks()]

    # A backtest gives no quantiles, so their scores need not be kept.
    history = replace(history, pools={name: history.pools[name] for name in scoring.score_names(options.alpha)})
    stored = stored_history(history, counted, grid, period, summed_until).changed(period_gives_steps=period_gives_steps)
    if (latest_origin := int(everything.dates.origins.max())) >= last_time:
        stored = stored.changed(latest_origin=latest_origin)
    if layout.origin_at is not None:
        # Later forecasts have origins of their own, which predict writes.
        recipe = recipe.changed(columns=replace(recipe.columns, origin=layout.origin or "cutoff", origin_at=None))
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
    reader = reader.for_input(plan.finder.source, run)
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


def _no_totals(name: str) -> DataError:
    return DataError(f"{name} has no total to calibrate on. Each needs a row and a label for every step from 1")


def _no_labels(name: str) -> DataError:
    return DataError(f"{name} has no forecast with a label to calibrate on. Wait for the actual values")


def _with_steps_and_origins(past: Past, layout: Forecasts) -> tuple[Past, Period, bool]:
    """Also the period, and whether it can count the steps of a file that has none."""
    dates, calendar = past.dates, layout.clock != "numbers"
    if layout.origin is None and layout.origin_at is None:
        period = period_between(*_times_of_one_series(past), calendar, whole_days=calendar)
        dates = replace(dates, origins=origins_of_steps(period, dates.times, dates.steps, np.unique(dates.times)))
        # With a single step, the times may be several periods apart.
        return replace(past, dates=dates), period, bool(np.isin([1, 2], dates.steps).all())
    period = period_of_forecasts(dates.origins, dates.times, calendar)
    period = period.changed(on_grid=not off_the_period(period, dates.origins, dates.times).any())
    steps = steps_between(period, dates.origins, dates.times)
    if not layout.is_told_steps:
        if period.unit == "weekday":
            days = days_open(steps, dates.origins, dates.times, np.union1d(dates.origins, dates.times))
            steps = within_horizon(steps, days, int(days.max()))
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
    cells = next(iter(history.pools.values())).cells()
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
    what = "totals from step 1 to each step" if threshold.cumulative else "forecasts at each step"
    claim = f"{SUBJECTS[threshold.side]} for about {promised_levels(threshold)} of {what}"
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
