"""Outliers: calibrate on the normal rows' anomaly scores, and flag the rows that lie past the limit."""

import math

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import ScoreRows
from conformal_cli.core.ties import with_tie_slack
from conformal_cli.kinds.fitted import cells_of_rows
from conformal_cli.kinds.method import ANY_SCORE, Method, Param, by_name
from conformal_cli.schema.calibration import Recipe

DIRECTION = Param("direction", "high", words=("high", "low"))

OUTLIER_METHODS = by_name(
    Method(
        "outlier",
        "p-values from anomaly scores; --param direction=low if lower is odder",
        paper="Bates, Candès, Lei, Romano and Sesia (2023), Testing for Outliers with Conformal p-values",
        score_range=ANY_SCORE,
    )
)


class OutlierTask:
    """The region is a flag for each row."""

    sides: tuple[Side | None, ...] = (None,)
    unseen_limit = math.inf
    slack_unit = 0.0

    def __init__(self, recipe: Recipe, method: Method) -> None:
        self.recipe, self.method = recipe, method
        self.low_is_odd = recipe.params.get(DIRECTION.name) == "low"

    def oddness(self, rows: ScoreRows) -> Array:
        return -rows.score if self.low_is_odd else rows.score

    def least_oddness(self, rows: ScoreRows) -> Array:
        """Lowered so that a score equal to a calibration score in another file format still ties with it."""
        return -with_tie_slack(-self.oddness(rows))

    def scores(self, rows: ScoreRows, stage: Purpose) -> Scores:
        return {None: self.oddness(rows)}

    def regions(self, rows: ScoreRows, levels: Levels) -> list[Array]:
        oddness, cells = self.least_oddness(rows), cells_of_rows(rows)
        return [oddness > limits[None].loosest[cells] for limits in levels.values()]

    def watched(self, scores: Scores) -> Array:
        return scores[None]
