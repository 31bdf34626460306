"""Running one drift monitor over new values, from where its state left off."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from conformal_cli.core import Array, martingale
from conformal_cli.core.draws import Purpose, uniform
from conformal_cli.errors import DataError
from conformal_cli.monitoring.ledger import Ledger
from conformal_cli.schema.calibration import Edges
from conformal_cli.schema.drift_state import Alarm, Bet, Moment, Monitor, Point

HISTORY_POINTS = 400


class Watch:
    """A monitor while it runs. Rows are numbered from 0 across all runs. `show` writes a time as the input has it."""

    def __init__(
        self,
        before: Monitor | None,
        edges: Edges,
        new_rows: int,
        show: Callable[[Any], str],
        seed: int,
        log_alarm: float,
    ) -> None:
        self._before, self._seed, self._log_alarm = before, seed, log_alarm
        self._edge_values = martingale.to_float32(np.array(edges.values))
        self._edge_draws = np.array(edges.draws)
        self._show = show
        self._times: Array | None = None
        self._counts = martingale.first_counts(edges.n)
        self._wealth = martingale.Wealth.fresh()
        self._earlier_moments: dict[int, Moment] = {}
        self._alarm: Alarm | None = None
        self._history: list[Point] = []
        self._latest = self._peak = 0.0
        if before is not None:
            self._resume(before)
        self._first_row = self._wealth.rows
        self._stride = max(math.ceil((self._first_row + new_rows) / HISTORY_POINTS), 1)

    def _resume(self, before: Monitor) -> None:
        if len(before.counts) != len(self._edge_values) + 1:
            raise DataError("the --state file does not fit the threshold's reference. Delete it to start anew")
        self._counts = np.array(before.counts)
        # A bet that the state lacks starts with nothing. That lowers the evidence, so the level still holds.
        unplaced = Bet(total=-math.inf, best=-math.inf, start=before.bets[0].start)
        bets = before.bets + [unplaced] * (len(martingale.DIRECTIONS) - len(before.bets))
        total, best, start = zip(*((bet.total, bet.best, bet.start.row - 1) for bet in bets), strict=True)
        self._wealth = martingale.Wealth(before.rows, np.array(total), np.array(best), np.array(start))
        self._earlier_moments = {bet.start.row - 1: bet.start for bet in before.bets}
        self._alarm = before.alarm
        self._history = list(before.history)
        self._peak = before.log10_peak

    def _moment(self, row: int) -> Moment:
        if row in self._earlier_moments:
            return self._earlier_moments[row]
        place = row - self._first_row
        if self._times is None or not 0 <= place < len(self._times):
            return Moment(row=row + 1)
        return Moment(row=row + 1, time=self._show(self._times[place]))

    def follow(self, values: Array, times: Array | None) -> None:
        """The next rows in turn. Those whose value is NaN are not for this monitor."""
        wanted = ~np.isnan(values)
        self._first_row = self._wealth.rows
        self._times = None if times is None else times[wanted]
        values = values[wanted]
        if not len(values):
            return
        for step in np.array_split(values, math.ceil(len(values) / martingale.STEP_ROWS)):
            self._step(step)
        self._earlier_moments = {row: self._moment(row) for row in self._wealth.best_start.tolist()}

    def _step(self, values: Array) -> None:
        first, seed = self._wealth.rows, self._seed
        # Draws follow the row's number, so that one run and the same rows in several runs agree.
        numbers = np.arange(first, first + len(values), dtype=np.uint64)

        def tie_draws(places: Array) -> Array:
            return uniform(seed, Purpose.DRIFT_TIE, numbers[places])

        bins = martingale.bins_of(values, tie_draws, self._edge_values, self._edge_draws)
        p_values = martingale.urn_p_values(bins, uniform(seed, Purpose.DRIFT_SMOOTHING, numbers), self._counts)
        wealth, evidence = self._wealth.bet(p_values)
        if self._alarm is None and (crossed := evidence >= self._log_alarm).any():
            self._alarm = self._alarm_after(p_values[: crossed.argmax() + 1])
        evidence = evidence / math.log(10)
        first_point = first + -(first + 1) % self._stride
        for row in range(first_point, wealth.rows, self._stride):
            self._history.append(Point(**self._moment(row).to_dict(), log10_evidence=round(evidence[row - first], 3)))
        self._wealth = wealth
        self._latest = evidence[-1]
        self._peak = max(self._peak, evidence.max())

    def _alarm_after(self, p_values: Array) -> Alarm:
        wealth = self._wealth.bet(p_values)[0]
        winner = int(wealth.total.argmax())
        return Alarm(
            raised=self._moment(wealth.rows - 1),
            began=self._moment(int(wealth.best_start[winner])),
            direction=martingale.DIRECTIONS[winner],
        )

    def monitor(self, ledger: Ledger) -> Monitor:
        wealth = self._wealth
        if self._before is not None and self._before.rows == wealth.rows:
            return self._before
        bets = zip(wealth.total.tolist(), wealth.best.tolist(), wealth.best_start.tolist(), strict=True)
        one_point_per_stride = {point.row // self._stride: point for point in self._history}
        return Monitor(
            rows=wealth.rows,
            counts=self._counts.tolist(),
            bets=[Bet(total=total, best=best, start=self._moment(start)) for total, best, start in bets],
            log10_evidence=round(self._latest, 6),
            log10_peak=round(self._peak, 6),
            alarm=self._alarm,
            history=list(one_point_per_stride.values()),
            counted=self._before.counted if self._before else [],
            remembered=ledger.remembered(),
        )
