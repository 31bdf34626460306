"""A threshold from ready-made scores takes its classes and columns, and perhaps its method, from a later file."""

import math

from conformal_cli.columns.find_classes import match_classes, matched_to_classes, name_classes
from conformal_cli.columns.find_probs import find_probabilities
from conformal_cli.columns.finder import Finder
from conformal_cli.core.ties import SLACK
from conformal_cli.errors import DataError, listed
from conformal_cli.kinds.cells import Cells
from conformal_cli.kinds.intervals.finding import interval_columns
from conformal_cli.kinds.intervals.kind import INTERVALS
from conformal_cli.kinds.intervals.methods import INTERVAL_METHODS
from conformal_cli.kinds.sets.kind import SETS
from conformal_cli.layout import ClassScores, Layout, Predictions, converted
from conformal_cli.options import require
from conformal_cli.schema.calibration import Calibrated, Calibration, Entry, ScoreList
from conformal_cli.values.keys import keys_of

# The threshold file's `task` and `method`, while they wait for that file.
UNDECIDED_TASK = "scores"
GIVEN = "given"


def as_sets(threshold: Calibrated) -> Calibrated:
    if threshold.task != UNDECIDED_TASK:
        return threshold

    def shifted(lists: list[ScoreList]) -> list[ScoreList]:
        # The default method holds 1 - p as -p.
        return [stored.changed(values=[value - 1 for value in stored.values]) for stored in lists]

    decided = threshold.changed(task=SETS.name, method=SETS.default_method, score_range=None)
    return decided.changed(scores=shifted(threshold.scores), windows=shifted(threshold.windows))


def as_sets_of_probabilities(threshold: Calibrated, name: str) -> Calibrated:
    if threshold.score_range and threshold.score_range[1] > 1 + SLACK:
        raise DataError(
            f"{name} holds probabilities, but the calibration scores reach {threshold.score_range[1]:g}, so they are "
            "not 1 - p. Calibrate again with the right --method"
        )
    return as_sets(threshold)


def as_intervals(threshold: Calibrated) -> Calibrated:
    if threshold.task != UNDECIDED_TASK:
        return threshold
    return threshold.changed(task=INTERVALS.name, method=INTERVALS.default_method, score_range=None)


def bind_ready_made(threshold: Calibrated, finder: Finder, layout: Layout) -> tuple[Calibrated, Layout]:
    require(not finder.flags.partial, "--partial needs a threshold that was calibrated with it, not ready-made scores")
    labels = keys_of(threshold.classes or []) or finder.distinct(layout.label)
    if threshold.task != INTERVALS.name and not finder.flags.pred:
        found = find_probabilities(finder, labels, layout.taken)
        if found is not None:
            return _bind_sets(threshold, finder, *name_classes(finder, converted(layout, ClassScores), found, labels))
    if threshold.task == SETS.name or threshold.per_class:
        raise finder.missing({"the class probabilities": ["--probs COLS"]})
    return _bind_intervals(as_intervals(threshold), finder, converted(layout, Predictions))


def _bind_intervals(threshold: Calibrated, finder: Finder, layout: Predictions) -> tuple[Calibrated, Layout]:
    layout = interval_columns(finder, layout, threshold.method)
    # Nothing could be learned from ready-made scores, so the column that spares the learning is needed.
    if (role := INTERVAL_METHODS[threshold.method].learns_unless) is not None:
        layout = layout.with_roles({role: finder.needed(role.name, role.meaning)})
    return threshold, layout


def _bind_sets(
    threshold: Calibrated, finder: Finder, layout: ClassScores, classes: list[str]
) -> tuple[Calibrated, Layout]:
    threshold = as_sets_of_probabilities(threshold, finder.source.name)
    if not threshold.per_class:
        return threshold.changed(classes=list(classes)), layout
    match = match_classes(classes, threshold.classes or [])
    if match.missing:
        raise finder.error(f"there is no probability for the class {listed(match.missing)}. Correct --probs")
    uncalibrated = [name for name, key in zip(classes, match.keys, strict=True) if key in match.new]
    names = [*(threshold.classes or []), *uncalibrated]
    entries = threshold.thresholds + _unbounded_entries(threshold, uncalibrated)
    return threshold.changed(classes=names, thresholds=entries), matched_to_classes(finder, layout, names)


def _unbounded_entries(threshold: Calibration, classes: list[str]) -> list[Entry]:
    cells = Cells.of(threshold)
    return [
        Entry(alpha=alpha, n=0, rank=1, threshold=math.inf, group=cells.naming(first)["group"], class_=name)
        for alpha in threshold.alphas
        for first in range(0, cells.known, cells.width)
        for name in classes
    ]
