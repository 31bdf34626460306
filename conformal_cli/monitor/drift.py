"""`drift`: have the model's outputs, or its scores, stopped looking like those at calibration?"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Protocol, cast

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import Keys, compacted, count_repeats, dependent_rows
from conformal_cli.columns.times import TimeColumn
from conformal_cli.core import Array
from conformal_cli.core import bets as martingale
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import Scoring
from conformal_cli.core.draws import Purpose, combine, shuffled, uniform, value_keys
from conformal_cli.core.rows import NOT_READ, ClassRows, NumberRows, Rows, ScoreRows
from conformal_cli.core.ties import to_float32
from conformal_cli.errors import DataError, UsageError
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.binding import bind, refuse_dependent_calibration
from conformal_cli.kinds.cells import recipe_groups
from conformal_cli.kinds.table import is_ready_made, reader_of, require_taken, scoring_of, spec_of
from conformal_cli.layout import SCORE, GivenScores, Layout
from conformal_cli.monitor.counting import Fingerprints, LabelledKeys, Ledger
from conformal_cli.monitor.outcomes import NewClasses
from conformal_cli.monitor.sequence import Series, in_sequence
from conformal_cli.monitor.tolerance import watch_losses
from conformal_cli.monitor.trackers import Trackers
from conformal_cli.monitor.verdict import HISTORY_POINTS, Drift, Finding
from conformal_cli.options import ColumnOptions, DriftOptions, require
from conformal_cli.schema.calibration import Edges
from conformal_cli.schema.document import FORMAT_VERSION
from conformal_cli.schema.drift_state import Alarm, Bet, DriftState, Moment, Monitor, Point
from conformal_cli.threads import in_order
from conformal_cli.threshold import Threshold
from conformal_cli.values.keys import category_keys


def identity(threshold: Threshold) -> str:
    """The same before and after adapting, which changes neither the scores nor their reference."""
    parts = (json.dumps(threshold.reference.to_dict()), threshold.alphas, threshold.columns.by, threshold.per_class)
    return hashlib.sha256(repr((*parts, threshold.seed)).encode()).hexdigest()[:16]


def watch_for_drift(
    source: Source,
    threshold: Threshold,
    flags: ColumnOptions,
    options: DriftOptions,
    state: DriftState | None,
    run: Run,
    kept: bool,
) -> Drift:
    """If the state is to be `kept`, it also records which rows were counted."""
    references = {name: edges for name in ("scores", "outputs") if (edges := getattr(threshold.reference, name))}
    require_taken(threshold, "drift")
    require(references, "drift cannot watch a long table, since the rows of one example are not independent")
    state = state or DriftState(
        format_version=FORMAT_VERSION, threshold=identity(threshold), level=options.level, monitors={}
    )
    if state.threshold != identity(threshold):
        raise DataError("the --state file was made for another threshold. Delete it to start anew, or name another")
    require(state.level == options.level, f"the --state file was started at --level {state.level}. Pass that level")
    finder = Finder(source, flags, spec_of(threshold))
    if options.tolerance is not None:
        require(not state.monitors, "the --state file was started without --tolerance. Name another")
        return watch_losses(finder, threshold, options, state, kept, run)
    require(state.losses is None, "the --state file was started with --tolerance. Pass that, or name another")
    refuse_dependent_calibration(finder, threshold, "drift")
    time = TimeColumn.find(finder, calendar=False)
    before: Mapping[Any, Monitor] = state.monitors
    ledgers = {name: _ledger(before.get(name), threshold) for name in references}
    parts = _read_series(finder, threshold, time, ledgers if kept else {}, run)
    log_alarm = math.log(len(references) / options.level)
    watches = {}
    for name in references:
        if parts and name in parts[0].values:
            new_rows = sum(int(np.count_nonzero(~np.isnan(part.values[name]))) for part in parts)
            show = time.show if time else str
            watches[name] = Watch(before.get(name), references[name], new_rows, show, threshold.seed, log_alarm)
    list(in_order(_jobs(watches, parts), run.threads))
    for ledger in ledgers.values():
        ledger.warn(run)
    after: dict[Any, Monitor] = {**before, **{name: watch.monitor(ledgers[name]) for name, watch in watches.items()}}
    after = {name: monitor for name, monitor in after.items() if monitor.rows}
    watched = {"scores": "the scores"}
    if "outputs" in after:
        watched["outputs"] = cast(Watchable, scoring_of(threshold)).output_name
    findings = [_finding(name, watched[name], monitor, before.get(name)) for name, monitor in after.items()]
    if not run.tally["rows"]:
        run.warn(f"{source.name} has no rows to watch, so nothing new was tested")
    advice = _advice(findings, threshold)
    return Drift(state.changed(monitors=after), findings, round(log_alarm / math.log(10), 3), advice)


def _ledger(before: Monitor | None, threshold: Threshold) -> Ledger:
    remembered, first_release = (before.remembered, before.counted) if before else ([], [])
    return Ledger(remembered, first_release, threshold.reference.outputs)


def _jobs(watches: Mapping[str, "Watch"], parts: Sequence[Series]) -> Iterator[Callable[[], None] | None]:
    """The next slab is sorted while the monitors follow this one."""
    for slab in in_sequence(parts, prefer="scores"):
        # Waits for the slab before, since a monitor takes its rows in turn.
        yield None
        for name, watch in watches.items():
            yield partial(watch.follow, slab.values[name], slab.times)


def _finding(name: str, watches: str, monitor: Monitor, before: Monitor | None) -> Finding:
    # An alarm keeps the direction that it was raised with; this is that of the bet that leads now.
    leading_bet = int(np.argmax([bet.total for bet in monitor.bets]))
    return Finding(
        name=name,
        watches=watches,
        rows=monitor.rows,
        new_rows=monitor.rows - (before.rows if before else 0),
        log10_evidence=monitor.log10_evidence,
        log10_peak=monitor.log10_peak,
        leaning=martingale.DIRECTIONS[leading_bet],
        alarm=monitor.alarm,
        history=monitor.history,
    )


def _remedy(threshold: Threshold) -> str:
    try:
        Trackers(threshold)
    except UsageError:
        return "Calibrate on recent rows."
    return "Calibrate on recent rows, or run `conformal adapt` nightly."


def _advice(findings: Sequence[Finding], threshold: Threshold) -> str:
    scores = next((finding for finding in findings if finding.name == "scores"), None)
    if scores is not None and scores.alarm is not None:
        remedy = _remedy(threshold)
        if scores.leaning == "up":
            return f"Errors have grown, so coverage is likely below target. {remedy}"
        if scores.alarm.direction == "up":
            return f"Errors grew for a time, so coverage likely fell below target. {remedy}"
        return f"Errors have shrunk or shifted, so coverage is likely off target. {remedy}"
    if any(finding.alarm for finding in findings):
        return (
            "The model's outputs have changed, which may or may not cost coverage. Look at the inputs, label "
            "some recent rows, and run `conformal report --check`."
        )
    return "Nothing to do."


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
        self._edge_values = to_float32(np.array(edges.values))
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


@dataclass(frozen=True)
class _Chunk:
    part: int
    file: str
    series: Series
    ids: Keys | None
    unknown_labels: Mapping[str, int]
    fingerprints: Fingerprints | None = None
    old_keys: LabelledKeys | None = None


def _read_series(
    finder: Finder, threshold: Threshold, time: TimeColumn | None, ledgers: Mapping[Any, Ledger], run: Run
) -> list[Series]:
    """Each row's output and score, or NaN where it is not to count. Each part is in order.

    With `ledgers`, rows that a monitor has counted are left out, and the others entered.
    """
    bound, layout = _layout(finder, threshold)
    if not threshold.reference.outputs and SCORE not in layout.roles:
        finder.needed("label", "the labels, which a threshold made from ready-made scores needs to see drift")
    scoring = cast(Watchable, scoring_of(bound))
    reader = reader_of(bound, layout, "optional", keyed=True)
    needs_old_keys = any(ledger.first_release for ledger in ledgers.values())

    def extract(chunk: Chunk) -> tuple[Rows, Array | None]:
        return reader.extract(chunk), time.read(chunk) if time else None

    def read(chunk: Chunk) -> _Chunk:
        rows, times = chunk.checked(extract)
        groups = recipe_groups(bound, rows.by)
        row_keys = combine(rows.keys, value_keys(rows.output))
        if groups is not None:
            row_keys = combine(row_keys, category_keys(groups))
        if bound.randomised and rows.draw_keys is None:
            # With no id, predict makes no draws. But calibration's scores had them, so comparable ones need them too.
            rows.draw_keys = row_keys if times is None else combine(row_keys, times.view(np.uint64))
        # By a hash, so that an export sorted by score or by label raises no alarm.
        series = Series(shuffled(bound.seed, Purpose.ORDER, row_keys), times, _values(threshold, scoring, rows))
        ids = rows.keys if layout.key else None
        countable = None if ids is None else compacted(ids)
        if not ledgers:
            return _Chunk(chunk.part, chunk.file, series.in_order(), countable, rows.unknown_labels)
        labels = None if rows.label is NOT_READ else value_keys(rows.label)
        fingerprints = Fingerprints.of(chunk, ids, groups, times, rows.output_keys, None, labels)
        old_keys = LabelledKeys.of(chunk, replace(rows, label=NOT_READ), ids, groups, times) if needs_old_keys else None
        return _Chunk(chunk.part, chunk.file, series, countable, rows.unknown_labels, fingerprints, old_keys)

    parts = []
    new_classes = NewClasses(bound)
    scanned = scan(finder.source, reader.request(time.name if time else None), read, run)
    # Another file may use the same ids for other rows, as nightly exports that count from 0 do.
    for (_, file), of_file in groupby(scanned, lambda chunk: (chunk.part, chunk.file)):
        chunks = list(of_file)
        for chunk in chunks:
            new_classes.add(chunk.unknown_labels)
        series = _uncounted(chunks, ledgers) if ledgers else [chunk.series for chunk in chunks]
        if repeats := count_repeats([chunk.ids for chunk in chunks if chunk.ids is not None]):
            joined = bool(finder.source.join.key)
            series = [_without_copies(Series.concat(series).in_order(), repeats, file, layout.key, joined)]
        parts += series
    new_classes.warn(run)
    return parts


def _layout(finder: Finder, threshold: Threshold) -> tuple[Threshold, Layout]:
    if is_ready_made(threshold) and (column := finder.role(SCORE.name)) is not None:
        return threshold, GivenScores(score_column=column).with_key(finder.key())
    bound, layout = bind(threshold, finder, labelled=True)
    return bound, replace(layout, weight=None)


class Watchable(Scoring[Any], Protocol):
    """The arithmetic of a kind whose threshold has reference scores."""

    output_name: str

    def watched(self, scores: Scores) -> Array:
        """One score for each row, as the reference has them."""


def _values(threshold: Threshold, scoring: Watchable, rows: Rows) -> dict[str, Array]:
    values = {}
    if threshold.reference.scores and (usable := _with_scores(rows)) is not None:
        scores = scoring.watched(scoring.scores(rows, Purpose.PREDICTION))
        values["scores"] = np.where(usable, to_float32(scores), np.float32(np.nan))
    if threshold.reference.outputs:
        values["outputs"] = to_float32(rows.output)
    return values


def _with_scores(rows: Rows) -> Array | None:
    """Which rows have a score like those of calibration; None if the input has neither scores nor labels."""
    match rows:
        case ScoreRows() if rows.has_labels:
            # Known anomalies were left out of calibration too.
            return ~rows.marks[0]
        case ScoreRows() | ClassRows(given_scores=np.ndarray()) | NumberRows(numbers={SCORE.name: _}):
            return np.ones(rows.count, bool)
    return None if rows.label is NOT_READ else rows.labelled


def _uncounted(chunks: Sequence[_Chunk], ledgers: Mapping[Any, Ledger]) -> list[Series]:
    """For the chunks of one file."""
    rows = Fingerprints.concat([chunk.fingerprints for chunk in chunks if chunk.fingerprints is not None])
    old_keys = [chunk.old_keys for chunk in chunks if chunk.old_keys is not None]
    ends = np.cumsum([len(chunk.series.order) for chunk in chunks])
    for name in chunks[0].series.values:
        wanted = np.concatenate([~np.isnan(chunk.series.values[name]) for chunk in chunks])
        # A label that arrives later changes nothing for the outputs.
        own = replace(rows, labels=np.zeros_like(rows.labels)) if name == "outputs" else rows
        fresh = ledgers[name].fresh_in_file(own, wanted, chunks[0].file, old_keys)
        for chunk, of_chunk in zip(chunks, np.split(fresh, ends[:-1]), strict=True):
            chunk.series.values[name] = np.where(of_chunk, chunk.series.values[name], np.float32(np.nan))
    return [chunk.series.in_order() for chunk in chunks]


def _without_copies(series: Series, repeated_ids: int, file: str, key: Sequence[str], joined: bool) -> Series:
    """A row that is simply there twice counts once. Any other repeat of an id is refused."""
    columns = [series.order, *(value_keys(np.nan_to_num(values)) for values in series.values.values())]
    if series.times is not None:
        columns.append(series.times.view(np.uint64))
    copies = np.flatnonzero(np.logical_and.reduce([column[1:] == column[:-1] for column in columns])) + 1
    if dependent := repeated_ids - len(copies):
        raise dependent_rows(file, key, dependent, "drift", joined)
    return series[np.delete(np.arange(len(series.order)), copies)]
