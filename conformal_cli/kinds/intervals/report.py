"""The figures of intervals."""

from functools import cached_property
from typing import Any

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.core import Array, Side
from conformal_cli.core.ranks import runs_by_value
from conformal_cli.core.rows import NumberRows, summary
from conformal_cli.core.stored import ErrorDistribution
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.measure import (
    Check,
    Findings,
    LevelSums,
    Measured,
    Slice,
    Slices,
    Slicing,
    Totals,
    coverage_figures,
    coverage_tests,
    covered_counts,
    level_figures,
)
from conformal_cli.kinds.predictor import cells_of_rows
from conformal_cli.kinds.reader import Reader
from conformal_cli.kinds.sums import Figures, Outcome, Sums, by_number, gate, ratio
from conformal_cli.layout import LOWER, PRED, UPPER
from conformal_cli.values.text import parse_numbers

_EMPTY_BIN = -1
# Dropping this many bits of a float32 leaves four bins to each doubling.
_DROPPED_BITS = 21
_STRATA = 6


class IntervalMeasure:
    def __init__(self, finder: Finder, measured: Measured[Reader[Any]]) -> None:
        self.measured, self.written, self.fitted = measured, measured.written, measured.fitted
        self._centre_columns, self._quantile_columns = self._model_output(finder)
        # --check then tests each end on its own.
        self._sides_apart = measured.gated and self.fitted is not None and len(self.fitted.scoring.sides) == 2

    def _model_output(self, finder: Finder) -> tuple[dict[str, str], list[str]]:
        """Beside written intervals: the columns by role, and of a grid, that tell where an empty one would lie."""
        if not self.written or self.written[0].alpha is None or self.written[0].foreign:
            return {}, []
        if self.fitted is None:
            named = {role.name: finder.named(role.common_names) for role in (PRED, LOWER, UPPER)}
            return {role: names[0] for role, names in named.items() if len(names) == 1}, []
        threshold = self.fitted.threshold
        if self.fitted.scoring.tracks_logarithm and threshold.min is None and threshold.max is None:
            # No interval can be empty, so the columns need not be read.
            return {}, []
        wanted = {role.name: name for role, name in threshold.columns.roles.items() if role in (PRED, LOWER, UPPER)}
        columns, quantiles = finder.present(wanted.values()), finder.present(threshold.columns.quantiles)
        if len(columns) < len(wanted) or len(quantiles) < len(threshold.columns.quantiles):
            return {}, []
        return dict(zip(wanted, columns, strict=True)), quantiles

    def request(self) -> Request:
        return self.measured.request(*self._centre_columns.values(), *self._quantile_columns)

    def _centres(self, chunk: Chunk, rows: NumberRows, alpha: float) -> Array | float:
        """NaN where the model's output is not at hand."""

        def read(name: str) -> Array:
            return parse_numbers(chunk.batch.column(name), chunk.decimal)[0]

        if self.written:
            numbers = {role: read(name) for role, name in self._centre_columns.items()}
            grid = np.array([read(name) for name in self._quantile_columns])
            if not (len(grid) or PRED.name in numbers or len(numbers) == 2):
                return np.nan
            rows = NumberRows(rows.count, numbers=numbers, quantiles=grid)
        if self.fitted is not None:
            return self.fitted.scoring.centres(rows, alpha)
        return summary(rows.numbers, rows.count)

    def add(self, chunk: Chunk, rows: NumberRows, slices: Slices) -> Totals:
        y = rows.label if rows.has_labels else np.full(rows.count, np.nan)
        slices |= self.measured.gate_cells(rows)
        written = [Intervals(*level.ends(chunk)) for level in self.written]
        totals = Totals()
        if chunk.faulty:
            return totals
        regions = written or self.measured.predicted(rows)
        crps = self._crps(rows, y) if not written and self._distributions else None
        for level, (alpha, intervals) in enumerate(zip(self.measured.alphas, regions, strict=True)):
            outcome = interval_outcome(intervals, y)
            if self._sides_apart:
                outcome.flags.update(lower=intervals.hold(y, "lower"), upper=intervals.hold(y, "upper"))
            if alpha is not None:
                centres = self._centres(chunk, rows, alpha) if intervals.empty.any() else np.nan
                scores = intervals.winkler(y, centres, alpha)
                judged = outcome.flags["labelled"] & ~outcome.flags["unbounded"]
                outcome.amounts["winkler"] = scores if judged.all() else np.where(judged, scores, 0)
            if crps is not None:
                outcome.flags["distributed"] = ~np.isnan(crps)
                outcome.amounts["crps"] = np.nan_to_num(crps)
            totals.add(level, outcome, slices | {"sizes": by_number(_width_bins(intervals))}, rows.example)
        return totals

    @cached_property
    def _distributions(self) -> dict[int, ErrorDistribution]:
        """By cell, if the threshold has kept its errors."""
        if self.fitted is None:
            return {}
        return {
            self.fitted.cells.index(own): ErrorDistribution(
                np.array(own.values), np.array(own.weights) if own.weights else None
            )
            for own in self.fitted.threshold.residuals
            if own.values and (own.weights is None or any(own.weights))
        }

    def _crps(self, rows: NumberRows, y: Array) -> Array:
        """NaN for a row with no label, or of a cell with no errors."""
        assert self.fitted is not None
        band, threshold = self.fitted.scoring.band(rows), self.fitted.threshold
        scale = np.broadcast_to(1.0 if band.scale is None else band.scale, rows.count)
        labelled = np.flatnonzero(~np.isnan(y))
        crps = np.full(rows.count, np.nan)
        for cell, places in runs_by_value(np.broadcast_to(cells_of_rows(rows), rows.count)[labelled]):
            if cell in self._distributions:
                own = labelled[places]
                centre, unit = band.high[own], scale[own]
                least, most = (None if end is None else (end - centre) / unit for end in (threshold.min, threshold.max))
                crps[own] = unit * self._distributions[cell].scores((y[own] - centre) / unit, least, most)
        return crps

    def finish(self, totals: Totals, slicing: Slicing, source: Source, run: Run) -> Findings:
        sums = totals.by_level(self.measured.alphas)
        levels = [level_figures(level, interval_figures, slicing) | {"widths": _by_width(level)} for level in sums]
        return Findings({"kind": "intervals", "controlled": "coverage", "levels": levels}, sums)

    def check(self, check: Check) -> dict[str, Any]:
        tests = coverage_tests(check, _within_end if self._sides_apart else covered_counts)
        return gate(tests, check.false_alarm_rate)


def _within_end(sums: Sums, side: Side | None) -> tuple[Array, Array]:
    """An empty interval hides which end was at fault, so it counts against neither."""
    return sums.count("labelled", side or "covered") + sums.count("labelled", "empty"), sums.count("labelled")


def interval_figures(sums: Sums) -> Figures:
    rows = sums.count()
    empty = sums.count("empty")
    unbounded = sums.count("unbounded")
    mean_winkler = np.full(len(rows), np.nan)
    if "winkler" in sums.amounts:
        mean_winkler = ratio(sums.amount("winkler"), sums.count("labelled", false=["unbounded"]))
    figures = coverage_figures(sums)
    if "crps" in sums.amounts:
        figures["crps"] = ratio(sums.amount("crps"), sums.count("distributed"))
    return figures | {
        "mean_width": ratio(sums.amount("width"), rows - unbounded - empty),
        "winkler": mean_winkler,
        "empty": empty,
        "empty_rate": ratio(empty, rows),
        "unbounded": unbounded,
    }


def _by_width(level: LevelSums) -> list[Slice]:
    strata = level.pooled("sizes", _width_strata(level.sums["sizes"]))
    return [{"width": key, **figures} for key, figures in strata.slices("sizes", interval_figures).items()]


def interval_outcome(intervals: Intervals, y: Array) -> Outcome:
    unbounded = np.isinf(intervals.widths)
    flags = {"labelled": ~np.isnan(y), "covered": intervals.hold(y), "empty": intervals.empty, "unbounded": unbounded}
    widths = np.where(unbounded, 0, intervals.widths) if unbounded.any() else intervals.widths
    return Outcome(flags, {"width": widths})


def _width_bins(intervals: Intervals) -> Array:
    with np.errstate(over="ignore"):
        bins = intervals.widths.astype(np.float32).view(np.int32) >> _DROPPED_BITS
    return np.where(intervals.empty, _EMPTY_BIN, bins) if intervals.empty.any() else bins


def _width_strata(sums: Sums) -> list[str]:
    """For each fine bin of widths, the name of one of a few ranges that hold about as many rows each."""
    bins = np.array([int(key) for key in sums.keys.to_pylist()], np.int32)
    low = (bins << _DROPPED_BITS).view(np.float32)
    high = ((bins + 1) << _DROPPED_BITS).view(np.float32)
    names = ["empty" if key == _EMPTY_BIN else "unbounded" for key in bins]
    order = np.argsort(bins)
    order = order[(bins[order] != _EMPTY_BIN) & np.isfinite(low[order])]
    rows = sums.count()[order]
    strata = (np.cumsum(rows) - rows / 2) * _STRATA // max(rows.sum(), 1)
    for stratum in np.unique(strata):
        members = order[strata == stratum]
        for place in members:
            names[place] = f"[{low[members[0]]:.6g}, {high[members[-1]]:.6g})"
    return names
