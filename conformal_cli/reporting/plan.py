"""Working out what a file given to `report` holds, and how to judge it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.times import TimeColumn
from conformal_cli.core import Array
from conformal_cli.core.ranks import bin_edges
from conformal_cli.errors import abridged, listed
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.accepted import REPORT_EACH
from conformal_cli.kinds.binding import bind, bind_labels, group_columns
from conformal_cli.kinds.first_pass import WholeInput
from conformal_cli.kinds.gate import no_test
from conformal_cli.kinds.measure import Measure, Measured, Slicing
from conformal_cli.kinds.read_back import read_back
from conformal_cli.kinds.table import fitted_from, kind_of, predictor_for, reader_of, require_taken
from conformal_cli.options import PredictOptions, ReportOptions, flag_name, require
from conformal_cli.reporting.evaluator import Evaluator
from conformal_cli.reporting.independence import refuse_dependent_calibration
from conformal_cli.roles import NUMBER_ROLES
from conformal_cli.threshold import Threshold
from conformal_cli.values.arrays import value_type
from conformal_cli.values.text import parse_numbers

_MODEL_OUTPUT = ("probs", "logits", *(role.name for role in NUMBER_ROLES))


def plan_report(finder: Finder, threshold: Threshold | None, options: ReportOptions, run: Run) -> Evaluator:
    require(threshold or not options.check, "--check needs the threshold that made the predictions. Pass -t FILE")
    require(finder.flags.time or not options.every, "--every needs --time COL")
    require(threshold is None or options.alpha is None, "the threshold sets the target. Leave --alpha out")
    wanted = [name for name, given in _limited_options(options).items() if given]
    if threshold is None:
        from conformal_cli.kinds.unthresholded import measure_by_flags, no_predictions

        measure = measure_by_flags(finder, options.alpha, wanted, run)
        if not measure.measured.written and (options.alpha, options.fail_under, options.max_size) != (None, None, None):
            raise no_predictions(finder)
    else:
        measure = _measure(finder, threshold, wanted, options.check, run)
    written, layout = measure.measured.written, measure.measured.reader.layout
    unused = [flag_name(name) for name in _MODEL_OUTPUT if getattr(finder.flags, name)]
    if written and unused and not written[0].foreign:
        run.warn(
            f"{finder.source.name} already holds predictions in {listed(written[0].columns)}. Those are "
            f"judged, so leave out {abridged(unused)}"
        )
    judges_coverage = options.check or options.fail_under is not None
    # With --min-labels, a lack of labels is a failed gate rather than an error.
    if not layout.truth_columns and judges_coverage and options.min_labels is None:
        finder.needed("label", "the labels, without which coverage cannot be checked")
    key: tuple[str, ...] = ()
    if threshold is not None and options.check:
        refuse_dependent_calibration(finder, threshold, "--check")
        # In a long table the gate counts examples, whatever ids their items have.
        key = layout.key if layout.example is None else ()
    # Where the rows themselves are placed in time, as forecasts are, --time alone asks for no table.
    time = TimeColumn.find(finder, calendar=True) if options.every or "time" not in layout.parts else None
    by, each = (_groups(finder, threshold, asked, run) for asked in (options.by, options.each))
    if threshold is not None and not options.by and not options.each:
        calibrated = _calibrated_groups(finder, threshold)
        by, each = ({}, calibrated) if threshold.each else (calibrated, {})
    return Evaluator(measure, Slicing(by, each, time, options.every or "day"), key)


def _limited_options(options: ReportOptions) -> dict[str, bool]:
    """Those that not every kind takes, and whether each is given."""
    return {"--check": options.check, "--max-size": options.max_size is not None, REPORT_EACH: bool(options.each)}


def _measure(finder: Finder, threshold: Threshold, wanted: Sequence[str], gated: bool, run: Run) -> Measure[Any]:
    threshold, written = read_back(finder, threshold)
    if written:
        groups = group_columns(finder, threshold) if gated else ()
        layout = replace(bind_labels(threshold, finder), by=groups)
    else:
        threshold, layout = bind(threshold, finder, labelled=True)
    if threshold.columns.example is not None:
        layout = replace(layout, example=finder.needed("example", "the example"))
    reader = reader_of(threshold, layout, "optional")
    if written:
        reader = replace(reader, draws=None, breaks_ties=False)
    require_taken(threshold, *wanted)
    if gated:
        _require_testable(threshold)
    whole = WholeInput(finder.source, reader, run)
    fitted = fitted_from(threshold) if written else predictor_for(threshold, PredictOptions(), whole)
    return kind_of(threshold).measure(finder, Measured(reader, written, fitted, gated))


def _require_testable(threshold: Threshold) -> None:
    if threshold.adapted:
        raise no_test("the threshold adapts, so no one rank stands behind it")
    if threshold.columns.weight is not None or threshold.half_life is not None:
        raise no_test("the threshold is weighted, so its coverage follows no known distribution")


def _calibrated_groups(finder: Finder, threshold: Threshold) -> dict[str, list[float] | None]:
    """With their bin edges; none unless the file has them all."""
    columns = finder.present(threshold.columns.by)
    if len(columns) < len(threshold.columns.by):
        return {}
    return {name: threshold.bins.get(then) for name, then in zip(columns, threshold.columns.by, strict=True)}


def _groups(
    finder: Finder, threshold: Threshold | None, asked: Sequence[str], run: Run
) -> dict[str, list[float] | None]:
    calibrated = {} if threshold is None else {finder.lookup(name): edges for name, edges in threshold.bins.items()}
    columns, bins = finder.groups(asked)
    edges = {name: calibrated.get(name) for name in columns}
    for name in [name for name in bins if edges[name] is None]:
        edges[name] = bin_edges(_numbers_to_bin(finder, name, run), bins[name])
    return edges


def _numbers_to_bin(finder: Finder, name: str, run: Run) -> Array:
    """A stray value among the numbers is left for the report's own pass, which names its row."""
    no_numbers = finder.error(f"{listed([name])} does not hold numbers, so it cannot be cut into bins")
    kind = value_type(finder.source.schema.field(name).type)
    if pa.types.is_nested(kind) or pa.types.is_binary(kind):
        raise no_numbers

    def read(chunk: Chunk) -> Array:
        values, wrong = parse_numbers(chunk.batch.column(name), chunk.decimal)
        chunk.tally["not_numbers"] += 0 if wrong is None else int(np.count_nonzero(wrong))
        return values[np.isfinite(values)]

    first_pass = run.preliminary()
    values = np.concatenate([np.empty(0), *scan(finder.source, Request([name], [name]), read, first_pass)])
    if first_pass.tally["not_numbers"] and not len(values):
        raise no_numbers
    return values
