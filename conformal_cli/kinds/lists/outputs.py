"""The columns that `predict` adds for lists of candidates."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from conformal_cli.core import Array
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import Rows
from conformal_cli.io.scan import Run
from conformal_cli.kinds.level_columns import SET, SIZE
from conformal_cli.kinds.outputs import Column
from conformal_cli.kinds.sets.outputs import SetOutputs
from conformal_cli.values.arrays import lists, to_arrow


class ListOutputs(SetOutputs):
    def _set_columns(self, rows: Rows, sets: Sets, suffix: str) -> Iterator[Column]:
        if self.options.non_empty:
            empty = np.flatnonzero((sets.sizes == 0) & (rows.lists.sizes > 0))
            sets = sets.with_added(empty, rows.lists[empty].top_places)
        entries = np.repeat(rows.lists.starts, sets.sizes) + sets.members
        yield SET + suffix, lists(sets.sizes, rows.lists.names_at(entries))
        yield SIZE + suffix, to_arrow(sets.sizes.astype(np.int32))

    def _decisions(self, rows: Rows, decisions: Array) -> pa.Array:
        return rows.lists.names_at(np.where(decisions < 0, -1, rows.lists.starts + decisions))

    def count(self, rows: Rows, regions: Sequence[Sets], tally: Counter[str]) -> None:
        if rows.listed_at is not None and rows.labelled is not None:
            tally["labels"] += int(np.count_nonzero(rows.labelled))
            tally["unlisted"] += int(np.count_nonzero(rows.labelled & (rows.listed_at < 0)))

    def warn(self, tally: Counter[str], run: Run) -> None:
        alpha = min(self.fitted.alphas)
        # One label in a short run can pass alpha by itself, and says little.
        if tally["unlisted"] > alpha * tally["labels"] + 1:
            run.warn(
                f"the truth was not listed in {tally['unlisted']:,} of {tally['labels']:,} labelled rows, so no "
                f"threshold could have held the misses to {alpha * 100:g}%. Export longer lists"
            )
