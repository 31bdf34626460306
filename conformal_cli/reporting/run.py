"""The pass of `report`: add up every chunk's sums, and turn them into figures and verdicts."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from conformal_cli.columns.finder import Finder
from conformal_cli.errors import DataError, abridged, counted
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.locations import is_pipe
from conformal_cli.io.scan import Run, fold, scan
from conformal_cli.io.source import Source
from conformal_cli.kinds.binding import refuse_repeats
from conformal_cli.kinds.measure import Check, Measure
from conformal_cli.kinds.steps.checking import check_later
from conformal_cli.kinds.steps.provenance import Digester, first_rows, output_columns
from conformal_cli.kinds.sums import not_applied
from conformal_cli.kinds.table import spec_of
from conformal_cli.layout import Layout
from conformal_cli.options import ColumnOptions, ReportOptions
from conformal_cli.reporting.plan import plan_report
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.document import FORMAT_VERSION
from conformal_cli.threshold import Threshold
from conformal_cli.threshold.guarantee import unseen_groups_warning

_NO_TEST = "These are the rows that the threshold was calibrated on, so this is no test"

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


def _warn_of_untested(check: dict[str, Any], run: Run) -> None:
    if "untested" in check:
        run.warn(f"--check cannot test {check['untested']}")


def failures(content: dict[str, Any], options: ReportOptions) -> list[str]:
    """A sentence for each gate that failed."""
    sentences = [*_too_few_labels(content, options.min_labels), *_failed_checks(content)]
    if "check" in content and not content["check"]["applies"]:
        sentences.append(f"--check could test nothing: {content['check']['reason']}")
    figure = content["controlled"]
    for level in content["levels"]:
        overall = level["overall"]
        where = _at_alpha(content, level["alpha"])
        if options.fail_under and overall[figure] is None:
            sentences.append(f"{figure}{where} has no rows to be measured on, so --fail-under is not met")
        elif options.fail_under and overall[figure] < options.fail_under:
            sentences.append(f"{figure}{where} is {overall[figure]:.4g}, below --fail-under {options.fail_under:g}")
        size_name = "mean_width" if "mean_width" in overall else "mean_set_size"
        size = math.inf if overall.get("unbounded") else overall.get(size_name)
        if options.max_size is not None and size is None:
            sentences.append(f"there is no size{where} to be measured, so --max-size is not met")
        elif options.max_size is not None and size is not None and size > options.max_size:
            sentences.append(
                f"{size_name.replace('_', ' ')}{where} is {size:.6g}, above --max-size {options.max_size:g}"
            )
    return sentences


def _too_few_labels(content: dict[str, Any], fewest: int | None) -> Iterator[str]:
    if fewest is None:
        return
    overall = content["levels"][0]["overall"]
    labelled = overall["rows"] - overall["unlabelled"]
    if labelled < fewest:
        rows = counted(overall["rows"], content.get("unit", "row"))
        yield f"there are labels for {labelled:,} of {rows}, below --min-labels {fewest}"


def _at_alpha(content: dict[str, Any], alpha: float | None) -> str:
    return f" at alpha {alpha}" if len(content["levels"]) > 1 else ""


def _failed_checks(content: dict[str, Any]) -> Iterator[str]:
    failed = content.get("check", {}).get("failed", [])
    cells = [
        f"{test['slice']}{_at_alpha(content, test['alpha'])} "
        f"({test['coverage']:.1%} of {test['rows']:,}, p = {test['p_value']:.2g})"
        for test in failed
        if "route" not in test
    ]
    if cells:
        yield f"{content['controlled']} is lower than chance explains for {abridged(cells)}"
    for test in failed:
        if "route" in test:
            yield (
                f"{1 - test['coverage']:.1%} of {test['slice']} are wrong ({test['rows']:,} have a label), further "
                f"above --max-auto-error {test['alpha']:g} than chance explains (p = {test['p_value']:.2g})"
            )


class Recognition:
    """Only an input of the calibration's size can be it, so files are read for their digests only then."""

    def __init__(self, finder: Finder, threshold: Calibration, layout: Layout, run: Run) -> None:
        self._finder, self._threshold, self._layout = finder, threshold, layout
        self._digester = _digester(finder, threshold, layout)
        files = finder.source.files
        rereadable = bool(files) and not any(map(is_pipe, files))
        # A join, and a run that sets bad rows aside, read these columns anyway.
        later = rereadable and finder.flags.truth is None and run.reject is None
        # What the report's own pass must sum into the tally, where there will be no other.
        self.during_pass = None if later else self._digester

    def is_calibration_file(self, overall: dict[str, Any], run: Run) -> bool:
        made, digester = self._threshold.provenance, self._digester
        if made.rows != run.tally["rows"] or self._covers_otherwise(overall):
            return False
        if digester is None:
            return made.first_rows == first_rows(self._finder, self._layout)
        total = run.tally["digest"]
        if self.during_pass is None:
            total = sum(scan(self._finder.source, Request(digester.columns), digester, run.preliminary()))
        return digester.named(total).items() <= made.digests.items()

    def _covers_otherwise(self, overall: dict[str, Any]) -> bool:
        """For sets. Other rows can have the same ids and labels, but hardly the number covered as well."""
        then = self._threshold.provenance.covered
        if then is None or "singleton_rate" not in overall or self._threshold.adapted:
            return False
        # --non-empty leaves no empty set and only adds cover, so there the digests must decide.
        may_be_filled = self._digester is not None and not overall["empty"] and overall["covered"] > then
        return overall["covered"] != then and not may_be_filled


def _digester(finder: Finder, threshold: Calibration, layout: Layout) -> Digester | None:
    """The calibration's digester under this file's column names, without the columns that the file lacks."""
    calibrated = spec_of(threshold)
    then, now = Digester.of(calibrated), Digester.of(layout)
    if not threshold.provenance.digests or (then.labels and len(then.labels) != len(now.labels)):
        return None
    output = None
    if then.output is not None:
        kind = output_columns(calibrated).index(then.output)
        output = output_columns(layout)[kind] or finder.lookup(then.output)
    ids = now.ids if len(now.ids) == len(then.ids) else ()
    # Ids alone tell nothing, since they often restart at 0.
    if output is None and not (ids and then.labels):
        return None
    return replace(then, ids=ids, output=output, labels=now.labels if then.labels else ())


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

    summed, sample = fold(source, evaluator.request(), evaluator, evaluator.merged, run)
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
    if evaluator.sampler is not None and sample is not None:
        from conformal_cli.reporting.gaps import add_gaps

        add_gaps(content, evaluator.sampler, sample, as_used, options.level, source)
    if flags.truth is not None:
        unmatched = {"unmatched_rows": run.tally["unmatched"], "unused_labels": run.tally["unused_labels"]}
        content["truth"] = unmatched | content.get("truth", {})
    overall = content["levels"][0]["overall"]
    if recognition is not None and recognition.is_calibration_file(overall, run):
        content["no_test"] = _NO_TEST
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
        _warn_of_untested(content["check"], run)
    content["failures"] = [*failed_checks, *failures(content, options)]
    return {key: content[key] for key in _FIRST_KEYS if key in content} | content, measure
