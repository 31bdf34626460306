"""`drift --tolerance`: have the issued sets or intervals missed more often than can be tolerated?"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import count_repeats
from conformal_cli.columns.times import period_name
from conformal_cli.core import Array
from conformal_cli.core.bets import loss_evidence
from conformal_cli.core.draws import combine, mix
from conformal_cli.core.ranks import runs_by_value
from conformal_cli.core.tracking import StepSizes
from conformal_cli.errors import DataError, counted
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Source
from conformal_cli.kinds.level_columns import percent
from conformal_cli.kinds.predictor import SplitPredictor, highest_covered, scores_covered
from conformal_cli.kinds.table import fitted_from
from conformal_cli.monitor.counting import ID, Ledger
from conformal_cli.monitor.outcomes import OutcomeReader, Outcomes, read_history
from conformal_cli.monitor.sequence import Series, in_sequence
from conformal_cli.monitor.verdict import HISTORY_POINTS, Drift, Finding
from conformal_cli.options import DriftOptions, require
from conformal_cli.schema.drift_state import Alarm, DriftState, Losses, Moment, PeriodCounts, Point
from conformal_cli.threshold import Threshold

# A period with this share of a busy one's rows counts in full, or ordinary ups and downs would slow every alarm.
_FULL_PERIOD = 0.8


@dataclass(frozen=True)
class _Observations:
    """In order. `rates` and `misses` are by level; `rows` counts the rows up to the end of each observation."""

    rates: Array
    misses: Array
    rows: Array | range
    name: Callable[[int], str | None]

    def moment(self, place: int, at_start: bool = False) -> Moment:
        row = self.rows[place]
        if at_start:
            row = self.rows[place - 1] + 1 if place else 1
        return Moment(row=int(row), time=self.name(place))


def watch_losses(
    finder: Finder, threshold: Threshold, options: DriftOptions, state: DriftState, kept: bool, run: Run
) -> Drift:
    tolerance, every = options.tolerance, options.every
    assert tolerance is not None
    require(finder.flags.time or not every, "--every needs --time COL")
    require(every or not kept, "with --tolerance, --state needs --time COL --every PERIOD. Or give the whole history")
    require(max(threshold.alphas) + tolerance < 1, "alpha and --tolerance together must be below 1")
    # The list of rows that an adapted threshold holds is adapt's own.
    reader = OutcomeReader.find(finder, threshold.changed(counted=[]), calendar=every is not None)
    require(
        reader.levels or threshold.columns.weight is None,
        "--tolerance with a weighted threshold needs what predict wrote, not raw scores",
    )
    if every is None:
        observations = _rows(finder.source, reader, run)
        new_rows = len(observations.rows)
    else:
        losses = state.losses or Losses(tolerance=tolerance, every=every, periods=[])
        require(
            (losses.tolerance, losses.every) == (tolerance, every),
            f"the --state file was started with --tolerance {losses.tolerance} --every {losses.every}. Pass those",
        )
        rows_before = sum(counts.rows for counts in losses.periods)
        losses = _with_new_periods(losses, finder.source, reader, kept, run)
        state = state.changed(losses=losses)
        observations = _periods(losses, np.add(threshold.alphas, tolerance))
        new_rows = sum(counts.rows for counts in losses.periods) - rows_before
    log_alarm = math.log(len(threshold.alphas) / options.level)
    findings = [
        _finding(observations, level, alpha, tolerance, log_alarm, new_rows)
        for level, alpha in enumerate(threshold.alphas)
    ]
    if not len(observations.rows):
        run.warn(f"{finder.source.name} has no labelled rows, so nothing was tested")
    advice = _advice(findings, observations.misses, tolerance, kept)
    return Drift(state, findings, round(log_alarm / math.log(10), 3), advice, tolerance)


def alarm_of(losses: Losses, alpha: float, level: float) -> Alarm | None:
    """For one alpha's periods that were counted elsewhere. `level` is its chance of a false alarm."""
    observations = _periods(losses, np.array([alpha + losses.tolerance]))
    return _finding(observations, 0, alpha, losses.tolerance, -math.log(level), 0).alarm


def _missed(rows: Outcomes, fitted: SplitPredictor[Any]) -> list[Array]:
    """For each level. Raw scores are judged as the threshold would have predicted them."""
    sides = fitted.scoring.sides
    if rows.misses:
        return [np.logical_or.reduce([rows.misses[alpha, side] for side in sides]) for alpha in fitted.alphas]
    cells = fitted.cells.of_truth(fitted.cells.first_cells(rows.groups), rows.labels, len(rows))
    by_level = []
    for alpha in fitted.alphas:
        highest = {
            side: highest_covered(fitted.scoring.form.with_slack(fitted.tables[alpha][side]))[cells] for side in sides
        }
        covered = [scores_covered(rows.scores[side], highest[side]) for side in sides]
        by_level.append(rows.labelled & ~np.logical_and.reduce(covered))
    return by_level


def _with_new_periods(losses: Losses, source: Source, reader: OutcomeReader, kept: bool, run: Run) -> Losses:
    ledger = Ledger(losses.remembered) if kept else None
    history = read_history(source, replace(reader, keeps_scores=not reader.levels), losses.every, ledger, run)
    if ledger is not None:
        ledger.warn(run)
        losses = losses.changed(remembered=ledger.remembered())
    if not history.fresh.any():
        return losses
    by_period = {counts.period: [counts.rows, *counts.misses] for counts in losses.periods}
    missed = _missed(history.outcomes, fitted_from(reader.threshold))
    for period, places in runs_by_value(history.steps):
        fresh = history.fresh[places]
        new = [int(np.count_nonzero(fresh)), *(int(np.count_nonzero(marks[places] & fresh)) for marks in missed)]
        if new[0]:
            by_period[period] = np.add(by_period.get(period, 0), new).tolist()
    counts = [
        PeriodCounts(period=period, rows=rows, misses=misses) for period, (rows, *misses) in sorted(by_period.items())
    ]
    return losses.changed(periods=counts)


def _periods(losses: Losses, bounds: Array) -> _Observations:
    """A quiet period is filled up with rows that miss at just the bound, so that it is evidence for its own only."""
    rows = np.array([counts.rows for counts in losses.periods], int)
    misses = np.array([counts.misses for counts in losses.periods]).reshape(-1, len(bounds)).T
    step_sizes = StepSizes()
    sizes = np.maximum(rows, [_FULL_PERIOD * step_sizes.add(counts.rows) for counts in losses.periods])
    rates = (misses + bounds[:, None] * (sizes - rows)) / sizes

    def name(place: int) -> str:
        return period_name(losses.periods[place].period, losses.every)

    return _Observations(rates, misses.sum(axis=1), np.cumsum(rows), name)


def _rows(source: Source, reader: OutcomeReader, run: Run) -> _Observations:
    """Each row is an observation, in the order of its time and then of a hash."""
    fitted = fitted_from(reader.threshold)
    parts: list[Series] = []
    for (_, file), of_file in groupby(reader.scan(source, run), lambda judged: (judged.part, judged.file)):
        keys = []
        for judged in of_file:
            outcomes, rows, times = judged.outcomes, judged.fingerprints, judged.times
            if not outcomes.labelled.all():
                places = np.flatnonzero(outcomes.labelled)
                outcomes, rows, times = outcomes[places], rows[places], None if times is None else times[places]
            missed = _missed(outcomes, fitted)
            order = mix(rows.whole)
            if ID in rows.known_by:
                keys.append(rows.keys)
            if ID not in rows.known_by or rows.known_by == (ID,):
                # Such rows can look alike without being one row.
                first = len(parts) << 32
                order = combine(order, np.arange(first, first + len(order), dtype=np.uint64))
            parts.append(Series(order, times, dict(enumerate(missed))).in_order())
        if repeats := count_repeats(keys):
            raise DataError(
                f"{file}: {counted(repeats, 'row')} repeat the id of another, and each row is taken as independent. "
                "Pass --time COL --every PERIOD, or --id none"
            )
    slabs = [(slab.values, slab.times) for slab in in_sequence(parts)]
    rates = np.array(
        [
            np.concatenate([np.empty(0, bool), *(values[level] for values, _ in slabs)])
            for level in range(len(fitted.alphas))
        ],
        bool,
    )
    misses, time = rates.sum(axis=1), reader.time
    if time is None or not slabs:
        return _Observations(rates, misses, range(1, rates.shape[1] + 1), lambda place: None)
    times = np.concatenate([times for _, times in slabs if times is not None])
    return _Observations(rates, misses, range(1, len(times) + 1), lambda place: time.show(times[place]))


def _finding(
    observations: _Observations, level: int, alpha: float, tolerance: float, log_alarm: float, new_rows: int
) -> Finding:
    evidence = loss_evidence(observations.rates[level], alpha + tolerance, log_alarm)
    log10 = evidence.log_wealth / math.log(10)
    alarm = None
    if evidence.raised is not None and evidence.began is not None:
        began = observations.moment(evidence.began, at_start=True)
        alarm = Alarm(raised=observations.moment(evidence.raised), began=began, direction="up")
    shown = range(0, len(log10), max(math.ceil(len(log10) / HISTORY_POINTS), 1))
    history = [
        Point(**observations.moment(place).to_dict(), log10_evidence=round(float(log10[place]), 3)) for place in shown
    ]
    return Finding(
        name="coverage",
        watches=f"the misses at {percent(alpha)}%",
        rows=int(observations.rows[-1]) if len(log10) else 0,
        new_rows=new_rows,
        log10_evidence=round(float(log10[-1]), 4) if len(log10) else 0.0,
        log10_peak=round(float(log10.max(initial=0)), 4),
        leaning="up",
        alarm=alarm,
        history=history,
        alpha=alpha,
    )


def _advice(findings: Sequence[Finding], misses: Array, tolerance: float, kept: bool) -> str:
    for finding in findings:
        if finding.alarm is not None and finding.alpha is not None:
            since = f" from about {finding.alarm.began.time}" if finding.alarm.began.time else ""
            reset = "Then delete the --state file, and leave" if kept else "Leave"
            return (
                f"Coverage fell below {(1 - finding.alpha - tolerance) * 100:.4g}%{since}. Look at the model and "
                f"its inputs, and calibrate on recent rows. {reset} a mended stretch out with --since."
            )
    for finding, missed in zip(findings, misses, strict=True):
        if finding.alpha is not None and missed > (finding.alpha + tolerance) * finding.rows:
            return (
                f"Coverage so far is {1 - missed / finding.rows:.1%}, past the tolerance, but too few observations "
                "are low to rule out chance. See where with `conformal report --time COL`."
            )
    return "Nothing to do."
