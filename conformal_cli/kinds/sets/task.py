"""Sets: score the true class, and keep every class whose score would be within its limit."""

import math
from dataclasses import replace
from typing import Any

from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import LevelLimits, Levels
from conformal_cli.core.draws import Purpose, uniform
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import Rows
from conformal_cli.core.ties import subtraction_loss, with_tie_slack
from conformal_cli.kinds.cells import class_slots
from conformal_cli.kinds.fitted import SplitPredictor
from conformal_cli.kinds.method import Param
from conformal_cli.kinds.sets.learning import tempered
from conformal_cli.kinds.sets.methods import SetMethod, Settings
from conformal_cli.kinds.sets.order import places_in_order
from conformal_cli.kinds.sets.regions import Grid, all_scores, prediction_sets, true_scores
from conformal_cli.kinds.task import Task
from conformal_cli.roles import SCORE
from conformal_cli.schema.calibration import Calibration, Entry, Recipe

TEMPERATURE = Param("temperature", 1.0, least=1e-3, words=("fit",))
CLUSTERS = Param("clusters", 1, least=1)


class SetTask(Task[Sets, SetMethod]):
    method_type = SetMethod

    def __init__(self, recipe: Recipe, method: SetMethod) -> None:
        super().__init__(recipe, method)
        self._settings = Settings(recipe.params, self.learned, places_in_order(recipe))
        self._temperature = recipe.params.get(TEMPERATURE.name, 1)
        self._slots = class_slots(recipe)
        self.slack_unit = method.slack_unit

    def scores(self, rows: Rows, stage: Purpose) -> Scores:
        if (given := rows.numbers.get(SCORE.name)) is not None:
            return {None: given - 1 if self.method.complement else given}
        probs = self.prepared(rows).probs
        assert probs is not None and rows.label is not None
        return {None: true_scores(self.method, self._settings, probs, self._draws(rows, stage), rows.label)}

    def prepared(self, rows: Rows) -> Rows:
        if self._temperature == 1 or rows.probs is None:
            return rows
        return replace(rows, probs=tempered(rows.probs, float(self._temperature), self.recipe.columns.logits))

    def regions(self, rows: Rows, levels: Levels) -> list[Sets]:
        prepared = self.prepared(rows)
        return [self.region(prepared, limits) for limits in levels.values()]

    def region(self, rows: Rows, limits: LevelLimits) -> Sets:
        assert rows.probs is not None
        draws = self._draws(rows, Purpose.PREDICTION)
        grid = Grid(rows.first_cells, self._slots)
        return prediction_sets(self.method, self._settings, rows.probs, draws, grid, limits[None])

    def as_marks(self, region: Sets) -> Array:
        return region.marks(len(self.recipe.classes or ()))

    def every_score(self, rows: Rows) -> Array:
        """Of shape (classes, rows)."""
        probs = self.prepared(rows).probs
        assert probs is not None
        return all_scores(self.method, self._settings, probs, self._draws(rows, Purpose.PREDICTION))

    def _draws(self, rows: Rows, stage: Purpose) -> Array | None:
        if rows.draw_keys is None or not self.recipe.randomised:
            return None
        if self.recipe.draws == "output":
            # Equal outputs must get one draw at calibration and at prediction, or a whole tie could fall outside.
            stage = Purpose.OUTPUT
        return uniform(self.recipe.seed, stage, rows.draw_keys)

    def limit(self, entry: Entry) -> float:
        if not self.method.complement or math.isinf(entry.threshold):
            return entry.threshold
        if entry.probability is not None and (not self.ready_made or entry.tracking):
            return -entry.probability
        return entry.threshold - 1 + subtraction_loss(entry.threshold)

    def shown(self, limit: float) -> dict[str, Any]:
        if not self.method.complement or math.isinf(limit):
            return {"threshold": limit, "probability": None}
        threshold = round(1 + limit, 15) if limit < -1e-6 else 1 + limit
        return {"threshold": threshold, "probability": 0.0 - limit}

    def with_slack(self, values: Array) -> Array:
        return with_tie_slack(values, self.method.slack_unit)

    def as_compared(self, scores: Array) -> Array:
        return -self.with_slack(-scores)

    def watched(self, scores: Scores) -> Array:
        # Ready-made scores are 1 - p whether or not their method was named.
        return scores[None] + 1 if self.method.complement and self.ready_made else scores[None]


def load_sets(threshold: Calibration, task: SetTask) -> SplitPredictor[SetTask]:
    return SplitPredictor(threshold, task, [task.limit(entry) for entry in threshold.thresholds])
