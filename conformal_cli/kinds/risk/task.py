"""Risk control: an item's score is the model's own, and the items that reach the cut are kept."""

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import ItemRows
from conformal_cli.kinds.fitted import cells_of_rows
from conformal_cli.kinds.risk.cuts import item_arrays
from conformal_cli.kinds.risk.methods import RiskMethod
from conformal_cli.kinds.risk.spec import Items
from conformal_cli.schema.calibration import Recipe, StoredLayout


def has_single_items(layout: Items | StoredLayout) -> bool:
    """Whether each row is one item and its own example, as in a binary file."""
    return layout.example is None and layout.positive is not None


class RiskTask:
    """The region is a mark on each kept item, of shape (classes, rows)."""

    sides: tuple[Side | None, ...] = (None,)
    slack_unit = 0.0
    output_name = "the top probability"

    def __init__(self, recipe: Recipe, method: RiskMethod, counts_items: bool = False) -> None:
        self.recipe, self.method = recipe, method
        self.unseen_limit = method.unseen_limit
        # In a long table, whether an item that is listed twice would change the result.
        self.counts_items = counts_items or method.controlled in ("recall", "precision")

    def scores(self, rows: ItemRows, stage: Purpose) -> Scores:
        return item_arrays(rows)

    def regions(self, rows: ItemRows, levels: Levels) -> list[Array]:
        return [self.method.keeps(rows.probs, limits[None], cells_of_rows(rows)) for limits in levels.values()]

    def as_marks(self, region: Array) -> Array:
        return region
