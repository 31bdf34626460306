"""Finding a regression's predictions and features, at calibration and in a later file."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pyarrow as pa

from conformal_cli import limits
from conformal_cli.columns.finder import Finder, split_list
from conformal_cli.errors import UsageError, quoted
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.finding import Discovery
from conformal_cli.kinds.intervals.additive import check_tables
from conformal_cli.kinds.intervals.methods import INTERVAL_METHODS, IntervalMethod
from conformal_cli.kinds.intervals.quantile_columns import located_quantiles, refuse_long_form, with_quantiles
from conformal_cli.kinds.intervals.task import IntervalTask
from conformal_cli.kinds.method import AUTO_METHOD
from conformal_cli.kinds.table import kind_of
from conformal_cli.layout import Layout, OfNumbers, Predictions, converted
from conformal_cli.options import CalibrateOptions, flag_name, require
from conformal_cli.roles import LOWER, PRED, REGRESSION_ROLES, SIGMA, UPPER, Role
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must
from conformal_cli.values.arrays import is_text, value_type
from conformal_cli.values.text import parse_numbers

_FOR_GRIDS = "cqr"


def find_intervals(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery:
    layout = converted(shared, Predictions, label=finder.role("label"), example=finder.role("example"))
    if finder.flags.pred is None:
        refuse_long_form(finder, layout)
    method = options.method or implied_method(finder)
    layout = checked_columns(interval_columns(finder, layout, method))
    features, categorical = find_features(finder, layout, method)
    return Discovery(method, replace(layout, features=features), categorical=categorical)


def locate_intervals(finder: Finder, threshold: Calibration, layout: OfNumbers) -> OfNumbers:
    layout = replace(layout, features=locate_features(finder, layout.features))
    if layout.quantiles:
        return located_quantiles(finder, layout)
    used = [role for role in layout.roles if role in REGRESSION_ROLES]
    columns = finder.require_roles({role.name: role.meaning for role in used})
    return layout.with_roles(dict(zip(used, columns, strict=True)))


def check_intervals(file: Calibration) -> None:
    method = INTERVAL_METHODS[file.method]
    check_predictions(file, method)
    learns = IntervalTask(file, method).method_learns
    must(file.all_learned or not learns, f"the method {file.method} needs what it learned")


def check_predictions(file: Calibration, method: IntervalMethod) -> None:
    levels = file.columns.quantile_levels
    must(len(levels) == len(file.columns.quantiles), "the quantile columns and their levels do not pair up")
    must(all(low < high for low, high in pairwise([0, *levels, 1])), "the quantile levels are out of order")
    must(not levels or (len(levels) > 1 and file.method == _FOR_GRIDS), "the quantile columns do not fit the method")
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
        return with_quantiles(finder, layout, finder.flags.quantile_columns)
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
