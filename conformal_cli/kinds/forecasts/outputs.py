"""The columns that `predict` adds for forecasts."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from conformal_cli import checks
from conformal_cli.core.rows import Rows
from conformal_cli.errors import counted
from conformal_cli.io.scan import Run
from conformal_cli.kinds.fitted import Fitted
from conformal_cli.kinds.forecasts.fitted import ForecastFitted
from conformal_cli.kinds.forecasts.periods import off_the_period, period_in_words
from conformal_cli.kinds.forecasts.reader import ForecastRows, time_column
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.outputs import IntervalOutputs
from conformal_cli.kinds.outputs import Column
from conformal_cli.layout import Layout
from conformal_cli.options import PredictOptions
from conformal_cli.values.arrays import to_arrow, value_type


class ForecastOutputs(IntervalOutputs):
    fitted: ForecastFitted

    def __init__(self, fitted: Fitted, options: PredictOptions) -> None:
        super().__init__(fitted, options)
        assert self.threshold.series_history is not None
        self._history = self.threshold.series_history
        self._layout = self.threshold.columns

    def bound_to(self, layout: Layout, schema: pa.Schema) -> None:
        self._layout = layout
        self._time_type = value_type(schema.field(layout.time).type)

    def columns(self, rows: Rows, regions: Sequence[Intervals]) -> Iterator[Column]:
        """Forecasts that came with no origin or step get the history's, so that tonight's output can join it."""
        assert isinstance(rows, ForecastRows)
        calibrated, layout = self.threshold.columns, self._layout
        if calibrated.origin is not None and layout.origin is None:
            yield calibrated.origin, time_column(layout, calibrated.origin).written(rows.origins, self._time_type)
        if calibrated.step is not None and layout.step is None:
            yield calibrated.step, to_arrow(rows.steps)
        yield from super().columns(rows, regions)

    def count(self, rows: Rows, regions: Sequence[Intervals], tally: Counter[str]) -> None:
        assert isinstance(rows, ForecastRows)
        super().count(rows, regions, tally)
        beyond = rows.date_codes.spread(rows.dates.steps > self.fitted.grid.last_step)
        if rows.first_cells is not None:
            beyond &= rows.first_cells < self.fitted.cells.known
        tally["beyond the last step"] += int(np.count_nonzero(beyond))
        self.fitted.count_doubts(rows, tally)
        period, layout = self._history.period, self._layout
        origins_on_grid = period.on_grid if layout.origin is not None else layout.origin_at is None
        if origins_on_grid and not layout.is_told_steps:
            off = off_the_period(period, rows.dates.origins, rows.dates.times)
            tally["off the period"] += int(np.count_nonzero(rows.date_codes.spread(off))) if off.any() else 0

    def may_be_unbounded(self, rows: Rows) -> bool:
        return True

    def warn(self, tally: Counter[str], run: Run) -> None:
        if beyond := tally["beyond the last step"]:
            remedy = "Calibrate on forecasts that reach as far"
            if self._layout.origin is None and not self._layout.is_told_steps:
                remedy += " or, if these were made later than the history ends, say when with --origin-at WHEN"
            run.warn(
                f"{counted(beyond, 'row')} lay beyond step {self.fitted.grid.last_step}, the last one calibrated, and "
                f"got an unbounded interval. {remedy}"
            )
        if off := tally["off the period"]:
            period = period_in_words(self._history.period, calendar=self._layout.clock != "numbers")
            run.warn(
                f"{counted(off, 'row')} lay no whole number of periods ({period}) after the origin, unlike the "
                "history, and got the next step's interval. Check that these forecasts are of the same kind"
            )
        warn_of_doubts(tally, run)
        super().warn(tally - Counter({"unbounded intervals": beyond}), run)

    def _why_unbounded(self) -> str:
        if self.options.online:
            return "too few labels were known at its origin"
        return "the history has too few forecasts of that step for such a series. Calibrate on more"


def warn_of_doubts(tally: Counter[str], run: Run) -> None:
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
