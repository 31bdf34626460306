"""Retrieval: the items whose merit reaches the cut are kept."""

from conformal_cli.kinds.retrieval.methods import SCORE
from conformal_cli.kinds.risk.methods import RiskMethod
from conformal_cli.kinds.risk.task import RiskTask
from conformal_cli.schema.calibration import Recipe


def hit_task(recipe: Recipe, method: RiskMethod) -> RiskTask:
    """A repeated item changes the ranks of the others."""
    return RiskTask(recipe, method, counts_items=recipe.params[SCORE.name] == "rank")
