"""Scores as they are given."""

import math

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import ClassRows
from conformal_cli.kinds.fitted import PlainForm
from conformal_cli.kinds.method import Method
from conformal_cli.schema.calibration import Recipe


class UndecidedTask:
    sides: tuple[Side | None, ...] = (None,)
    unseen_limit = math.inf
    slack_unit = 0.0
    form = PlainForm()
    tracks_logarithm = False

    def __init__(self, recipe: Recipe, method: Method) -> None:
        self.recipe, self.method = recipe, method

    def scores(self, rows: ClassRows, stage: Purpose) -> Scores:
        return {None: rows.output}

    def regions(self, rows: ClassRows, levels: Levels) -> list[None]:
        raise NotImplementedError("a file of the model's output must first decide between sets and intervals")

    def watched(self, scores: Scores) -> Array:
        return scores[None]
