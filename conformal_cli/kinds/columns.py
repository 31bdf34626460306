"""One kind of prediction as a table: where its columns are, how they are read, and what their values can refuse."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, ClassVar

from conformal_cli import names as known
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.rows import Labels, Truth
from conformal_cli.kinds.cells import Cells, class_slots
from conformal_cli.kinds.task import Task
from conformal_cli.layout import Layout
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must


@dataclass(frozen=True)
class Discovery:
    """How a calibration file is to be read."""

    task: str
    method: str
    layout: Layout
    classes: Sequence[str] = ()
    # The features that are not numbers.
    categorical: Sequence[str] = ()


class TaskColumns(ABC):
    truth: ClassVar[Truth]
    label_names: ClassVar[tuple[str, ...]] = known.ROLES["label"]

    def __init__(self, task: Task[Any, Any]) -> None:
        self.task, self.recipe = task, task.recipe

    @classmethod
    def find(cls, finder: Finder, layout: Layout, method: Any) -> Discovery:
        """For a kind that is asked for by its method. `layout` has the key, groups and weights."""
        raise NotImplementedError

    @abstractmethod
    def locate(self, finder: Finder, layout: Layout) -> Layout:
        """`layout` with the model's output as a later file has it."""

    def with_truth(self, finder: Finder) -> Layout:
        """The calibrated layout with a later file's key and labels, which may be absent."""
        label = finder.role("label", self.label_names)
        return replace(self.recipe.columns, label=label, indicators=()).with_key(finder.key())

    def check_file(self, file: Calibration) -> None:
        """Raise ValueError if a threshold file's columns do not fit this kind."""
        layout = file.columns
        if layout.score_column is None:
            expected = len(file.classes or ()) if layout.shape == "wide" else 1
            must(file.classes and layout.shape and len(layout.probs) == expected, "the columns do not fit the classes")

    def cell_count(self, file: Calibration, groups: int) -> int:
        """How many cells a whole threshold file has."""
        if file.pool_rare:
            must(any(entry.pooled for entry in file.thresholds), "the pooled threshold is missing")
            return len(Cells.of(file).calibrated)
        slots = class_slots(file)
        return groups * (1 if slots is None else int(slots.max()) + 1)

    def layout_for_columns(self, layout: Layout, given: Collection[str]) -> Layout:
        """For arrays: without the columns that may be left out, and are not among those `given`."""
        return layout

    def reader(self, layout: Layout, labels: Labels, keyed: bool = False) -> Any:
        return import_module("conformal_cli.kinds.table").reader_of(self.recipe, layout, labels, keyed)
