"""Sets: score the true class, and keep every class whose score would be within its limit."""

import math
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import LevelLimits, Levels, Scoring
from conformal_cli.core.draws import Purpose, uniform
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import NOT_READ, ClassRows, Rows
from conformal_cli.core.ties import subtraction_loss, with_tie_slack
from conformal_cli.kinds.cells import class_slots
from conformal_cli.kinds.fitted import SplitPredictor
from conformal_cli.kinds.method import Param, learned_arrays
from conformal_cli.kinds.sets.learning import tempered
from conformal_cli.kinds.sets.methods import SetMethod, Settings
from conformal_cli.kinds.sets.order import places_in_order
from conformal_cli.kinds.sets.regions import Grid, all_scores, prediction_sets, true_scores
from conformal_cli.schema.calibration import Calibration, Entry, Recipe

TEMPERATURE = Param("temperature", 1.0, least=1e-3, words=("fit",))
CLUSTERS = Param("clusters", 1, least=1)


class SetTask:
    sides: tuple[Side | None, ...] = (None,)
    unseen_limit = math.inf
    tracks_logarithm = False
    output_name = "the top probability"

    def __init__(self, recipe: Recipe, method: SetMethod) -> None:
        self.recipe, self.method, self.slack_unit = recipe, method, method.slack_unit
        self.form = SetForm(recipe, method)
        self._settings = Settings(recipe.params, learned_arrays(recipe), places_in_order(recipe))
        self._temperature = recipe.params.get(TEMPERATURE.name, 1)
        self._slots = class_slots(recipe)

    def scores(self, rows: ClassRows, stage: Purpose) -> Scores:
        if (given := rows.given_scores) is not None:
            return {None: given - 1 if self.method.complement else given}
        probs, draws = self.prepared(rows).probs, score_draws(self.recipe, rows, stage)
        return {None: true_scores(self.method, self._settings, probs, draws, rows.label)}

    def prepared(self, rows: ClassRows) -> ClassRows:
        if self._temperature == 1 or rows.probs is NOT_READ:
            return rows
        return replace(rows, probs=tempered(rows.probs, float(self._temperature), self.recipe.columns.logits))

    def regions(self, rows: ClassRows, levels: Levels) -> list[Sets]:
        prepared = self.prepared(rows)
        return [self.region(prepared, limits) for limits in levels.values()]

    def region(self, rows: ClassRows, limits: LevelLimits) -> Sets:
        draws = score_draws(self.recipe, rows, Purpose.PREDICTION)
        grid = Grid(rows.first_cells, self._slots)
        return prediction_sets(self.method, self._settings, rows.probs, draws, grid, limits[None])

    def as_marks(self, region: Sets) -> Array:
        return region.marks(len(self.recipe.classes or ()))

    def every_score(self, rows: ClassRows) -> Array:
        """Of shape (classes, rows)."""
        draws = score_draws(self.recipe, rows, Purpose.PREDICTION)
        return all_scores(self.method, self._settings, self.prepared(rows).probs, draws)

    def watched(self, scores: Scores) -> Array:
        # Ready-made scores are 1 - p whether or not their method was named.
        ready_made = self.recipe.columns.score_column is not None
        return scores[None] + 1 if self.method.complement and ready_made else scores[None]


def score_draws(recipe: Recipe, rows: Rows, stage: Purpose) -> Array | None:
    """A random number for each row, if the score is randomised."""
    if rows.draw_keys is None or not recipe.randomised:
        return None
    if recipe.draws == "output":
        # Equal outputs must get one draw at calibration and at prediction, or a whole tie could fall outside.
        stage = Purpose.OUTPUT
    return uniform(recipe.seed, stage, rows.draw_keys)


class SetForm:
    """A file shows the score 1 - p, which is held as -p so that a tiny probability is not rounded away."""

    def __init__(self, recipe: Recipe, method: SetMethod) -> None:
        self._method, self._ready_made = method, recipe.columns.score_column is not None

    def limit(self, entry: Entry) -> float:
        if not self._method.complement or math.isinf(entry.threshold):
            return entry.threshold
        if entry.probability is not None and (not self._ready_made or entry.tracking):
            return -entry.probability
        return entry.threshold - 1 + subtraction_loss(entry.threshold)

    def shown(self, limit: float) -> dict[str, Any]:
        if not self._method.complement or math.isinf(limit):
            return {"threshold": limit, "probability": None}
        threshold = round(1 + limit, 15) if limit < -1e-6 else 1 + limit
        return {"threshold": threshold, "probability": 0.0 - limit}

    def with_slack(self, values: Array) -> Array:
        return with_tie_slack(values, self._method.slack_unit)

    def as_compared(self, scores: Array) -> Array:
        return -self.with_slack(-scores)


class GivesSets(Scoring[Sets], Protocol):
    """Sets from every class, or from each row's own candidates."""

    form: SetForm

    def watched(self, scores: Scores) -> Array: ...


SetScorer = TypeVar("SetScorer", bound=GivesSets)


def load_sets(threshold: Calibration, task: SetScorer) -> SplitPredictor[SetScorer]:
    return SplitPredictor(threshold, task, [task.form.limit(entry) for entry in threshold.thresholds])
