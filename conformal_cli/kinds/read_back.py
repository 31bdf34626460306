"""Telling from its columns alone what kind of prediction a file holds, for a report with no threshold."""

from collections.abc import Sequence

from conformal_cli import names as known
from conformal_cli.columns.find_probs import family
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.rows import RowReader
from conformal_cli.columns.series import asks_for_forecasts
from conformal_cli.errors import DataError
from conformal_cli.kinds.intervals.kind import INTERVALS
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import INTERVAL_LOWER, KEEP, OUTLIER, SET, LevelColumns, find_levels
from conformal_cli.kinds.measure import Measure, Measured
from conformal_cli.kinds.outliers.columns import anomaly_labels
from conformal_cli.kinds.outliers.kind import OUTLIERS
from conformal_cli.kinds.risk.kind import RISK
from conformal_cli.kinds.risk.measure import sizes_beside
from conformal_cli.kinds.sets.accuracy import accuracy_measure
from conformal_cli.kinds.sets.kind import SETS
from conformal_cli.layout import Layout
from conformal_cli.options import require
from conformal_cli.roles import REGRESSION_ROLES, SCORE
from conformal_cli.values.arrays import is_list
from conformal_cli.values.keys import keys_of


def measure_without_threshold(finder: Finder) -> Measure:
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
