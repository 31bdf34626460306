"""Retrieval: the items whose merit reaches the cut are kept."""

from dataclasses import replace

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.calibrators import Calibrator
from conformal_cli.core.codes import KeyIndex
from conformal_cli.core.evidence import FEWEST_TRIALS, clear_winner
from conformal_cli.core.limits import Limits, LimitTables
from conformal_cli.core.ranks import at_rank, conformal_rank, exact, numbered
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError
from conformal_cli.kinds.outputs import FirstPass
from conformal_cli.kinds.retrieval.leaders import Leaders
from conformal_cli.kinds.retrieval.methods import AUTO_SCORE, MERITS, SCORE, HitCuts, HitMethod, Merit, merits_among
from conformal_cli.kinds.risk.cuts import item_arrays
from conformal_cli.kinds.risk.methods import RiskMethod
from conformal_cli.kinds.risk.task import RiskTask
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Recipe

_MOST_TUNING_ITEMS = 500_000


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

    def calibrator(self, keep_sorted: bool, tuning: Rows | None) -> Calibrator:
        return self.method.calibrator(self._merit)

    def needs_tuning(self, options: CalibrateOptions) -> bool:
        return self.recipe.params[SCORE.name] == AUTO_SCORE or super().needs_tuning(options)

    @property
    def most_tuning_rows(self) -> int:
        return _MOST_TUNING_ITEMS

    def tuned(self, tuning: Rows, options: CalibrateOptions) -> Recipe:
        if self.recipe.params[SCORE.name] != AUTO_SCORE:
            return self.recipe
        assert tuning.example is not None
        winner = 0
        if len(numbered(tuning.example)[1]) >= FEWEST_TRIALS:
            winner = clear_winner(np.array([self._kept(merit, tuning, options) for merit in MERITS.values()]))
        return self.recipe.changed(params=self.recipe.params | {SCORE.name: list(MERITS)[winner]})

    def _kept(self, merit: Merit | None, tuning: Rows, options: CalibrateOptions) -> Array:
        """How many items each tuning example keeps, averaged over the levels."""
        assert tuning.example is not None and tuning.probs is not None
        codes, _ = numbered(tuning.example)
        merits = merits_among(merit, tuning.example, tuning.probs[0], slice(None))
        # At the usual rank: so few examples could seldom show that the lists are long enough.
        scores = np.sort(-HitCuts(merit).positives(item_arrays(tuning)).highest(slice(None)))
        cuts = [-at_rank(scores, conformal_rank(len(scores), exact(alpha))) for alpha in options.alpha]
        kept = [self.method.keeps(merits, Limits(np.array([cut])), np.zeros(1, int)) for cut in cuts]
        return np.bincount(codes, np.mean(kept, axis=0))
