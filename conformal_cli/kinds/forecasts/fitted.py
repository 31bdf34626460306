"""A forecast threshold made ready to apply: each row gets its series' scale, and the limit of its step."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.conformal import fixed_levels
from conformal_cli.core.lazy import lazy
from conformal_cli.core.limits import LimitTables, limit_tables
from conformal_cli.core.ties import with_tie_slack
from conformal_cli.kinds.cells import Cells
from conformal_cli.kinds.forecasts.grid import HISTORIES, NEW, StepGrid, histories_of
from conformal_cli.kinds.forecasts.reader import ForecastRows
from conformal_cli.kinds.forecasts.scales import BEFORE_ALL, Scales
from conformal_cli.kinds.forecasts.stored import stored_errors
from conformal_cli.kinds.forecasts.task import ForecastTask
from conformal_cli.kinds.forecasts.typical import scale_from_level
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.roles import SIGMA
from conformal_cli.schema.calibration import Calibration


@dataclass(frozen=True)
class Known:
    """What is known when some rows are forecast. `blocks` count in the limits of `by_block`."""

    scales: Array
    typical: Array
    blocks: Array


class BlockLimits:
    """Limits in blocks of a cell for each history."""

    def __init__(self, task: ForecastTask, tables: LimitTables) -> None:
        # Where most values are 0 and forecasts a little above, an end short of the forecast would miss on any shift.
        least = 0 if task.method.centred else -np.inf
        self.tables = {
            alpha: {side: with_tie_slack(np.maximum(table, least)) for side, table in level.items()}
            for alpha, level in tables.items()
        }
        self._task, self._levels = task, fixed_levels(self.tables)
        strictest = np.maximum.reduce(list(tables[min(tables)].values()))
        finite = np.isfinite(strictest).reshape(-1, len(HISTORIES))
        # A series whose own cell has too few scores counts as new, if that gives it a finite interval.
        self.counts_as_new = (~finite & finite[:, [NEW]]).ravel()

    def predict(self, rows: ForecastRows, known: Known) -> list[Intervals]:
        return self._task.regions(self._scaled(rows, known), self._levels)

    def region(self, rows: ForecastRows, known: Known, alpha: float) -> Intervals:
        return self._task.regions(self._scaled(rows, known), {alpha: self._levels[alpha]})[0]

    def _scaled(self, rows: ForecastRows, known: Known) -> ForecastRows:
        histories = histories_of(known.scales)
        cells = known.blocks * len(HISTORIES)
        if self.counts_as_new.any():
            histories[self.counts_as_new.take(cells + histories)] = NEW
        cells += histories
        scales = known.scales.astype(np.float64)
        if len(short := np.flatnonzero(histories)):
            typical = np.broadcast_to(known.typical, rows.count)
            scales[short] = scale_from_level(self._task.levels(rows)[short], typical[short])
        numbers = rows.numbers | {SIGMA.name: scales}
        return replace(rows, numbers=numbers, first_cells=cells)


class ForecastPredictor:
    """Its `cells` are the groups alone."""

    def __init__(self, threshold: Calibration, task: ForecastTask) -> None:
        self.threshold, self.alphas, self.task = threshold, threshold.alphas, task
        entries = threshold.thresholds
        self.grid = StepGrid(threshold, Cells.of(threshold).groups, max(entry.step or 0 for entry in entries))
        self.cells = self.grid.groups
        entry_limits = ((entry.alpha, entry.side, self.grid.index(entry), entry.threshold) for entry in entries)
        self.by_block = BlockLimits(task, limit_tables(entry_limits, self.grid.count, task.unseen_limit))

    @lazy
    def latest(self) -> tuple[Array, Array]:
        """Each series' scale, then that of an unknown one; and the typical error."""
        assert self.threshold.series_history is not None
        errors, typical = stored_errors(self.threshold.series_history)
        end = typical.times[-1:]
        scales = Scales(errors)
        series = np.append(np.arange(len(self.threshold.series_history.series.names)), -1)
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
