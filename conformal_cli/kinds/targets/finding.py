"""Pairing the lists of the flags into targets: in a calibration file, and in a later one."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

import msgspec

from conformal_cli.columns.finder import Finder, joined_list
from conformal_cli.columns.target_lists import listed_columns
from conformal_cli.errors import UsageError, counted, listed, pasted, quoted
from conformal_cli.kinds.accepted import enforce, given_flags
from conformal_cli.kinds.finding import Discovery
from conformal_cli.kinds.intervals.finding import (
    check_predictions,
    find_features,
    implied_method,
    interval_columns,
    locate_features,
)
from conformal_cli.kinds.intervals.kind import INTERVALS
from conformal_cli.kinds.intervals.methods import INTERVAL_METHODS
from conformal_cli.kinds.method import AUTO_METHOD
from conformal_cli.kinds.table import task_of
from conformal_cli.kinds.targets.options import NOT_WITH_TARGETS
from conformal_cli.kinds.targets.rows import LABEL, ROLE_NAMES
from conformal_cli.kinds.targets.spec import Target, Targets, target_names
from conformal_cli.kinds.targets.stored import check_keys, check_scalings, target_recipes
from conformal_cli.layout import Layout, Predictions, converted
from conformal_cli.names import plain
from conformal_cli.options import CalibrateOptions, flag_name, require
from conformal_cli.roles import SIGMA
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must

TASK_NAME = "multi_target"
MOST_TARGETS = 200


def find_targets(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery:
    """Only flags name the columns, since a common name could not say which target it is for."""
    enforce(NOT_WITH_TARGETS, given_flags(finder.flags))
    lists = paired_lists(finder)
    require(shared.weight not in lists[LABEL], "--weight names a label, which is unknown when predicting")
    first = finder.with_flags(**{role: columns[0] for role, columns in lists.items()})
    method = options.method or implied_method(first)
    _require_lists_of(method, lists)
    used = [LABEL, *(role.name for role in interval_columns(first, Predictions(), method).roles if role.name in lists)]
    targets = tuple(Target(**{role: lists[role][place] for role in used}) for place in range(len(lists[LABEL])))
    layout = converted(shared, Targets, targets=targets, example=finder.role("example"))
    features, categorical = find_features(finder, layout, method)
    return Discovery(method, replace(layout, features=features), categorical=categorical)


def locate_targets(finder: Finder, threshold: Calibration, layout: Targets) -> Targets:
    calibrated = converted(threshold.columns, Targets)
    layout = replace(layout, features=locate_features(finder, layout.features))
    for role in filter(calibrated.columns_of, ROLE_NAMES):
        layout = _with_columns(layout, role, _later_columns(finder, calibrated, role))
    return layout


def locate_target_labels(finder: Finder, threshold: Calibration, calibrated: Targets) -> Targets:
    layout = _with_columns(calibrated, LABEL, _later_columns(finder, calibrated, LABEL))
    if finder.flags.label is not None and not any(getattr(finder.flags, role) for role in ROLE_NAMES):
        finder.refuse_output_as_label(layout)
    return layout.with_key(finder.key())


def _with_columns(layout: Targets, role: str, columns: Sequence[str]) -> Targets:
    """An empty list takes the role from every target."""
    pairs = zip_longest(layout.targets, columns)
    return replace(layout, targets=tuple(msgspec.structs.replace(target, **{role: name}) for target, name in pairs))


def check_targets(file: Calibration) -> None:
    targets = file.columns.targets
    must(len(targets) > 1, "fewer than two targets are listed")
    roles = targets[0].keys()
    must(all(target.keys() == roles for target in targets), "the targets do not have the same columns")
    must({LABEL} <= roles <= {LABEL, *ROLE_NAMES}, "a target has no label, or a column of no known role")
    names = target_names(converted(file.columns, Targets))
    must(len(set(map(plain, names))) == len(targets), "a target is listed twice")
    must(
        file.columns.score_column is None and not file.adapted,
        "several targets have ready-made scores, or have adapted",
    )
    check_keys(file)
    tasks = [task_of(own.changed(task=INTERVALS.name)) for own in target_recipes(file)]
    check_scalings(file, sum(len(task.sides) for task in tasks))
    for task in tasks:
        own = task.recipe
        must(own.all_learned or not task.method_learns, f"the method {file.method} needs what it learned")
        check_predictions(file.changed(columns=own.columns, learned=own.learned), task.method)


def paired_lists(finder: Finder) -> dict[str, list[str]]:
    """By role, a column for each target."""
    labels = listed_columns(finder, LABEL)
    require(labels, "several targets need their labels, in the order of the other lists. Name them with --label A,B")
    require(len(labels) <= MOST_TARGETS, f"--label names {len(labels):,} targets; the limit is {MOST_TARGETS}")
    lists = {role: _flagged(finder, role, len(labels)) for role in (LABEL, *ROLE_NAMES)}
    for role in ROLE_NAMES:
        for name in set(lists[role]) & set(labels):
            raise UsageError(f"{flag_name(role)} names the label {quoted(name)}, which is unknown when predicting")
    return {role: columns for role, columns in lists.items() if columns}


def _flagged(finder: Finder, role: str, count: int) -> list[str]:
    columns = listed_columns(finder, role)
    require(
        len(columns) in (0, count),
        f"{flag_name(role)} names {counted(len(columns), 'column')} for {counted(count, 'target')}. Give one for "
        "each, in the order of the labels",
    )
    # One measure of difficulty may serve several targets. Labels name columns, where letter case may be lost.
    if role != SIGMA.name:
        for name, times in Counter(map(plain, columns) if role == LABEL else columns).items():
            require(times == 1, f"{flag_name(role)} names {quoted(name)} twice. Give each target a column of its own")
    return columns


def _require_lists_of(method: str, lists: Mapping[str, Sequence[str]]) -> None:
    """For `auto`, those of any one method will do."""
    methods = list(INTERVAL_METHODS.values()) if method == AUTO_METHOD else [INTERVAL_METHODS[method]]
    lacking = [[role for role in one.needs if role.name not in lists] for one in methods]
    if all(lacking):
        role = lacking[0][0]
        raise UsageError(f"each target needs {role.meaning}. List them with {flag_name(role.name)} P,Q")


def _later_columns(finder: Finder, calibrated: Targets, role: str) -> list[str]:
    """A role's columns in a later file: by its flag, else as at calibration. Labels may all be absent."""
    then = list(calibrated.columns_of(role))
    if columns := _flagged(finder, role, len(then)):
        _refuse_moved(finder, role, columns, then)
        if columns != then:
            _refuse_named_for_others(role, columns, target_names(calibrated))
        return columns
    found = [finder.lookup(name) if finder.names_apply else None for name in then]
    if role == LABEL and not any(found):
        return []
    if None in found:
        raise finder.error(
            f"calibration used the column {quoted(then[found.index(None)])}, which is missing. If others hold the "
            f"same things, list one for each target with {flag_name(role)}, in the order of {joined_list(then)}"
        )
    return [name for name in found if name is not None]


def _refuse_moved(finder: Finder, role: str, columns: Sequence[str], then: Sequence[str]) -> None:
    """A column that calibration used for one target cannot now be another's."""
    known = [finder.lookup(name) or name for name in then]
    if all(column == own or column not in known for column, own in zip(columns, known, strict=True)):
        return
    renamed = iter([column for column in columns if column not in known])
    mended = [own if own in columns else next(renamed, own) for own in known]
    raise UsageError(
        f"{flag_name(role)} lists its columns in another order than at calibration. Pass "
        f"{flag_name(role)} {pasted(joined_list(mended))}"
    )


def _refuse_named_for_others(role: str, columns: Sequence[str], targets: Sequence[str]) -> None:
    """New names such as m_depth,m_price may show that they are not in the order of the targets price,depth."""
    words = [_words(name) for name in targets]
    shared = set.intersection(*words)
    named = [[column for column in columns if own - shared <= _words(column)] for own in words]
    mended = [own[0] for own in named if len(own) == 1]
    if sorted(mended) == sorted(columns) and mended != list(columns):
        raise UsageError(
            f"{flag_name(role)} is not in the order of the targets {listed(targets)}. Pass {flag_name(role)} "
            f"{pasted(joined_list(mended))}"
        )


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.casefold()))
