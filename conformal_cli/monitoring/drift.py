"""`drift`: have the model's outputs, or its scores, stopped looking like those at calibration?"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.times import TimeColumn
from conformal_cli.core import martingale
from conformal_cli.errors import DataError, UsageError
from conformal_cli.monitoring.ledger import Ledger
from conformal_cli.monitoring.losses import watch_losses
from conformal_cli.monitoring.monitors import Watch
from conformal_cli.monitoring.sequence import Series, in_sequence
from conformal_cli.monitoring.trackers import Trackers
from conformal_cli.monitoring.verdict import Drift, Finding
from conformal_cli.monitoring.watched import read_series
from conformal_cli.options import ColumnOptions, DriftOptions, require
from conformal_cli.reporting.independence import refuse_dependent_calibration
from conformal_cli.schema.document import FORMAT_VERSION
from conformal_cli.schema.drift_state import DriftState, Monitor
from conformal_cli.sources.scan import Run
from conformal_cli.sources.source import Source
from conformal_cli.tasks.table import task_of
from conformal_cli.threads import in_order
from conformal_cli.threshold import Threshold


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
    require(references, task_of(threshold).why_no_drift)
    state = state or DriftState(
        format_version=FORMAT_VERSION, threshold=identity(threshold), level=options.level, monitors={}
    )
    if state.threshold != identity(threshold):
        raise DataError("the --state file was made for another threshold. Delete it to start anew, or name another")
    require(state.level == options.level, f"the --state file was started at --level {state.level:g}. Pass that level")
    finder = Finder(source, flags, threshold.columns)
    if options.tolerance is not None:
        require(not state.monitors, "the --state file was started without --tolerance. Name another")
        return watch_losses(finder, threshold, options, state, kept, run)
    require(state.losses is None, "the --state file was started with --tolerance. Pass that, or name another")
    refuse_dependent_calibration(finder, threshold, "drift")
    time = TimeColumn.find(finder, calendar=False)
    before: Mapping[Any, Monitor] = state.monitors
    ledgers = {name: Ledger(before[name].remembered if name in before else []) for name in references}
    parts = read_series(finder, threshold, time, before, ledgers if kept else {}, run)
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
    watched = {"scores": "the scores", "outputs": task_of(threshold).output_name}
    findings = [_finding(name, watched[name], monitor, before.get(name)) for name, monitor in after.items()]
    if not run.tally["rows"]:
        run.warn(f"{source.name} has no rows to watch, so nothing new was tested")
    advice = _advice(findings, threshold)
    return Drift(state.changed(monitors=after), findings, round(log_alarm / math.log(10), 3), advice)


def _jobs(watches: Mapping[str, Watch], parts: Sequence[Series]) -> Iterator[Callable[[], None] | None]:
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
