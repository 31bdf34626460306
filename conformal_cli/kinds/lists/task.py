"""Sets from lists: a listed truth is scored as in a table of every class, and any other scores infinity."""

from typing import ClassVar

from conformal_cli.core import Array
from conformal_cli.core.calibrators import ByRank, Calibrator, Scores, reaching_rank
from conformal_cli.core.conformal import LevelLimits
from conformal_cli.core.draws import Purpose
from conformal_cli.core.membership import Sets
from conformal_cli.core.ranks import exact
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError
from conformal_cli.kinds.lists.regions import prediction_sets, true_scores
from conformal_cli.kinds.sets.methods import SET_METHODS, SetMethod
from conformal_cli.kinds.sets.task import SetTask

# A method that learns a number for each class, or follows their order, needs to know them all.
LIST_METHODS = {name: method for name, method in SET_METHODS.items() if method.learn is None and not method.ordered}


class ListTask(SetTask):
    methods: ClassVar[dict[str, SetMethod]] = LIST_METHODS
    often_misses = True

    def scores(self, rows: Rows, stage: Purpose) -> Scores:
        return {None: true_scores(self.method, self._settings, rows.lists, self._draws(rows, stage), self.truth(rows))}

    def region(self, rows: Rows, limits: LevelLimits) -> Sets:
        draws = self._draws(rows, Purpose.PREDICTION)
        return prediction_sets(self.method, self._settings, rows.lists, draws, rows.first_cells, limits[None])

    def calibrator(self, keep_sorted: bool, tuning: Rows | None) -> Calibrator:
        return ByRank(self.sides, slack_unit=self.slack_unit, from_lists=True)

    def truth(self, rows: Rows) -> Array:
        assert rows.listed_at is not None
        return rows.listed_at

    def check_comparable(self, rows: Rows, alpha: float, name: str) -> None:
        unlisted = float((self.truth(rows) < 0).mean())
        calibrating = rows.count // 2
        if unlisted and reaching_rank(calibrating, unlisted * calibrating, exact(alpha), None, True) > calibrating:
            raise DataError(
                f"{name}: the truth is not listed in {unlisted:.1%} of the rows, so no method is sure to reach "
                f"{(1 - alpha) * 100:g}%. Export longer lists, or raise --alpha well above {unlisted:.3f}"
            )

    def trial(self, region: Sets, rows: Rows, alpha: float) -> dict[str, Array]:
        return super().trial(region, rows, alpha) | {"unlisted_rate": self.truth(rows) < 0}
