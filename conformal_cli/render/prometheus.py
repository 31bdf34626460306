"""A report, a drift test or a job as gauges, for node_exporter's textfile collector.

The collector serves all files of a folder together. So a metric has the same help and label names in every file, the
label `output` keeps one file's series apart from another's, and no sample has a timestamp.
"""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from conformal_cli.render.report import gap_name

_PREFIX = "conformal_"
_HELP = {
    "target_ratio": "The share that is promised: 1 - alpha.",
    "class_target_ratio": "The share that is promised to a class, where classes have rates of their own.",
    "controlled_ratio": "The measured share that the promise is about, such as coverage.",
    "controlled_low_ratio": "The lower end of the 95% interval of the measured share.",
    "controlled_high_ratio": "The upper end of the 95% interval of the measured share.",
    "mean_set_size": "The mean number of classes or items kept.",
    "mean_width": "The mean width of the intervals that are neither empty nor unbounded, in the label's unit.",
    "unbounded_rows": "The rows whose interval is unbounded.",
    "rows": "The rows, or the examples of a long table.",
    "labelled_rows": "The rows or examples that have a label.",
    "gaps": "The slices with low coverage that --gaps found.",
    "gap_share_ratio": "The share of the labelled rows that lie in a gap.",
    "gap_columns": "The columns that --gaps searched.",
    "gates_passed": "0 if a gate of the report failed, else 1.",
    "drift_alarm": "1 if any monitor has raised the alarm, else 0.",
    "drift_alarm_evidence_log10": "The evidence at which a monitor raises the alarm, as a power of ten.",
    "drift_monitor_alarm": "1 if this monitor has raised the alarm, else 0.",
    "drift_evidence_log10": "The odds against 'nothing changed', as a power of ten.",
    "drift_peak_evidence_log10": "The highest evidence so far, as a power of ten.",
    "drift_rows": "The rows that this monitor has counted in all runs.",
    "drift_new_rows": "The rows that this monitor counted in the last run.",
    "alarm": "1 if the job has raised this alarm, else 0.",
    "failed_files": "The files that the job could not use in its last run.",
    "written_timestamp_seconds": "When this result was written, in seconds since 1970.",
}


class _Gauges(Collector):
    def __init__(self, output: str, command: str) -> None:
        # A file's name need not be UTF-8, but a label must.
        self._output = output.encode(errors="backslashreplace").decode()
        self._families: dict[str, GaugeMetricFamily] = {}
        self.add("written_timestamp_seconds", time.time(), {"command": command})

    def add(self, name: str, value: float | None, labels: dict[str, str]) -> None:
        if value is None:
            return
        if name not in self._families:
            self._families[name] = GaugeMetricFamily(_PREFIX + name, _HELP[name], labels=["output", *labels])
        self._families[name].add_metric([self._output, *labels.values()], float(value))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._families.values()

    def text(self) -> str:
        return generate_latest(self).decode()


def report_metrics(report: dict[str, Any], output: str) -> str:
    gauges = _Gauges(output, "report")
    _add_report(gauges, report)
    return gauges.text()


def job_metrics(
    report: dict[str, Any] | None, alphas: Sequence[float], alarms: Mapping[str, bool], failed_files: int, output: str
) -> str:
    """Before the first row there is no report, but the `alphas` give the target."""
    gauges = _Gauges(output, "run")
    gauges.add("failed_files", failed_files, {})
    for name, is_raised in alarms.items():
        gauges.add("alarm", is_raised, {"alarm": name})
    if report is None:
        for alpha in alphas:
            _add_target(gauges, alpha)
    else:
        _add_report(gauges, report)
    return gauges.text()


def _add_target(gauges: _Gauges, alpha: float) -> None:
    gauges.add("target_ratio", round(1 - alpha, 12), {"alpha": _alpha_label(alpha)})


def _add_report(gauges: _Gauges, report: dict[str, Any]) -> None:
    gauges.add("gates_passed", not report["failures"], {})
    if "gap_search" in report:
        gauges.add("gap_columns", len(report["gap_search"]["columns"]), {})
    for place, level in enumerate(report["levels"], 1):
        alpha = _alpha_label(level["alpha"])
        if level["alpha"] is not None:
            _add_target(gauges, level["alpha"])
        elif len(report["levels"]) > 1:
            alpha = f"level {place}"
        for labels, figures in _slices(level):
            _add_slice(gauges, figures, report["controlled"], {"alpha": alpha} | labels)
        for figures in level["classes"] if "class_alphas" in level else ():
            labels = {"alpha": alpha, "slice": "class", "by": "", "name": figures["class"]}
            gauges.add("class_target_ratio", round(1 - figures["alpha"], 12), labels)
        if "gaps" in level:
            gauges.add("gaps", len(level["gaps"]), {"alpha": alpha})
        for gap in level.get("gaps", []):
            labels = {"alpha": alpha, "slice": "gap", "by": "", "name": gap_name(gap)}
            _add_slice(gauges, gap | {"unlabelled": 0}, report["controlled"], labels)
            gauges.add("gap_share_ratio", gap["share"], labels)


def _alpha_label(alpha: float | None) -> str:
    return "" if alpha is None else str(alpha)


def _slices(level: dict[str, Any]) -> Iterator[tuple[dict[str, str], dict[str, Any]]]:
    """Each one's labels and figures. Periods and origins are left out, since each would start series of its own."""
    yield {"slice": "overall", "by": "", "name": ""}, level["overall"]
    for figures in level["classes"]:
        yield {"slice": "class", "by": "", "name": figures["class"]}, figures
    for figures in level.get("targets", []):
        yield {"slice": "target", "by": "", "name": figures["target"]}, figures
    for figures in level.get("steps", []):
        yield {"slice": "step", "by": "", "name": str(figures["step"])}, figures
    for figures in level["groups"]:
        group = figures["group"]
        yield {"slice": "group", "by": _as_one_label([*group]), "name": _as_one_label([*group.values()])}, figures


def _as_one_label(values: list[str | None]) -> str:
    """Several make a JSON array, since any plain separator may stand in a value and make two groups one series."""
    if len(values) == 1:
        return values[0] or ""
    return json.dumps(values, ensure_ascii=False)


def _add_slice(gauges: _Gauges, figures: dict[str, Any], controlled: str, labels: dict[str, str]) -> None:
    for ending in ("", "_low", "_high"):
        gauges.add(f"controlled{ending}_ratio", figures[controlled + ending], labels | {"figure": controlled})
    gauges.add("mean_set_size", figures.get("mean_set_size"), labels)
    gauges.add("mean_width", figures.get("mean_width"), labels)
    gauges.add("unbounded_rows", figures.get("unbounded"), labels)
    gauges.add("rows", figures["rows"], labels)
    gauges.add("labelled_rows", figures["rows"] - figures["unlabelled"], labels)


def drift_metrics(result: dict[str, Any], output: str) -> str:
    gauges = _Gauges(output, "drift")
    gauges.add("drift_alarm", result["drift"], {})
    gauges.add("drift_alarm_evidence_log10", result["log10_alarm"], {})
    for monitor in result["monitors"]:
        labels = {"monitor": monitor["monitor"], "alpha": _alpha_label(monitor.get("alpha"))}
        gauges.add("drift_monitor_alarm", bool(monitor["alarm"]), labels)
        gauges.add("drift_evidence_log10", monitor["log10_evidence"], labels)
        gauges.add("drift_peak_evidence_log10", monitor["log10_peak"], labels)
        gauges.add("drift_rows", monitor["rows"], labels)
        gauges.add("drift_new_rows", monitor["new_rows"], labels)
    return gauges.text()
