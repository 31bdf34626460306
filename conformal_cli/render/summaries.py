"""The results of `calibrate`, `compare` and `drift` as tables and notes."""

import math
from typing import Any

from conformal_cli.errors import abridged, counted
from conformal_cli.render.report_view import auto_errors_by_class
from conformal_cli.render.view import Note, Row, Table, View, percentage
from conformal_cli.roles import NUMBER_ROLES
from conformal_cli.schema.calibration import AutoLane
from conformal_cli.tasks.cells import describe
from conformal_cli.tasks.table import promise_of
from conformal_cli.threshold import Threshold

_ROLES = ("label", *(role.name for role in NUMBER_ROLES), "fold", "example", "time", "origin", "step")
_SHOWN_THRESHOLDS = 6


def threshold_view(threshold: Threshold) -> View:
    layout, made = threshold.columns, threshold.provenance
    columns = [
        f"{role.replace('_', ' ')}: {getattr(layout, role)}" for role in _ROLES if getattr(layout, role) is not None
    ]
    if layout.probs:
        kind = "logits" if layout.logits else "probabilities"
        of = f"of class {layout.positive}" if layout.positive else f"({counted(len(threshold.classes or ()), 'class')})"
        if layout.has_lists:
            of = f"for the candidates in {layout.candidates}" if layout.candidates else "(partial lists)"
        columns.append(f"{kind}: {layout.pattern or abridged(list(layout.probs), 3)} {of}")
    lists = {"id": layout.key, "labels": layout.indicators, "by": layout.by, "series": layout.series}
    lists |= {"features": layout.features, "quantiles": layout.quantiles}
    lists |= {role: tuple(own[role] for own in layout.targets) for target in layout.targets[:1] for role in target}
    columns += [f"{role}: {abridged(list(names), 3)}" for role, names in lists.items() if names]
    tuning = f", {made.tuning_rows:,} of them for tuning" if made.tuning_rows else ""
    effective = f", worth {made.effective_rows:,.0f} after weighting" if made.effective_rows is not None else ""
    params = "".join(f", {name}={str(value).lower()}" for name, value in threshold.params.items())
    notes = [f"Read {counted(made.rows or 0, 'row')}{tuning}{effective}. Columns: {'; '.join(columns)}."]
    notes += [f"Method: {threshold.method}{params}." + (f" Auto {made.choice}." if made.choice else "")]
    notes += promise_of(threshold).summary(threshold) + made.hints
    entries = threshold.thresholds
    if len(entries) > _SHOWN_THRESHOLDS:
        values = [entry.threshold for entry in entries]
        notes.append(f"{len(entries):,} thresholds, from {min(values):.4g} to {max(values):.4g}.")
    else:
        notes += [f"Threshold {e.threshold:.6g} for {describe(e)} at alpha {e.alpha:g} (n = {e.n:,})." for e in entries]
    if threshold.auto_lane is not None:
        notes += _auto_lane_notes(threshold.auto_lane, threshold.classes or [])
    return [*map(Note, notes), Note(threshold.guarantee, strong=True)]


def _auto_lane_notes(lane: AutoLane, classes: list[str]) -> list[str]:
    cuts = abridged([f"{cut:g} for {name}" for cut, name in zip(lane.class_cuts, classes, strict=False)])
    passing = percentage(lane.passed / lane.n)
    notes = [f"Rows pass unseen from a top probability of {cuts or format(lane.cut, 'g')}: {passing} here."]
    counts = zip(classes, lane.wrong_by_class, lane.passed_by_class, strict=False)
    errors = {f"{name} ({wrong:,} of {rows:,})": wrong / rows for name, wrong, rows in counts if rows}
    return notes + auto_errors_by_class(errors)


def evidence(log10: float) -> str:
    return f"1e{math.floor(log10)}" if abs(log10) >= 5 else f"{10**log10:,.0f}" if log10 >= 2 else f"{10**log10:.2g}"


def moment(point: dict[str, Any]) -> str:
    return f"row {point['row']:,}" + (f" ({point['time']})" if "time" in point else "")


def drift_view(result: dict[str, Any]) -> View:
    claim = "the loss is within the tolerance" if "tolerance" in result else "nothing changed"
    alarms = [monitor for monitor in result["monitors"] if monitor["alarm"]]
    rows = [
        Row(
            [
                monitor["watches"].removeprefix("the "),
                f"{monitor['rows']:,}",
                f"{monitor['new_rows']:,}",
                evidence(monitor["log10_evidence"]),
                evidence(monitor["log10_peak"]),
                "DRIFT" if monitor["alarm"] else "",
            ],
            alert=bool(monitor["alarm"]),
        )
        for monitor in result["monitors"]
    ]
    view: View = [Note("Drift found" if alarms else "No drift found", alert=bool(alarms), strong=True)]
    view += [Table(["watching", "rows", "new", "evidence", "peak", ""], rows)] if rows else []
    view.append(
        Note(
            f"Evidence is the odds against '{claim}'. The alarm is at {evidence(result['log10_alarm'])}, "
            f"which calm data ever reaches with a chance of at most {result['level']:g}."
        )
    )
    for monitor in alarms:
        alarm = monitor["alarm"]
        change = f"moved {alarm['direction']} from about {moment(alarm['began'])}"
        view.append(
            Note(
                f"{monitor['watches'].capitalize()} {change}; the alarm came at {moment(alarm['raised'])}.", alert=True
            )
        )
        if monitor["leaning"] != alarm["direction"]:
            view.append(Note(f"Since then, the evidence has come to point {monitor['leaning']}.", alert=True))
    if any(monitor["alarm"]["raised"].get("time") is None for monitor in alarms):
        view.append(Note("With no --time, each run's rows are shuffled, so those numbers are no places in a file."))
    if rows and not any(monitor["monitor"] != "outputs" and monitor["rows"] for monitor in result["monitors"]):
        view.append(Note("No labels were seen, so this shows changed outputs, not lost coverage."))
    return [*view, Note(result["advice"], strong=True)] if alarms else view
