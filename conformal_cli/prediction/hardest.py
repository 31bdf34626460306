"""`predict --hardest`: the rows most worth labelling, found while holding few others."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.core.draws import Purpose, shuffled
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.outputs import RanksRows
from conformal_cli.prediction.predictor import ChunkPredictor
from conformal_cli.values.arrays import as_batch, conformed, empty_batch, to_arrow


@dataclass(frozen=True)
class _Ranked:
    """Output rows with their sort keys: a random draw for ties, then the ease."""

    keys: Array
    batch: pa.RecordBatch

    def first(self, wanted: int) -> "_Ranked":
        ease = self.keys[-1]
        near = np.arange(self.batch.num_rows)
        if len(near) > wanted:
            near = np.flatnonzero(ease <= np.partition(ease, wanted - 1)[wanted - 1])
        chosen = near[np.lexsort(self.keys[:, near])[:wanted]]
        return _Ranked(self.keys[:, chosen], pc.take(self.batch, to_arrow(chosen)))

    @classmethod
    def concat(cls, parts: list["_Ranked"]) -> "_Ranked":
        rows = pa.Table.from_batches([part.batch for part in parts])
        return cls(np.concatenate([part.keys for part in parts], axis=1), as_batch(rows))


def hardest_rows(
    source: Source, request: Request, predictor: ChunkPredictor, schema: pa.Schema, wanted: int, run: Run
) -> pa.RecordBatch:
    outputs = cast(RanksRows, predictor.outputs)

    def rank(chunk: Chunk) -> _Ranked:
        rows = predictor.read(chunk)
        regions = predictor.fitted.predict(rows)
        # Cut to the 53 bits that a float holds.
        draws = shuffled(predictor.fitted.threshold.seed, Purpose.ORDER, rows.keys) >> np.uint64(11)
        keys = np.stack([draws, outputs.ease(rows, regions[-1])])
        best = _Ranked(keys, predictor.batch(chunk, rows, regions, chunk.tally)).first(wanted)
        return _Ranked(best.keys, conformed(best.batch, schema))

    parts = [_Ranked(np.empty((2, 0)), empty_batch(schema))]
    for part in scan(source, request, rank, run):
        parts.append(part)
        if sum(held.batch.num_rows for held in parts) > 2 * wanted:
            parts = [_Ranked.concat(parts).first(wanted)]
    return _Ranked.concat(parts).first(wanted).batch
