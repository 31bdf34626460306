"""The columns that `predict` adds after CV+."""

from collections import Counter
from collections.abc import Iterator, Sequence

from conformal_cli.core import Array
from conformal_cli.io.scan import Run
from conformal_cli.kinds.fitted import Predictor
from conformal_cli.kinds.folds.reader import FoldRows
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.outputs import count_intervals, ease_of_intervals, end_columns, warn_of_intervals
from conformal_cli.kinds.level_columns import suffixes_for
from conformal_cli.kinds.outputs import Column, Job


class FoldOutputs:
    """Too many empty intervals get no test, since that needs the distribution of coverage, which is not known."""

    def __init__(self, predictor: Predictor, job: Job) -> None:
        self._threshold, self._options = predictor.threshold, job.options
        self._suffixes = suffixes_for(predictor.alphas)

    def columns(self, rows: FoldRows, regions: Sequence[Intervals], tally: Counter[str]) -> Iterator[Column]:
        count_intervals(self._threshold, self._options, rows, regions, tally)
        return end_columns(self._suffixes, regions)

    def warn(self, tally: Counter[str], run: Run) -> None:
        warn_of_intervals(self._threshold, self._options, tally, run)

    def ease(self, rows: FoldRows, strictest: Intervals) -> Array:
        return ease_of_intervals(self._threshold, rows, strictest)
