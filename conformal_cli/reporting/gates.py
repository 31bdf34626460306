"""The verdicts of a report: --check, --fail-under, --max-size and --min-labels."""

import math
from collections.abc import Iterator
from typing import Any

from conformal_cli.errors import abridged, counted
from conformal_cli.io.scan import Run
from conformal_cli.options import ReportOptions


def warn_of_untested(check: dict[str, Any], run: Run) -> None:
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
