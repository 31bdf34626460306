"""The columns that `predict` adds for one kind of prediction."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

import pyarrow as pa

from conformal_cli.core import Array
from conformal_cli.core.rows import Rows
from conformal_cli.io.scan import Run
from conformal_cli.kinds.fitted import Fitted
from conformal_cli.kinds.level_columns import INTERVAL_LOWER, INTERVAL_UPPER, QUANTILE, suffixes_for
from conformal_cli.layout import Layout
from conformal_cli.options import PredictOptions, require

Column: TypeAlias = tuple[str, pa.Array]
Partial = TypeVar("Partial")
# One pass over the input: what to make of each chunk's rows, and how to merge two results.
FirstPass: TypeAlias = Callable[[Callable[[Rows], Partial], Callable[[Partial, Partial], Partial]], Partial]


class OutputColumns(ABC):
    """Holds nothing of the source, so that it can be sent to another machine."""

    results_name: ClassVar[str] = "results"

    def __init__(self, fitted: Fitted, options: PredictOptions) -> None:
        self.fitted, self.threshold, self.options = fitted, fitted.threshold, options
        self.suffixes = suffixes_for(fitted.alphas)
        describes_calibration = options.p_values or options.quantiles or options.above
        require(
            not (describes_calibration and (options.online or self.threshold.adapted)),
            "p-values and distributions describe the calibration rows, so they have no guarantee once a threshold "
            "adapts",
        )

    @abstractmethod
    def columns(self, rows: Rows, regions: Sequence[Any]) -> Iterator[Column]: ...

    def is_whole(self, column: str) -> bool:
        """Whether an added column holds whole numbers, though it is of floats so that it can be infinite."""
        return bool(self.threshold.whole) and column.startswith((INTERVAL_LOWER, INTERVAL_UPPER, QUANTILE))

    def bound_to(self, layout: Layout, schema: pa.Schema) -> None:
        """Told which columns the input has."""
        return

    def take_first_pass(self, first_pass: FirstPass[Any]) -> None:
        """For options that must see all rows before the first is written."""
        return

    def ease(self, rows: Rows, strictest: Any) -> Array:
        """For --hardest: lowest for the rows most worth labelling."""
        raise NotImplementedError

    def empties(self, regions: Sequence[Any]) -> list[Array]:
        """For each level, the rows whose result is a miss whatever their label."""
        return []

    @property
    def as_calibrated(self) -> bool:
        """Whether the results are the threshold's own: neither adapted, nor filled."""
        return not (self.options.online or self.options.non_empty or self.threshold.adapted)

    def count(self, rows: Rows, regions: Sequence[Any], tally: Counter[str]) -> None:
        """Count the results that `warn` is to speak of."""
        return

    def warn(self, tally: Counter[str], run: Run) -> None:
        return
