"""What labels say of earlier predictions. `adapt` and `drift --tolerance` both read them so."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import count_repeats, keys_if_any
from conformal_cli.columns.times import TimeColumn, periods
from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.draws import Purpose, combine, mix, value_keys
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError, counted, listed
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.binding import bind, bind_labels, group_columns, read_back
from conformal_cli.kinds.cells import recipe_groups
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.level_columns import SET, LevelColumns, labels_held
from conformal_cli.kinds.reader import Reader
from conformal_cli.kinds.steps.checking import note_written_intervals
from conformal_cli.kinds.table import is_ready_made, reader_of, require_taken, scoring_of, takes
from conformal_cli.layout import Layout
from conformal_cli.monitor.counting import (
    Fingerprints,
    LabelledKeys,
    Ledger,
    copies_in,
    hexadecimal,
    identities_in_input,
)
from conformal_cli.monitor.trackers import Track
from conformal_cli.threshold import Threshold
from conformal_cli.values.keys import Categories, category_keys

_MOST_NAMED_CLASSES = 100


class Misses(NamedTuple):
    by_side: dict[Side | None, Array]
    # A key for each row's result, which tells rows apart where the model's output does not pass through.
    result_keys: Callable[[], Array]
    set_sizes: Array | None = None


def set_misses(chunk: Chunk, level: LevelColumns, reader: Any) -> Misses:
    sets, members = level.sets(chunk, reader)
    missed = ~labels_held(sets, members, reader.label_names(chunk))

    def result_keys() -> Array:
        keys = np.zeros(len(missed), np.uint64)
        np.add.at(keys, sets.rows, category_keys(members))
        return keys

    return Misses({None: missed}, result_keys, sets.sizes)


def interval_misses(chunk: Chunk, level: LevelColumns, labels: Array, sides: Sequence[Side | None]) -> Misses:
    intervals = Intervals(*level.ends(chunk))

    def result_keys() -> Array:
        return combine(value_keys(np.nan_to_num(intervals.lower)), value_keys(np.nan_to_num(intervals.upper)))

    return Misses({side: ~intervals.hold(labels, side) for side in sides}, result_keys)


class NewClasses:
    """Labels that neither the model nor calibration knows. Each is a miss that no threshold can mend."""

    def __init__(self, threshold: Threshold) -> None:
        self._threshold = threshold
        self._names: list[str] = []
        self._rows = 0

    def add(self, unknown_labels: Mapping[str, int]) -> None:
        for name, rows in unknown_labels.items():
            if name not in self._threshold.columns.unscored_labels:
                self._rows += rows
                if len(self._names) < _MOST_NAMED_CLASSES and name not in self._names:
                    self._names.append(name)

    def warn(self, run: Run) -> None:
        # Ready-made scores never saw the classes.
        if self._rows and self._threshold.classes:
            run.warn(
                f"the label {listed(self._names)} is none of the classes, so {counted(self._rows, 'row')} counted as "
                "missed. If that stands for a missing label, leave it empty"
            )


@dataclass(frozen=True)
class Outcomes:
    """Rows, with a label or not. `misses` is empty for raw scores, and `scores` without the model's output."""

    labelled: Array
    groups: Categories | None
    labels: Array | None
    misses: dict[Track, Array]
    scores: Scores
    # For sets: whether each could have been smaller.
    can_shrink: Array | None

    def __len__(self) -> int:
        return len(self.labelled)

    def __getitem__(self, places: Array) -> "Outcomes":
        return Outcomes(
            self.labelled[places],
            self.groups and self.groups[places],
            None if self.labels is None else self.labels[places],
            {track: marks[places] for track, marks in self.misses.items()},
            {side: scores[places] for side, scores in self.scores.items()},
            None if self.can_shrink is None else self.can_shrink[places],
        )

    @staticmethod
    def concat(parts: Sequence["Outcomes"]) -> "Outcomes":
        if not parts:
            return Outcomes(np.empty(0, bool), None, None, {}, {}, None)
        groups = [part.groups for part in parts if part.groups is not None]
        labels = [part.labels for part in parts if part.labels is not None]
        can_shrink = [part.can_shrink for part in parts if part.can_shrink is not None]
        return Outcomes(
            np.concatenate([part.labelled for part in parts]),
            Categories.concat(groups) if groups else None,
            np.concatenate(labels) if labels else None,
            {track: np.concatenate([part.misses[track] for part in parts]) for track in parts[0].misses},
            {side: np.concatenate([part.scores[side] for part in parts]) for side in parts[0].scores},
            np.concatenate(can_shrink) if can_shrink else None,
        )


@dataclass(frozen=True)
class JudgedChunk:
    part: int
    file: str
    outcomes: Outcomes
    times: Array | None
    fingerprints: Fingerprints
    old_keys: LabelledKeys | None
    unknown_labels: Mapping[str, int]


@dataclass(frozen=True)
class OutcomeReader:
    threshold: Threshold
    reader: Reader[Any]
    levels: list[LevelColumns]
    time: TimeColumn | None
    # Whether the model's output is there, so that rows can be scored.
    scored: bool
    keeps_scores: bool = True

    @classmethod
    def find(cls, finder: Finder, threshold: Threshold, calendar: bool) -> "OutcomeReader":
        """For what `predict` wrote or, if the file has no predictions, for raw scores."""
        threshold, levels = read_back(finder, threshold)
        require_taken(threshold, "adapt")
        if 0 < len(levels) < len(threshold.alphas):
            raise finder.error("a level of the threshold has no predictions. Give all that predict wrote")
        finder.needed("label", "the labels")
        time = TimeColumn.find(finder, calendar)
        if levels:
            layout = _with_model_output(finder, threshold)
        else:
            threshold, layout = bind(threshold, finder, labelled=True)
        if layout is not None:
            reader = reader_of(threshold, layout, "optional")
        else:
            without_output = replace(bind_labels(threshold, finder), by=group_columns(finder, threshold))
            reader = replace(reader_of(threshold, without_output, "optional"), draws=None)
        return cls(threshold, reader, levels, time, layout is not None)

    def scan(self, source: Source, run: Run) -> Iterator[JudgedChunk]:
        names = [name for level in self.levels for name in level.columns]
        request = self.reader.request(*self.reader.layout.key, self.time.name if self.time else None)
        numeric = [name for level in self.levels for name in level.numeric_columns]
        request = Request({*(request.columns or ()), *names}, {*request.numeric, *numeric}, request.repetitive)
        new_classes = NewClasses(self.threshold)
        for judged in scan(source, request, self._read, run):
            new_classes.add(judged.unknown_labels)
            yield judged
        new_classes.warn(run)

    def _extract(self, chunk: Chunk) -> tuple[Rows, Array | None, Array | None, list[Misses]]:
        rows = self.reader.extract(chunk)
        ids = keys_if_any(chunk, self.reader.layout.key)
        times = self.time.read(chunk) if self.time else None
        return rows, ids, times, [self._misses(chunk, rows, level) for level in self.levels]

    def _misses(self, chunk: Chunk, rows: Rows, level: LevelColumns) -> Misses:
        if level.kind == SET:
            return set_misses(chunk, level, self.reader)
        return interval_misses(chunk, level, rows.label, scoring_of(self.threshold).sides)

    def _read(self, chunk: Chunk) -> JudgedChunk:
        rows, ids, times, by_level = chunk.checked(self._extract)
        if self.levels:
            note_written_intervals(chunk, self.reader.layout, rows, self.levels[0], self.threshold)
        groups = recipe_groups(self.threshold, rows.by)
        outputs = rows.output_keys if self.scored else None
        issued = None if self.scored else reduce(combine, [level.result_keys() for level in by_level])
        fingerprints = Fingerprints.of(chunk, ids, groups, times, outputs, issued, value_keys(rows.label))
        old_keys = _old_keys(chunk, rows, ids, groups, times, by_level) if self.threshold.counted else None
        misses = {
            (level.alpha or 0, side): marks & rows.labelled
            for level, missed in zip(self.levels, by_level, strict=True)
            for side, marks in missed.by_side.items()
        }
        sizes = by_level[0].set_sizes if by_level else None
        outcomes = Outcomes(
            rows.labelled,
            groups and groups.used(),
            rows.label if self.threshold.classes else None,
            misses,
            self._scores(rows) if self.scored and self.keeps_scores else {},
            None if sizes is None else (sizes != 1) & rows.labelled,
        )
        return JudgedChunk(chunk.part, chunk.file, outcomes, times, fingerprints, old_keys, rows.unknown_labels)

    def _scores(self, rows: Rows) -> Scores:
        """NaN for a row with no label."""
        labelled = rows.with_labels()
        scores = scoring_of(self.threshold).scores(labelled, Purpose.PREDICTION)
        if labelled.count == rows.count:
            return scores
        filled = {side: np.full(rows.count, np.nan, values.dtype) for side, values in scores.items()}
        for side, values in scores.items():
            filled[side][rows.labelled] = values
        return filled


def _old_keys(
    chunk: Chunk, rows: Rows, ids: Array | None, groups: Categories | None, times: Array | None, by_level: list[Misses]
) -> LabelledKeys:
    keys = LabelledKeys.of(chunk, rows, ids, groups, times)
    for missed in by_level:
        if ids is None and times is None and missed.set_sizes is not None:
            keys = replace(
                keys, contents=combine(keys.contents, value_keys(missed.set_sizes + missed.by_side[None] / 2))
            )
    return keys


def _with_model_output(finder: Finder, threshold: Threshold) -> Layout | None:
    """predict drops probabilities unless it is told to keep them."""
    if is_ready_made(threshold) and not takes(threshold, "intervals()"):
        return None
    try:
        return bind(threshold, finder, labelled=True)[1]
    except DataError:
        return None


@dataclass(frozen=True)
class History:
    """The rows of a whole input, each once. `steps` has each one's period or, with none, its file."""

    outcomes: Outcomes
    steps: Array
    # Which rows have a label that no earlier run has counted.
    fresh: Array
    # How many labelled rows were left out as copies.
    copies: int
    # With a ledger: a fingerprint of each file's rows, which stays the same as their labels arrive.
    fingerprints: dict[int, str]


def read_history(source: Source, reader: OutcomeReader, every: str | None, ledger: Ledger | None, run: Run) -> History:
    parts, step_parts, fresh_parts, identities, labels = [], [], [], [], []
    fingerprints = {}
    for (part, file), chunks in groupby(reader.scan(source, run), lambda judged: (judged.part, judged.file)):
        of_file, old_keys, labelled = [], [], []
        for judged in chunks:
            parts.append(judged.outcomes)
            step_parts.append(_steps(judged, every))
            labelled.append(judged.outcomes.labelled)
            of_file.append(judged.fingerprints)
            old_keys += [] if judged.old_keys is None else [judged.old_keys]
        rows, fresh = Fingerprints.concat(of_file), np.concatenate(labelled)
        of_file.clear()
        if ledger is not None:
            fresh = ledger.fresh_in_file(rows, fresh, file, old_keys)
            fingerprints[part] = hexadecimal(int(mix(rows.whole).sum()))
        fresh_parts.append(fresh)
        identities.append(identities_in_input(rows, part))
        labels.append(rows.labels)
        del rows
    if not parts:
        return History(Outcomes.concat([]), np.empty(0, int), np.empty(0, bool), 0, {})
    has_copies = count_repeats(identities) > 0
    if not has_copies:
        # Let go before the columns are joined, which holds them twice.
        identities.clear()
    outcomes, steps, fresh = Outcomes.concat(parts), np.concatenate(step_parts), np.concatenate(fresh_parts)
    if not has_copies:
        return History(outcomes, steps, fresh, 0, fingerprints)
    parts.clear()
    copies, originals = copies_in(np.concatenate(identities), np.concatenate(labels), outcomes.labelled, source.name)
    # A row that was predicted twice is a miss if either result missed, whichever came first.
    for marks in (*outcomes.misses.values(), outcomes.can_shrink):
        if marks is not None:
            np.logical_or.at(marks, originals, marks[copies])
    once = np.delete(np.arange(len(steps)), copies)
    return History(outcomes[once], steps[once], fresh[once], int(outcomes.labelled[copies].sum()), fingerprints)


def _steps(judged: JudgedChunk, every: str | None) -> Array:
    if every is None or judged.times is None:
        return np.broadcast_to(np.int32(judged.part), len(judged.outcomes))
    return periods(judged.times, every).astype(np.int32)
