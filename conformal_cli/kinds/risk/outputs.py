"""The columns that `predict` adds under risk control."""

from collections import Counter
from collections.abc import Iterator, Sequence

from conformal_cli.core import Array
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import Rows
from conformal_cli.io.scan import Run
from conformal_cli.kinds.fitted import Predictor
from conformal_cli.kinds.level_columns import KEEP, set_columns, suffixes_for
from conformal_cli.kinds.outputs import Column, Job
from conformal_cli.values.arrays import texts, to_arrow


class RiskOutputs:
    def __init__(self, predictor: Predictor, job: Job) -> None:
        self._layout = predictor.threshold.columns
        self._suffixes = suffixes_for(predictor.alphas)
        self._classes = texts(predictor.threshold.classes or [])

    def columns(self, rows: Rows, regions: Sequence[Array], tally: Counter[str]) -> Iterator[Column]:
        for suffix, kept in zip(self._suffixes, regions, strict=True):
            if self._layout.example is None:
                yield from set_columns(Sets.of_marks(kept), self._classes, suffix)
            if self._layout.positive is not None:
                yield KEEP + suffix, to_arrow(kept[0])

    def warn(self, tally: Counter[str], run: Run) -> None:
        """Keeping nothing can be within the risk."""
