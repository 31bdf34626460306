"""What a report with no threshold is on: predictions as they were written, or the intervals of another tool."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from conformal_cli import names as known
from conformal_cli.columns.find_probs import family
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.series import asks_for_forecasts
from conformal_cli.errors import DataError, quoted
from conformal_cli.io.scan import Run
from conformal_cli.kinds.accepted import NO_TABLE_FOR_EACH, Accepted, enforce
from conformal_cli.kinds.intervals.kind import INTERVALS
from conformal_cli.kinds.intervals.reader import NumberReader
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
from conformal_cli.kinds.outliers.finding import anomaly_labels
from conformal_cli.kinds.outliers.kind import OUTLIERS
from conformal_cli.kinds.outliers.options import NOT_WITH_OUTLIERS
from conformal_cli.kinds.outliers.reader import ScoreReader
from conformal_cli.kinds.outliers.spec import AnomalyScores
from conformal_cli.kinds.risk.kind import RISK
from conformal_cli.kinds.risk.measure import sizes_beside
from conformal_cli.kinds.risk.reader import ItemReader
from conformal_cli.kinds.risk.spec import Items
from conformal_cli.kinds.sets.accuracy import raw_probabilities
from conformal_cli.kinds.sets.kind import SETS
from conformal_cli.kinds.sets.reader import ClassReader
from conformal_cli.kinds.targets.kind import TARGETS
from conformal_cli.kinds.targets.options import NOT_WITH_TARGETS
from conformal_cli.kinds.targets.read_back import written_targets_alone
from conformal_cli.layout import ClassScores, Predictions
from conformal_cli.options import require
from conformal_cli.roles import LOWER, REGRESSION_ROLES, SCORE, UPPER
from conformal_cli.values.arrays import is_list
from conformal_cli.values.keys import keys_of

# What a kind refuses whatever its threshold.
_REFUSED: dict[str, Accepted] = {
    TARGETS.name: NOT_WITH_TARGETS,
    RISK.name: NO_TABLE_FOR_EACH,
    OUTLIERS.name: NOT_WITH_OUTLIERS,
}
_Found: TypeAlias = tuple[Kind, Measured[Any]]


def measure_by_flags(finder: Finder, alpha: float | None, wanted: Sequence[str], run: Run) -> Measure[Any]:
    """`wanted` has the options that not every kind takes."""
    flags = finder.flags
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
        from conformal_cli.kinds.forecasts.measure import ForecastMeasure, reader_without_threshold

        return ForecastMeasure(finder, Measured(reader_without_threshold(finder, reader.layout, run), written))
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


def no_predictions(finder: Finder) -> DataError:
    return finder.error("there are no predictions. Give report what `conformal predict` wrote, or pass -t FILE")


def _raw_probabilities(finder: Finder) -> Measured[ClassReader]:
    flags = finder.flags
    names_other_output = any(getattr(flags, role.name) for role in (*REGRESSION_ROLES, SCORE))
    if names_other_output or asks_for_forecasts(flags) or (measured := raw_probabilities(finder)) is None:
        raise no_predictions(finder)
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
