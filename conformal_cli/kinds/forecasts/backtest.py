"""`predict --online`: each origin gets what `calibrate` would have given on the labels up to that origin."""

from dataclasses import replace

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.codes import KeyIndex
from conformal_cli.core.ranks import numbered, places_among
from conformal_cli.io.scan import Run
from conformal_cli.kinds.first_pass import FirstPass, WholeInput
from conformal_cli.kinds.forecasts.dates import Dates
from conformal_cli.kinds.forecasts.fitted import BlockLimits, ForecastPredictor, Known
from conformal_cli.kinds.forecasts.grid import HISTORIES, StepGrid
from conformal_cli.kinds.forecasts.history import History
from conformal_cli.kinds.forecasts.past import Part, Past
from conformal_cli.kinds.forecasts.periods import origins_of_steps
from conformal_cli.kinds.forecasts.reader import ForecastReader, ForecastRows, time_column
from conformal_cli.kinds.forecasts.repeats import refuse_repeated_forecasts
from conformal_cli.kinds.forecasts.scales import BEFORE_ALL
from conformal_cli.kinds.forecasts.series import keys_of_series
from conformal_cli.kinds.forecasts.spec import Forecasts
from conformal_cli.kinds.forecasts.stored import loaded_history
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.layout import converted
from conformal_cli.options import PredictOptions, require
from conformal_cli.schema.calibration import Calibration, ForecastHistory
from conformal_cli.values.arrays import texts


class Backtest:
    """Made for one input: it has limits only for the origins, groups and steps of `past`."""

    def __init__(self, fitted: ForecastPredictor, past: Past, has_origins: bool, name: str, run: Run) -> None:
        threshold, task = fitted.threshold, fitted.task
        self.threshold, self.alphas, self.task = threshold, fitted.alphas, task
        groups = list(dict.fromkeys([*fitted.cells.groups, *past.group_keys()]))
        self.grid = StepGrid(threshold, groups, max(fitted.grid.last_step, int(past.dates.steps.max())))
        self.cells = self.grid.groups

        assert threshold.series_history is not None
        self._period = threshold.series_history.period
        self._known_times = None if has_origins else np.union1d(threshold.series_history.times, past.dates.times)
        past = replace(past, dates=self._with_origins(past.dates))
        self._origins = np.unique(past.dates.origins)
        self._asked = self._origins_and_blocks(past)
        self._series = KeyIndex(keys_of_series(past.names))
        history = self._history(past.labelled(), name, run)
        self._scales = history.scales
        self._typical = history.typical
        origins, blocks = np.divmod(self._asked, self.grid.blocks)
        cells = (blocks[:, None] * len(HISTORIES) + np.arange(len(HISTORIES))).ravel()
        _, tables = history.limits(
            task.intervals, cells, np.repeat(self._origins[origins], len(HISTORIES)), self.alphas
        )
        self._by_block = BlockLimits(task, tables)

    def _with_origins(self, dates: Dates) -> Dates:
        if self._known_times is None:
            return dates
        return replace(dates, origins=origins_of_steps(self._period, dates.times, dates.steps, self._known_times))

    def _history(self, labelled: Past, name: str, run: Run) -> History:
        """The threshold's own comes first, unless the input holds it all, or starts before it can be wound back to."""
        stored, names = self.threshold.series_history, self.task.score_names(self.alphas)
        assert stored is not None
        uncounted = _uncounted(labelled, stored)
        counted_rows = labelled.rows - uncounted.rows
        earliest = stored.times[stored.summed_until]
        if counted_rows < stored.rows and labelled.dates.origins.min() >= earliest:
            return History.of(uncounted, self.grid, names, BEFORE_ALL, loaded_history(stored, self.grid, names))
        if counted_rows < stored.rows:
            shown = time_column(converted(self.threshold.columns, Forecasts), "").show(earliest)
            run.warn(
                f"{name} has forecasts made before {shown}, and the threshold's history cannot be wound back further, "
                "so only this input's labels were used. Give it the whole history, and choose rows in report --since"
            )
        return History.of(labelled, self.grid, names, BEFORE_ALL)

    def _keys(self, origins: Array, groups: Array | None, steps: Array) -> Array:
        return places_among(self._origins, origins) * self.grid.blocks + self.grid.blocks_of(groups, steps)

    def _origins_and_blocks(self, past: Past) -> Array:
        def distinct(part: Part) -> Array:
            dates = part.date_of_code if part.groups is None else part.dates
            groups = self.cells.first_cells(part.groups)
            return numbered(self._keys(past.dates.origins[dates], groups, past.dates.steps[dates]))[1]

        return np.unique(np.concatenate(list(past.each(distinct))))

    def predict(self, rows: ForecastRows) -> list[Intervals]:
        return self._by_block.predict(rows, self._known(rows))

    def _known(self, rows: ForecastRows) -> Known:
        dates = self._with_origins(rows.dates)
        moments = rows.date_codes.spread(self._scales.moments(dates.origins))
        scales = self._scales.of_rows(rows.series_codes.each(), self._series.find(rows.series.keys), moments)
        if rows.first_cells is None:
            keys = self._keys(dates.origins, None, dates.steps)
            blocks = rows.date_codes.spread(places_among(self._asked, keys))
        else:
            blocks = places_among(
                self._asked, self._keys(rows.date_codes.spread(dates.origins), rows.first_cells, rows.steps)
            )
        return Known(scales, rows.date_codes.spread(self._typical.at(dates.origins)), blocks)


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
        fitted.task,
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
