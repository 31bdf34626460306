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
from conformal_cli.kinds.measure import Check, Measure
from conformal_cli.kinds.steps.checking import check_later
from conformal_cli.kinds.table import spec_of
from conformal_cli.options import ColumnOptions, ReportOptions
from conformal_cli.reporting.gates import failures, warn_of_untested
from conformal_cli.reporting.independence import refuse_repeats
from conformal_cli.reporting.plan import plan_report
from conformal_cli.reporting.recognition import NO_TEST, Recognition
from conformal_cli.schema.document import FORMAT_VERSION
from conformal_cli.threshold import Threshold
from conformal_cli.threshold.guarantee import unseen_groups_warning

# The short keys stand before the long list of levels.
_FIRST_KEYS = (
    "format_version",
    "kind",
    "controlled",
    "method",
    "guarantee",
    "unit",
    "no_test",
    "truth",
    "other_model_rows",
)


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
) -> tuple[dict[str, Any], Measure[Any]]:
    finder = Finder(source, flags, spec_of(threshold) if threshold else None)
    evaluator = plan_report(finder, threshold, options, run)
    measure = evaluator.measure
    fitted, as_used = measure.measured.fitted, measure.measured.threshold
    recognition = None
    if as_used is not None:
        recognition = Recognition(finder, as_used, measure.measured.reader.layout, run)
        evaluator = replace(evaluator, digester=recognition.during_pass, digested_rows=as_used.provenance.rows or 0)

    summed = fold(source, evaluator.request(), evaluator, operator.add, run)
    refuse_repeats(summed.keys, source, evaluator.key, "--check")

    content: dict[str, Any] = {"format_version": FORMAT_VERSION}
    if as_used is not None:
        content |= {"method": as_used.method, "guarantee": as_used.guarantee}
        if run.tally["unseen"]:
            run.warn(unseen_groups_warning(as_used, run.tally["unseen"]))
        if as_used.columns.model is not None:
            content["other_model_rows"] = run.tally["other_model"]
    findings = measure.finish(summed.totals, evaluator.slicing, source, run)
    content |= findings.content
    if flags.truth is not None:
        unmatched = {"unmatched_rows": run.tally["unmatched"], "unused_labels": run.tally["unused_labels"]}
        content["truth"] = unmatched | content.get("truth", {})
    overall = content["levels"][0]["overall"]
    if recognition is not None and recognition.is_calibration_file(overall, run):
        content["no_test"] = NO_TEST
        run.warn(f"{source.name} is the calibration file itself, so this is no test. Report on other rows")
    failed_checks = [str(failure)] if (failure := check_later(source.name, as_used, run)) else []

    has_labels = overall["rows"] > overall["unlabelled"]
    if not has_labels and options.min_labels is None and (options.check or options.fail_under is not None):
        raise DataError(f"{source.name} has no labelled rows, so coverage cannot be checked. Wait for the labels")
    if options.check and fitted is not None:
        if not has_labels:
            content["check"] = not_applied("no row has a label")
        elif "no_test" in content:
            content["check"] = not_applied("the calibration rows pass it by construction")
        else:
            content["check"] = measure.check(Check(fitted, findings.sums, options.level, source.name))
        warn_of_untested(content["check"], run)
    content["failures"] = [*failed_checks, *failures(content, options)]
    return {key: content[key] for key in _FIRST_KEYS if key in content} | content, measure
