"""The columns that `predict` adds for outliers."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.certify import discovery_cut
from conformal_cli.core.rows import Rows
from conformal_cli.kinds.fitted import cells_of_rows
from conformal_cli.kinds.level_columns import OUTLIER, P_VALUE
from conformal_cli.kinds.outliers.task import OutlierTask
from conformal_cli.kinds.outputs import Column, FirstPass, OutputColumns
from conformal_cli.values.arrays import to_arrow

# Distinct p-values, and how many rows have each.
Counted: TypeAlias = tuple[Array, Array]


class OutlierOutputs(OutputColumns):
    # With --fdr, the largest p-value to flag.
    _discovery_cut = -1.0

    def columns(self, rows: Rows, regions: Sequence[Array]) -> Iterator[Column]:
        p_values = self._p_values(rows)
        yield P_VALUE, to_arrow(p_values)
        if self.options.fdr:
            yield OUTLIER, to_arrow(p_values <= self._discovery_cut)
            return
        for suffix, flags in zip(self.suffixes, regions, strict=True):
            yield OUTLIER + suffix, to_arrow(flags)

    def _p_values(self, rows: Rows) -> Array:
        assert isinstance(self.fitted.task, OutlierTask)
        cells = np.broadcast_to(cells_of_rows(rows), rows.count)
        return self.fitted.scores(None).p_values(cells, self.fitted.task.least_oddness(rows), 1.0)

    def take_first_pass(self, first_pass: FirstPass[Counted]) -> None:
        """Counts the p-values, of which there are only as many as calibration rows."""
        if self.options.fdr:
            p_values, counts = first_pass(lambda rows: np.unique(self._p_values(rows), return_counts=True), _merged)
            self._discovery_cut = discovery_cut(p_values, counts, self.options.fdr)


def _merged(first: Counted, second: Counted) -> Counted:
    values, places = np.unique(np.append(first[0], second[0]), return_inverse=True)
    return values, np.bincount(places, np.append(first[1], second[1]), len(values))
