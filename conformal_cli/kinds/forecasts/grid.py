"""The cells of forecasts: one for each group, step, and kind of history that the series has."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from conformal_cli import limits
from conformal_cli.core import Array
from conformal_cli.errors import DataError, counted
from conformal_cli.kinds.cells import Cells
from conformal_cli.schema.calibration import Cell, Recipe, ScoreCounts, ShortHistory

# A series has errors to go by, is new, or has had no error at all.
HISTORIES: tuple[ShortHistory | None, ...] = (None, "new", "flat")
KNOWN, NEW, FLAT = range(len(HISTORIES))


def histories_of(scales: Array) -> Array:
    return np.isnan(scales) * np.int8(NEW) + (scales == 0) * np.int8(FLAT)


class StepGrid:
    """A block is a group and a step, with a cell for each history. Step 0 stands for all those past the last."""

    def __init__(self, recipe: Recipe, groups: Sequence[str], last_step: int) -> None:
        self.groups = Cells(recipe, groups)
        self.last_step = last_step
        if len(groups) * last_step * len(HISTORIES) > limits.CELLS:
            raise DataError(
                f"{counted(last_step, 'step')} in {counted(len(groups), 'group')} make more than {limits.CELLS:,} "
                "cells, which is the limit. Look for a stray time, as one can make the period very short; name the "
                "steps with --step COL; or group more coarsely"
            )
        self.blocks = self.groups.count * (last_step + 1)
        self.count = self.blocks * len(HISTORIES)

    def blocks_of(self, groups: Array | None, steps: Array) -> Array:
        steps = np.where(steps > self.last_step, 0, steps)
        return steps if groups is None else groups * (self.last_step + 1) + steps

    def index(self, cell: Cell | ScoreCounts) -> int:
        assert cell.step is not None
        block = self.groups.index(Cell(group=cell.group)) * (self.last_step + 1) + cell.step
        return block * len(HISTORIES) + HISTORIES.index(cell.history)

    def naming(self, index: int) -> dict[str, Any]:
        block, history = divmod(index, len(HISTORIES))
        group, step = divmod(block, self.last_step + 1)
        return {"group": self.groups.naming(group)["group"], "step": step, "history": HISTORIES[history]}
