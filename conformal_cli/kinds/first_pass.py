"""For results that depend on the whole input: a pass over it, before the first row is predicted."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from conformal_cli.io.scan import Run, fold
from conformal_cli.io.source import Source
from conformal_cli.kinds.fitted import Predictor
from conformal_cli.kinds.reader import Reader

Partial = TypeVar("Partial")


class WholeInput(NamedTuple):
    source: Source
    reader: Reader[Any]
    run: Run

    def folded(self, work: Callable[[Any], Partial], merge: Callable[[Partial, Partial], Partial]) -> Partial:
        """`work` is given each chunk's rows, and may run on another machine."""
        extract = self.reader.extract
        request = self.reader.request()
        return fold(self.source, request, lambda chunk: work(chunk.checked(extract)), merge, self.run.preliminary())


# From the threshold's own predictor to one for this input alone.
FirstPass: TypeAlias = Callable[[Any, WholeInput], Predictor]
