"""What sets from lists promise, and the refusal of lists that are too short for it."""

from typing import Any

import numpy as np

from conformal_cli.io.scan import Run
from conformal_cli.kinds.out_of_reach import WHOLE_LIST, Reach, assumption_on_lists, counts_as_miss
from conformal_cli.kinds.promise import Calibrating
from conformal_cli.kinds.sets.promise import SetPromise
from conformal_cli.kinds.task import Task
from conformal_cli.schema.calibration import Calibration


class ListPromise(SetPromise):
    unseen_effect = WHOLE_LIST

    def __init__(self, task: Task[Any, Any]) -> None:
        super().__init__(task)
        self.starved_effect = f"Those rows get {WHOLE_LIST}"

    def further_claim(self, threshold: Calibration, adapting: bool) -> str | None:
        unlisted = "A truth that is not listed"
        if adapting:
            claims = [f"{unlisted} counts as a miss, so this holds only while the lists themselves hold it that often."]
        else:
            claims = [counts_as_miss(unlisted, threshold, self.units), assumption_on_lists(threshold) or ""]
        return " ".join(filter(None, [*claims, super().further_claim(threshold, adapting)]))

    def review(self, calibrating: Calibrating, run: Run) -> int:
        longer = "Export longer lists"
        if np.isposinf(calibrating.scored.scores[None]).all():
            longer = "Check that --label spells the classes as the lists do, or export longer lists"
        problem = f"the truth is not listed in {{count}} {self.units} ({{share}})"
        Reach(problem, longer, from_lists=True).review(calibrating, run)
        return super().review(calibrating, run)
