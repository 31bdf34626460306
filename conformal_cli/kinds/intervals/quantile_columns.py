"""--quantile-columns: the columns of a grid, and the level that each one's name holds."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

from conformal_cli.columns.finder import Finder, split_list
from conformal_cli.errors import DataError, listed, quoted
from conformal_cli.kinds.finding import LEVEL_NAMES, WIDEN
from conformal_cli.layout import Layout, OfNumbers
from conformal_cli.options import require

_NUMBER = re.compile(r"(?<![\d.])\d*\.?\d+")
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")
# As in q0_5, q2_5, q025 and q975. Two digits, as in q0_05 and q95, are the same level however they are read.
_WITHOUT_POINT = re.compile(
    r"(?<![\d.,])(0_\d|0_\d{3,}|0\d{2,})$|^(q|p|quantile)_?((?!100)\d{3}|[1-9]\d?_\d)$", re.IGNORECASE
)
# As statsforecast names the ends of its 90% interval: MODEL-lo-90.
_END = re.compile(r"-(lo|hi)-(\d+(?:\.\d+)?)$")
_MEDIAN = "-median"


def with_quantiles(finder: Finder, layout: OfNumbers, choice: str) -> OfNumbers:
    """A pattern passes over the columns that have another part, or no level."""
    by_name = finder.present(split_list(choice))
    taken = {*layout.taken, *layout.by}
    names = [name for name in finder.matching(choice, "--quantile-columns") if name in by_name or name not in taken]
    levels = {} if finder.source.headerless else _levels(names)
    if finder.source.headerless or _are_counted_off(levels.values()):
        raise finder.error(
            f"the numbers in {listed(names, 3)} count the columns, and do not say which quantile each holds. Give "
            "them names such as q_0.05, or name two of them with --lower and --upper"
        )
    if unnamed := [name for name in by_name if name not in levels]:
        raise finder.error(
            f"{listed(unnamed)} holds no level in its name, as q_0.05 or p95 would. Rename it. If the file is in long "
            f"form, with a row for each quantile: {WIDEN}"
        )
    require(
        taken.isdisjoint(set(levels) - set(layout.by)), "--quantile-columns names the label or the id. Leave it out"
    )
    if len(set(levels.values())) < max(len(levels), 2):
        raise finder.error(
            f"--quantile-columns needs two or more columns of different levels, but names {listed(levels) or 'none'}. "
            f"Name each like q_0.05. If the file is in long form, with a row for each quantile: {WIDEN}"
        )
    rising = sorted(levels, key=levels.__getitem__)
    return replace(layout, quantiles=tuple(rising), quantile_levels=tuple(levels[name] for name in rising))


def _levels(names: Sequence[str]) -> dict[str, float]:
    """By the last number in each name: shares, or else percentages."""
    levels, numbers = {}, {}
    for name in names:
        if end := _END.search(name):
            levels[name] = 0.5 + float(end[2]) / (200 if end[1] == "hi" else -200)
        elif name.endswith(_MEDIAN):
            levels[name] = 0.5
        elif found := _NUMBER.findall(_DECIMAL_COMMA.sub(".", name)):
            _refuse_lost_point(name)
            numbers[name] = float(found[-1])
    if numbers and 1 < max(numbers.values()) < 10:
        raise DataError(
            f"the numbers in {listed(numbers, 3)} may be percentages or tenths, or merely count the columns. Rename "
            "them like q_0.05"
        )
    unit = 100 if any(number > 1 for number in numbers.values()) else 1
    levels |= {name: number / unit for name, number in numbers.items()}
    return {name: round(level, 10) for name, level in levels.items() if 0 < level < 1}


def _are_counted_off(levels: Collection[float]) -> bool:
    """As q1 to q19 are. Percentiles in steps of one would reach past the median."""
    percents = sorted(round(level * 100, 8) for level in levels)
    return len(percents) > 1 and percents[-1] <= 50 and all(high == low + 1 for low, high in pairwise(percents))


def _refuse_lost_point(name: str) -> None:
    if _WITHOUT_POINT.search(name):
        raise DataError(
            f"the level of {quoted(name)} may lack its decimal point. Rename the columns like q_0.025 or p2.5"
        )


def located_quantiles(finder: Finder, calibrated: OfNumbers) -> OfNumbers:
    if finder.flags.quantile_columns is None:
        purpose = "the threshold's quantiles. If they have other names here, list them all with --quantile-columns"
        names = (finder.column(name, purpose) for name in calibrated.quantiles)
        return replace(calibrated, quantiles=tuple(names))
    layout = with_quantiles(finder, calibrated, finder.flags.quantile_columns)
    if layout.quantile_levels != calibrated.quantile_levels:
        raise finder.error(f"calibration had the levels {listed(calibrated.quantile_levels, 30)}. Name those columns")
    return layout


def refuse_long_form(finder: Finder, layout: Layout) -> None:
    for name in finder.named(LEVEL_NAMES):
        if name not in layout.by:
            raise finder.error(f"it is in long form, with a row for each {quoted(name)}. {WIDEN}")
