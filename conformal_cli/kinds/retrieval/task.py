"""Retrieval: the items whose merit reaches the cut are kept."""

from dataclasses import replace

import numpy as np

from conformal_cli.core.codes import KeyIndex
from conformal_cli.core.limits import LimitTables
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError
from conformal_cli.kinds.outputs import FirstPass
from conformal_cli.kinds.retrieval.leaders import Leaders
from conformal_cli.kinds.retrieval.methods import MERITS, SCORE, HitMethod
from conformal_cli.kinds.risk.methods import RiskMethod
from conformal_cli.kinds.risk.task import RiskTask
from conformal_cli.schema.calibration import Recipe


class HitTask(RiskTask):
    method_type = HitMethod

    often_misses = True

    def __init__(self, recipe: Recipe, method: RiskMethod) -> None:
        super().__init__(recipe, method)
        self._merit = MERITS.get(str(recipe.params[SCORE.name]))
        self.needs_first_pass = self._merit is not None
        self.counts_items = self._merit is MERITS["rank"]
        self._leaders: tuple[Leaders, KeyIndex] | None = None

    def take_first_pass(self, first_pass: FirstPass[list[Leaders]], tables: LimitTables) -> None:
        """An example's items may lie anywhere in the input, so its best ones are gathered before any is judged."""
        if self._merit is None:
            return
        cuts = np.concatenate([table[None] for table in tables.values()])
        depth = max(self._merit.depth(float(cuts[np.isfinite(cuts)].min(initial=0))), 1)

        def lead(rows: Rows) -> list[Leaders]:
            assert rows.example is not None and rows.probs is not None
            return [Leaders(rows.example, rows.probs[0], depth)]

        def merge(earlier: list[Leaders], later: list[Leaders]) -> list[Leaders]:
            parts = earlier + later
            # Joining only now and then keeps the sorting in proportion to the input.
            return [Leaders.joined(parts, depth)] if sum(map(len, parts)) > 4 * len(parts[0]) + 2**18 else parts

        leaders = Leaders.joined(first_pass(lead, merge), depth)
        self._leaders = leaders, leaders.index()

    def prepared(self, rows: Rows) -> Rows:
        if self._merit is None or not rows.count:
            return rows
        assert self._leaders is not None and rows.example is not None and rows.probs is not None
        leaders, index = self._leaders
        codes = index.find(rows.example)
        if codes.min() < 0:
            raise DataError("the input gave other examples when it was read again. Save it, and pass the saved rows")
        return replace(rows, probs=self._merit.rate(leaders, codes, rows.probs[0])[None])
