"""Risk control: an item's score is the model's own, and the items that reach the cut are kept."""

from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import Rows
from conformal_cli.core.ties import with_tie_slack
from conformal_cli.kinds.fitted import cells_of_rows
from conformal_cli.kinds.risk.cuts import item_arrays
from conformal_cli.kinds.risk.methods import RiskMethod
from conformal_cli.kinds.task import Task
from conformal_cli.layout import Layout
from conformal_cli.schema.calibration import Recipe


def has_single_items(layout: Layout) -> bool:
    """Whether each row is one item and its own example, as in a binary file."""
    return layout.example is None and layout.positive is not None


class RiskTask(Task[Array, RiskMethod]):
    """The region is a mark on each kept item, of shape (classes, rows)."""

    method_type = RiskMethod

    def __init__(self, recipe: Recipe, method: RiskMethod) -> None:
        super().__init__(recipe, method)
        self.unseen_limit = method.unseen_limit
        self.default_delta = method.default_delta
        self.counts_items = method.controlled in ("recall", "precision")

    @property
    def rows_are_items(self) -> bool:
        return self.recipe.columns.example is not None

    def with_slack(self, values: Array) -> Array:
        return with_tie_slack(values)

    def scores(self, rows: Rows, stage: Purpose) -> Scores:
        return item_arrays(rows)

    def regions(self, rows: Rows, levels: Levels) -> list[Array]:
        assert rows.probs is not None
        return [self.method.keeps(rows.probs, limits[None], cells_of_rows(rows)) for limits in levels.values()]

    def as_marks(self, region: Array) -> Array:
        return region

    def watched(self, scores: Scores) -> None:
        return None
