"""What a report with no threshold is on: predictions as they were written, or the intervals of another tool."""

from collections.abc import Sequence
from dataclasses import replace

from conformal_cli import names as known
from conformal_cli.columns.find_probs import family
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.rows import RowReader
from conformal_cli.columns.series import asks_for_forecasts
from conformal_cli.errors import DataError, quoted
from conformal_cli.io.scan import Run
from conformal_cli.kinds.intervals.kind import INTERVALS
from conformal_cli.kinds.intervals.measure import IntervalMeasure
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import (
    INTERVAL_LOWER,
    KEEP,
    OUTLIER,
    SET,
    LevelColumns,
    find_levels,
    is_about_targets,
)
from conformal_cli.kinds.measure import Measure, Measured
from conformal_cli.kinds.outliers.columns import anomaly_labels
from conformal_cli.kinds.outliers.kind import OUTLIERS
from conformal_cli.kinds.risk.kind import RISK
from conformal_cli.kinds.risk.measure import sizes_beside
from conformal_cli.kinds.sets.accuracy import accuracy_measure
from conformal_cli.kinds.sets.kind import SETS
from conformal_cli.layout import Layout
from conformal_cli.options import require
from conformal_cli.roles import LOWER, REGRESSION_ROLES, SCORE, UPPER
from conformal_cli.values.arrays import is_list
from conformal_cli.values.keys import keys_of


def measure_by_flags(finder: Finder, alpha: float | None, run: Run) -> Measure:
    flags = finder.flags
    is_foreign = flags.lower is not None or flags.upper is not None
    if is_about_targets(finder):
        from conformal_cli.kinds.targets.read_back import targets_measure

        measure = targets_measure(finder)
    else:
        measure = _foreign_intervals(finder) if is_foreign else _by_written_columns(finder)
    if flags.example is not None and measure.has_each:
        reader = replace(measure.reader, layout=replace(measure.reader.layout, example=finder.role("example")))
        measure = type(measure)(finder, replace(measure.measured, reader=reader))
    if alpha is not None and measure.written:
        level, *others = measure.written
        require(
            not others and level.alpha in (None, alpha),
            f"the levels stand in the columns' names, as in {quoted(level.columns[0])}. Leave --alpha out",
        )
        measure = type(measure)(finder, replace(measure.measured, written=[replace(level, alpha=alpha)]))
    if asks_for_forecasts(flags):
        from conformal_cli.kinds.forecasts.measure import forecast_measure

        return forecast_measure(finder, measure, run)
    return measure


def _foreign_intervals(finder: Finder) -> Measure:
    flags = finder.flags
    require(flags.lower and flags.upper, "to judge another tool's intervals, name both ends: --lower COL --upper COL")
    ends = (finder.needed(LOWER.name, LOWER.meaning), finder.needed(UPPER.name, UPPER.meaning))
    label = finder.role("label")
    require(len({*ends, label}) == 3, "--lower, --upper and the label must be three different columns")
    reader = RowReader(Layout(label=label), "number", labels="optional")
    return IntervalMeasure(finder, Measured(reader, [LevelColumns(INTERVAL_LOWER, None, ends, foreign=True)], None))


def _by_written_columns(finder: Finder) -> Measure:
    levels = find_levels(finder)
    if not levels:
        return _raw_probabilities(finder)
    written = levels[0].kind
    keeps = find_levels(finder, (KEEP,))
    if written == OUTLIER:
        label, positive = anomaly_labels(finder)
        return _measure(OUTLIERS, finder, levels, Layout(label=label, positive=positive))
    if written == KEEP or (len(keeps) == len(levels) and sizes_beside(finder, keeps)):
        return _kept_items(finder, keeps, is_long=written == KEEP)
    chosen = finder.flags.label
    if chosen is not None and "*" in chosen and finder.lookup(chosen) is None:
        label, patterns = None, [chosen]
    else:
        label = finder.role("label")
        patterns = list(known.INDICATORS) if label is None and written == SET else []
    for pattern in patterns:
        if (found := family(finder.names, pattern)).count > 1:
            return _measure(RISK, finder, levels, Layout(indicators=tuple(found.columns)), found.names or ())
    if written == INTERVAL_LOWER:
        return _measure(INTERVALS, finder, levels, Layout(label=label))
    if label is not None and is_list(finder.source.schema.field(label).type):
        return RISK.measure(finder, Measured(RowReader(Layout(label=label), "marks"), levels, None))
    return _measure(SETS, finder, levels, Layout(label=label))


def no_predictions(finder: Finder) -> DataError:
    return finder.error("there are no predictions. Give report what `conformal predict` wrote, or pass -t FILE")


def _raw_probabilities(finder: Finder) -> Measure:
    flags = finder.flags
    names_other_output = any(getattr(flags, role.name) for role in (*REGRESSION_ROLES, SCORE))
    if names_other_output or asks_for_forecasts(flags) or (measure := accuracy_measure(finder)) is None:
        raise no_predictions(finder)
    return measure


def _kept_items(finder: Finder, keeps: list[LevelColumns], is_long: bool) -> Measure:
    require(
        not is_long or finder.flags.example,
        "a long table is judged by example, not by row. Pass -t FILE, or name the column with --example COL",
    )
    label = finder.role("label", known.ROLES["label"] + known.TRUTH_MARKS)
    positive = keys_of([finder.flags.positive or "1"])[0]
    return _measure(RISK, finder, keeps, Layout(label=label, positive=positive, example=finder.role("example")))


def _measure(
    kind: Kind, finder: Finder, levels: list[LevelColumns], layout: Layout, classes: Sequence[str] = ()
) -> Measure:
    reader = RowReader(layout, kind.columns.truth, classes, kind.measure.labels)
    return kind.measure(finder, Measured(reader, levels, None))
