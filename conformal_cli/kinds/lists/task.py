"""Sets from lists: a listed truth is scored as in a table of every class, and any other scores infinity."""

import math

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.membership import Sets
from conformal_cli.kinds.lists.reader import ListRows
from conformal_cli.kinds.lists.regions import prediction_sets, true_scores
from conformal_cli.kinds.sets.methods import SET_METHODS, SetMethod, Settings
from conformal_cli.kinds.sets.task import SetForm, SetTask, score_draws
from conformal_cli.schema.calibration import Recipe

# A method that learns a number for each class, or follows their order, needs to know them all.
LIST_METHODS = {name: method for name, method in SET_METHODS.items() if method.learn is None and not method.ordered}


class ListTask:
    sides: tuple[Side | None, ...] = (None,)
    unseen_limit = math.inf
    tracks_logarithm = False
    output_name = SetTask.output_name

    def __init__(self, recipe: Recipe, method: SetMethod) -> None:
        self.recipe, self.method, self.slack_unit = recipe, method, method.slack_unit
        self.form = SetForm(recipe, method)
        self._settings = Settings(recipe.params, {}, None)

    def scores(self, rows: ListRows, stage: Purpose) -> Scores:
        draws = score_draws(self.recipe, rows, stage)
        return {None: true_scores(self.method, self._settings, rows.lists, draws, rows.listed_at)}

    def regions(self, rows: ListRows, levels: Levels) -> list[Sets]:
        draws = score_draws(self.recipe, rows, Purpose.PREDICTION)
        return [
            prediction_sets(self.method, self._settings, rows.lists, draws, rows.first_cells, limits[None])
            for limits in levels.values()
        ]

    def watched(self, scores: Scores) -> Array:
        return scores[None]
