"""The columns of the truth file that hold the labels, and never a model's output."""

from collections.abc import Collection

from conformal_cli import names as known
from conformal_cli.columns.find_probs import family
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.target_lists import listed_columns, names_several, names_with_intervals
from conformal_cli.errors import pasted, quoted
from conformal_cli.joins.key_columns import id_flag
from conformal_cli.layout import Layout
from conformal_cli.storage.locations import same_file

_OUTPUT_ROLES = ("pred", "sigma", "lower", "upper", "score_column")
_LABEL_NAMES = (*known.ROLES["label"], *known.ANOMALY_LABELS, *known.TRUTH_MARKS)


def model_output(scores: Finder, truth: Finder) -> set[str]:
    """The plain names of the input's columns that hold the model's output, or did at calibration."""
    flags = scores.flags
    names: list[str | None] = []
    for role in _OUTPUT_ROLES:
        if names_several(scores, role):
            names += listed_columns(scores, role)
        else:
            names += [getattr(flags, role) or getattr(own, role) for own in scores.remembered.per_target]
    if flags.probs is None:
        names += scores.remembered.probs
    else:
        names += scores.matching(flags.probs, "--probs")
    if scores.source.headerless and truth.source.headerless:
        # Both number their columns from 1, so a shared name means nothing.
        names += scores.names
    elif not any(names):
        names += [name for name in scores.names if is_output_name(name)]
    return {known.plain(name) for name in names if name is not None}


def is_output_name(name: str) -> bool:
    if known.plain(name) in known.TOP_CLASS:
        return True
    return known.is_known(name) and known.plain(name) not in (*known.ROLES["label"], *known.ROLES["id"])


def find_labels(
    scores: Finder, truth: Finder, remembered: Layout, truth_key: Collection[str], outputs: Collection[str]
) -> list[str]:
    """Empty, if the file holds only ids. `outputs` come from `model_output`."""
    if truth.flags.label is not None:
        return truth.matching(truth.flags.label, "--label")
    candidates = truth.spare(truth_key)
    if not candidates:
        return []
    if labels := _as_at_calibration(truth, remembered, candidates):
        return labels
    labels = _without_a_flag(scores, truth, candidates)
    if not truth.source.headerless:
        _refuse_another_target(truth, remembered, labels)
        _refuse_model_output(truth, labels, outputs)
    return labels


def _as_at_calibration(truth: Finder, remembered: Layout, candidates: list[str]) -> list[str]:
    if remembered.indicators and all(map(truth.lookup, remembered.indicators)):
        return [truth.column(name, "--label") for name in remembered.indicators]
    if remembered.truth_label is not None:
        return truth.matching(remembered.truth_label, "the labels that the threshold was made with (--label)")
    if remembered.targets:
        purpose = "one of the threshold's targets. If it has another name here, list them all with --label"
        return [truth.column(name, purpose) for name in remembered.truth_columns]
    if remembered.label is not None:
        label = truth.lookup(remembered.label)
        if label is not None and label in candidates:
            return [label]
    return []


def _without_a_flag(scores: Finder, truth: Finder, candidates: list[str]) -> list[str]:
    """The targets that the input has intervals for, a common name, the only column, or a 0/1 column for each class."""
    if len(targets := [name for name in truth.named(names_with_intervals(scores)) if name in candidates]) > 1:
        return targets
    common = [name for name in truth.named(known.ROLES["label"]) if name in candidates]
    if len(common) > 1:
        raise truth.ambiguous("--label", common)
    if common:
        return [truth.unique(common[0])]
    if len(candidates) == 1:
        return [truth.unique(candidates[0])]
    for pattern in known.INDICATORS:
        indicators = family(candidates, pattern)
        if indicators.count > 1:
            return indicators.columns
    problem = "no column holds the labels. Name it with --label COL"
    if not truth.source.headerless and all(map(scores.lookup, truth.names)) and not _holds_fractions(truth):
        key = id_flag([(name, name) for name in truth.names])
        problem += f" or, if it lists the positives, pass {key} --missing-label 0"
    raise truth.error(problem)


def _holds_fractions(finder: Finder) -> bool:
    """Those are measurements, and no part of a key."""
    return any(numbers is not None and (numbers % 1 > 0).any() for numbers in map(finder.numbers, finder.names))


def _refuse_another_target(truth: Finder, remembered: Layout, labels: list[str]) -> None:
    """The threshold's label is not replaced by whatever else the file has."""
    if not remembered.truth_columns or len(labels) > 1:
        return
    label = labels[0]
    # With no header at calibration, the label had no name to insist on.
    if remembered.headerless_width is not None and known.plain(label) in _LABEL_NAMES:
        return
    raise truth.error(
        f"the threshold's label, {quoted(remembered.truth_columns[0])}, is not here. If {quoted(label)} is the same "
        f"thing, pass --label {pasted(label)}"
    )


def _refuse_model_output(truth: Finder, labels: list[str], outputs: Collection[str]) -> None:
    for label in labels:
        if is_output_name(label) or known.plain(label) in outputs:
            flag = f"--label {pasted(label)}" if len(labels) == 1 else "--label"
            raise truth.error(
                f"{quoted(label)} is named as the model's output. Give --truth the file of labels or, if this column "
                f"does hold them, pass {flag}"
            )


def refuse_output_as_its_own_label(scores: Finder, truth: Finder, labels: list[str], outputs: Collection[str]) -> None:
    """Even a label that a flag or the threshold names cannot be the very column that holds the prediction."""
    suspects = [name for name in labels if known.plain(name) in outputs]
    if not suspects or truth.source.headerless:
        return
    files, truth_files = scores.source.files, truth.source.files
    if files and len(files) == len(truth_files) and all(map(same_file, files, truth_files)):
        raise truth.error(
            f"it is the input itself, where {quoted(suspects[0])} is the model's output. Give --truth the file of "
            "labels"
        )
