"""The columns that `predict --probabilities` adds after Venn-Abers."""

from collections.abc import Iterator

from conformal_cli.core.rows import Rows
from conformal_cli.kinds.outputs import Column
from conformal_cli.kinds.sets.outputs import CALIBRATED, SetOutputs
from conformal_cli.kinds.venn_abers.fitted import VennAbersFitted
from conformal_cli.values.arrays import to_arrow

ENDS = ("low", "high")


class VennAbersOutputs(SetOutputs):
    fitted: VennAbersFitted

    def probability_columns(self, rows: Rows) -> Iterator[Column]:
        pair = self.fitted.pair(rows)
        yield from self.by_class(self.fitted.merged(*pair))
        for end, values in zip(ENDS, pair, strict=True):
            yield f"{CALIBRATED}_{end}", to_arrow(values)
