"""A file of several targets: which columns are whose, how its rows are read, and which options it takes."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import zip_longest

import msgspec

from conformal_cli.columns.finder import Finder, interval_suffixes, joined_list, listed_columns
from conformal_cli.errors import UsageError, counted, listed, pasted, quoted
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.intervals.columns import (
    NumberReader,
    NumberSettings,
    check_predictions,
    find_features,
    implied_method,
    interval_columns,
    interval_options,
    locate_features,
)
from conformal_cli.kinds.intervals.scoring import INTERVAL_METHODS, IntervalScoring
from conformal_cli.kinds.kind import Discovery
from conformal_cli.kinds.level_columns import INTERVAL_LOWER, LevelColumns, find_levels, target_levels, written_targets
from conformal_cli.kinds.measure import Measured
from conformal_cli.kinds.method import AUTO_METHOD
from conformal_cli.kinds.options import NO_SIZE, Accepted, enforce, given_flags, refusing
from conformal_cli.kinds.steps.checking import Failures, findings_of, target_findings
from conformal_cli.kinds.targets.scoring import check_keys, check_scalings, target_recipes
from conformal_cli.kinds.targets.spec import LABEL, ROLE_NAMES, Target, TargetRows, Targets, joined, target_names
from conformal_cli.layout import LOWER, SIGMA, UPPER, Layout, Predictions, converted
from conformal_cli.names import plain
from conformal_cli.options import CalibrateOptions, ColumnOptions, PredictOptions, flag_name, require
from conformal_cli.schema.calibration import Calibration, Recipe, StoredLayout
from conformal_cli.schema.strict import must

_WITH_TARGETS = (
    *("--alpha", "--method", "--param", "--seed"),
    *("--by", "--each", "--pool-rare", "--delta", "--half-life"),
    *("--side", "--min", "--max"),
    *("--label", "--pred", "--sigma", "--lower", "--upper", "--features", "--weight"),
    *("--id", "--example", "--model", "--truth", "--missing-label"),
    *("--time", "--time-format", "--since", "--until"),
    "--keep",
)
_EVERY_FLAG = [
    flag_name(spec.name) for options in (CalibrateOptions, ColumnOptions, PredictOptions) for spec in fields(options)
]
NOT_WITH_TARGETS = NO_SIZE | refusing(
    (flag for flag in _EVERY_FLAG if flag not in _WITH_TARGETS),
    "{flag} does not go with several targets. Leave it out, or calibrate each target alone",
)
TASK_NAME = "multi_target"
MOST_TARGETS = 200


def targets_options(recipe: Recipe) -> Accepted:
    first = converted(recipe.columns, Targets).per_target[0]
    return {
        **interval_options(recipe.changed(columns=converted(first, StoredLayout))),
        **NOT_WITH_TARGETS,
        "adapt": "several targets cannot adapt or take --tolerance. Calibrate on recent rows",
        "intervals()": "intervals() is for one target. For several, use conformal_cli.predict",
    }


def find_targets(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery[Targets]:
    """Only flags name the columns, since a common name could not say which target it is for."""
    enforce(NOT_WITH_TARGETS, given_flags(finder.flags))
    lists = _paired_lists(finder)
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
    scorings = [IntervalScoring(own, INTERVAL_METHODS[file.method]) for own in target_recipes(file)]
    check_scalings(file, sum(len(scoring.sides) for scoring in scorings))
    for scoring in scorings:
        own = scoring.recipe
        must(own.all_learned or not scoring.method_learns, f"the method {file.method} needs what it learned")
        check_predictions(file.changed(columns=own.columns, learned=own.learned), scoring.method)


def _paired_lists(finder: Finder) -> dict[str, list[str]]:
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


@dataclass(frozen=True)
class TargetsReader(NumberSettings[Targets]):
    @cached_property
    def _readers(self) -> list[NumberReader]:
        """The first also reads what the targets share: groups, features, weights and keys."""
        first, *others = self.layout.per_target
        settings = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        reader = replace(NumberReader(**settings), layout=first)
        alone = [replace(own, by=(), features=(), weight=None, example=None).with_key(()) for own in others]
        return [reader, *(replace(reader, layout=own, binned=(), categorical=(), keyed=False) for own in alone)]

    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        readers = [replace(self._readers[0], layout=own) for own in self.layout.per_target]
        requests = [reader.request(*others, passed=passed) for reader in readers]
        columns = {name for request in requests for name in request.columns or ()}
        numeric = {name for request in requests for name in request.numeric}
        return Request(columns, numeric, requests[0].repetitive)

    def extract(self, chunk: Chunk) -> TargetRows:
        return joined([reader.extract(chunk) for reader in self._readers])


def written_targets_alone(finder: Finder) -> Measured[TargetsReader]:
    flags = finder.flags
    enforce(NOT_WITH_TARGETS, given_flags(flags))
    if flags.lower is not None or flags.upper is not None:
        return _foreign(finder)
    labels = written_targets(finder) if flags.label is None else _paired_lists(finder)[LABEL]
    if not labels:
        raise finder.error("no label has intervals named after it. Pass -t FILE, or --truth FILE with --label A,B")
    layout = _labelled(finder, labels)
    names = target_names(layout)
    levels = target_levels(finder, names)
    if not levels:
        raise finder.error(
            f"there are no intervals named for each of {listed(names)}. If the labels had other names at calibration, "
            "pass -t FILE"
        )
    if flags.label is None:
        _refuse_other_readings(finder, names, levels)
    return _measured(layout, levels)


def _refuse_other_readings(finder: Finder, names: Sequence[str], levels: Sequence[LevelColumns]) -> None:
    intervals = len(interval_suffixes(finder))
    remedy = f"pass --label {pasted(joined_list(names))}"
    if intervals > len(names) * len(levels):
        raise finder.error(
            f"only {listed(names)} have a label beside their intervals. Join the labels with --truth FILE and -t FILE "
            f"or, to judge these alone, {remedy}"
        )
    if intervals == len(find_levels(finder, (INTERVAL_LOWER,))):
        raise finder.error(
            f"{listed(names)} could be targets, or the levels of one target. For targets, {remedy}; for levels, name "
            "the one label"
        )


def _foreign(finder: Finder) -> Measured[TargetsReader]:
    require(
        finder.flags.lower and finder.flags.upper,
        "to judge another tool's intervals, name both ends of each target: --lower A,B --upper C,D",
    )
    lists = _paired_lists(finder)
    lowers, uppers = lists[LOWER.name], lists[UPPER.name]
    require(set(lowers).isdisjoint(uppers), "--lower and --upper must name different columns")
    ends = tuple(name for pair in zip(lowers, uppers, strict=True) for name in pair)
    return _measured(_labelled(finder, lists[LABEL]), [LevelColumns(INTERVAL_LOWER, None, ends, foreign=True)])


def _labelled(finder: Finder, labels: Sequence[str]) -> Targets:
    return Targets(targets=tuple(Target(name) for name in labels), truth_label=finder.source.join.truth_label)


def _measured(layout: Targets, levels: list[LevelColumns]) -> Measured[TargetsReader]:
    return Measured(TargetsReader(layout, labels="optional"), levels)


@findings_of.register
def _findings(rows: TargetRows, recipe: Recipe) -> Failures:
    return target_findings(converted(recipe.columns, Targets).per_target, rows.each, recipe)
