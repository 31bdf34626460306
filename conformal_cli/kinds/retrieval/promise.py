"""What retrieval promises, and the refusal of lists that are too short for it."""

from conformal_cli.io.scan import Run
from conformal_cli.kinds.out_of_reach import WHOLE_LIST, Reach, assumption_on_lists, counts_as_miss
from conformal_cli.kinds.promise import Calibrating
from conformal_cli.kinds.risk.promise import RiskPromise
from conformal_cli.kinds.risk.task import RiskTask
from conformal_cli.schema.calibration import Calibration


class HitPromise(RiskPromise):
    averaged_over = "group or example"

    def __init__(self, task: RiskTask) -> None:
        super().__init__(task)
        self.unseen_effect = WHOLE_LIST
        self.starved_effect = f"Those examples get {WHOLE_LIST}"

    def further_claim(self, threshold: Calibration, adapting: bool) -> str:
        claim = counts_as_miss("An example that lists no positive", threshold, "examples")
        return " ".join(filter(None, [claim, assumption_on_lists(threshold)]))

    def review(self, calibrating: Calibrating, run: Run) -> None:
        problem = "no positive item is listed in {count} examples ({share})"
        Reach(problem, "Retrieve more items for each", from_lists=True).review(calibrating, run)
        self.check_enough_rows(calibrating, run)
