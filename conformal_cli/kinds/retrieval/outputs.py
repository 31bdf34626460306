"""Retrieval's first pass. An example's items may lie anywhere in the input, so its best ones are gathered first."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.rows import ItemRows
from conformal_cli.errors import DataError
from conformal_cli.kinds.first_pass import FirstPass, WholeInput
from conformal_cli.kinds.fitted import SplitPredictor
from conformal_cli.kinds.retrieval.leaders import Leaders
from conformal_cli.kinds.retrieval.methods import Merit, merit_of
from conformal_cli.options import PredictOptions
from conformal_cli.schema.calibration import Calibration


def hit_first_pass(threshold: Calibration, options: PredictOptions) -> FirstPass | None:
    merit = merit_of(threshold)
    return None if merit is None else partial(AmongLeaders, merit=merit)


class AmongLeaders:
    """A predictor that rates each item beside the best of its example."""

    def __init__(self, predictor: SplitPredictor[Any], whole: WholeInput, merit: Merit) -> None:
        self.threshold, self.alphas = predictor.threshold, predictor.alphas
        self.cells, self.task = predictor.cells, predictor.task
        self._predictor, self._merit = predictor, merit
        cuts = np.concatenate([table[None] for table in predictor.tables.values()])
        depth = max(merit.depth(float(cuts[np.isfinite(cuts)].min(initial=0))), 1)

        def lead(rows: ItemRows) -> list[Leaders]:
            assert rows.example is not None
            return [Leaders(rows.example, rows.probs[0], depth)]

        def merge(earlier: list[Leaders], later: list[Leaders]) -> list[Leaders]:
            parts = earlier + later
            # Joining only now and then keeps the sorting in proportion to the input.
            return [Leaders.joined(parts, depth)] if sum(map(len, parts)) > 4 * len(parts[0]) + 2**18 else parts

        self._leaders = Leaders.joined(whole.folded(lead, merge), depth)
        self._index = self._leaders.index()

    def predict(self, rows: ItemRows) -> Sequence[Array]:
        return self._predictor.predict(self._rated(rows) if rows.count else rows)

    def _rated(self, rows: ItemRows) -> ItemRows:
        assert rows.example is not None
        codes = self._index.find(rows.example)
        if codes.min() < 0:
            raise DataError("the input gave other examples when it was read again. Save it, and pass the saved rows")
        return replace(rows, probs=self._merit.rate(self._leaders, codes, rows.probs[0])[None])
