"""What a report with no threshold is on: predictions as they were written, or the intervals of another tool."""

from dataclasses import replace

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.rows import RowReader
from conformal_cli.columns.series import asks_for_forecasts
from conformal_cli.errors import quoted
from conformal_cli.io.scan import Run
from conformal_cli.kinds.intervals.measure import IntervalMeasure
from conformal_cli.kinds.level_columns import INTERVAL_LOWER, LevelColumns, is_about_targets
from conformal_cli.kinds.measure import Measure, Measured
from conformal_cli.kinds.read_back import measure_without_threshold
from conformal_cli.layout import Layout
from conformal_cli.options import require
from conformal_cli.roles import LOWER, UPPER


def measure_by_flags(finder: Finder, alpha: float | None, run: Run) -> Measure:
    flags = finder.flags
    is_foreign = flags.lower is not None or flags.upper is not None
    if is_about_targets(finder):
        from conformal_cli.kinds.targets.read_back import targets_measure

        measure = targets_measure(finder)
    else:
        measure = _foreign_intervals(finder) if is_foreign else measure_without_threshold(finder)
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
