"""Which columns play which part. The threshold file remembers this."""

from dataclasses import dataclass
from typing import Literal

Shape = Literal["wide", "single", "vector", "pairs"]


@dataclass(frozen=True)
class Layout:
    label: str | None = None
    # The label is a position in the list of classes, as Spark ML and boosting libraries have it.
    label_is_position: bool = False
    # Multi-label truth: one 0/1 column for each class.
    indicators: tuple[str, ...] = ()
    id: str | None = None
    shape: Shape | None = None
    # If wide, a column for each class, in class order; otherwise the one column that holds them.
    probs: tuple[str, ...] = ()
    # What the wide columns' names share, by which a new class is noticed.
    pattern: str | None = None
    # The classes in the file's own order, where the file does not name them in its header.
    order: tuple[str, ...] = ()
    positive: str | None = None
    logits: bool = False
    pred: str | None = None
    sigma: str | None = None
    lower: str | None = None
    upper: str | None = None
    score_column: str | None = None
    weight: str | None = None
    example: str | None = None
    by: tuple[str, ...] = ()
    # The number of columns of a file with no header, whose names mean nothing at another width.
    headerless_width: int | None = None

    @property
    def truth_columns(self) -> tuple[str, ...]:
        return self.indicators or ((self.label,) if self.label is not None else ())
