"""Rows as checked arrays: all that a task needs, and nothing of the file that they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.lazy import lazy
from conformal_cli.core.membership import top_classes

X = TypeVar("X", bound="Rows")
NOT_READ: Any = None


@dataclass
class Rows:
    """Every array has a row on its last axis."""

    count: int
    # The model's plain numbers, and the weights, by the name of their role.
    numbers: dict[str, Array] = field(default_factory=dict)
    # Of shape (classes, rows).
    probs: Array | None = None
    # Of shape (levels, rows), rising in each row.
    quantiles: Array | None = None
    # In place of `probs`, where each row has candidates of its own: with `concat`, indexing, `top` and `top_places`.
    lists: Any = None
    # The place of each row's truth in its list, or -1.
    listed_at: Array | None = None
    # Each row's cell before its class is added; None where there are no groups.
    first_cells: Array | None = None
    # A key for each row, by which rows are sampled and ordered.
    keys: Array | None = None
    # What a randomised score's draw follows. With none, the draw is 0, which can only enlarge a set.
    draw_keys: Array | None = None
    # What the draw that breaks a tie follows. With none, ties stay inside.
    tie_keys: Array | None = None
    example: Array | None = None
    weights: Array | None = None
    # The truth is either a class code or value, or marks on the positive items.
    label: Array = NOT_READ
    marks: Array | None = None
    # How many of a row's positives have no score column.
    unlisted: Array | None = None
    labelled: Array = NOT_READ
    # For each --by column: its numbers if it is cut into bins, or else categories, which have `concat` and indexing.
    by: Sequence[Any] = ()
    # The same for each feature.
    features: Sequence[Any] = ()
    unknown_labels: Mapping[str, int] = field(default_factory=dict)
    was_float32: bool = False

    @property
    def has_labels(self) -> bool:
        """Whether the truth was read at all. If so, `labelled` says which rows have one."""
        return self.labelled is not NOT_READ

    def take(self: X, chosen: Array) -> X:
        """`chosen` has places, or a boolean for each row."""
        places = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        taken = {spec.name: _taken(getattr(self, spec.name), places) for spec in fields(self)}
        return type(self)(**taken | {"count": len(places)})

    @staticmethod
    def concat(parts: Sequence[X]) -> X:
        joined = {spec.name: _joined([getattr(part, spec.name) for part in parts]) for spec in fields(parts[0])}
        return type(parts[0])(**joined | {"count": sum(part.count for part in parts)})

    @lazy
    def output(self) -> Array:
        """One number that sums up what the model said: the top probability, the prediction, or the score."""
        if self.probs is not None:
            return self.probs.max(axis=0)
        if self.lists is not None:
            return self.lists.top
        return summary(self.numbers, self.count)

    @property
    def output_size(self) -> int:
        """How many numbers the model gave for all the rows, where that grows with the number of classes."""
        return self.count

    @property
    def top_class(self) -> Array:
        """Each row's likeliest class. In a list, that is its place, or -1 if the list is empty."""
        return self.lists.top_places if self.probs is None else top_classes(self.probs)

    def with_labels(self: X) -> X:
        if self.labelled is None or self.labelled.all():
            return self
        return self.take(self.labelled)


@dataclass(kw_only=True)
class ClassRows(Rows):
    """A `label` is a class's place, or negative if it is unknown or missing."""

    # Of shape (classes, rows).
    probs: Array = NOT_READ
    # Ready-made nonconformity scores.
    given_scores: Array | None = None

    @property
    def output_size(self) -> int:
        return 0 if self.probs is NOT_READ else self.probs.size


@dataclass(kw_only=True)
class NumberRows(Rows):
    """A `label` is the target's value, or NaN."""

    # The model's numbers, by the name of their role.
    numbers: dict[str, Array] = field(default_factory=dict)
    # Of shape (levels, rows), rising in each row.
    quantiles: Array = NOT_READ


@dataclass(kw_only=True)
class ItemRows(Rows):
    """Items that are each positive or not."""

    # Both of shape (items, rows).
    probs: Array = NOT_READ
    marks: Array = NOT_READ

    @property
    def output_size(self) -> int:
        return self.probs.size


@dataclass(kw_only=True)
class ScoreRows(Rows):
    """One score for each row, which may be marked as positive."""

    score: Array = NOT_READ
    # Of shape (1, rows).
    marks: Array = NOT_READ


def as_type(rows: Rows, to: type[X], **changes: Any) -> X:
    """With the fields that both types have, and `changes`."""
    shared = {spec.name for spec in fields(to)} & {spec.name for spec in fields(rows)}
    return to(**{name: getattr(rows, name) for name in shared} | changes)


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
