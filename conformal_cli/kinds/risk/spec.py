"""The columns of items that are kept or dropped."""

from dataclasses import dataclass, replace
from typing import Self

from conformal_cli.layout import ClassScores


@dataclass(frozen=True, kw_only=True)
class Items(ClassScores):
    """With `positive`, each row is one item. Otherwise each class of a row is."""

    # In the place of a label: one 0/1 column for each class.
    indicators: tuple[str, ...] = ()

    @property
    def truth_columns(self) -> tuple[str, ...]:
        return self.indicators or super().truth_columns

    @property
    def rows_are_items(self) -> bool:
        return self.example is not None

    def with_label(self, label: str | None) -> Self:
        return replace(self, label=label, indicators=())
