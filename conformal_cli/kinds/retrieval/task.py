"""Retrieval: the items whose merit reaches the cut are kept."""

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
        self.counts_items = self._merit is MERITS["rank"]
