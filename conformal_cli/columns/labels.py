"""True labels as class codes, or as marks on the positive items."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.columns.evidence import note_spelling
from conformal_cli.columns.find_classes import NEGATIVES
from conformal_cli.columns.find_probs import positions
from conformal_cli.core import Array
from conformal_cli.core.ranks import positions_within_runs
from conformal_cli.errors import DataError, listed, quoted
from conformal_cli.io.source import Chunk
from conformal_cli.layout import ClassScores
from conformal_cli.values.arrays import blank, nulls, texts, to_numpy
from conformal_cli.values.keys import Categories, keys_of, loose, match_keys, places_in
from conformal_cli.values.set_text import split_sets
from conformal_cli.values.text import decoded

UNKNOWN = -1
MISSING = -2
MISSING_REASON = "stands where a label is needed. Fill it in, or remove the row"
# PostgreSQL exports t and f.
_YES = ("1", "true", "t")
_NO = ("0", "-1", "false", "f")
_DIGITS = ["0", "1"]
_BOOLEANS = ["false", "true"]


def near_miss_reason(name: str) -> str:
    return f"differs from the class {quoted(name)} only by case or punctuation. Spell the two alike"


class LabelReader:
    def __init__(self, layout: ClassScores, classes: Sequence[str]) -> None:
        self._layout = layout
        self._classes = classes
        self.keys = match_keys(texts(classes))

    @cached_property
    def _by_loose_name(self) -> dict[str, str]:
        return {loose(key) or key: name for key, name in zip(self.keys.to_pylist(), self._classes, strict=True)}

    @cached_property
    def _positions(self) -> tuple[pa.Array, pa.Array]:
        """Each position as text, and the class that it stands for."""
        order = self._layout.order or self._classes
        return texts(positions(len(order))), match_keys(texts(order))

    @cached_property
    def _other_spellings(self) -> tuple[pa.Array, pa.Array] | None:
        """Where the classes are 0/1 or false/true: the other pair, and the class that each of it stands for."""
        if len(self._classes) != 2:
            return None
        classes = sorted(self.keys.to_pylist())
        if self._layout.label_is_position and self._positions[1].to_pylist() != classes:
            # Position 1 is not the class 1, so true could mean either.
            return None
        if classes == _DIGITS:
            return texts(_BOOLEANS), texts(_DIGITS)
        if classes == _BOOLEANS:
            return texts(_DIGITS), texts(_BOOLEANS)
        return None

    def names(self, chunk: Chunk) -> Categories:
        """The label column as class names, where it holds their positions or has true for the class 1."""
        assert self._layout.label is not None
        labels = Categories.of(chunk.batch.column(self._layout.label))
        if self._other_spellings is not None:
            labels = _renamed(labels, *self._other_spellings)
        if not self._layout.label_is_position:
            return labels
        numbers, names = self._positions
        stray = (places_in(labels.keys, numbers) < 0) & (places_in(labels.keys, names) < 0) & ~blank(labels.keys)
        reason = f"is not a class position from 0 to {len(names) - 1}. Name the classes in order with --classes"
        chunk.fault(stray[labels.codes], self._layout.label, reason)
        return _renamed(labels, numbers, names)

    def codes(self, chunk: Chunk, labels: Categories) -> tuple[Array, dict[str, int]]:
        """Each label's class, UNKNOWN or MISSING; and how often each unknown one occurs."""
        places = np.where(blank(labels.keys), MISSING, places_in(labels.keys, self.keys)).astype(np.int32)
        codes = places.take(labels.codes)
        if not (places == UNKNOWN).any():
            return codes, {}
        unknown_labels = labels[np.flatnonzero(codes == UNKNOWN)].counts()
        for key in unknown_labels:
            if (name := self._by_loose_name.get(loose(key))) is not None:
                note_spelling(chunk, f"the label {quoted(key)} {near_miss_reason(name)}")
        return codes, unknown_labels

    def marks(self, chunk: Chunk) -> tuple[Array, Array, Array | None]:
        """Which (class, row) items are positive, which rows have a label, and each row's positives with no column."""
        layout = self._layout
        if layout.label is None:
            marks, labelled = _indicator_marks(chunk, layout.truth_columns)
            return marks, labelled, None
        if layout.positive is not None or not self._classes:
            mark, labelled = self._one_class(chunk, layout.label)
            return mark[None], labelled, None
        return self._label_marks(chunk, layout.label)

    def label_sets(self, chunk: Chunk, name: str) -> tuple[Array, Categories]:
        """As `split_sets`. A row may also be a 0 or 1 for each class, as scikit-learn has several labels."""
        sizes, members = split_sets(chunk.batch.column(name))
        places = places_in(members.keys, texts([*_DIGITS, *_BOOLEANS]))
        if (places < 0).all():
            return sizes, members
        rows = np.repeat(np.arange(len(sizes)), sizes)
        places = places[members.codes]
        is_one = places % 2 == 1
        only_bits = np.bincount(rows, places >= 0, len(sizes)) == sizes
        ones = np.bincount(rows, is_one, len(sizes))
        repeats_a_bit = only_bits & ((ones > 1) | (sizes - ones > 1))
        order = match_keys(texts(self._layout.order or self._classes))
        # Of two classes that are themselves named 0 and 1, [0, 1] could be either.
        could_be_names = len(order) <= 2 and not set(members.keys.to_pylist()).isdisjoint(order.to_pylist())
        is_vector = only_bits & (sizes == len(order)) & (sizes > 0) & (not could_be_names)
        reason = "looks like a 0 or 1 for each label. Give each label a 0/1 column of its own, and pass --label 'y_*'"
        chunk.fault(repeats_a_bit & ~is_vector, name, reason)
        if not is_vector.any():
            return sizes, members
        codes = np.where(is_vector[rows], len(members.keys) + positions_within_runs(rows), members.codes)
        kept = ~is_vector[rows] | is_one
        named = Categories(codes[kept], pa.concat_arrays([members.keys, order])).used()
        return np.bincount(rows[kept], minlength=len(sizes)), named

    def _label_marks(self, chunk: Chunk, name: str) -> tuple[Array, Array, Array]:
        column = chunk.batch.column(name)
        sizes, members = self.label_sets(chunk, name)
        rows = np.repeat(np.arange(len(chunk)), sizes)
        codes, _ = self.codes(chunk, members)
        has_separator = np.array([any(sign in key for sign in ",;[") for key in members.keys.to_pylist()], bool)
        reason = "is not a set of known labels. Separate labels with |, as in cat|dog"
        chunk.fault(rows[(codes == UNKNOWN) & has_separator[members.codes]], name, reason)
        marks = np.zeros((len(self._classes), len(chunk)), bool)
        is_class = codes >= 0
        marks[codes[is_class], rows[is_class]] = True
        unlisted = np.bincount(rows[codes == UNKNOWN], minlength=len(chunk))
        return marks, ~nulls(column), unlisted

    def _one_class(self, chunk: Chunk, name: str) -> tuple[Array, Array]:
        positive = self._layout.positive
        if positive is None:
            _refuse_minus_one(chunk, name)
            return yes_or_no(chunk, name)
        classes_are_named = bool(self._layout.order) or self._layout.shape == "wide"
        if positive in NEGATIVES and not classes_are_named:
            return yes_or_no(chunk, name)
        labels = self.names(chunk)
        present = ~blank(labels.keys)[labels.codes]
        known = [positive, *self._layout.negatives]
        seen = labels.counts().keys() - {""}
        if self._layout.negatives and seen and seen.isdisjoint(known):
            problem = f"the label {listed(sorted(seen), 3)} is none that calibration saw ({listed(known)})"
            note_spelling(chunk, f"{problem}, and counts as negative. If it is one of them, spell it alike")
        for key in seen:
            if key != positive and loose(key) == loose(positive):
                note_spelling(chunk, f"the label {quoted(key)} {near_miss_reason(positive)}")
        return labels.places_in(texts(keys_of([positive]))) == 0, present


def _renamed(labels: Categories, old: pa.Array, new: pa.Array) -> Categories:
    """Each label in `old` becomes the one at its place in `new`. The others stay."""
    replacements = pc.take(new, pc.index_in(labels.keys, value_set=old))
    return Categories(labels.codes, pc.coalesce(replacements, labels.keys))


def _indicator_marks(chunk: Chunk, columns: Sequence[str]) -> tuple[Array, Array]:
    """From a 0/1 column for each class. A row has either all of them or, if unlabelled, none."""
    answers = [yes_or_no(chunk, name) for name in columns]
    marks = np.stack([yes for yes, _ in answers])
    present = np.stack([filled for _, filled in answers])
    labelled = np.logical_or.reduce(present)
    gaps = ~present & labelled
    for place in np.flatnonzero(gaps.any(axis=1)).tolist():
        chunk.fault(gaps[place], columns[place], "is not 0 or 1. Fill it in")
    return marks, labelled


def _refuse_minus_one(chunk: Chunk, name: str) -> None:
    column = chunk.batch.column(name)
    if not pa.types.is_boolean(column.type) and "-1" in Categories.of(column).counts():
        raise DataError(
            f"{chunk.file}: {quoted(name)} holds -1, and libraries differ on whether -1 or 1 marks an anomaly. "
            "Pass --positive=-1 or --positive=1"
        )


def yes_or_no(chunk: Chunk, name: str) -> tuple[Array, Array]:
    """Where a 0/1 or true/false column says yes, and where it says anything."""
    column = decoded(chunk.batch.column(name))
    if pa.types.is_boolean(column.type):
        return to_numpy(column), ~nulls(column)
    if pa.types.is_integer(column.type) and len(column):
        numbers = to_numpy(column)
        if numbers.min() >= 0 and numbers.max() <= 1:
            return numbers == 1, ~nulls(column)
    values = Categories.of(column)
    answers = values.places_in(texts(["", *_YES, *_NO]))
    remedy = "Correct it, turn grades into 0 and 1, or name a positive class other than 1 with --positive CLASS"
    chunk.fault(answers < 0, name, f"is not one of {listed(_YES + _NO)}. {remedy}")
    is_yes = (answers > 0) & (answers <= len(_YES))
    return is_yes, answers != 0
