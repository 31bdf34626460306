"""The columns that `predict` adds under risk control."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import pyarrow as pa

from conformal_cli.core import Array
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import Rows
from conformal_cli.kinds.level_columns import KEEP, set_columns
from conformal_cli.kinds.outputs import Column, OutputColumns
from conformal_cli.values.arrays import texts, to_arrow


class RiskOutputs(OutputColumns):
    @cached_property
    def _classes(self) -> pa.Array:
        return texts(self.threshold.classes or [])

    def columns(self, rows: Rows, regions: Sequence[Array]) -> Iterator[Column]:
        layout = self.threshold.columns
        for suffix, kept in zip(self.suffixes, regions, strict=True):
            if layout.example is None:
                yield from set_columns(Sets.of_marks(kept), self._classes, suffix)
            if layout.positive is not None:
                yield KEEP + suffix, to_arrow(kept[0])
