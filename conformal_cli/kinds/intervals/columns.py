"""Intervals as a table."""

from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise

from conformal_cli.columns.features import find_features
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.quantiles import located_quantiles, with_quantiles
from conformal_cli.errors import UsageError
from conformal_cli.kinds.columns import Discovery, TaskColumns
from conformal_cli.kinds.intervals.additive import check_tables
from conformal_cli.kinds.intervals.methods import INTERVAL_METHODS
from conformal_cli.kinds.method import AUTO_METHOD
from conformal_cli.layout import Layout
from conformal_cli.options import flag_name, require
from conformal_cli.roles import LOWER, PRED, REGRESSION_ROLES, SCORE, SIGMA, UPPER, Role
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must

_FOR_GRIDS = "cqr"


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


def interval_columns(finder: Finder, layout: Layout, name: str) -> Layout:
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


def with_any_features(finder: Finder, task: str, method: str, layout: Layout) -> Discovery:
    """They are looked for only where the method could use them."""
    if method != AUTO_METHOD and not INTERVAL_METHODS[method].has_features:
        return Discovery(task, method, layout)
    features, categorical = find_features(finder, layout)
    return Discovery(task, method, replace(layout, features=features), categorical=categorical)


def checked_columns(finder: Finder, layout: Layout) -> Layout:
    """For a calibration file."""
    for role, name in layout.roles.items():
        require(name != layout.label, f"{flag_name(role.name)} names the label, which is unknown when predicting")
    return layout


def _columns_of_every_method(finder: Finder, layout: Layout) -> Layout:
    found = {role: finder.role(role.name) for role in REGRESSION_ROLES}
    usable = [method for method in INTERVAL_METHODS.values() if all(found[role] for role in method.needs)]
    if not usable:
        finder.require_roles({PRED.name: PRED.meaning})
    return layout.with_roles({role: found[role] for method in usable for role in (*method.needs, *method.finds)})


class IntervalColumns(TaskColumns):
    truth = "number"

    def locate(self, finder: Finder, layout: Layout) -> Layout:
        if self.recipe.columns.quantiles:
            return located_quantiles(finder, layout, self.recipe.columns)
        used = [role for role in self.recipe.columns.roles if role in REGRESSION_ROLES]
        columns = finder.require_roles({role.name: role.meaning for role in used})
        return layout.with_roles(dict(zip(used, columns, strict=True)))

    def check_file(self, file: Calibration) -> None:
        levels = file.columns.quantile_levels
        must(len(levels) == len(file.columns.quantiles), "the quantile columns and their levels do not pair up")
        must(all(low < high for low, high in pairwise([0, *levels, 1])), "the quantile levels are out of order")
        must(
            not levels or (len(levels) > 1 and file.method == _FOR_GRIDS), "the quantile columns do not fit the method"
        )
        if not self.task.ready_made and not levels:
            for role in self.task.method.needs:
                must(role in file.columns.roles, f"the method {file.method} needs a {role.name} column")
        if self.task.method.has_features:
            check_tables(file.learned, file.columns.features, file.categories)


def layout_for_arrays(threshold: Calibration, given: Collection[Role]) -> Layout:
    """For a model's output that comes by role rather than by column."""
    layout = threshold.columns
    method = INTERVAL_METHODS[threshold.method]
    if layout.score_column is not None:
        roles = [
            *method.needs,
            *filter(None, [method.learns_unless]),
            *(role for role in method.takes if role in given),
        ]
        layout = layout.with_roles({SCORE: None} | {role: role.name for role in roles})
    for role in REGRESSION_ROLES:
        used = role in layout.roles
        require(role in given or not used, f"this {method.name} threshold needs {role.meaning}. Pass {role.name}=")
        # Forecasting libraries give a prediction beside their quantiles.
        require(
            used or role not in given or role is PRED,
            f"this {method.name} threshold has no use for {role.name}. Leave it out, or calibrate with it",
        )
    return layout
