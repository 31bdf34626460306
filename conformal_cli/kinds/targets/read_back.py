"""A report on several targets with no threshold: on what `predict` wrote, or on another tool's intervals."""

from collections.abc import Sequence

from conformal_cli.columns.finder import Finder, joined_list
from conformal_cli.columns.target_lists import interval_suffixes
from conformal_cli.errors import listed, pasted
from conformal_cli.kinds.accepted import enforce, given_flags
from conformal_cli.kinds.level_columns import INTERVAL_LOWER, LevelColumns, find_levels, target_levels, written_targets
from conformal_cli.kinds.measure import Measured
from conformal_cli.kinds.targets.finding import paired_lists
from conformal_cli.kinds.targets.options import NOT_WITH_TARGETS
from conformal_cli.kinds.targets.reader import TargetsReader
from conformal_cli.kinds.targets.rows import LABEL
from conformal_cli.kinds.targets.spec import Target, Targets, target_names
from conformal_cli.options import require
from conformal_cli.roles import LOWER, UPPER


def written_targets_alone(finder: Finder) -> Measured[TargetsReader]:
    flags = finder.flags
    enforce(NOT_WITH_TARGETS, given_flags(flags))
    if flags.lower is not None or flags.upper is not None:
        return _foreign(finder)
    labels = written_targets(finder) if flags.label is None else paired_lists(finder)[LABEL]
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
    lists = paired_lists(finder)
    lowers, uppers = lists[LOWER.name], lists[UPPER.name]
    require(set(lowers).isdisjoint(uppers), "--lower and --upper must name different columns")
    ends = tuple(name for pair in zip(lowers, uppers, strict=True) for name in pair)
    return _measured(_labelled(finder, lists[LABEL]), [LevelColumns(INTERVAL_LOWER, None, ends, foreign=True)])


def _labelled(finder: Finder, labels: Sequence[str]) -> Targets:
    return Targets(targets=tuple(Target(name) for name in labels), truth_label=finder.source.join.truth_label)


def _measured(layout: Targets, levels: list[LevelColumns]) -> Measured[TargetsReader]:
    return Measured(TargetsReader(layout, labels="optional"), levels)
