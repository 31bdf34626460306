"""The columns that `predict` adds for several targets."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from conformal_cli.columns.target_lists import target_names
from conformal_cli.core import Array
from conformal_cli.core.rows import Rows
from conformal_cli.io.scan import Run
from conformal_cli.kinds.fitted import Fitted
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.outputs import IntervalOutputs
from conformal_cli.kinds.level_columns import target_ends
from conformal_cli.kinds.outputs import Column, OutputColumns
from conformal_cli.kinds.targets.rows import of_target
from conformal_cli.kinds.targets.task import Box, any_empty
from conformal_cli.options import PredictOptions
from conformal_cli.roles import LOWER, UPPER
from conformal_cli.values.arrays import to_arrow


class TargetsOutputs(OutputColumns):
    results_name = "rows' intervals"

    def __init__(self, fitted: Fitted, options: PredictOptions) -> None:
        super().__init__(fitted, options)
        self._names = target_names(self.threshold.columns)
        self._warnings = IntervalOutputs(fitted, options)

    def columns(self, rows: Rows, regions: Sequence[Box]) -> Iterator[Column]:
        for suffix, box in zip(self.suffixes, regions, strict=True):
            for name, intervals in zip(self._names, box, strict=True):
                lower, upper = target_ends(name, suffix)
                yield lower, to_arrow(intervals.lower, intervals.empty)
                yield upper, to_arrow(intervals.upper, intervals.empty)

    def empties(self, regions: Sequence[Box]) -> list[Array]:
        return [any_empty(box) for box in regions]

    def count(self, rows: Rows, regions: Sequence[Box], tally: Counter[str]) -> None:
        """A row counts once, however many of its targets are at fault."""
        if LOWER.name in rows.numbers and UPPER.name in rows.numbers:
            targets = [of_target(rows, place).numbers for place in range(len(self._names))]
            crossing = reduce(np.maximum, (own[LOWER.name] - own[UPPER.name] for own in targets))
            rows = replace(rows, numbers=rows.numbers | {LOWER.name: crossing, UPPER.name: np.zeros(1)})
        self._warnings.count(rows, [_envelope(box) for box in regions], tally)

    def warn(self, tally: Counter[str], run: Run) -> None:
        self._warnings.warn(tally, run)


def _envelope(box: Box) -> Intervals:
    """Empty where any target's interval is, and otherwise unbounded where any is."""
    lower = reduce(np.minimum, (intervals.lower for intervals in box))
    upper = reduce(np.maximum, (intervals.upper for intervals in box))
    return Intervals(lower, upper)
