"""`drift`: have the model's outputs, or its scores, stopped looking like those at calibration?"""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conformal_cli.errors import DataError
from conformal_cli.maths import Array, martingale
from conformal_cli.maths.draws import Purpose, combine, order_of, shuffled, uniform, value_keys
from conformal_cli.options import Columns, Watching, require
from conformal_cli.records import record
from conformal_cli.steps.binding import bind
from conformal_cli.steps.cells import recipe_groups
from conformal_cli.steps.identity import Sightings, row_contents, row_identities
from conformal_cli.steps.scoring import Scorer, row_reader
from conformal_cli.tables.chunk import Chunk
from conformal_cli.tables.finder import Finder
from conformal_cli.tables.layout import Layout
from conformal_cli.tables.rows import Rows
from conformal_cli.tables.scan import Run, in_order, scan
from conformal_cli.tables.source import Source
from conformal_cli.tables.times import TimeColumn
from conformal_cli.threshold import Threshold
from conformal_cli.threshold.document import FORMAT_VERSION
from conformal_cli.threshold.drift_state import Alarm, Bet, DriftState, Moment, Monitor, MonitorName, Point
from conformal_cli.threshold.ledger import Ledger
from conformal_cli.threshold.model import Edges

_HISTORY_POINTS = 400


@record
class Drift:
    state: DriftState
    new_rows: dict[MonitorName, int]
    watched: dict[MonitorName, str]
    # The evidence, as a power of ten, at which a monitor raises the alarm.
    log10_alarm: float

    @property
    def alarm(self) -> bool:
        return any(monitor.alarm for monitor in self.state.monitors.values())

    @property
    def advice(self) -> str:
        scores = self.state.monitors.get("scores")
        remedy = "Calibrate on recent rows, or run `conformal adapt` nightly."
        if scores and scores.alarm and _leaning(scores) == "up":
            return f"Errors have grown, so coverage is likely below target. {remedy}"
        if scores and scores.alarm and scores.alarm.direction == "up":
            return f"Errors grew for a time, so coverage likely fell below target. {remedy}"
        if scores and scores.alarm:
            return f"Errors have shrunk or shifted, so coverage is likely off target. {remedy}"
        if self.alarm:
            return (
                "The model's outputs have changed, which may or may not cost coverage. Look at the inputs, label "
                "some recent rows, and run `conformal report --check`."
            )
        return "Nothing to do."

    def to_dict(self) -> dict[str, Any]:
        monitors = [
            {
                "monitor": name,
                "watches": self.watched[name],
                "rows": monitor.rows,
                "new_rows": self.new_rows.get(name, 0),
                "log10_evidence": monitor.log10_evidence,
                "log10_peak": monitor.log10_peak,
                "leaning": _leaning(monitor),
                "alarm": monitor.alarm and monitor.alarm.to_dict(),
            }
            for name, monitor in self.state.monitors.items()
        ]
        summary = {"drift": self.alarm, "level": self.state.level, "log10_alarm": self.log10_alarm}
        return {"format_version": FORMAT_VERSION, **summary, "monitors": monitors, "advice": self.advice}


def _leaning(monitor: Monitor) -> str:
    """Which way the bet that leads now points. An alarm keeps the direction that it was raised with."""
    return "up" if martingale.BETS_ON_RISE[int(np.argmax([bet.total for bet in monitor.bets]))] else "down"


@record
class _Series:
    """What one monitor watches, in the input's order."""

    values: Array
    order: Array
    times: Array | None
    seen: Sightings | None


def identity(threshold: Threshold) -> str:
    """The same before and after adapting, which changes neither the scores nor their reference."""
    parts = (json.dumps(threshold.reference.to_dict()), threshold.alphas, threshold.columns.by, threshold.per_class)
    return hashlib.sha256(repr((*parts, threshold.seed)).encode()).hexdigest()[:16]


def drift(
    source: Source,
    threshold: Threshold,
    flags: Columns,
    options: Watching,
    state: DriftState | None,
    run: Run,
    kept: bool,
) -> Drift:
    """If the state is to be `kept`, it also records which rows were counted."""
    references = {name: edges for name in ("scores", "outputs") if (edges := getattr(threshold.reference, name))}
    require(references, "drift cannot watch a long table, since the items of one example are not independent")
    state = state or DriftState(
        format_version=FORMAT_VERSION, threshold=identity(threshold), level=options.level, monitors={}
    )
    if state.threshold != identity(threshold):
        raise DataError("the --state file was made for another threshold. Delete it to start anew, or name another")
    require(state.level == options.level, f"the --state file was started at --level {state.level:g}. Pass that level")
    finder = Finder(source, flags, threshold.columns)
    time = TimeColumn.find(finder, calendar=False)
    series = _read(finder, threshold, time, kept, run)
    log_alarm = math.log(len(references) / options.level)
    show = time.show if time else str
    jobs = [
        partial(_watch, state.monitors.get(name), references[name], series[name], threshold.seed, log_alarm, show)
        for name in series
    ]
    monitors = dict(zip(series, in_order(jobs, run.threads), strict=True))
    new_rows = {
        name: m.rows - (state.monitors[name].rows if name in state.monitors else 0) for name, m in monitors.items()
    }
    monitors = {name: monitor for name, monitor in (state.monitors | monitors).items() if monitor.rows}
    output = "the prediction" if threshold.task == "regression" else "the top probability"
    watched: dict[MonitorName, str] = {"scores": "the scores", "outputs": output}
    return Drift(state.changed(monitors=monitors), new_rows, watched, round(log_alarm / math.log(10), 3))


def _layout(finder: Finder, threshold: Threshold) -> tuple[Threshold, Layout]:
    ready_made = threshold.columns.score_column is not None and threshold.task != "outlier"
    if ready_made and (column := finder.role("score_column")) is not None:
        return threshold, Layout(id=finder.role("id"), score_column=column)
    bound, layout = bind(threshold, finder, labelled=True)
    return bound, replace(layout, weight=None)


def _read(
    finder: Finder, threshold: Threshold, time: TimeColumn | None, kept: bool, run: Run
) -> dict[MonitorName, _Series]:
    bound, layout = _layout(finder, threshold)
    reader, scorer = row_reader(bound, layout, "optional", keyed=True), Scorer(bound)
    # The reference of ready-made scores holds 1 - p, not -p.
    offset = 1.0 if threshold.task == "scores" and bound.method == "lac" else 0.0

    def extract(chunk: Chunk) -> tuple[Rows, Array | None]:
        return reader.extract(chunk), time.read(chunk) if time else None

    def watch(chunk: Chunk) -> dict[MonitorName, _Series]:
        rows, times = chunk.checked(extract)
        assert rows.keys is not None
        # By a hash, so that an export sorted by score or by label raises no alarm.
        order = shuffled(bound.seed, Purpose.ORDER, combine(rows.keys, value_keys(rows.output)))
        seen = None
        if kept:
            ids = row_identities(
                chunk, rows.keys if layout.id is not None else None, recipe_groups(bound, rows.by), times
            )
            contents = row_contents(replace(rows, label=None), times)
            seen = Sightings(ids, contents, np.full(rows.count, chunk.part, np.int32))
        found: dict[MonitorName, _Series] = {}
        if threshold.reference.outputs:
            found["outputs"] = _Series(martingale.comparable(rows.output), order, times, seen)
        if threshold.reference.scores and (rows.score is not None or rows.label is not None):
            usable = np.ones(rows.count, bool) if rows.labelled is None or rows.score is not None else rows.labelled
            usable = usable & ~rows.marks[0] if rows.marks is not None else usable
            scores = scorer.true_scores(rows, Purpose.PREDICTION)[bound.sides[-1]][usable] + offset
            own_times = None if times is None else times[usable]
            found["scores"] = _Series(martingale.comparable(scores), order[usable], own_times, seen and seen[usable])
        return found

    if not threshold.reference.outputs and layout.score_column is None:
        finder.needed("label", "the labels, which a threshold made from ready-made scores needs to see drift")
    parts = list(scan(finder.source, reader.request(time.name if time else None), watch, run))
    return {name: _joined([part[name] for part in parts]) for name in sorted(parts[0] if parts else (), reverse=True)}


def _joined(parts: list[_Series]) -> _Series:
    times = [part.times for part in parts if part.times is not None]
    seen = [part.seen for part in parts if part.seen is not None]
    values, order = np.concatenate([part.values for part in parts]), np.concatenate([part.order for part in parts])
    return _Series(values, order, np.concatenate(times) if times else None, Sightings.concat(seen) if seen else None)


def _in_sequence(series: _Series, ledger: Ledger) -> Array:
    """The rows not yet counted, by time and then by hash."""
    rows = order_of(series.order)
    rows = rows if series.seen is None else rows[series.seen.count(ledger)[rows]]
    return rows if series.times is None else rows[np.argsort(series.times[rows], kind="stable")]


def _watch(
    before: Monitor | None, edges: Edges, series: _Series, seed: int, log_alarm: float, show: Callable[[Any], str]
) -> Monitor:
    ledger = Ledger(before.counted if before else [])
    sequence = _in_sequence(series, ledger)
    if before and not len(sequence):
        return before
    counts = np.array(before.counts) if before else martingale.first_counts(edges.n)
    if len(counts) != len(edges.values) + 1:
        raise DataError("the --state file does not fit the threshold's reference. Delete it to start anew")
    wealth, known = martingale.Wealth.fresh(), {}
    if before:
        total, best, start = zip(*((bet.total, bet.best, bet.start.row - 1) for bet in before.bets), strict=True)
        wealth = martingale.Wealth(before.rows, np.array(total), np.array(best), np.array(start))
        known = {bet.start.row - 1: bet.start for bet in before.bets}
    first = wealth.rows

    def moment(row: int) -> Moment:
        fresh = series.times is not None and first <= row < first + len(sequence)
        return known.get(row) or Moment(row=row + 1, time=show(series.times[sequence[row - first]]) if fresh else None)  # type: ignore[index]

    alarm, history = (before.alarm, list(before.history)) if before else (None, [])
    latest, peak = 0.0, before.log10_peak if before else 0.0
    stride = -(-(first + len(sequence)) // _HISTORY_POINTS)
    values, draws = martingale.comparable(np.array(edges.values)), np.array(edges.draws)
    for start_at in range(0, len(sequence), martingale.STEP_ROWS):
        step = series.values[sequence[start_at : start_at + martingale.STEP_ROWS]]
        # Draws follow the row's number, so that one run and the same rows in several runs agree.
        numbers = np.arange(wealth.rows, wealth.rows + len(step), dtype=np.uint64)
        bins = martingale.bins_of(step, uniform(seed, Purpose.DRIFT_TIE, numbers), values, draws)
        p = martingale.urn_p_values(bins, uniform(seed, Purpose.DRIFT_SMOOTHING, numbers), counts)
        after, evidence = wealth.bet(p)
        if alarm is None and (crossed := evidence >= log_alarm).any():
            then = wealth.bet(p[: crossed.argmax() + 1])[0]
            winner = int(then.total.argmax())
            began = moment(int(then.best_start[winner]))
            alarm = Alarm(
                raised=moment(then.rows - 1), began=began, direction="up" if martingale.BETS_ON_RISE[winner] else "down"
            )
        evidence = evidence / math.log(10)
        for row in range(wealth.rows + -(wealth.rows + 1) % stride, after.rows, stride):
            history.append(Point(**moment(row).to_dict(), log10_evidence=round(evidence[row - wealth.rows], 3)))
        wealth, latest, peak = after, evidence[-1], max(peak, evidence.max())
    bets = zip(wealth.total.tolist(), wealth.best.tolist(), wealth.best_start.tolist(), strict=True)
    return Monitor(
        rows=wealth.rows,
        counts=counts.tolist(),
        bets=[Bet(total=total, best=best, start=moment(start)) for total, best, start in bets],
        log10_evidence=round(latest, 6),
        log10_peak=round(peak, 6),
        alarm=alarm,
        history=list({point.row // max(stride, 1): point for point in history}.values()),
        counted=ledger.runs(),
    )
