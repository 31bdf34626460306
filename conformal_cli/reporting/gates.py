"""The verdicts of a report: --check, --fail-under, --max-size and --min-labels."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from conformal_cli.core.ranks import conformal_rank, exact
from conformal_cli.errors import abridged, counted
from conformal_cli.io.scan import Run
from conformal_cli.kinds.cells import describe, promised_values
from conformal_cli.kinds.fitted import Fitted
from conformal_cli.kinds.gate import Test
from conformal_cli.kinds.measure import Measure, by_example
from conformal_cli.kinds.sums import Sums
from conformal_cli.options import ReportOptions
from conformal_cli.schema.calibration import Calibration, Entry


def check_verdict(
    measure: Measure, levels: Sequence[dict[str, Sums]], level: float, name: str, run: Run
) -> dict[str, Any]:
    """`levels` has each alpha's sums; `level` is the false-alarm rate."""
    assert measure.fitted is not None
    tests: list[Test] = []
    for alpha, tables in zip(measure.measured.alphas, levels, strict=True):
        if by_example("cells") in tables:
            tests += _example_tests(measure.fitted, alpha, tables[by_example("cells")])
        else:
            tests += _coverage_tests(measure, measure.fitted, alpha, tables["cells"])
    return measure.verdict(tests, levels[0]["cells"].total(), level, name, run.tally)


def _coverage_tests(measure: Measure, fitted: Fitted, alpha: float | None, by_cell: Sums) -> Iterator[Test]:
    """One for each finite threshold that has labelled rows."""
    sides = fitted.task.sides
    places = {int(key): place for place, key in enumerate(by_cell.keys.to_pylist())}
    counts = {side: measure.gate_counts(by_cell, side) for side in sides}
    for promise, entries in _promises(fitted.threshold, alpha, len(sides)):
        own = [places[cell] for entry in entries if (cell := fitted.cells.index(entry)) in places]
        covered, rows = (count[own].sum().item() for count in counts[promise.side])
        if rows and math.isfinite(promise.threshold):
            naming = promise.naming() | {"slice": describe(promise)}
            target = 1 - promise.alpha / len(sides)
            yield Test(naming, target, rows, covered, promise.rank, promise.n, on_average=not fitted.threshold.delta)


def _example_tests(fitted: Fitted, alpha: float | None, by_cell: Sums) -> Iterator[Test]:
    """The rows of an example are not independent, so each example counts once. Two sides are tested together."""
    sides = fitted.task.sides
    places = {int(key): place for place, key in enumerate(by_cell.keys.to_pylist())}
    for entry in fitted.threshold.thresholds:
        place = places.get(fitted.cells.index(entry))
        if place is None or entry.alpha != alpha or entry.side != sides[0] or math.isinf(entry.threshold):
            continue
        cell = entry.changed(side=None)
        examples, covered = (by_cell.amount(name)[place].item() for name in ("weight", "share"))
        if examples:
            naming = cell.naming() | {"slice": describe(cell)}
            yield Test(naming, 1 - cell.alpha, examples, covered, n=cell.n, on_average=True, sides=len(sides))


def _promises(threshold: Calibration, alpha: float | None, sides: int) -> Iterator[tuple[Entry, list[Entry]]]:
    """Each with the cells that it is about. Under --each, a value is tested as if it had one threshold."""
    level = [entry for entry in threshold.thresholds if entry.alpha == alpha]
    if not threshold.each:
        delta = threshold.delta and threshold.delta / len(level)
        for entry in level:
            # A rank that was raised for truths out of reach promises no more than the usual one.
            rank = entry.rank and min(entry.rank, conformal_rank(entry.n, exact(entry.alpha) / sides, delta))
            yield entry.changed(rank=rank), [entry]
        return
    for value, entries in promised_values(level):
        n = sum(entry.n for entry in entries)
        rank = conformal_rank(n, exact(entries[0].alpha) / sides)
        lowest = min(entry.threshold for entry in entries)
        yield entries[0].changed(group=value.group, class_=value.class_, n=n, rank=rank, threshold=lowest), entries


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
