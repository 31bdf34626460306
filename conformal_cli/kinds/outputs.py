"""The columns that `predict` adds for one kind of prediction."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import pyarrow as pa

from conformal_cli.core import Array
from conformal_cli.io.scan import Run
from conformal_cli.layout import Layout
from conformal_cli.options import PredictOptions
from conformal_cli.schema.calibration import Calibration

Column: TypeAlias = tuple[str, pa.Array]


class Job(NamedTuple):
    """What `predict` was asked for, and the columns of its input."""

    options: PredictOptions
    layout: Layout
    schema: pa.Schema


class Outputs(Protocol):
    """It holds nothing of the source, so that it can be sent to another machine."""

    def columns(self, rows: Any, regions: Sequence[Any], tally: Counter[str]) -> Iterator[Column]:
        """What `warn` is to speak of is counted on the way."""

    def warn(self, tally: Counter[str], run: Run) -> None:
        """After a whole pass."""


class RanksRows(Protocol):
    """The outputs of a kind that takes --hardest."""

    def ease(self, rows: Any, strictest: Any) -> Array:
        """Lowest for the rows most worth labelling."""


def as_calibrated(threshold: Calibration, options: PredictOptions) -> bool:
    """Whether the results are the threshold's own: neither adapted, nor filled."""
    return not (options.online or options.non_empty or threshold.adapted)
