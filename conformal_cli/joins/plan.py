"""Which columns of the input and of the truth file take part in a join, and under what names."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from conformal_cli import names as known
from conformal_cli.columns.finder import Finder, joined_list, split_list
from conformal_cli.joins.advice import TruthFinder
from conformal_cli.joins.key_columns import Pair, find_key, shared_columns
from conformal_cli.joins.label_columns import find_labels, is_output_name, model_output, refuse_output_as_its_own_label
from conformal_cli.joins.listed_class import listed_class
from conformal_cli.joins.renamed_keys import renamed_key
from conformal_cli.layout import Layout
from conformal_cli.options import ColumnOptions, require
from conformal_cli.sources.scan import Run
from conformal_cli.sources.source import Source

_LABEL_PREFIX = "true_"


@dataclass(frozen=True)
class JoinPlan:
    key: list[Pair]
    # With no key, the columns that must agree row by row. An index among them may be a hidden one.
    shared: list[Pair]
    # The truth file's label columns. If it has none, each of its rows has `listed_label`.
    truth_labels: list[str]
    listed_label: str | None
    # The columns of the joined table: the input's that stay, then the labels.
    kept: list[str]
    labels: list[str]
    # The --label that names those.
    label_flag: str | None
    # What the threshold remembers.
    layout: Layout


def plan_join(
    source: Source, truth_source: Source, flags: ColumnOptions, remembered: Layout | None, run: Run
) -> JoinPlan:
    scores = Finder(source, flags, remembered)
    truth = TruthFinder(truth_source, replace(flags, id=()))
    remembered = remembered or Layout()

    key = find_key(scores, truth, remembered)
    truth_key = [truth_name for _, truth_name in key]
    in_order = source.ordered and truth_source.ordered
    require(
        key or in_order, "a table's rows have no fixed order, so --truth cannot be joined by position. Pass --id COL"
    )
    missing_label = remembered.missing_label
    if flags.missing_label is not None:
        require(key, "only a key can tell which rows --truth lacks. Keep its columns, and name them with --id COL")
        missing_label = flags.missing_label

    outputs = model_output(scores, truth)
    other_roles = _columns_with_other_roles(key, flags, remembered)
    example = _example_beside_key(scores, truth, key)
    no_labels = [*truth_key, *(truth_name for _, truth_name in example)]
    truth_labels = find_labels(scores, truth, remembered, no_labels, outputs)
    refuse_output_as_its_own_label(scores, truth, truth_labels, outputs)
    listed_label = None
    if not truth_labels:
        listed_label = listed_class(scores, truth, remembered, missing_label, scores.named(other_roles))

    labels = truth_labels
    if not truth_labels or (truth_source.headerless and flags.label is None and len(labels) == 1):
        labels = ["label"]
    # That both files have a column 0 does not make it an earlier label.
    taken = outputs | other_roles | {known.plain(name) for name in scores.names if known.is_place(name)}
    prefix = _prefix_avoiding(taken, labels)
    labels = [prefix + name for name in labels]
    kept = _kept_columns(scores, labels, taken)

    shared = example
    if not key:
        comparable = [name for name in kept if known.plain(name) not in outputs and not is_output_name(name)]
        shared = shared_columns(scores, truth, comparable, truth_labels)
        if not flags.id:
            may_be_key = {*comparable, *(name for name in kept if _may_be_unnamed_key(scores, name))}
            spare = [name for name in kept if name in may_be_key]
            truth_spare = [name for name in truth.names if name not in truth_labels]
            shared = _with_key(shared, renamed_key(scores, truth, spare, truth_spare, run))
    elif flags.time is not None:
        # Where ids recur, the time shows that a label is that of another day's row.
        time, truth_time = scores.lookup(flags.time), truth.lookup(flags.time)
        if time in kept and time is not None and truth_time is not None and truth_time not in truth_key:
            shared = list(dict.fromkeys([*example, (time, truth_time)]))

    layout = Layout(missing_label=missing_label)
    if any(known.plain(name) != known.plain(truth_name) for name, truth_name in key):
        layout = replace(layout, truth_id=tuple(truth_key))
    if prefix:
        layout = replace(layout, truth_label=_label_flag(truth_labels, "", flags, remembered))
    label_flag = _label_flag(labels, prefix, flags, remembered)
    return JoinPlan(key, shared, truth_labels, listed_label, kept, labels, label_flag, layout)


def _example_beside_key(scores: Finder, truth: Finder, key: Sequence[Pair]) -> list[Pair]:
    """An item may be listed for several examples, so a label must be that of the row's own."""
    name = scores.flags.example or scores.remembered.example
    if not key or name is None:
        return []
    ours, theirs = scores.lookup(name), truth.lookup(name)
    if ours is None or theirs is None or any(ours == own or theirs == other for own, other in key):
        return []
    return [(ours, theirs)]


def _may_be_unnamed_key(scores: Finder, name: str) -> bool:
    return scores.source.headerless and name not in (scores.flags.pred, scores.remembered.pred)


def _with_key(shared: Sequence[Pair], key: Sequence[Pair]) -> list[Pair]:
    """The key first. Where it has an index of one file, the other file's index is no partner of that."""
    ours, theirs = {name for name, _ in key}, {truth_name for _, truth_name in key}
    return [*key, *((name, truth_name) for name, truth_name in shared if name not in ours and truth_name not in theirs)]


def _columns_with_other_roles(key: Sequence[Pair], flags: ColumnOptions, remembered: Layout) -> set[str]:
    """The plain names of the input's key, weight and example."""
    names = [name for name, _ in key]
    names += filter(None, [flags.weight or remembered.weight, flags.example or remembered.example])
    return {known.plain(name) for name in names}


def _prefix_avoiding(taken: Collection[str], labels: Sequence[str]) -> str:
    """What to put before the labels' names so that none hides a column that is needed."""
    prefix = ""
    while any(known.plain(prefix + name) in taken for name in labels):
        prefix += _LABEL_PREFIX
    return prefix


def _kept_columns(scores: Finder, labels: Sequence[str], taken: Collection[str]) -> list[str]:
    """The late labels replace any that the input has."""
    stale = {scores.lookup(name) for name in labels}
    if known.plain(labels[0]) in known.ROLES["label"]:
        stale.update(scores.named(known.ROLES["label"]))
    return [name for name in scores.names if name not in stale or known.plain(name) in taken]


def _label_flag(labels: Sequence[str], prefix: str, flags: ColumnOptions, remembered: Layout) -> str | None:
    """The --label that names these columns, which begin with `prefix`."""
    if len(labels) == 1:
        return labels[0]
    if flags.label is None:
        return joined_list(labels) if remembered.targets else None
    return joined_list(prefix + item for item in split_list(flags.label))
