"""Questions about a table's values, answered for all of its rows.

The first rows are asked first, and settle a question only where no later row could change the answer.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from conformal_cli.core import Array
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.values.keys import Categories

Answer = TypeVar("Answer")
# Takes an array for each column, and gives a boolean for each row.
RowTest = Callable[..., Array]


class Survey:
    """With no `run`, only the first rows are seen, and the reader must check the answer on each later row."""

    def __init__(self, source: Source, run: Run | None) -> None:
        self._source = source
        self._run = run
        self._distinct: dict[tuple[str, float], list[str]] = {}

    def answers(self, names: Sequence[str], ask: Callable[[Chunk], Answer]) -> Iterator[Answer]:
        """An answer for each chunk of the source or, with no run, for its first rows."""
        if self._run is None:
            return iter([ask(self._source.sample(names))])
        return scan(self._source, Request(names), ask, self._run.preliminary())

    def _first_then_all(self, names: Sequence[str], ask: Callable[[Chunk], Answer]) -> Iterator[Answer]:
        yield ask(self._source.sample(names))
        yield from self.answers(names, ask)

    def distinct(self, name: str, enough: float = np.inf) -> list[str]:
        """The different non-empty values, as match keys. The search ends once it has `enough`."""
        if (name, enough) not in self._distinct:
            self._distinct[name, enough] = self._search(name, enough)
        return list(self._distinct[name, enough])

    def _search(self, name: str, enough: float) -> list[str]:
        def count(chunk: Chunk) -> dict[str, int]:
            return Categories.of(chunk.batch.column(name)).counts()

        seen: dict[str, int] = {}
        for counts in self._first_then_all([name], count):
            seen |= counts
            seen.pop("", None)
            if len(seen) >= enough:
                break
        return list(seen)

    def always(self, names: Sequence[str], test: RowTest) -> bool:
        """Whether every row passes. `test` takes the columns as they are stored."""

        def passes(chunk: Chunk) -> bool:
            return bool(test(*(chunk.batch.column(name) for name in names)).all())

        return all(self._first_then_all(names, passes))
