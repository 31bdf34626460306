"""Intervals for new forecasts and for a backtest: each row gets its series' scale, and the limit of its step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformal_cli import checks
from conformal_cli.core import Array
from conformal_cli.core.codes import KeyIndex
from conformal_cli.core.conformal import fixed_levels
from conformal_cli.core.lazy import lazy
from conformal_cli.core.limits import LimitTables, limit_tables
from conformal_cli.core.ranks import numbered, places_among
from conformal_cli.core.ties import with_tie_slack
from conformal_cli.errors import DataError, counted, listed
from conformal_cli.io.scan import Run
from conformal_cli.kinds.cells import Cells
from conformal_cli.kinds.forecasts.history import History, loaded_history, stored_errors, stored_sizes
from conformal_cli.kinds.forecasts.past import Part, Past, refuse_repeated_forecasts
from conformal_cli.kinds.forecasts.periods import Dates, off_the_period, origins_of_steps, period_in_words
from conformal_cli.kinds.forecasts.reader import ForecastReader, ForecastRows, Forecasts, keys_of_series, time_column
from conformal_cli.kinds.forecasts.scales import BEFORE_ALL, Scales, scale_from_level
from conformal_cli.kinds.forecasts.scoring import HISTORIES, NEW, ForecastScoring, StepGrid, histories_of
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.kind import (
    count_faults,
    count_unbounded,
    ease_of_intervals,
    end_columns,
    quantile_columns,
    warn_of_faults,
    warn_of_unbounded,
)
from conformal_cli.kinds.intervals.scoring import CorrectedQuantiles
from conformal_cli.kinds.level_columns import CUMULATIVE_PRED, suffixes_for
from conformal_cli.kinds.predictor import Column, EmptyResults, FirstPass, Job, WholeInput
from conformal_cli.layout import SIGMA, converted
from conformal_cli.options import PredictOptions, require
from conformal_cli.schema.calibration import Calibration, ForecastHistory
from conformal_cli.values.arrays import texts, to_arrow, value_type
from conformal_cli.values.keys import split_key


@dataclass(frozen=True)
class Known:
    """What is known when some rows are forecast. `blocks` count in the limits of `by_block`."""

    scales: Array
    typical: Array
    blocks: Array


class BlockLimits:
    """Limits in blocks of a cell for each history."""

    def __init__(self, scoring: ForecastScoring, tables: LimitTables) -> None:
        # Where most values are 0 and forecasts a little above, an end short of the forecast would miss on any shift.
        least = 0 if scoring.method.centred else -np.inf
        self.tables = {
            alpha: {side: with_tie_slack(np.maximum(table, least)) for side, table in level.items()}
            for alpha, level in tables.items()
        }
        self._scoring, self._levels = scoring, fixed_levels(self.tables)
        strictest = np.maximum.reduce(list(tables[min(tables)].values()))
        finite = np.isfinite(strictest).reshape(-1, len(HISTORIES))
        # A series whose own cell has too few scores counts as new, if that gives it a finite interval.
        self.counts_as_new = (~finite & finite[:, [NEW]]).ravel()

    def predict(self, rows: ForecastRows, known: Known) -> list[Intervals]:
        return self._scoring.regions(self._scaled(rows, known), self._levels)

    def region(self, rows: ForecastRows, known: Known, alpha: float) -> Intervals:
        return self._scoring.regions(self._scaled(rows, known), {alpha: self._levels[alpha]})[0]

    def _scaled(self, rows: ForecastRows, known: Known) -> ForecastRows:
        histories = histories_of(known.scales)
        cells = known.blocks * len(HISTORIES)
        if self.counts_as_new.any():
            histories[self.counts_as_new.take(cells + histories)] = NEW
        cells += histories
        scales = known.scales.astype(np.float64)
        if len(short := np.flatnonzero(histories)):
            typical = np.broadcast_to(known.typical, rows.count)
            scales[short] = scale_from_level(self._scoring.levels(rows)[short], typical[short])
        numbers = rows.numbers | {SIGMA.name: scales}
        return replace(rows, numbers=numbers, first_cells=cells)


class ForecastPredictor:
    """Its `cells` are the groups alone."""

    def __init__(self, threshold: Calibration, scoring: ForecastScoring) -> None:
        self.threshold, self.alphas, self.scoring = threshold, threshold.alphas, scoring
        entries = threshold.thresholds
        self.grid = StepGrid(threshold, Cells.of(threshold).groups, max(entry.step or 0 for entry in entries))
        self.cells = self.grid.groups
        entry_limits = ((entry.alpha, entry.side, self.grid.index(entry), entry.threshold) for entry in entries)
        self.by_block = BlockLimits(scoring, limit_tables(entry_limits, self.grid.count, scoring.unseen_limit))

    @lazy
    def latest(self) -> tuple[Array, Array]:
        """Each series' scale, then that of an unknown one; and the typical error."""
        history = self.threshold.series_history
        assert history is not None
        typical = stored_sizes(history, history.typical)
        end = typical.times.max(keepdims=True)
        scales = Scales(stored_errors(history), history.rule)
        series = np.append(np.arange(len(history.series.names)), -1)
        return scales.at(series, scales.moments(end)), typical.at(end)

    def known(self, rows: ForecastRows) -> Known:
        scales, typical = self.latest
        of_series = scales.take(rows.series.places)
        blocks = rows.date_codes.spread(self.grid.blocks_of(None, rows.dates.steps))
        if rows.first_cells is not None:
            blocks += self.grid.blocks_of(rows.first_cells, np.zeros(1, int))
        return Known(rows.series_codes.spread(of_series), typical, blocks)

    def region(self, rows: ForecastRows, alpha: float) -> Intervals:
        return self.by_block.region(rows, self.known(rows), alpha)

    def predict(self, rows: ForecastRows) -> list[Intervals]:
        return self.by_block.predict(rows, self.known(rows))


def count_unlike_history(rows: ForecastRows, tally: Counter[str]) -> None:
    """Rows that were forecast before a label that the threshold has seen, and rows of series that it has not."""
    is_new = rows.series.places < 0
    last_times = np.where(is_new, BEFORE_ALL, rows.series.last_times)
    tally["hindsight"] += int(np.count_nonzero(rows.origins < rows.series_codes.spread(last_times)))
    new_rows = int(np.count_nonzero(rows.series_codes.spread(is_new))) if is_new.any() else 0
    if new_rows and rows.series.known is not None:
        respelt = rows.series.known.are_respelt(rows.series.names, rows.series.places)
        tally["of respelt series"] += int(np.count_nonzero(rows.series_codes.spread(respelt)))
    tally["of new series"] += new_rows
    tally["of known series"] += rows.count - new_rows


_LIMITS_FOUND_TOGETHER = 2**15


class Backtest:
    """Made for one input: it has limits only for the origins, groups and steps of `past`."""

    def __init__(self, fitted: ForecastPredictor, past: Past, has_origins: bool, name: str, run: Run) -> None:
        threshold, scoring = fitted.threshold, fitted.scoring
        self.threshold, self.alphas, self.scoring = threshold, fitted.alphas, scoring
        groups = list(dict.fromkeys([*fitted.cells.groups, *past.group_keys()]))
        self.grid = StepGrid(threshold, groups, max(fitted.grid.last_step, int(past.dates.steps.max())))
        self.cells = self.grid.groups

        assert threshold.series_history is not None
        self._period = threshold.series_history.period
        self._known_times = None if has_origins else np.union1d(threshold.series_history.times, past.dates.times)
        past = replace(past, dates=self.with_origins(past.dates))
        self._origins = np.unique(past.dates.origins)
        self._asked = self._origins_and_blocks(past)
        self._series = KeyIndex(keys_of_series(past.names))
        history = self._history(past.labelled(), name, run)
        self._scales = history.scales
        self._typical = history.typical
        self._tables = self._limits(history)

    def _limits(self, history: History) -> LimitTables:
        """For each origin and block that is asked for, a limit for each history. The top of a bin fits in float32."""
        shape = len(self._asked), len(HISTORIES)
        tables = {alpha: {side: np.empty(shape, np.float32) for side in self.scoring.sides} for alpha in self.alphas}
        for start in range(0, len(self._asked), _LIMITS_FOUND_TOGETHER):
            some = slice(start, start + _LIMITS_FOUND_TOGETHER)
            blocks, origins = np.divmod(self._asked[some], len(self._origins))
            cells = (blocks[:, None] * len(HISTORIES) + np.arange(len(HISTORIES))).ravel()
            times = np.repeat(self._origins[origins], len(HISTORIES))
            _, found = history.limits(self.scoring.intervals, cells, times, self.alphas)
            for alpha, level in found.items():
                for side, limits in level.items():
                    tables[alpha][side][some] = limits.reshape(-1, len(HISTORIES))
        return tables

    def with_origins(self, dates: Dates) -> Dates:
        if self._known_times is None:
            return dates
        return replace(dates, origins=origins_of_steps(self._period, dates.times, dates.steps, self._known_times))

    def _history(self, labelled: Past, name: str, run: Run) -> History:
        """The threshold's own comes first, unless the input holds it all, or starts before it can be wound back to."""
        stored, names = self.threshold.series_history, self.scoring.score_names(self.alphas)
        assert stored is not None
        uncounted = _uncounted(labelled, stored)
        counted_rows = labelled.rows - uncounted.rows
        earliest = stored.times[stored.summed_until]
        if counted_rows < stored.rows and labelled.dates.origins.min() >= earliest:
            earlier = loaded_history(stored, self.grid, names)
            return History.of(uncounted, self.grid, names, stored.rule, BEFORE_ALL, earlier)
        if counted_rows < stored.rows:
            shown = time_column(converted(self.threshold.columns, Forecasts), "").show(earliest)
            run.warn(
                f"{name} has forecasts made before {shown}, and the threshold's history cannot be wound back further, "
                "so only this input's labels were used. Give it the whole history, and choose rows in report --since"
            )
        return History.of(labelled, self.grid, names, stored.rule, BEFORE_ALL)

    def _keys(self, origins: Array, groups: Array | None, steps: Array) -> Array:
        return self.grid.blocks_of(groups, steps) * len(self._origins) + places_among(self._origins, origins)

    def _origins_and_blocks(self, past: Past) -> Array:
        def distinct(part: Part) -> Array:
            dates = part.date_of_code if part.groups is None else part.dates
            groups = self.cells.first_cells(part.groups)
            return numbered(self._keys(past.dates.origins[dates], groups, past.dates.steps[dates]))[1]

        return numbered(np.concatenate(list(past.each(distinct))))[1]

    def predict(self, rows: ForecastRows) -> list[Intervals]:
        dates = self.with_origins(rows.dates)
        moments = rows.date_codes.spread(self._scales.moments(dates.origins))
        entries = self._scales.entries_of_rows(rows.series_codes.each(), self._series.find(rows.series.keys), moments)
        if rows.first_cells is None:
            blocks, keys = numbered(self._keys(dates.origins, None, dates.steps))
            blocks = rows.date_codes.spread(blocks)
        else:
            blocks, keys = numbered(self._keys(rows.date_codes.spread(dates.origins), rows.first_cells, rows.steps))
        typical = rows.date_codes.spread(self._typical.at(dates.origins))
        known = Known(entries.spread(self._scales.values), typical, blocks)
        places = np.searchsorted(self._asked, keys)
        tables = {
            alpha: {side: table[places].ravel().astype(np.float64) for side, table in level.items()}
            for alpha, level in self._tables.items()
        }
        return BlockLimits(self.scoring, tables).predict(rows, known)


def _uncounted(past: Past, stored: ForecastHistory) -> Past:
    """The threshold has counted the rows up to each series' last origin and last time."""
    last_origins, last_times = np.full((2, len(past.names)), BEFORE_ALL)
    times = np.array(stored.times)
    last_origins[: len(stored.series.names)] = times[stored.series.last_origin]
    last_times[: len(stored.series.names)] = times[stored.series.last_time]

    def is_later(part: Part) -> Array:
        later = np.zeros(len(part.errors), bool)
        for of_dates, last in ((past.dates.origins, last_origins), (past.dates.times, last_times)):
            of_codes = last.take(part.series_of_code)
            # Mostly the input is the threshold's own history, and no row need be looked at.
            if len(later) and of_dates.take(part.date_of_code).max() > of_codes.min():
                later |= part.of_dates(of_dates) > part.series_codes.spread(of_codes)
        return later

    return past.only(is_later)


def forecast_first_pass(threshold: Calibration, options: PredictOptions) -> FirstPass | None:
    return _backtest if options.online else None


def _backtest(fitted: ForecastPredictor, whole: WholeInput) -> ForecastPredictor | Backtest:
    source, reader, run = whole
    assert isinstance(reader, ForecastReader)
    assert fitted.threshold.series_history is not None
    layout = reader.layout
    require(
        layout.origin is not None or layout.is_told_steps,
        "a backtest must know when each forecast was made. Name that with --origin COL or --step COL",
    )
    earlier = texts(fitted.threshold.series_history.series.names)
    past = Past.read(
        source,
        reader.request(),
        lambda chunk: chunk.checked(reader.extract),
        fitted.scoring,
        fitted.alphas,
        run.preliminary(),
        earlier,
    )
    if not past.rows:
        return fitted
    refuse_repeated_forecasts(past, layout, source.name)
    if layout.origin is not None and not layout.is_told_steps and not fitted.threshold.series_history.period.on_grid:
        run.warn(
            "origins fall inside periods, and a value counts as known from its time on. If it is a total that is known "
            "only when its period ends, make each origin the time of the last value that was known"
        )
    return Backtest(fitted, past, layout.origin is not None, source.name, run)


class ForecastOutputs:
    def __init__(self, predictor: ForecastPredictor | Backtest, job: Job) -> None:
        threshold, options = predictor.threshold, job.options
        assert threshold.series_history is not None
        self._predictor, self._threshold, self._options = predictor, threshold, options
        self._history = threshold.series_history
        self._layout = converted(job.layout, Forecasts)
        self._time_type = value_type(job.schema.field(self._layout.time).type)
        self._suffixes = suffixes_for(predictor.alphas)
        self._empties = EmptyResults(predictor, options, "intervals")
        self._corrected = None
        if options.quantiles:
            method = predictor.scoring.method
            self._corrected = CorrectedQuantiles(
                threshold, options.quantiles, lambda bounds: ForecastPredictor(bounds, ForecastScoring(bounds, method))
            )

    def columns(self, rows: ForecastRows, regions: Sequence[Intervals], tally: Counter[str]) -> Iterator[Column]:
        """Forecasts that came with no origin or step get the history's, so that tonight's output can join it."""
        self._count(rows, regions, tally)
        calibrated, layout = self._threshold.columns, self._layout
        if calibrated.origin is not None and layout.origin is None:
            yield calibrated.origin, time_column(layout, calibrated.origin).written(rows.origins, self._time_type)
        if calibrated.step is not None and layout.step is None:
            yield calibrated.step, to_arrow(rows.steps)
        if self._threshold.cumulative:
            self._require_earlier_steps(rows)
            yield CUMULATIVE_PRED, to_arrow(rows.output)
        yield from end_columns(self._suffixes, regions)
        if self._corrected is not None:
            yield from quantile_columns(self._options.quantiles, self._corrected(rows))

    def _require_earlier_steps(self, rows: ForecastRows) -> None:
        if rows.complete is None or rows.complete.all():
            return
        row = int(np.argmin(rows.complete))
        names = split_key(rows.series.names[rows.series_codes.each()[row]].as_py(), len(self._layout.series))
        of_series = f" of the series {listed(names)}" if names else ""
        raise DataError(
            f"the forecast{of_series} for {time_column(self._layout, '').show(rows.times[row])} is of step "
            f"{rows.steps[row]}, and its total needs a row for each earlier step. Add those, or leave the forecast out"
        )

    def _count(self, rows: ForecastRows, regions: Sequence[Intervals], tally: Counter[str]) -> None:
        self._empties.count(rows, (intervals.empty for intervals in regions), tally)
        count_faults(self._threshold, rows, regions[0], tally)
        count_unbounded(self._threshold, regions[-1], tally)
        beyond = rows.date_codes.spread(rows.dates.steps > self._predictor.grid.last_step)
        if rows.first_cells is not None:
            beyond &= rows.first_cells < self._predictor.cells.known
        tally["beyond the last step"] += int(np.count_nonzero(beyond))
        # A backtest has no hindsight, and learns of its series as it goes.
        if not self._options.online:
            count_unlike_history(rows, tally)
        period, layout = self._history.period, self._layout
        origins_on_grid = period.on_grid if layout.origin is not None else layout.origin_at is None
        if origins_on_grid and not layout.is_told_steps:
            off = off_the_period(period, rows.dates.origins, rows.dates.times)
            tally["off the period"] += int(np.count_nonzero(rows.date_codes.spread(off))) if off.any() else 0

    def warn(self, tally: Counter[str], run: Run) -> None:
        self._empties.warn(tally, run)
        if beyond := tally["beyond the last step"]:
            remedy = "Calibrate on forecasts that reach as far"
            if self._layout.origin is None and not self._layout.is_told_steps:
                remedy += " or, if these were made later than the history ends, say when with --origin-at WHEN"
            run.warn(
                f"{counted(beyond, 'row')} lay beyond step {self._predictor.grid.last_step}, the last one calibrated, "
                f"and got an unbounded interval. {remedy}"
            )
        if off := tally["off the period"]:
            period = period_in_words(self._history.period, calendar=self._layout.clock != "numbers")
            run.warn(
                f"{counted(off, 'row')} lay no whole number of periods ({period}) after the origin, unlike the "
                "history, and got the next step's interval. Check that these forecasts are of the same kind"
            )
        warn_of_unlike_history(tally, run)
        warn_of_faults(self._threshold, tally, run)
        why = "the history has too few forecasts of that step for such a series. Calibrate on more"
        if self._options.online:
            why = "too few labels were known at its origin"
        warn_of_unbounded(why, tally - Counter({"unbounded intervals": beyond}), run)

    def ease(self, rows: ForecastRows, strictest: Intervals) -> Array:
        return ease_of_intervals(self._threshold, rows, strictest)


def warn_of_unlike_history(tally: Counter[str], run: Run) -> None:
    if rows := tally["hindsight"]:
        run.warn(
            f"{counted(rows, 'row')} had an origin before the last label in the threshold, so their intervals use what "
            "was not known then. For a fair test on past forecasts, use predict --online"
        )
    if (rows := tally["of respelt series"]) and checks.NEAR_MATCH not in run.allowed:
        problem = (
            f"{counted(rows, 'row')} counted as of a new series, though one in the history differs from it only in "
            "letter case or leading zeros. If it is that one, spell it as the history does"
        )
        run.warn(checks.failure(checks.NEAR_MATCH, problem))
    if (rows := tally["of new series"]) > tally["of known series"]:
        run.warn(
            f"most rows ({rows:,}) are of series that the history lacks, so their intervals rest on no errors of their "
            "own. Check that the series are named as they were there"
        )
