"""`report`: add up every chunk's sums, and turn them into figures and verdicts."""

import copy
import operator
from dataclasses import dataclass, replace
from typing import Any

from conformal_cli.columns.finder import Finder
from conformal_cli.errors import DataError
from conformal_cli.io.scan import Run, fold
from conformal_cli.io.source import Source
from conformal_cli.kinds.gate import not_applied
from conformal_cli.kinds.measure import Measure, Totals, by_example, example_sums
from conformal_cli.kinds.steps.checking import check_later
from conformal_cli.kinds.sums import Sums
from conformal_cli.options import ColumnOptions, ReportOptions
from conformal_cli.reporting.gates import check_verdict, failures, warn_of_untested
from conformal_cli.reporting.independence import refuse_repeats
from conformal_cli.reporting.levels import level_figures
from conformal_cli.reporting.plan import plan_report
from conformal_cli.reporting.recognition import NO_TEST, Recognition
from conformal_cli.schema.document import FORMAT_VERSION
from conformal_cli.threshold import Threshold
from conformal_cli.threshold.guarantee import unseen_groups_warning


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


def report_on(
    source: Source, threshold: Threshold | None, flags: ColumnOptions, options: ReportOptions, run: Run
) -> tuple[dict[str, Any], Measure]:
    finder = Finder(source, flags, threshold.columns if threshold else None)
    evaluator = plan_report(finder, threshold, options, run)
    measure = evaluator.measure
    recognition = None
    if measure.threshold is not None:
        recognition = Recognition(finder, measure.threshold, measure.reader.layout, run)
        digested_rows = measure.threshold.provenance.rows or 0
        evaluator = replace(evaluator, digester=recognition.during_pass, digested_rows=digested_rows)

    measure.take_first_pass(source, run.preliminary())
    totals = fold(source, evaluator.request(), evaluator, operator.add, run).settled()
    refuse_repeats(totals.ids, source, evaluator.key, "--check")
    truth_counts = measure.finish(source, evaluator.by, totals)
    sums = _sums_by_level(measure, totals)
    has_target = measure.has_target(run.tally)
    levels = [
        level_figures(evaluator, alpha if has_target else None, tables)
        for alpha, tables in zip(measure.measured.alphas, sums, strict=True)
    ]
    overall = levels[0]["overall"]

    content = _heading(measure, run)
    if recognition is not None and recognition.is_calibration_file(overall, run):
        content["no_test"] = NO_TEST
        run.warn(f"{source.name} is the calibration file itself, so this is no test. Report on other rows")
    if flags.truth is not None:
        unmatched = {"unmatched_rows": run.tally["unmatched"], "unused_labels": run.tally["unused_labels"]}
        content["truth"] = unmatched | truth_counts
    if threshold is not None and threshold.columns.model is not None:
        content["other_model_rows"] = run.tally["other_model"]
    content["levels"] = levels
    measure.review(content, totals, source.name, run)
    failed_checks = [str(failure)] if (failure := check_later(source.name, measure.threshold, run)) else []

    has_labels = overall["rows"] > overall["unlabelled"]
    if not has_labels and options.min_labels is None and (options.check or options.fail_under is not None):
        raise DataError(f"{source.name} has no labelled rows, so coverage cannot be checked. Wait for the labels")
    if options.check and not has_labels:
        content["check"] = not_applied("no row has a label")
    elif options.check:
        if "no_test" in content:
            content["check"] = not_applied("the calibration rows pass it by construction")
        else:
            content["check"] = check_verdict(measure, sums, options.level, source.name, run)
        warn_of_untested(content["check"], run)
    return content | {"failures": [*failed_checks, *failures(content, options)]}, measure


def _heading(measure: Measure, run: Run) -> dict[str, Any]:
    heading = {"format_version": FORMAT_VERSION, "kind": measure.kind, "controlled": measure.controlled}
    if (threshold := measure.threshold) is not None:
        heading |= {"method": threshold.method, "guarantee": threshold.guarantee}
        if run.tally["unseen"]:
            run.warn(unseen_groups_warning(threshold, run.tally["unseen"]))
    return heading | measure.heading(run.tally)


def _sums_by_level(measure: Measure, totals: Totals) -> list[dict[str, Sums]]:
    levels: list[dict[str, Sums]] = [{} for _ in measure.measured.alphas]
    for (level, dimension), table in totals.tables.items():
        if dimension.startswith(by_example("")):
            sums = example_sums(table, totals.tables[level, by_example("overall")])
        else:
            sums = measure.as_sums(table)
        levels[level][dimension] = sums.pooled(sums.keys.to_pylist())
    return levels
