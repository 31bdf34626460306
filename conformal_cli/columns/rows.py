"""The old names of the readers, until their callers have moved."""

from importlib import import_module
from typing import Any, Literal

Labels = Literal["required", "optional", "unused"]
Truth = Literal["class", "number", "marks"]


def group_column(*arguments: Any, **named: Any) -> Any:
    return import_module("conformal_cli.kinds.reader").group_column(*arguments, **named)


class _ByTruth:
    def __new__(cls, layout: Any, truth: Truth, *arguments: Any, **settings: Any) -> Any:
        folder, name = {"class": ("sets", "Class"), "number": ("intervals", "Number"), "marks": ("risk", "Item")}[truth]
        if truth == "marks" and layout.score_column is not None:
            folder, name = "outliers", "Score"
        reader = getattr(import_module(f"conformal_cli.kinds.{folder}.reader"), f"{name}Reader")
        return reader(layout, *arguments, **settings)


RowReader: Any = _ByTruth
