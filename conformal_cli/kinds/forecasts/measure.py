"""The figures of forecasts: those of intervals, by step, by series and over the origins."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.core import Array
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError, counted
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.forecasts.columns import placed
from conformal_cli.kinds.forecasts.dates import Dates
from conformal_cli.kinds.forecasts.fitted import ForecastFitted
from conformal_cli.kinds.forecasts.outputs import warn_of_doubts
from conformal_cli.kinds.forecasts.periods import period_of_forecasts
from conformal_cli.kinds.forecasts.reader import ForecastReader, ForecastRows, time_column
from conformal_cli.kinds.forecasts.repeats import SeenForecasts, count_repeated_forecasts
from conformal_cli.kinds.forecasts.sketches import series_names, sketch_series
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.measure import IntervalMeasure
from conformal_cli.kinds.measure import Measure, Sketch, Slice, Slices, Totals
from conformal_cli.kinds.sums import Sums, by_number
from conformal_cli.options import require
from conformal_cli.schema.calibration import Calibration, Period
from conformal_cli.values.keys import Categories

_STRETCHES = 12


class ForecastMeasure(IntervalMeasure):
    reader: ForecastReader
    shows_periods = False

    def add(
        self, chunk: Chunk, rows: Rows, regions: Sequence[Intervals] | None, slices: Slices, totals: Totals
    ) -> None:
        assert isinstance(rows, ForecastRows)
        if regions is not None and isinstance(self.fitted, ForecastFitted):
            self.fitted.count_doubts(rows, chunk.tally)
        if self.reader.layout.series:
            slices["series"] = Categories(rows.series_codes.each(), series_names(rows.series.names))
        if self.reader.has_steps:
            slices["steps"] = _by_date(rows, rows.dates.steps)
        if self.reader.has_origins:
            slices["origins"] = _by_date(rows, rows.dates.origins)
            totals.notes.append(SeenForecasts.of(rows))
        super().add(chunk, rows, regions, slices, totals)

    def complete_level(self, level: dict[str, Any], tables: dict[str, Sums]) -> None:
        super().complete_level(level, tables)
        show = time_column(self.reader.layout, "").show
        level["steps"] = [{"step": int(key), **figures} for key, figures in self.slices(tables.get("steps"))]
        level["series"] = [{"series": key, **figures} for key, figures in self.slices(tables.get("series"))]
        level["origins"] = [
            {"origin": show(int(key)), **figures} for key, figures in self.slices(tables.get("origins"))
        ]
        level["trend"] = self._trend(tables["origins"], show) if level["origins"] else []

    def _trend(self, by_origin: Sums, show: Callable[[float], str]) -> list[Slice]:
        """The origins in a few stretches, each named by its first and last."""
        origins = np.array([int(key) for key in by_origin.keys.to_pylist()])
        ranks = np.argsort(np.argsort(origins))
        stretches = ranks * min(_STRETCHES, len(origins)) // len(origins)
        trend = []
        for key, figures in self.slices(by_origin.pooled(stretches.astype(str).tolist())):
            own = origins[stretches == int(key)]
            trend.append({"origins": " to ".join(dict.fromkeys([show(own.min()), show(own.max())])), **figures})
        return trend

    def review(self, content: dict[str, Any], totals: Totals, name: str, run: Run) -> None:
        if repeats := count_repeated_forecasts(totals.notes, run.threads):
            raise DataError(
                f"{name}: the series, origin and time of {counted(repeats, 'row')} repeat another's, and would count "
                "twice. Give each forecast once, and name every column that tells series apart in --series"
            )
        warn_of_doubts(run.tally, run)

    def sketches(self, source: Source, level: dict[str, Any], run: Run) -> list[Sketch]:
        return sketch_series(source, self, level, run)

    @staticmethod
    def why_no_gate(threshold: Calibration) -> str | None:
        return "forecasts are not independent, so their coverage follows no known distribution"


def _by_date(rows: ForecastRows, values: Array) -> Categories:
    of_dates = by_number(values)
    return Categories(rows.date_codes.spread(of_dates.codes), of_dates.keys)


def forecast_measure(finder: Finder, plain: Measure, run: Run) -> ForecastMeasure:
    """For intervals that come with no threshold. The period is then found in a pass of its own."""
    require(isinstance(plain, IntervalMeasure), "--series, --origin and --step are for intervals")
    layout = placed(finder, plain.reader.layout)
    reader = ForecastReader(layout, labels="optional")
    if layout.origin is not None and not layout.is_told_steps:
        reader = replace(reader, period=_period(finder.source, reader, run))
    return ForecastMeasure(finder, replace(plain.measured, reader=reader))


def _period(source: Source, reader: ForecastReader, run: Run) -> Period:
    reader = replace(reader, layout=replace(reader.layout, series=()), labels="unused")

    def dates_of(chunk: Chunk) -> Dates:
        return chunk.checked(reader.extract).dates

    parts = list(scan(source, reader.request(), dates_of, run.preliminary()))
    if not any(len(part.times) for part in parts):
        return Period(unit="tick")
    _, dates = Dates.merged(parts)
    return period_of_forecasts(dates.origins, dates.times, calendar=reader.layout.clock != "numbers")
