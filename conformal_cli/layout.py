"""Which columns play which part. The threshold file remembers this."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import msgspec

from conformal_cli.roles import NUMBER_ROLES, REGRESSION_ROLES, Role, with_role_fields

Shape = Literal["wide", "single", "vector", "pairs"]
# Times have no zone, have one, or are plain numbers.
Clock = Literal["local", "zoned", "numbers"]
Parts = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
@with_role_fields(after="logits", default=lambda role: None)
class Layout:
    label: str | None = None
    # The label is a position in the list of classes, as Spark ML and boosting libraries have it.
    label_is_position: bool = False
    # Multi-label truth: one 0/1 column for each class.
    indicators: tuple[str, ...] = ()
    # Several targets: the columns of each by role, with "label" for its label.
    targets: tuple[dict[str, str], ...] = ()
    # One name, or several for a key of several columns. `key` gives them as a tuple either way.
    id: str | tuple[str, ...] | None = None
    shape: Shape | None = None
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
    positive: str | None = None
    # The labels that were not the positive one, by which another spelling of them all is noticed.
    negatives: tuple[str, ...] = ()
    # Labels that calibration saw, and that have no probability column.
    unscored_labels: tuple[str, ...] = ()
    # The probabilities need not sum to 1, and `logits` are their logarithms.
    partial: bool = False
    logits: bool = False
    example: str | None = None
    by: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    # A grid of quantile predictions, from the lowest level up.
    quantiles: tuple[str, ...] = ()
    quantile_levels: tuple[float, ...] = ()
    # For cross-validation: the column of folds and their names; in a later file, each fold's predictions.
    fold: str | None = None
    folds: tuple[str, ...] = ()
    fold_preds: tuple[str, ...] = ()
    # The number of columns of a file with no header, whose names mean nothing at another width.
    headerless_width: int | None = None
    # How --truth was joined: its own names for the key and the label, where they differ, and --missing-label.
    truth_id: tuple[str, ...] = ()
    truth_label: str | None = None
    missing_label: str | None = None
    # The column that says which model made a row, and its values among the calibration rows.
    model: str | None = None
    model_values: tuple[str, ...] = ()
    # For forecasts. With no `series` there is only one. `fixed_step` is that of every row.
    series: tuple[str, ...] = ()
    time: str | None = None
    origin: str | None = None
    step: str | None = None
    fixed_step: int | None = None
    # What --origin-at says of the file at hand.
    origin_at: int | None = None
    time_format: str | None = None
    clock: Clock | None = None

    if TYPE_CHECKING:
        # The fields that the roles add.
        def __getattr__(self, name: str) -> str | None: ...

    @property
    def roles(self) -> dict[Role, str]:
        """The column of each role that has one."""
        return {role: name for role in NUMBER_ROLES if (name := getattr(self, role.name)) is not None}

    def with_roles(self, columns: Mapping[Role, str | None]) -> Self:
        changes: dict[str, Any] = {role.name: name for role, name in columns.items()}
        return replace(self, **changes)

    def without_model_output(self) -> Self:
        targets = tuple({role: name for role, name in own.items() if role == "label"} for own in self.targets)
        return replace(self, probs=(), features=(), quantiles=(), targets=targets).with_roles(
            dict.fromkeys(NUMBER_ROLES)
        )

    @property
    def per_target(self) -> list["Layout"]:
        """The layout of each target, as if it were the only one."""
        layouts = [
            replace(self, targets=(), label=own.get("label")).with_roles(
                {role: own.get(role.name) for role in REGRESSION_ROLES}
            )
            for own in self.targets
        ]
        return layouts or [self]

    @property
    def has_lists(self) -> bool:
        """Whether each row has candidates of its own, rather than the same classes as every other."""
        return self.partial and (self.shape == "pairs" or (self.shape == "vector" and not self.order))

    @property
    def taken(self) -> set[str]:
        """The columns that have a part other than the model's output."""
        return {name for name in (*self.key, self.weight, self.example, *self.truth_columns) if name is not None}

    @property
    def forecast_columns(self) -> tuple[str, ...]:
        return (*self.series, *(name for name in (self.time, self.origin, self.step) if name is not None))

    @property
    def is_told_steps(self) -> bool:
        return self.step is not None or self.fixed_step is not None

    @property
    def key(self) -> tuple[str, ...]:
        return (self.id,) if isinstance(self.id, str) else self.id or ()

    def with_label(self, label: str | None) -> Self:
        return replace(self, label=label)

    def with_key(self, key: tuple[str, ...]) -> Self:
        return replace(self, id=key[0] if len(key) == 1 else key or None)

    @property
    def truth_columns(self) -> tuple[str, ...]:
        if self.targets:
            return tuple(own["label"] for own in self.targets if "label" in own)
        return self.indicators or ((self.label,) if self.label is not None else ())

    @property
    def parts(self) -> Parts:
        """The columns that have a part, under the name of the flag that gives it."""
        single = {"weight": self.weight, "example": self.example, "model": self.model}
        return {"by": self.by, "label": self.truth_columns, "id": self.key} | as_parts(single)

    def column(self, part: str) -> str | None:
        """None unless exactly one column has this part."""
        columns = self.parts.get(part, ())
        return columns[0] if len(columns) == 1 else None


@dataclass(frozen=True, kw_only=True)
class ClassScores(Layout):
    """A score for each class. Predictions that are read back have no `probs`."""

    shape: Shape = "single"

    @property
    def parts(self) -> Parts:
        return super().parts | as_parts({"candidates": self.candidates}) | {"probs": self.probs}


@dataclass(frozen=True, kw_only=True)
class Predictions(Layout):
    """What a regression model gives. The method says which of them it needs."""

    pred: str | None = None
    sigma: str | None = None
    lower: str | None = None
    upper: str | None = None

    @property
    def parts(self) -> Parts:
        single = {"pred": self.pred, "sigma": self.sigma, "lower": self.lower, "upper": self.upper}
        return super().parts | as_parts(single) | {"features": self.features, "quantile_columns": self.quantiles}


@dataclass(frozen=True, kw_only=True)
class GivenScores(Layout):
    """Scores that the user worked out. Predictions that are read back have none."""

    score_column: str | None = None

    @property
    def parts(self) -> Parts:
        return super().parts | as_parts({"score_column": self.score_column})


Spec = TypeVar("Spec", bound=Layout)
OfClasses = TypeVar("OfClasses", bound=ClassScores)
OfNumbers = TypeVar("OfNumbers", bound=Predictions)
Record = TypeVar("Record")


def as_parts(columns: Mapping[str, str | None]) -> Parts:
    return {part: (name,) for part, name in columns.items() if name is not None}


def converted(layout: object, to: type[Record], **changes: Any) -> Record:
    """The fields that both have, and `changes`. It raises a ValueError if `to` requires one that is not set."""
    fields = msgspec.to_builtins(vars(layout) | changes)
    return msgspec.convert({name: value for name, value in fields.items() if value is not None}, to)
