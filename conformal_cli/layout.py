"""Which columns play which part: the roles of numbers, and the specs that several kinds share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self, TypeVar

import msgspec
from msgspec import Struct

from conformal_cli.core import Array


class Check(Struct, frozen=True):
    """`passes` gives a boolean for each number. `reason` follows a failing value, and ends with the remedy."""

    passes: Callable[[Array], Array]
    reason: str


class Role(Struct, frozen=True):
    name: str
    # What the column holds, as in "no column holds ...".
    meaning: str
    common_names: tuple[str, ...] = ()
    check: Check | None = None


PRED = Role("pred", "the prediction", ("pred", "prediction", "y_pred", "yhat", ".pred"))
SIGMA = Role(
    "sigma",
    "sigma",
    ("sigma",),
    Check(lambda values: values > 0, "is not above 0, as a sigma must be. Give it a small floor"),
)
LOWER = Role("lower", "the low quantile prediction", ("pred_lo", ".pred_lower"))
UPPER = Role("upper", "the high quantile prediction", ("pred_hi", ".pred_upper"))
SCORE = Role(
    "score_column",
    "the scores",
    ("nonconformity", "nonconformity_score"),
)
WEIGHT = Role(
    "weight",
    "the weights",
    check=Check(lambda values: values >= 0, "is a negative weight. Correct it"),
)

# What a regression model can give.
REGRESSION_ROLES = (PRED, SIGMA, LOWER, UPPER)
NUMBER_ROLES = (*REGRESSION_ROLES, SCORE, WEIGHT)


Shape = Literal["wide", "single", "vector", "pairs"]
# Times have no zone, have one, or are plain numbers.
Clock = Literal["local", "zoned", "numbers"]
Parts = dict[str, tuple[str, ...]]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A kind's spec adds the model's output. Code that serves every kind sees that only through `parts`."""

    label: str | None = None
    # One name, or several for a key of several columns. `key` gives them as a tuple either way.
    id: str | tuple[str, ...] | None = None
    by: tuple[str, ...] = ()
    weight: str | None = None
    example: str | None = None
    # The column that says which model made a row, and its values among the calibration rows.
    model: str | None = None
    model_values: tuple[str, ...] = ()
    # The number of columns of a file with no header, whose names mean nothing at another width.
    headerless_width: int | None = None
    # How --truth was joined: its own names for the key and the label, where they differ, and --missing-label.
    truth_id: tuple[str, ...] = ()
    truth_label: str | None = None
    missing_label: str | None = None

    @property
    def key(self) -> tuple[str, ...]:
        return (self.id,) if isinstance(self.id, str) else self.id or ()

    @property
    def truth_columns(self) -> tuple[str, ...]:
        return () if self.label is None else (self.label,)

    @property
    def rows_are_items(self) -> bool:
        """Whether the rows of an example are judged together, rather than each on its own."""
        return False

    @property
    def taken(self) -> set[str]:
        """The columns that have a part other than the model's output."""
        return {name for name in (*self.key, self.weight, self.example, *self.truth_columns) if name is not None}

    @property
    def parts(self) -> Parts:
        """The columns that have a part, under the name of the flag that gives it."""
        single = {"weight": self.weight, "example": self.example, "model": self.model}
        return {"by": self.by, "label": self.truth_columns, "id": self.key} | as_parts(single)

    def column(self, part: str) -> str | None:
        """None unless exactly one column has this part."""
        columns = self.parts.get(part, ())
        return columns[0] if len(columns) == 1 else None

    @property
    def roles(self) -> dict[Role, str]:
        """The column of each role that has exactly one."""
        parts = self.parts
        return {role: parts[role.name][0] for role in NUMBER_ROLES if len(parts.get(role.name, ())) == 1}

    def with_label(self, label: str | None) -> Self:
        return replace(self, label=label)

    def with_key(self, key: tuple[str, ...]) -> Self:
        return replace(self, id=key[0] if len(key) == 1 else key or None)

    def without_model_output(self) -> Self:
        """For predictions that are read back."""
        return replace(self, weight=None)


@dataclass(frozen=True, kw_only=True)
class ClassScores(Layout):
    """A score for each class."""

    shape: Shape = "single"
    # If wide, a column for each class, in class order; otherwise the one column that holds them.
    probs: tuple[str, ...] = ()
    # What the wide columns' names share, by which a new class is noticed.
    pattern: str | None = None
    # The classes in the file's own order, where the file does not name them in its header.
    order: tuple[str, ...] = ()
    # For pairs: the column of class names, where they are a list apart from the scores.
    candidates: str | None = None
    # The pairs name each class by its position in `order`.
    pairs_by_position: bool = False
    # The probabilities need not sum to 1, and `logits` are then their logarithms.
    partial: bool = False
    logits: bool = False
    # The label is a position in the list of classes, as Spark ML and boosting libraries have it.
    label_is_position: bool = False
    positive: str | None = None
    # The labels that were not the positive one, by which another spelling of them all is noticed.
    negatives: tuple[str, ...] = ()
    # Labels that calibration saw, and that have no probability column.
    unscored_labels: tuple[str, ...] = ()

    @property
    def has_lists(self) -> bool:
        """Whether each row has candidates of its own, rather than the same classes as every other."""
        return self.partial and (self.shape == "pairs" or (self.shape == "vector" and not self.order))

    @property
    def parts(self) -> Parts:
        return super().parts | as_parts({"candidates": self.candidates}) | {"probs": self.probs}

    def without_model_output(self) -> Self:
        return replace(self, weight=None, probs=())


@dataclass(frozen=True, kw_only=True)
class Predictions(Layout):
    """What a regression model gives. The method says which of them it needs."""

    pred: str | None = None
    sigma: str | None = None
    lower: str | None = None
    upper: str | None = None
    features: tuple[str, ...] = ()
    # A grid of quantile predictions, from the lowest level up.
    quantiles: tuple[str, ...] = ()
    quantile_levels: tuple[float, ...] = ()

    @property
    def parts(self) -> Parts:
        single = {"pred": self.pred, "sigma": self.sigma, "lower": self.lower, "upper": self.upper}
        return super().parts | as_parts(single) | {"features": self.features, "quantile_columns": self.quantiles}

    def with_roles(self, columns: Mapping[Role, str | None]) -> Self:
        changes: dict[str, Any] = {role.name: name for role, name in columns.items()}
        return replace(self, **changes)

    def without_model_output(self) -> Self:
        return replace(self, weight=None, pred=None, sigma=None, lower=None, upper=None, features=(), quantiles=())


Spec = TypeVar("Spec", bound=Layout)
OfClasses = TypeVar("OfClasses", bound=ClassScores)
OfNumbers = TypeVar("OfNumbers", bound=Predictions)
Record = TypeVar("Record")


def as_parts(columns: Mapping[str, str | None]) -> Parts:
    return {part: (name,) for part, name in columns.items() if name is not None}


def converted(layout: Any, to: type[Record], **changes: Any) -> Record:
    """The fields that both have, and `changes`. It raises a ValueError if `to` requires one that is not set."""
    values = {field.name: getattr(layout, field.name) for field in fields(layout)} | changes
    given = {name: value for name, value in values.items() if value is not None}
    return msgspec.convert(msgspec.to_builtins(given), to)


@dataclass(frozen=True, kw_only=True)
class GivenScores(ClassScores, Predictions):
    """In the place of a classifier's or a regression's output, of which it names no column."""

    score_column: str
    shape: None = None  # type: ignore[assignment]

    @property
    def parts(self) -> Parts:
        return super().parts | {"score_column": (self.score_column,)}
