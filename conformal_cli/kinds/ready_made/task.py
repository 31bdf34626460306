"""Scores as they are given."""

from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import Rows
from conformal_cli.kinds.method import Method
from conformal_cli.kinds.task import Task
from conformal_cli.roles import SCORE


class UndecidedTask(Task[None, Method]):
    def scores(self, rows: Rows, stage: Purpose) -> Scores:
        return {None: rows.numbers[SCORE.name]}

    def regions(self, rows: Rows, levels: Levels) -> list[None]:
        raise NotImplementedError("a file of the model's output must first decide between sets and intervals")
