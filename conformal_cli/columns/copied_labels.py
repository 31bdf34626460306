"""Labels that are a copy of the prediction. A good model can hit many whole numbers, but seldom every fraction."""

from collections.abc import Sequence

import numpy as np

from conformal_cli.core import Array
from conformal_cli.errors import quoted
from conformal_cli.sources.chunk import Chunk, Doubt
from conformal_cli.sources.scan import Run

_TELLING_ROWS = 100
_EXACT, _INEXACT = "exact fractions in ", "chunks with errors in "


def note_exact_rows(chunk: Chunk, name: str, labels: Array, preds: Array, expects_errors: bool) -> None:
    differs = bool(((labels != preds) & ~np.isnan(labels)).any())
    fractions = 0 if differs else int(np.count_nonzero(labels % 1 > 0))
    # Not added to, since a chunk with bad rows comes through here again.
    chunk.tally[_EXACT + name] = fractions
    chunk.tally[_INEXACT + name] = differs
    if expects_errors:
        problem = f"{quoted(name)} equals the prediction on every row, unlike at calibration. Give it the true values"
        chunk.doubt(Doubt(problem, _TELLING_ROWS), fractions, ruled_out=differs)


def warn_of_perfect_model(labels: Sequence[str], run: Run) -> None:
    for name in labels:
        if run.tally[_EXACT + name] >= _TELLING_ROWS and not run.tally[_INEXACT + name]:
            run.warn(f"{quoted(name)} equals the prediction on every row. Check that it is no copy of it")
