"""The columns that `predict` adds for forecasts."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from conformal_cli import checks
from conformal_cli.core import Array
from conformal_cli.errors import counted
from conformal_cli.io.scan import Run
from conformal_cli.kinds.empties import EmptyResults
from conformal_cli.kinds.forecasts.backtest import Backtest
from conformal_cli.kinds.forecasts.fitted import ForecastPredictor, count_unlike_history
from conformal_cli.kinds.forecasts.periods import off_the_period, period_in_words
from conformal_cli.kinds.forecasts.reader import ForecastRows, time_column
from conformal_cli.kinds.forecasts.spec import Forecasts
from conformal_cli.kinds.forecasts.task import ForecastTask
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.outputs import (
    count_faults,
    count_unbounded,
    ease_of_intervals,
    end_columns,
    quantile_columns,
    warn_of_faults,
    warn_of_unbounded,
)
from conformal_cli.kinds.intervals.quantiles import CorrectedQuantiles
from conformal_cli.kinds.level_columns import suffixes_for
from conformal_cli.kinds.outputs import Column, Job
from conformal_cli.layout import converted
from conformal_cli.values.arrays import to_arrow, value_type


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
            method = predictor.task.method
            self._corrected = CorrectedQuantiles(
                threshold, options.quantiles, lambda bounds: ForecastPredictor(bounds, ForecastTask(bounds, method))
            )

    def columns(self, rows: ForecastRows, regions: Sequence[Intervals], tally: Counter[str]) -> Iterator[Column]:
        """Forecasts that came with no origin or step get the history's, so that tonight's output can join it."""
        self._count(rows, regions, tally)
        calibrated, layout = self._threshold.columns, self._layout
        if calibrated.origin is not None and layout.origin is None:
            yield calibrated.origin, time_column(layout, calibrated.origin).written(rows.origins, self._time_type)
        if calibrated.step is not None and layout.step is None:
            yield calibrated.step, to_arrow(rows.steps)
        yield from end_columns(self._suffixes, regions)
        if self._corrected is not None:
            yield from quantile_columns(self._options.quantiles, self._corrected(rows))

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
