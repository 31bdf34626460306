"""A regression's file: which columns hold what, how its rows are read, and which options it takes."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa

from conformal_cli import limits
from conformal_cli.columns.finder import Finder, split_list
from conformal_cli.columns.probabilities import finite_numbers, raw_numbers
from conformal_cli.core import Array
from conformal_cli.core.rows import NumberRows
from conformal_cli.core.ties import to_float32
from conformal_cli.errors import DataError, UsageError, listed, missing_extra, quoted
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.intervals.learned import check_tables
from conformal_cli.kinds.intervals.scoring import INTERVAL_METHODS, IntervalMethod, IntervalScoring, bounds_by_side
from conformal_cli.kinds.kind import LEVEL_NAMES, WIDEN, Discovery
from conformal_cli.kinds.method import AUTO_METHOD, Method
from conformal_cli.kinds.options import RANDOM_TIES, Accepted, adapting, output_columns, taking, weighting
from conformal_cli.kinds.predictor import bounds_on
from conformal_cli.kinds.reader import ReaderSettings, Spec, check_labels, read_role, read_shared, shared_request
from conformal_cli.kinds.table import kind_of
from conformal_cli.layout import (
    LOWER,
    PRED,
    REGRESSION_ROLES,
    SIGMA,
    UPPER,
    WEIGHT,
    Layout,
    OfNumbers,
    Predictions,
    Role,
    converted,
)
from conformal_cli.options import CalibrateOptions, flag_name, require
from conformal_cli.schema.calibration import Calibration, Recipe
from conformal_cli.schema.strict import must
from conformal_cli.values.arrays import is_text, value_type
from conformal_cli.values.keys import Categories
from conformal_cli.values.text import parse_numbers

_NUMBER = re.compile(r"(?<![\d.])\d*\.?\d+")
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")
# As in q0_5, q2_5, q025 and q975. Two digits, as in q0_05 and q95, are the same level however they are read.
_WITHOUT_POINT = re.compile(
    r"(?<![\d.,])(0_\d|0_\d{3,}|0\d{2,})$|^(q|p|quantile)_?((?!100)\d{3}|[1-9]\d?_\d)$", re.IGNORECASE
)
# As statsforecast names the ends of its 90% interval: MODEL-lo-90.
_END = re.compile(r"-(lo|hi)-(\d+(?:\.\d+)?)$")
_MEDIAN = "-median"
_FOR_GRIDS = "cqr"


def _with_quantiles(finder: Finder, layout: OfNumbers, choice: str) -> OfNumbers:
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


def _located_quantiles(finder: Finder, calibrated: OfNumbers) -> OfNumbers:
    if finder.flags.quantile_columns is None:
        purpose = "the threshold's quantiles. If they have other names here, list them all with --quantile-columns"
        names = (finder.column(name, purpose) for name in calibrated.quantiles)
        return replace(calibrated, quantiles=tuple(names))
    layout = _with_quantiles(finder, calibrated, finder.flags.quantile_columns)
    if layout.quantile_levels != calibrated.quantile_levels:
        raise finder.error(f"calibration had the levels {listed(calibrated.quantile_levels, 30)}. Name those columns")
    return layout


def _refuse_long_form(finder: Finder, layout: Layout) -> None:
    for name in finder.named(LEVEL_NAMES):
        if name not in layout.by:
            raise finder.error(f"it is in long form, with a row for each {quoted(name)}. {WIDEN}")


def interval_options(recipe: Recipe) -> Accepted:
    # There is none while `auto` is still to choose.
    method = INTERVAL_METHODS.get(recipe.method)
    accepted = taking("--delta", "--pool-rare", "--each") | weighting(recipe) | adapting(recipe) | any_interval(recipe)
    if recipe.columns.quantiles:
        # A grid keeps all that its quantiles need in any case.
        accepted |= taking("--keep-scores")
        del accepted["--weight"]
    elif method is None or method.centred:
        accepted |= taking("--keep-scores")
    if not recipe.columns.quantiles and (method is None or method.has_features):
        accepted["--features"] = missing_extra("learned", "--features") if recipe.columns.features else None
    if method is not None and method.has_features and not recipe.columns.features:
        accepted["--method"] = missing_extra("learned", "--method learned")
    if method is not None and recipe.columns.score_column is not None:
        accepted[RANDOM_TIES] = "ties=random needs the model's own output"
        apart = method.sides_apart(recipe.params)
        if (apart or recipe.side) and not (apart and method.centred):
            accepted["--method"] = (
                "bounding a side on its own needs signed errors (label - prediction) and --method signed"
            )
    return accepted


def any_interval(recipe: Recipe) -> dict[str, str | None]:
    """What an interval for one target and one model takes, however its limit is found."""
    accepted = taking("--side", "--min", "--max", "--whole", "--hardest", "--quantiles", "--above", "intervals()")
    # The same flags as at calibration: those that `auto` chose among, and a prediction beside quantiles.
    was_chosen = isinstance(recipe, Calibration) and recipe.provenance.choice
    accepted |= taking(*(flag_name(role.name) for role in (REGRESSION_ROLES if was_chosen else (PRED,))))
    if recipe.columns.quantiles:
        accepted["--quantile-columns"] = None
        accepted["--above"] = "--above needs a point prediction and --keep-scores, not a grid of quantiles"
    return accepted | output_columns(recipe)


def find_intervals(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery[Predictions]:
    layout = converted(shared, Predictions, label=finder.role("label"), example=finder.role("example"))
    if finder.flags.pred is None:
        _refuse_long_form(finder, layout)
    method = options.method or implied_method(finder)
    layout = checked_columns(interval_columns(finder, layout, method))
    features, categorical = find_features(finder, layout, method)
    return Discovery(method, replace(layout, features=features), categorical=categorical)


def locate_intervals(finder: Finder, threshold: Calibration, layout: OfNumbers) -> OfNumbers:
    layout = replace(layout, features=locate_features(finder, layout.features))
    if layout.quantiles:
        return _located_quantiles(finder, layout)
    used = [role for role in layout.roles if role in REGRESSION_ROLES]
    columns = finder.require_roles({role.name: role.meaning for role in used})
    return layout.with_roles(dict(zip(used, columns, strict=True)))


def check_intervals(file: Calibration) -> None:
    method = INTERVAL_METHODS[file.method]
    check_predictions(file, method)
    learns = IntervalScoring(file, method).method_learns
    must(file.all_learned or not learns, f"the method {file.method} needs what it learned")


def check_predictions(file: Calibration, method: IntervalMethod) -> None:
    levels = file.columns.quantile_levels
    must(len(levels) == len(file.columns.quantiles), "the quantile columns and their levels do not pair up")
    must(all(low < high for low, high in pairwise([0, *levels, 1])), "the quantile levels are out of order")
    must(not levels or (len(levels) > 1 and file.method == _FOR_GRIDS), "the quantile columns do not fit the method")
    for side, alphas in bounds_by_side(() if file.each else levels).items():
        must(set(bounds_on(file, side).alphas) == set(alphas), "the correction of a quantile is missing")
    if file.columns.score_column is None and not levels:
        for role in method.needs:
            must(role in file.columns.roles, f"the method {file.method} needs a {role.name} column")
    if method.has_features:
        check_tables(file.learned, file.columns.features, file.categories)


def implied_method(finder: Finder) -> str:
    """With no --method, the flags and columns tell."""
    if finder.flags.quantile_columns is not None:
        return _FOR_GRIDS
    if finder.flags.features is not None:
        return "learned"
    flagged = [role for role in REGRESSION_ROLES if getattr(finder.flags, role.name)]
    if LOWER in flagged or UPPER in flagged or (finder.role(PRED.name) is None and finder.role(LOWER.name)):
        return "cqr"
    return "normalized" if SIGMA in flagged else "absolute"


def interval_columns(finder: Finder, layout: OfNumbers, name: str) -> OfNumbers:
    """`layout` with the columns that this method uses."""
    if finder.flags.quantile_columns is not None:
        require(name == _FOR_GRIDS, f"--quantile-columns takes --method {_FOR_GRIDS}, not {name}. Leave one out")
        for role in (SIGMA, LOWER, UPPER):
            require(
                not getattr(finder.flags, role.name), f"--quantile-columns takes the place of {flag_name(role.name)}"
            )
        return _with_quantiles(finder, layout, finder.flags.quantile_columns)
    if name == AUTO_METHOD:
        return _columns_of_every_method(finder, layout)
    method = INTERVAL_METHODS[name]
    finder.require_roles({role.name: role.meaning for role in method.needs})
    columns: dict[Role, str | None] = {}
    for role in REGRESSION_ROLES:
        flagged = getattr(finder.flags, role.name) is not None
        if role in (*method.needs, *method.finds) or (flagged and role in method.takes):
            columns[role] = finder.role(role.name)
        # Forecasting libraries write a prediction beside their quantiles, and naming it does no harm.
        elif flagged and role is not PRED:
            users = [other.name for other in INTERVAL_METHODS.values() if role in (*other.needs, *other.finds)]
            raise UsageError(f"--method {name} does not use {flag_name(role.name)}. That needs --method {users[0]}")
    return layout.with_roles(columns)


def checked_columns(layout: OfNumbers) -> OfNumbers:
    """For a calibration file."""
    for role, name in layout.roles.items():
        require(name != layout.label, f"{flag_name(role.name)} names the label, which is unknown when predicting")
    return layout


def _columns_of_every_method(finder: Finder, layout: OfNumbers) -> OfNumbers:
    found = {role: finder.role(role.name) for role in REGRESSION_ROLES}
    usable = [method for method in INTERVAL_METHODS.values() if all(found[role] for role in method.needs)]
    if not usable:
        finder.require_roles({PRED.name: PRED.meaning})
    return layout.with_roles({role: found[role] for method in usable for role in (*method.needs, *method.finds)})


# Features


def find_features(finder: Finder, layout: Layout, method: str) -> tuple[tuple[str, ...], list[str]]:
    """All of them, and those that are categories. A pattern passes over the columns that have another part."""
    choice = finder.flags.features
    if choice is None or (method != AUTO_METHOD and not INTERVAL_METHODS[method].has_features):
        return (), []
    by_name = finder.present([choice, *split_list(choice)])
    for name in set(by_name) & set(layout.truth_columns):
        raise UsageError(f"--features names the label {quoted(name)}, which is unknown when predicting. Leave it out")
    # The prediction is a feature in any case.
    features = [name for name in finder.matching(choice, "--features") if name != layout.column(PRED.name)]
    features = [name for name in features if name in by_name or name not in layout.taken]
    require(
        len(features) <= limits.FEATURES, f"--features names {len(features):,} columns; the limit is {limits.FEATURES}"
    )
    for name in features:
        if pa.types.is_nested(finder.source.schema.field(name).type):
            raise finder.error(
                f"the feature {quoted(name)} holds lists or records. Name a plain value in it by its path"
            )
    return tuple(features), _categorical(finder, features)


def _categorical(finder: Finder, features: Sequence[str]) -> list[str]:
    """Booleans, and text in which any row is no number."""
    types = {name: value_type(finder.source.schema.field(name).type) for name in features}
    categorical = {name for name, kind in types.items() if pa.types.is_boolean(kind)}

    def not_numbers(names: Sequence[str], chunk: Chunk) -> set[str]:
        wrong = {name: parse_numbers(chunk.batch.column(name), chunk.decimal)[1] for name in names}
        return {name for name, where in wrong.items() if where is not None and where.any()}

    if text := [name for name, kind in types.items() if is_text(kind)]:
        categorical |= not_numbers(text, finder.source.sample(text))
    if undecided := [name for name in text if name not in categorical]:
        categorical.update(*finder.survey.answers(undecided, partial(not_numbers, undecided)))
    return [name for name in features if name in categorical]


def locate_features(finder: Finder, calibrated: Sequence[str]) -> tuple[str, ...]:
    return tuple(finder.column(name, "the features that the threshold was made with") for name in calibrated)


def layout_for_arrays(threshold: Calibration, given: Collection[Role]) -> Layout:
    """For a model's output that comes by role rather than by column."""
    method = INTERVAL_METHODS[threshold.method]
    roles = []
    if threshold.columns.score_column is not None:
        roles = [
            *method.needs,
            *filter(None, [method.learns_unless]),
            *(role for role in method.takes if role in given),
        ]
    layout = converted(threshold.columns, kind_of(threshold).spec, **{role.name: role.name for role in roles})
    for role in REGRESSION_ROLES:
        used = role in layout.roles
        require(role in given or not used, f"this {method.name} threshold needs {role.meaning}. Pass {role.name}=")
        # Forecasting libraries give a prediction beside their quantiles.
        require(
            used or role not in given or role is PRED,
            f"this {method.name} threshold has no use for {role.name}. Leave it out, or calibrate with it",
        )
    return layout


@dataclass(frozen=True, eq=False, repr=False)
class NumberSettings(ReaderSettings[Spec]):
    # The features that are not numbers.
    categorical: Collection[str] = ()
    # What --min, --max and --whole say of the target.
    least: float | None = None
    most: float | None = None
    whole: bool = False

    @classmethod
    def of(cls, recipe: Recipe, method: Method, layout: Any) -> Self:
        shared = super().of(recipe, method, layout)
        features = zip(layout.features, recipe.columns.features, strict=False)
        return replace(
            shared,
            categorical=tuple(name for name, calibrated_as in features if calibrated_as in recipe.categories),
            least=recipe.min,
            most=recipe.max,
            whole=recipe.whole,
        )


@dataclass(frozen=True, eq=False, repr=False)
class NumberReader(NumberSettings[Predictions]):
    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        return shared_request(self, number_request(self), others, passed)

    def extract(self, chunk: Chunk) -> NumberRows:
        rows = NumberRows(len(chunk))
        read_numbers(self, chunk, rows)
        return rows


def number_request(settings: NumberSettings[Predictions]) -> Request:
    layout = settings.layout
    numeric_features = [name for name in layout.features if name not in settings.categorical]
    numeric = [*layout.quantiles, *numeric_features, *settings.label_columns]
    return Request(layout.features, numeric, settings.categorical)


def read_numbers(settings: NumberSettings[Predictions], chunk: Chunk, rows: NumberRows) -> None:
    """Everything that `NumberRows` have."""
    layout = settings.layout
    for role, name in layout.roles.items():
        if role is not WEIGHT:
            rows.numbers[role.name] = read_role(settings, chunk, role, name)
        if role in (PRED, LOWER):
            rows.was_float32 |= is_float32(chunk, name)
    if layout.quantiles:
        _read_quantiles(chunk, layout.quantiles, rows)
    read_shared(settings, chunk, rows)
    rows.features = [_feature_column(chunk, name, name in settings.categorical) for name in layout.features]
    if settings.label_columns:
        _read_target(settings, chunk, rows)


def is_float32(chunk: Chunk, name: str) -> bool:
    return bool(chunk.batch.schema.field(name).type == pa.float32())


def _read_quantiles(chunk: Chunk, names: tuple[str, ...], rows: NumberRows) -> None:
    rows.quantiles = grid = np.stack([finite_numbers(chunk, name) for name in names])
    crossed = np.flatnonzero((grid[1:] < grid[:-1]).any(axis=0))
    grid[:, crossed] = np.sort(grid[:, crossed], axis=0)
    rows.numbers[PRED.name] = (grid[len(grid) // 2] + grid[(len(grid) - 1) // 2]) / 2
    rows.was_float32 = is_float32(chunk, names[0])


def _feature_column(chunk: Chunk, name: str, categorical: bool) -> Categories | Array:
    """Numbers are float32, in which a value is the same from every format. Any may be missing or infinite."""
    if categorical:
        return Categories.of(chunk.batch.column(name))
    return to_float32(raw_numbers(chunk, name))


def _read_target(settings: NumberSettings[Predictions], chunk: Chunk, rows: NumberRows) -> None:
    name = settings.label_columns[0]
    rows.label = finite_numbers(chunk, name, optional=True)
    rows.labelled = ~np.isnan(rows.label)
    if settings.strict_labels:
        if (least := settings.least) is not None:
            chunk.fault(rows.label < least, name, f"is below --min {least:g}. Correct it, or the limit")
        if (most := settings.most) is not None:
            chunk.fault(rows.label > most, name, f"is above --max {most:g}. Correct it, or the limit")
        if settings.whole:
            chunk.fault(rows.label % 1 > 0, name, "is not a whole number. Correct it, or leave --whole out")
    check_labels(settings, chunk, rows)
