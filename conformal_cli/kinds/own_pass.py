"""For a kind whose calibration is not one score for each row, and so makes its own pass over the input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from conformal_cli.columns.rows import RowReader
from conformal_cli.core.rows import Rows
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.task import Task


@dataclass(frozen=True)
class Watch:
    """What the caller wants to see of each chunk on the way, and the columns that it needs for that."""

    columns: tuple[str, ...] = ()
    see: Callable[[Chunk, Rows], None] = lambda chunk, rows: None


@dataclass(frozen=True)
class OwnPass:
    source: Source
    task: Task[Any, Any]
    reader: RowReader
    alphas: Sequence[float]
    watch: Watch
