"""Sets from lists: a listed truth is scored as in a table of every class, and any other scores infinity."""

from conformal_cli.core import Array
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import LevelLimits
from conformal_cli.core.draws import Purpose
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import Rows
from conformal_cli.kinds.lists.regions import prediction_sets, true_scores
from conformal_cli.kinds.sets.methods import SET_METHODS
from conformal_cli.kinds.sets.task import SetTask

# A method that learns a number for each class, or follows their order, needs to know them all.
LIST_METHODS = {name: method for name, method in SET_METHODS.items() if method.learn is None and not method.ordered}


class ListTask(SetTask):
    often_misses = True

    def scores(self, rows: Rows, stage: Purpose) -> Scores:
        return {None: true_scores(self.method, self._settings, rows.lists, self._draws(rows, stage), self.truth(rows))}

    def region(self, rows: Rows, limits: LevelLimits) -> Sets:
        draws = self._draws(rows, Purpose.PREDICTION)
        return prediction_sets(self.method, self._settings, rows.lists, draws, rows.first_cells, limits[None])

    def truth(self, rows: Rows) -> Array:
        assert rows.listed_at is not None
        return rows.listed_at
