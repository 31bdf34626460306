"""A few series with their bands, for the HTML report to draw."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.forecasts.reader import ForecastReader, time_column
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.measure import Measured, Sketch, Slice
from conformal_cli.values.arrays import texts
from conformal_cli.values.keys import join_key, places_in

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
