"""`report`: add up every chunk's sums, and turn them into figures and verdicts."""

import copy
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal_cli.errors import DataError, abridged, listed, quoted
from conformal_cli.options import Columns, Reporting
from conformal_cli.steps.cells import warn_of_look_alikes
from conformal_cli.steps.figures import item_outcome
from conformal_cli.steps.gate import gate, why_no_gate
from conformal_cli.steps.judging import Judge, Totals
from conformal_cli.steps.predict import warn_of_unseen_groups
from conformal_cli.steps.provenance import first_rows
from conformal_cli.steps.report_levels import Slice, level_figures
from conformal_cli.steps.report_plan import plan_report
from conformal_cli.steps.review import unknown_labels
from conformal_cli.steps.sums import ExampleCounts, Sums
from conformal_cli.tables.finder import Finder
from conformal_cli.tables.keys import keys_of, loose
from conformal_cli.tables.labels import near_miss_reason
from conformal_cli.tables.scan import Run, fold
from conformal_cli.tables.source import Source
from conformal_cli.threshold import Threshold
from conformal_cli.threshold.document import FORMAT_VERSION


@dataclass(frozen=True)
class Report:
    """Coverage and size, overall and by slice. `failures` says in words which gates failed."""

    _content: dict[str, Any]

    @property
    def failures(self) -> list[str]:
        return list(self._content["failures"])

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        """What `conformal report --json` prints."""
        return copy.deepcopy(self._content)

    def __repr__(self) -> str:
        return f"<Report {[{'alpha': level['alpha'], **level['overall']} for level in self._content['levels']]}>"


def report(source: Source, threshold: Threshold | None, flags: Columns, options: Reporting, run: Run) -> dict[str, Any]:
    finder = Finder(source, flags, threshold.columns if threshold else None)
    judge, threshold = plan_report(finder, threshold, options, run)
    totals = fold(source, judge.request(), judge, operator.add, run)
    tables = {key: _as_sums(table) for key, table in totals.tables.items()}
    count = 1 + max(level for level, _ in tables)
    levels = [
        level_figures(judge, judge.alphas[at], {k[1]: v for k, v in tables.items() if k[0] == at})
        for at in range(count)
    ]
    _check_labels(source.name, totals, levels[0], judge, threshold, run)
    warn_of_look_alikes((own["group"] for own in levels[0]["groups"]), run)
    content: dict[str, Any] = {"format_version": FORMAT_VERSION, "kind": judge.kind}
    content["controlled"] = _controlled(judge.kind, threshold)
    if threshold is not None:
        content |= {"method": threshold.method, "guarantee": threshold.guarantee}
        warn_of_unseen_groups(threshold, run.tally["unseen"], run)
        if _is_calibration_file(finder, judge, threshold, run.tally["rows"], levels[0]):
            run.warn(f"{source.name} is the calibration file itself, so this is no test. Report on other rows")
    if flags.truth is not None:
        content["truth"] = {"unmatched_rows": run.tally["unmatched"], "unused_labels": run.tally["unused_labels"]}
    content["levels"] = levels
    overall = levels[0]["overall"]
    if overall["rows"] == overall["unlabelled"] and (options.check or options.fail_under is not None):
        raise DataError(f"{source.name} has no labelled rows, so coverage cannot be checked. Wait for the labels")
    if threshold is not None and options.check:
        if judge.cells is None:
            content["check"] = {"applies": False, "reason": why_no_gate(threshold)}
        else:
            by_alpha = {
                alpha: tables[at, "cells"] for at, alpha in enumerate(judge.alphas[:count]) if alpha is not None
            }
            content["check"] = gate(threshold, judge.cells, judge.kind, by_alpha, options.level)
            if not content["check"]["tested"]:
                content["check"] = {"applies": False, "reason": "no labelled row is in a cell with a finite threshold"}
        if not content["check"]["applies"]:
            run.warn(f"--check does not apply: {content['check']['reason']}. Use --fail-under for a plain limit")
    return content | {"failures": _failures(content, options)}


def _as_sums(table: Sums | ExampleCounts) -> Sums:
    if isinstance(table, ExampleCounts):
        whole = table.reduced()
        table = item_outcome(whole.counts[0]).summed(whole.slices[0])
    return table.pooled(table.keys.to_pylist())


def _controlled(kind: str, threshold: Threshold | None) -> str:
    """The figure that the promise is about."""
    return "coverage" if kind != "items" else threshold.method if threshold else "recall"


def _check_labels(name: str, totals: Totals, level: Slice, judge: Judge, threshold: Threshold | None, run: Run) -> None:
    if judge.kind != "sets":
        return
    if threshold is not None and threshold.columns.score_column is None:
        if foreign := sorted(totals.members - {*keys_of(threshold.classes or []), ""}):
            raise DataError(f"{name}: the sets hold {listed(foreign)}, which the threshold does not know. Check -t")
        if totals.strangers:
            run.warn(unknown_labels(totals.strangers))
        return
    # With no list of classes, the sets' members stand in for it.
    labels = {own["class"] for own in level["classes"]}
    members = {loose(member): member for member in totals.members}
    for label in sorted(labels - totals.members):
        member = members.get(loose(label) or label)
        if member is not None and (member not in labels or member.casefold() == label.casefold()):
            raise DataError(f"{name}: the label {quoted(label)} {near_miss_reason(member)}, or pass -t FILE")
        if "|" in label and not totals.members.isdisjoint(label.split("|")):
            raise DataError(f"{name}: {quoted(label)} could be one label or several. Pass -t FILE, which tells")
    if labels and totals.members and labels.isdisjoint(totals.members):
        problem = f"no label ({listed(sorted(labels), 3)}) is a class in any set ({listed(sorted(totals.members), 3)})"
        if all(map(str.isdigit, labels)) and not any(map(str.isdigit, totals.members)):
            raise DataError(
                f"{name}: {problem}. If the labels are class positions, pass -t FILE, which has their order"
            )
        run.warn(f"{problem}. Check --label")


def _is_calibration_file(finder: Finder, judge: Judge, threshold: Threshold, rows: int, level: Slice) -> bool:
    made, overall = threshold.provenance, level["overall"]
    # Other rows can share the count and the first labels, but hardly the number covered as well.
    comparable = made.covered is not None and judge.kind == "sets" and not threshold.adapted
    if made.rows != rows or (comparable and overall["covered"] != made.covered):
        return False
    return made.first_rows == first_rows(finder, judge.reader.layout)


def _failures(content: dict[str, Any], options: Reporting) -> list[str]:
    failures, name = [], content["controlled"]

    def at(alpha: float | None) -> str:
        return f" at alpha {alpha}" if len(content["levels"]) > 1 else ""

    if failed := content.get("check", {}).get("failed"):
        slices = [
            f"{own['slice']}{at(own['alpha'])} ({own['coverage']:.1%} of {own['rows']:,}, p = {own['p_value']:.2g})"
            for own in failed
        ]
        failures.append(f"{name} is lower than chance explains for {abridged(slices)}")
    for level in content["levels"]:
        overall, where = level["overall"], at(level["alpha"])
        if options.fail_under is not None and (overall[name] or 0) < options.fail_under:
            failures.append(f"{name}{where} is {overall[name] or 0:.4g}, below --fail-under {options.fail_under:g}")
        measure = "mean_width" if "mean_width" in overall else "mean_set_size"
        size = np.inf if overall.get("unbounded") else overall.get(measure) or 0
        if options.max_size is not None and size > options.max_size:
            failures.append(f"{measure.replace('_', ' ')}{where} is {size:.6g}, above --max-size {options.max_size:g}")
    return failures
