"""The column that `predict` adds for retrieval."""

from typing import Any

from conformal_cli.kinds.outputs import FirstPass
from conformal_cli.kinds.retrieval.task import HitTask
from conformal_cli.kinds.risk.outputs import RiskOutputs


class HitOutputs(RiskOutputs):
    def take_first_pass(self, first_pass: FirstPass[Any]) -> None:
        task = self.fitted.task
        assert isinstance(task, HitTask)
        task.take_first_pass(first_pass, self.fitted.tables)
