"""Risk control: an item's score is the model's own, and the items that reach the cut are kept."""

import sys

from conformal_cli.core import Array
from conformal_cli.core.calibrators import Calibrator, Scores
from conformal_cli.core.conformal import LevelLimits
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import Rows
from conformal_cli.core.ties import with_tie_slack
from conformal_cli.kinds.fitted import cells_of_rows
from conformal_cli.kinds.risk.cuts import item_arrays
from conformal_cli.kinds.risk.methods import RiskMethod
from conformal_cli.kinds.task import Task
from conformal_cli.layout import Layout
from conformal_cli.options import CalibrateOptions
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

    def region(self, rows: Rows, limits: LevelLimits) -> Array:
        assert rows.probs is not None
        return self.method.keeps(rows.probs, limits[None], cells_of_rows(rows))

    def as_marks(self, region: Array) -> Array:
        return region

    def calibration_rows(self, rows: Rows) -> Rows:
        # One missing label spoils its whole example, whose other rows may be in any chunk.
        return rows.with_labels() if rows.example is None else rows

    def notes(self, rows: Rows, options: CalibrateOptions) -> dict[str, Array]:
        # The items of one example are not independent, so `drift` cannot watch a long table.
        return super().notes(rows, options) if rows.example is None else {}

    def calibrator(self, keep_sorted: bool, tuning: Rows | None) -> Calibrator:
        return self.method.calibrator(has_single_items(self.recipe.columns), tuning)

    def needs_tuning(self, options: CalibrateOptions) -> bool:
        return self.method.default_delta is not None or super().needs_tuning(options)

    @property
    def most_tuning_rows(self) -> int:
        """Every item is held anyway, and a few large examples would suggest too few cuts."""
        return sys.maxsize

    def watched(self, scores: Scores) -> None:
        return None
