"""The figures of forecasts: those of intervals, by step, by series and over the origins."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.columns.finder import Finder
from conformal_cli.core import Array
from conformal_cli.errors import DataError, counted
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.forecasts.columns import placed
from conformal_cli.kinds.forecasts.past import SeenForecasts, count_repeated_forecasts
from conformal_cli.kinds.forecasts.periods import Dates, period_of_forecasts
from conformal_cli.kinds.forecasts.predicting import count_unlike_history, warn_of_unlike_history
from conformal_cli.kinds.forecasts.reader import ForecastReader, ForecastRows, time_column
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.report import IntervalMeasure, interval_figures
from conformal_cli.kinds.level_columns import CUMULATIVE_PRED
from conformal_cli.kinds.measure import (
    Check,
    Findings,
    Keyed,
    LevelSums,
    Measured,
    Sketch,
    Slice,
    Slices,
    Slicing,
    Totals,
)
from conformal_cli.kinds.sums import by_number, not_applied
from conformal_cli.layout import Layout
from conformal_cli.schema.calibration import Period
from conformal_cli.values.arrays import texts
from conformal_cli.values.keys import Categories, join_key, places_in

_WORST = 2
_MOST_TIMES = 120


def sketch_series(source: Source, measured: Measured[ForecastReader], level: dict[str, Any], run: Run) -> list[Sketch]:
    """The worst covered, a middling one and the widest. Each time has the band of its latest forecast."""
    reader, fitted = measured.reader, measured.fitted
    titles = _chosen(level["series"]) if reader.layout.series else {"": "The series"}

    def points(chunk: Chunk) -> Array:
        rows = chunk.checked(reader.extract)
        if measured.written or fitted is None:
            intervals = Intervals(*measured.written[0].ends(chunk))
        else:
            intervals = fitted.predict(fitted.cells.placed(rows))[0]
        which = rows.series_codes.spread(places_in(series_names(rows.series.names), texts(list(titles))))
        labels = rows.label if rows.has_labels else np.full(rows.count, np.nan)
        return np.stack([which, rows.times, rows.steps, labels, intervals.lower, intervals.upper])[:, which >= 0]

    request = reader.request(*measured.request().columns or ())
    everything = np.hstack([np.empty((6, 0)), *scan(source, request, points, run.preliminary())])
    show = time_column(reader.layout, "").show
    sketches = []
    for place, title in enumerate(titles.values()):
        own = everything[1:, everything[0] == place]
        own = own[:, np.lexsort((own[1], own[0]))]
        times, _, labels, lower, upper = own[:, np.unique(own[0], return_index=True)[1][-_MOST_TIMES:]]
        if len(times):
            missed = ~(Intervals(lower, upper).hold(labels) | np.isnan(labels))
            sketches.append(Sketch(title, [show(time) for time in times], labels, lower, upper, missed))
    return sketches


def series_names(keys: pa.Array) -> pa.Array:
    return pc.replace_substring(keys, join_key(["", ""]), " / ")


def _chosen(series: list[Slice]) -> dict[str, str]:
    """Each one's name and title."""
    judged = sorted((own for own in series if own["coverage"] is not None), key=lambda own: own["coverage_high"])
    chosen = [(own, "among the worst covered") for own in judged[:_WORST]]
    if judged:
        chosen.append((judged[len(judged) // 2], "a middling one"))
    if series:
        chosen.append((max(series, key=lambda own: own["mean_width"] or 0), "the widest"))
    titles: dict[str, str] = {}
    for own, why in chosen:
        titles.setdefault(own["series"], f"{own['series']}, {why}")
    return titles


_STRETCHES = 12


class ForecastMeasure:
    def __init__(self, finder: Finder, measured: Measured[ForecastReader]) -> None:
        self.measured, self._reader = measured, measured.reader
        is_own = measured.written and not measured.written[0].foreign
        if is_own and CUMULATIVE_PRED in finder.names and not self._reader.cumulative:
            raise finder.error("its intervals are for totals, and this threshold is not. Pass the one that made them")
        if is_own and CUMULATIVE_PRED not in finder.names and self._reader.cumulative:
            raise finder.error(
                f"this threshold is for totals, and intervals with no {CUMULATIVE_PRED} beside them are not. Pass the "
                "one that made them, or keep that column"
            )
        self._intervals = IntervalMeasure(finder, measured)

    def request(self) -> Request:
        return self._intervals.request()

    def add(self, chunk: Chunk, rows: ForecastRows, slices: Slices) -> Keyed[Totals, SeenForecasts]:
        seen = []
        if self._reader.layout.series:
            slices["series"] = Categories(rows.series_codes.each(), series_names(rows.series.names))
        if self._reader.has_steps:
            slices["steps"] = _by_date(rows, rows.dates.steps)
        if self._reader.has_origins:
            slices["origins"] = _by_date(rows, rows.dates.origins)
            seen.append(SeenForecasts.of(rows, chunk.part))
        if rows.has_labels:
            slices["actuals"] = Categories((np.abs(rows.label) > 0).view(np.int8), texts(["zero", "nonzero"]))
        totals = self._intervals.add(chunk, rows, slices)
        if not self.measured.written and self.measured.fitted is not None:
            count_unlike_history(rows, chunk.tally)
        return Keyed(totals, seen)

    def finish(self, totals: Keyed[Totals, SeenForecasts], slicing: Slicing, source: Source, run: Run) -> Findings:
        if repeats := count_repeated_forecasts(totals.keys, run.threads):
            raise DataError(
                f"{source.name}: the series, origin and time of {counted(repeats, 'row')} repeat another's, and would "
                "count twice. Give each forecast once, and name every column that tells series apart in --series"
            )
        warn_of_unlike_history(run.tally, run)
        findings = self._intervals.finish(totals.totals, slicing, source, run)
        show = time_column(self._reader.layout, "").show
        for level, sums in zip(findings.content["levels"], findings.sums, strict=True):
            steps, series, origins = (sums.slices(name, interval_figures) for name in ("steps", "series", "origins"))
            level["steps"] = [{"step": int(key), **figures} for key, figures in steps.items()]
            level["series"] = [{"series": key, **figures} for key, figures in series.items()]
            level["origins"] = [{"origin": show(int(key)), **figures} for key, figures in origins.items()]
            level["trend"] = _trend(sums, show) if origins else []
            level["low_series"] = _low_series(level)
            nonzero = sums.slices("actuals", interval_figures).get("nonzero")
            if nonzero and 2 * nonzero["rows"] < level["overall"]["rows"] - level["overall"]["unlabelled"]:
                level["nonzero"] = nonzero
        return findings

    def check(self, check: Check) -> dict[str, Any]:
        return not_applied("forecasts are not independent")

    def sketches(self, source: Source, level: dict[str, Any], run: Run) -> list[Sketch]:
        return sketch_series(source, self.measured, level, run)


# The chance that any series is called low, when all are covered as they should be.
_FALSE_ALARM_RATE = 0.01


def _low_series(level: dict[str, Any]) -> list[str]:
    """The lowest first. The steps of a forecast tend to miss together, so they count as one trial."""
    from scipy.special import betainc

    judged = [own for own in level["series"] if own["coverage"] is not None]
    if not judged:
        return []
    target = level["overall"]["coverage"] if level["alpha"] is None else 1 - level["alpha"]
    trials = np.array([own["rows"] - own["unlabelled"] for own in judged]) / max(len(level["steps"]), 1)
    coverage = np.array([own["coverage"] for own in judged])
    below = np.flatnonzero(coverage < target)
    # The binomial chance of so few hits, for counts that need not be whole.
    chances = betainc(trials[below] * (1 - coverage[below]), trials[below] * coverage[below] + 1, 1 - target)
    low = below[chances < _FALSE_ALARM_RATE / len(judged)]
    return [judged[place]["series"] for place in low[np.argsort(coverage[low], kind="stable")]]


def _trend(level: LevelSums, show: Callable[[float], str]) -> list[Slice]:
    """The origins in a few stretches, each named by its first and last."""
    origins = np.array([int(key) for key in level.sums["origins"].keys.to_pylist()])
    ranks = np.argsort(np.argsort(origins))
    stretches = ranks * min(_STRETCHES, len(origins)) // len(origins)
    pooled = level.pooled("origins", stretches.astype(str).tolist())
    trend = []
    for key, figures in pooled.slices("origins", interval_figures).items():
        own = origins[stretches == int(key)]
        trend.append({"origins": " to ".join(dict.fromkeys([show(own.min()), show(own.max())])), **figures})
    return trend


def _by_date(rows: ForecastRows, values: Array) -> Categories:
    of_dates = by_number(values)
    return Categories(rows.date_codes.spread(of_dates.codes), of_dates.keys)


def reader_without_threshold(finder: Finder, plain: Layout, run: Run) -> ForecastReader:
    """For intervals that come with no threshold. The period is then found in a pass of its own."""
    layout = placed(finder, plain)
    reader = ForecastReader(layout, labels="optional")
    if reader.has_origins and not layout.is_told_steps:
        reader = replace(reader, period=_period(finder.source, reader, run))
    if CUMULATIVE_PRED not in finder.names or finder.flags.lower is not None:
        return reader
    return replace(reader, cumulative=True).for_input(finder.source, run)


def _period(source: Source, reader: ForecastReader, run: Run) -> Period:
    reader = replace(reader, layout=replace(reader.layout, series=()), labels="unused")

    def dates_of(chunk: Chunk) -> Dates:
        return chunk.checked(reader.extract).dates

    parts = list(scan(source, reader.request(), dates_of, run.preliminary()))
    if not any(len(part.times) for part in parts):
        return Period(unit="tick")
    _, dates = Dates.merged(parts)
    return period_of_forecasts(dates.origins, dates.times, calendar=reader.layout.clock != "numbers")
