"""The columns that `predict` adds for several targets."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from conformal_cli.core.rows import NumberRows, as_type
from conformal_cli.io.scan import Run
from conformal_cli.kinds.empties import EmptyResults
from conformal_cli.kinds.fitted import Predictor
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.outputs import count_intervals, warn_of_intervals
from conformal_cli.kinds.level_columns import suffixes_for, target_ends
from conformal_cli.kinds.outputs import Column, Job
from conformal_cli.kinds.table import spec_of
from conformal_cli.kinds.targets.rows import TargetRows
from conformal_cli.kinds.targets.spec import target_names
from conformal_cli.kinds.targets.task import Box, any_empty
from conformal_cli.roles import LOWER, UPPER
from conformal_cli.values.arrays import to_arrow


class TargetsOutputs:
    def __init__(self, predictor: Predictor, job: Job) -> None:
        self._threshold, self._options = predictor.threshold, job.options
        self._suffixes = suffixes_for(predictor.alphas)
        self._names = target_names(spec_of(self._threshold))
        self._empties = EmptyResults(predictor, job.options, "rows' intervals")

    def columns(self, rows: TargetRows, regions: Sequence[Box], tally: Counter[str]) -> Iterator[Column]:
        self._count(rows, regions, tally)
        for suffix, box in zip(self._suffixes, regions, strict=True):
            for name, intervals in zip(self._names, box, strict=True):
                lower, upper = target_ends(name, suffix)
                yield lower, to_arrow(intervals.lower, intervals.empty)
                yield upper, to_arrow(intervals.upper, intervals.empty)

    def _count(self, rows: TargetRows, regions: Sequence[Box], tally: Counter[str]) -> None:
        """A row counts once, however many of its targets are at fault."""
        self._empties.count(rows, map(any_empty, regions), tally)
        numbers = {}
        targets = [own.numbers for own in rows.targets]
        if LOWER.name in targets[0] and UPPER.name in targets[0]:
            crossing = reduce(np.maximum, (own[LOWER.name] - own[UPPER.name] for own in targets))
            numbers = {LOWER.name: crossing, UPPER.name: np.zeros(1)}
        worst = as_type(rows, NumberRows, numbers=numbers)
        count_intervals(self._threshold, self._options, worst, [_envelope(box) for box in regions], tally)

    def warn(self, tally: Counter[str], run: Run) -> None:
        self._empties.warn(tally, run)
        warn_of_intervals(self._threshold, self._options, tally, run)


def _envelope(box: Box) -> Intervals:
    """Empty where any target's interval is, and otherwise unbounded where any is."""
    lower = reduce(np.minimum, (intervals.lower for intervals in box))
    upper = reduce(np.maximum, (intervals.upper for intervals in box))
    return Intervals(lower, upper)
