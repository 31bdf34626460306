"""The work of `predict` on one chunk."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from conformal_cli.core.rows import Rows
from conformal_cli.io.frames import POSITION
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.fitted import Predictor
from conformal_cli.kinds.outputs import Outputs
from conformal_cli.kinds.reader import Reader
from conformal_cli.threshold.guarantee import unseen_groups_warning
from conformal_cli.values.arrays import to_arrow


@dataclass(frozen=True)
class ChunkPredictor:
    """Holds nothing of the source, so that it can be sent to another machine."""

    reader: Reader[Any]
    fitted: Predictor
    outputs: Outputs
    passed: list[str]

    def __call__(self, chunk: Chunk) -> pa.RecordBatch:
        rows = self.read(chunk)
        return self.batch(chunk, rows, self.fitted.predict(rows), chunk.tally)

    def read(self, chunk: Chunk) -> Rows:
        rows = self.fitted.cells.placed(chunk.checked(self.reader.extract))
        chunk.tally["unseen"] += self.fitted.cells.unseen_rows(rows.first_cells)
        return rows

    def batch(self, chunk: Chunk, rows: Rows, regions: Sequence[Any], tally: Counter[str]) -> pa.RecordBatch:
        names, added = zip(*self.outputs.columns(rows, regions, tally), strict=True)
        if self.passed == [POSITION]:
            passed = [to_arrow(chunk.start + chunk.positions)]
        else:
            passed = chunk.batch.select(self.passed).columns
        return pa.RecordBatch.from_arrays([*passed, *added], names=[*self.passed, *names])

    def warn(self, tally: Counter[str], run: Run) -> None:
        """After a whole pass."""
        if tally["unseen"]:
            run.warn(unseen_groups_warning(self.fitted.threshold, tally["unseen"]))
        self.outputs.warn(tally, run)
