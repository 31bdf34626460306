"""What a reader is asked for, and what it hands over."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import pyarrow as pa

from conformal_cli.core import Array


@dataclass(frozen=True)
class Request:
    """The columns to read (None for all). A reader may hand over `numeric` ones parsed, `repetitive` ones encoded.

    `optional` ones are only passed through, so a part of the input may lack them.
    """

    columns: Collection[str] | None = None
    numeric: Collection[str] = ()
    repetitive: Collection[str] = ()
    optional: Collection[str] = ()

    def among(self, schema: pa.Schema) -> list[str]:
        names = schema.names
        wanted = set(names if self.columns is None else self.columns)
        chosen = [name for name in names if name in wanted]
        if not chosen:
            # Rows are counted by their first column, even when no column is needed.
            return names[:1]
        return chosen


@dataclass(frozen=True)
class BrokenRecord:
    line: int
    text: str
    reason: str


@dataclass(frozen=True)
class Decoded:
    """The rows of one piece. `lines` works out the line that each begins on, which only a message needs."""

    batch: pa.RecordBatch
    lines: Callable[[], Array] | None = None
    broken: list[BrokenRecord] = field(default_factory=list)
    blank_lines: int = 0


@dataclass(frozen=True)
class Piece:
    """Work for one thread. `done` is the share of the input read so far. Its file lacks the `absent` columns."""

    decode: Callable[[], Decoded]
    done: float = 0.0
    file: str = ""
    part: int = 0
    absent: Collection[str] = ()


class Reader(Protocol):
    """One open file."""

    schema: pa.Schema

    def pieces(self, request: Request) -> Iterator[Piece | None]:
        """None says that a pipe has nothing more for now."""

    def sample(self, request: Request) -> pa.RecordBatch: ...


@dataclass(frozen=True)
class Contents:
    """What a format finds in a file."""

    reader: Reader
    decimal: str | None = None
    headerless: bool = False
    repeated: Collection[str] = ()
