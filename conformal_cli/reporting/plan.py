"""Working out what a file given to `report` holds, and how to judge each chunk of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa

from conformal_cli import names as known
from conformal_cli.columns.find_probs import family
from conformal_cli.columns.finder import Finder, asks_for_forecasts
from conformal_cli.columns.ids import Keys, keys_to_count
from conformal_cli.columns.times import TimeColumn
from conformal_cli.core import Array
from conformal_cli.core.ranks import bin_edges
from conformal_cli.errors import DataError, abridged, listed, quoted
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.binding import bind, bind_labels, group_columns, read_back, refuse_dependent_calibration
from conformal_cli.kinds.intervals.columns import NumberReader
from conformal_cli.kinds.intervals.kind import INTERVALS
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import (
    CUMULATIVE_PRED,
    INTERVAL_LOWER,
    KEEP,
    OUTLIER,
    SET,
    LevelColumns,
    find_levels,
    is_about_targets,
)
from conformal_cli.kinds.measure import Keyed, Measure, Measured, Slicing
from conformal_cli.kinds.options import NO_TABLE_FOR_EACH, REPORT_EACH, Accepted, enforce
from conformal_cli.kinds.outliers import NOT_WITH_OUTLIERS, OUTLIERS, AnomalyScores, ScoreReader, anomaly_labels
from conformal_cli.kinds.predictor import WholeInput
from conformal_cli.kinds.risk.columns import ItemReader
from conformal_cli.kinds.risk.kind import RISK
from conformal_cli.kinds.risk.report import sizes_beside
from conformal_cli.kinds.risk.scoring import Items
from conformal_cli.kinds.sets.columns import ClassReader
from conformal_cli.kinds.sets.kind import SETS
from conformal_cli.kinds.sets.report import ClassTotals, raw_probabilities
from conformal_cli.kinds.steps.checking import note_written_intervals
from conformal_cli.kinds.steps.provenance import Digester
from conformal_cli.kinds.sums import no_test
from conformal_cli.kinds.table import fitted_from, kind_of, predictor_for, reader_of, require_taken
from conformal_cli.kinds.targets.columns import NOT_WITH_TARGETS, written_targets_alone
from conformal_cli.kinds.targets.kind import TARGETS
from conformal_cli.layout import LOWER, NUMBER_ROLES, REGRESSION_ROLES, SCORE, UPPER, ClassScores, Predictions
from conformal_cli.options import PredictOptions, ReportOptions, flag_name, require
from conformal_cli.threshold import Threshold
from conformal_cli.values.arrays import is_list, value_type
from conformal_cli.values.keys import keys_of
from conformal_cli.values.text import parse_numbers

if TYPE_CHECKING:
    from conformal_cli.reporting.gap_sample import Sample, Sampler

# The sums, and under --gaps the sampled rows.
Evaluated: TypeAlias = tuple[Keyed[Any, Keys], "Sample | None"]

# What a kind refuses whatever its threshold.
_REFUSED: dict[str, Accepted] = {
    TARGETS.name: NOT_WITH_TARGETS,
    RISK.name: NO_TABLE_FOR_EACH,
    OUTLIERS.name: NOT_WITH_OUTLIERS,
}
_MODEL_OUTPUT = ("probs", "logits", *(role.name for role in NUMBER_ROLES))


@dataclass(frozen=True)
class Evaluator:
    """Holds nothing of the source, so that it can be sent to another machine."""

    measure: Measure[Any]
    slicing: Slicing
    # The key that must not repeat, if the gate needs independent rows.
    key: tuple[str, ...] = ()
    sampler: "Sampler | None" = None
    # Sums the first `digested_rows` into the tally; a longer input is not the calibration file.
    digester: Digester | None = None
    digested_rows: int = 0

    def request(self) -> Request:
        reader, time = self.measure.measured.reader, self.slicing.time
        by, each = self.slicing.by, self.slicing.each
        for_rows = reader.request(*by, *each, time.name if time else None)
        for_measure = self.measure.request()
        names = {*(for_rows.columns or ()), *(for_measure.columns or ()), *reader.layout.truth_columns, *self.key}
        if self.digester is not None:
            names.update(self.digester.columns)
        numeric = {*for_rows.numeric, *for_measure.numeric} - {*by, *each}
        grouping = [name for name, edges in (by | each).items() if edges is None]
        if self.sampler is not None:
            grouping += self.sampler.texts - names
            names.update(self.sampler.columns, self.sampler.key)
        return Request(names, numeric, {*for_rows.repetitive, *for_measure.repetitive, *grouping})

    def __call__(self, chunk: Chunk) -> Evaluated:
        totals, sample = chunk.checked(self._totals_and_sample)
        ids = [keys_to_count(chunk, self.key)] if self.key else []
        if self.digester is not None and chunk.selected_before_in_file < self.digested_rows:
            chunk.tally["digest"] += self.digester(chunk)
        return Keyed(totals, ids), sample

    def merged(self, first: Evaluated, second: Evaluated) -> Evaluated:
        summed = first[0] + second[0]
        if self.sampler is None or first[1] is None or second[1] is None:
            return summed, None
        return summed, self.sampler.merged(first[1], second[1])

    def _totals_and_sample(self, chunk: Chunk) -> tuple[Any, "Sample | None"]:
        totals = self._totals(chunk)
        if self.sampler is None or chunk.faulty:
            return totals, None
        flags = (totals.totals if isinstance(totals, ClassTotals) else totals).flags
        return totals, self.sampler(chunk, list(flags.values()))

    def _totals(self, chunk: Chunk) -> Any:
        measured = self.measure.measured
        rows = measured.reader.extract(chunk)
        predicts = not measured.written
        if chunk.faulty and predicts:
            # The chunk is refused, or comes again without its bad rows.
            return None
        slices = self.slicing.of(chunk)
        if measured.fitted is not None and (predicts or measured.gated):
            measured.fitted.cells.placed(rows)
            # Not added to, since a chunk with bad rows comes through here again.
            chunk.tally["unseen"] = measured.fitted.cells.unseen_rows(rows.first_cells)
        totals = self.measure.add(chunk, rows, slices)
        if measured.written:
            note_written_intervals(chunk, measured.reader.layout, rows, measured.written[0], measured.threshold)
        return totals


_Found: TypeAlias = tuple[Kind[Any], Measured[Any]]


def _measure_by_flags(finder: Finder, alpha: float | None, wanted: Sequence[str], run: Run) -> Measure[Any]:
    """`wanted` has the options that not every kind takes."""
    flags = finder.flags
    kind: Kind[Any]
    measured: Measured[Any]
    if is_about_targets(finder):
        kind, measured = TARGETS, written_targets_alone(finder)
    elif flags.lower is not None or flags.upper is not None:
        kind, measured = INTERVALS, _foreign_intervals(finder)
    else:
        kind, measured = _by_written_columns(finder)
    reader, written = measured.reader, measured.written
    if flags.example is not None and kind not in (RISK, OUTLIERS):
        reader = replace(reader, layout=replace(reader.layout, example=finder.role("example")))
    if alpha is not None and written:
        level, *others = written
        require(
            not others and level.alpha in (None, alpha),
            f"the levels stand in the columns' names, as in {quoted(level.columns[0])}. Leave --alpha out",
        )
        written = [replace(level, alpha=alpha)]
    if asks_for_forecasts(flags):
        require(kind is INTERVALS, "--series, --origin and --step are for intervals")
        from conformal_cli.kinds.forecasts.report import ForecastMeasure, reader_without_threshold

        return ForecastMeasure(finder, Measured(reader_without_threshold(finder, reader.layout, run), written))
    require(
        CUMULATIVE_PRED not in finder.names or flags.lower is not None,
        "these intervals are for totals, which are summed within each forecast. Pass -t FILE or --series COL",
    )
    enforce(_REFUSED.get(kind.name, {}), wanted)
    return kind.measure(finder, Measured(reader, written))


def _foreign_intervals(finder: Finder) -> Measured[NumberReader]:
    flags = finder.flags
    require(flags.lower and flags.upper, "to judge another tool's intervals, name both ends: --lower COL --upper COL")
    ends = (finder.needed(LOWER.name, LOWER.meaning), finder.needed(UPPER.name, UPPER.meaning))
    label = finder.role("label")
    require(len({*ends, label}) == 3, "--lower, --upper and the label must be three different columns")
    reader = NumberReader(Predictions(label=label), labels="optional")
    return Measured(reader, [LevelColumns(INTERVAL_LOWER, None, ends, foreign=True)])


def _by_written_columns(finder: Finder) -> _Found:
    levels = find_levels(finder)
    if not levels:
        return SETS, _raw_probabilities(finder)
    written = levels[0].kind
    keeps = find_levels(finder, (KEEP,))
    if written == OUTLIER:
        label, positive = anomaly_labels(finder)
        return OUTLIERS, Measured(ScoreReader(AnomalyScores(label=label, positive=positive), labels="optional"), levels)
    if written == KEEP or (len(keeps) == len(levels) and sizes_beside(finder, keeps)):
        return RISK, _kept_items(finder, keeps, is_long=written == KEEP)
    chosen = finder.flags.label
    if chosen is not None and "*" in chosen and finder.lookup(chosen) is None:
        label, patterns = None, [chosen]
    else:
        label = finder.role("label")
        patterns = list(known.INDICATORS) if label is None and written == SET else []
    for pattern in patterns:
        if (found := family(finder.names, pattern)).count > 1:
            items = Items(indicators=tuple(found.columns))
            return RISK, Measured(ItemReader(items, found.names or (), "optional"), levels)
    if written == INTERVAL_LOWER:
        return INTERVALS, Measured(NumberReader(Predictions(label=label), labels="optional"), levels)
    if label is not None and is_list(finder.source.schema.field(label).type):
        return RISK, Measured(ItemReader(Items(label=label)), levels)
    return SETS, Measured(ClassReader(ClassScores(label=label)), levels)


def _no_predictions(finder: Finder) -> DataError:
    return finder.error("there are no predictions. Give report what `conformal predict` wrote, or pass -t FILE")


def _raw_probabilities(finder: Finder) -> Measured[ClassReader]:
    flags = finder.flags
    names_other_output = any(getattr(flags, role.name) for role in (*REGRESSION_ROLES, SCORE))
    if names_other_output or asks_for_forecasts(flags) or (measured := raw_probabilities(finder)) is None:
        raise _no_predictions(finder)
    return measured


def _kept_items(finder: Finder, keeps: list[LevelColumns], is_long: bool) -> Measured[ItemReader]:
    require(
        not is_long or finder.flags.example,
        "a long table is judged by example, not by row. Pass -t FILE, or name the column with --example COL",
    )
    label = finder.role("label", known.ROLES["label"] + known.TRUTH_MARKS)
    positive = keys_of([finder.flags.positive or "1"])[0]
    items = Items(label=label, positive=positive, example=finder.role("example"))
    return Measured(ItemReader(items, labels="optional"), keeps)


def plan_report(finder: Finder, threshold: Threshold | None, options: ReportOptions, run: Run) -> Evaluator:
    require(threshold or not options.check, "--check needs the threshold that made the predictions. Pass -t FILE")
    require(finder.flags.time or not options.every, "--every needs --time COL")
    require(threshold is None or options.alpha is None, "the threshold sets the target. Leave --alpha out")
    wanted = [name for name, given in _limited_options(options).items() if given]
    if threshold is None:
        measure = _measure_by_flags(finder, options.alpha, wanted, run)
        if not measure.measured.written and (options.alpha, options.fail_under, options.max_size) != (None, None, None):
            raise _no_predictions(finder)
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
    sampler = _sampler(finder, measure.measured, options.search) if options.gaps else None
    return Evaluator(measure, Slicing(by, each, time, options.every or "day"), key, sampler)


def _sampler(finder: Finder, measured: Measured[Any], search: str | None) -> "Sampler":
    from conformal_cli.reporting.gap_sample import Sampler

    if not measured.written and measured.fitted is None:
        raise _no_predictions(finder)
    layout = measured.reader.layout
    require(
        "time" not in layout.parts and not (finder.named(known.SERIES) and finder.named(known.ORIGINS)),
        "--gaps needs independent rows, and forecasts are not. Use --by or --series to see who is missed",
    )
    return Sampler(finder, measured, search)


def _limited_options(options: ReportOptions) -> dict[str, bool]:
    """Those that not every kind takes, and whether each is given."""
    return {
        "--check": options.check,
        "--max-size": options.max_size is not None,
        REPORT_EACH: bool(options.each),
        "--gaps": options.gaps,
    }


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
    whole = WholeInput.of(finder.source, reader, run)
    fitted = fitted_from(threshold) if written else predictor_for(threshold, PredictOptions(), whole)
    return kind_of(threshold).measure(finder, Measured(whole.reader, written, fitted, gated))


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
