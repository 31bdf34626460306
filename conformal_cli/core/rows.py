"""Rows as checked arrays: all that the arithmetic needs, and nothing of the file that they came from.

`Rows` has what every kind shares. A type that extends it adds the model's output, and whatever else its truth needs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeVar

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.draws import column_keys, value_keys
from conformal_cli.core.lazy import lazy
from conformal_cli.core.membership import top_classes

X = TypeVar("X", bound="Rows")
# A field whose columns were not read: the truth when predicting, or the model's output beside written predictions.
# Which those are is settled before the first row, so code that uses one by mistake is left to fail.
NOT_READ: Any = None


@dataclass(eq=False, repr=False)
class Rows:
    """Every array has a row on its last axis."""

    count: int
    # For each --by column: its numbers if it is cut into bins, or else categories, which have `concat` and indexing.
    by: Sequence[Any] = ()
    # The same for each feature.
    features: Sequence[Any] = ()
    # Each row's cell before its class is added; None where there are no groups.
    first_cells: Array | None = None
    example: Array | None = None
    weights: Array | None = None
    # A key for each row, by which rows are sampled and ordered. Only a keyed reader gives it.
    keys: Array = NOT_READ
    # What a randomised score's draw follows. With none, the draw is 0, which can only enlarge a set.
    draw_keys: Array | None = None
    # What the draw that breaks a tie follows. With none, ties stay inside.
    tie_keys: Array | None = None
    # Which rows have their truth.
    labelled: Array = NOT_READ
    # The truth, where it is one class or number.
    label: Array = NOT_READ
    unknown_labels: Mapping[str, int] = field(default_factory=dict)

    @property
    def has_labels(self) -> bool:
        """Whether the truth was read at all."""
        return self.labelled is not NOT_READ

    @lazy
    def output(self) -> Array:
        """One number that sums up what the model said: the top probability, the prediction, or the score."""
        return np.zeros(self.count)

    @property
    def output_keys(self) -> Array:
        """A key for the model's output in each row, the same from every file format."""
        return value_keys(self.output)

    @property
    def output_size(self) -> int:
        """How many numbers the model gave for all the rows, where that grows with the number of classes."""
        return self.count

    @property
    def each(self) -> list["NumberRows"]:
        """For each target that is a number, its rows as if it were the only one."""
        return []

    @property
    def predictions(self) -> list[Array]:
        """The point predictions of each target, where the model gives them."""
        return []

    def take(self, chosen: Array) -> Self:
        """`chosen` has places, or a boolean for each row."""
        places = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        taken = {spec.name: _taken(getattr(self, spec.name), places) for spec in fields(self)}
        taken["count"] = len(places)
        return type(self)(**taken)

    @staticmethod
    def concat(parts: Sequence[X]) -> X:
        joined = {spec.name: _joined([getattr(part, spec.name) for part in parts]) for spec in fields(parts[0])}
        joined["count"] = sum(part.count for part in parts)
        return type(parts[0])(**joined)

    def with_labels(self) -> Self:
        if not self.has_labels or self.labelled.all():
            return self
        return self.take(self.labelled)


@dataclass(kw_only=True, eq=False, repr=False)
class ProbabilityRows(Rows):
    # Of shape (classes, rows).
    probs: Array = NOT_READ

    @lazy
    def output(self) -> Array:
        return np.zeros(self.count) if self.probs is NOT_READ else self.probs.max(axis=0)

    @property
    def output_keys(self) -> Array:
        return value_keys(self.output) if self.probs is NOT_READ else column_keys(self.probs)

    @property
    def output_size(self) -> int:
        return self.count if self.probs is NOT_READ else self.probs.size


@dataclass(kw_only=True, eq=False, repr=False)
class ClassRows(ProbabilityRows):
    """A `label` is a class's place, or negative if it is unknown or missing."""

    # Ready-made nonconformity scores.
    given_scores: Array | None = None

    @lazy
    def output(self) -> Array:
        if self.probs is not NOT_READ:
            return self.probs.max(axis=0)
        return np.zeros(self.count) if self.given_scores is None else self.given_scores

    @property
    def top_class(self) -> Array:
        return top_classes(self.probs)


@dataclass(kw_only=True, eq=False, repr=False)
class ItemRows(ProbabilityRows):
    """Each class of a row is an item, which is positive or not."""

    # Of the shape of `probs`.
    marks: Array = NOT_READ
    # How many of a row's positives have no score column.
    unlisted: Array | None = None


@dataclass(kw_only=True, eq=False, repr=False)
class NumberRows(Rows):
    """A `label` is the target's value, or NaN."""

    # The model's numbers, by the name of their role.
    numbers: dict[str, Array] = field(default_factory=dict)
    # Of shape (levels, rows), rising in each row.
    quantiles: Array = NOT_READ
    was_float32: bool = False

    @lazy
    def output(self) -> Array:
        return summary(self.numbers, self.count)

    @property
    def each(self) -> list["NumberRows"]:
        return [self]

    @property
    def predictions(self) -> list[Array]:
        return [self.numbers["pred"]] if "pred" in self.numbers else []


@dataclass(kw_only=True, eq=False, repr=False)
class ScoreRows(Rows):
    """One score for each row, which may be marked as positive."""

    score: Array = NOT_READ
    # Of shape (1, rows).
    marks: Array = NOT_READ

    @lazy
    def output(self) -> Array:
        return np.zeros(self.count) if self.score is NOT_READ else self.score


def as_type(rows: Rows, to: type[X], **changes: Any) -> X:
    """With the fields that both types have, and `changes`."""
    shared = {spec.name for spec in fields(to)} & {spec.name for spec in fields(rows)}
    return to(**{name: getattr(rows, name) for name in shared} | changes)


def weights_of(rows: Rows) -> Array | float:
    return 1.0 if rows.weights is None else rows.weights


def summary(numbers: Mapping[str, Array], count: int) -> Array:
    if "lower" in numbers and "upper" in numbers:
        return (numbers["lower"] + numbers["upper"]) / 2
    for role in ("pred", "score_column"):
        if role in numbers:
            return numbers[role]
    return np.zeros(count)


def _taken(value: Any, places: Array) -> Any:
    """A field's value for some rows. What is not held for each row stays as it is."""
    if isinstance(value, np.ndarray):
        return value.take(places, axis=-1)
    if isinstance(value, Rows):
        return value.take(places)
    if isinstance(value, list):
        return [_taken(own, places) for own in value]
    if isinstance(value, dict):
        return {name: _taken(own, places) for name, own in value.items()}
    return value[places] if hasattr(value, "concat") else value


def _joined(values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(values, axis=-1)
    if isinstance(first, list):
        return [_joined(own) for own in zip(*values, strict=True)]
    if isinstance(first, dict):
        return {name: _joined([value.get(name) for value in values]) for name in first}
    return type(first).concat(values) if hasattr(first, "concat") else first
