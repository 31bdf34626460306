"""The arithmetic of one kind of prediction, under one recipe. NumPy only."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import Rows
from conformal_cli.kinds.method import AUTO_METHOD, Method
from conformal_cli.schema.calibration import Entry, Recipe

Made = TypeVar("Made")
Chosen = TypeVar("Chosen", bound=Method)


class Task(ABC, Generic[Made, Chosen]):
    """`Made` is the kind's region. A new kind must give `scores` and `region`; the rest has plain defaults."""

    method_type: ClassVar[type[Method]] = Method
    sides: tuple[Side | None, ...] = (None,)
    unseen_limit = math.inf
    tracks_logarithm = False
    # Whether its columns are those of `Layout.targets`.
    has_targets = False
    # In a long table, whether an item that is listed twice would change the result.
    counts_items = False
    # For a score that is a difference, the size of its terms, on which the slack for ties is based.
    slack_unit = 0.0
    # Whether so many truths can be out of reach that an alpha above a half is no slip.
    often_misses = False
    default_delta: float | None = None
    output_name = "the top probability"

    def __init__(self, recipe: Recipe, method: Chosen) -> None:
        """While the method is still to be chosen, `method` is the kind's default."""
        self.recipe, self.method = recipe, method
        self.chooses = recipe.method == AUTO_METHOD
        self.ready_made = recipe.columns.score_column is not None
        self.learned = {name: np.array(values) for name, values in recipe.all_learned.items()}

    @abstractmethod
    def scores(self, rows: Rows, stage: Purpose) -> Scores:
        """How wrong the model was about each row's truth."""

    @abstractmethod
    def regions(self, rows: Rows, levels: Levels) -> Sequence[Made]:
        """Every answer whose score would be within its limit."""

    # Where each level has a score of its own

    by_level = False

    def at_level(self, rows: Rows, alpha: float) -> Rows:
        return rows

    def score_name(self, alpha: float, side: Side | None) -> str | None:
        """Its key among the scores."""
        return side

    def level_scores(self, rows: Rows, alphas: Sequence[float]) -> Scores:
        """By `score_name`, for these levels and those of the `quantile_tasks`."""
        scores: Scores = {}
        for task, own_alphas in [(self, alphas), *self.quantile_tasks()]:
            for alpha in own_alphas if self.by_level else own_alphas[:1]:
                by_side = task.scores(task.at_level(rows, alpha), Purpose.CALIBRATION)
                scores |= {task.score_name(alpha, side): by_side[side] for side in task.sides}
        return scores

    def quantile_tasks(self) -> Sequence[tuple["Task[Any, Any]", list[float]]]:
        """A corrected quantile is a bound on one side. These are the tasks for them, with their alphas."""
        return []

    def as_marks(self, region: Made) -> Array:
        """Booleans of shape (classes, rows)."""
        raise NotImplementedError

    @property
    def rows_are_items(self) -> bool:
        """Whether the rows of an example are judged together, rather than each on its own."""
        return False

    # Learning from the tuning rows

    @property
    def method_learns(self) -> bool:
        return self.method.learn is not None

    # Limits in the file, and scores over time

    def limit(self, entry: Entry) -> float:
        """The entry's threshold in the form that scores are held in."""
        return entry.threshold

    def shown(self, limit: float) -> dict[str, Any]:
        """An entry's fields for this limit: the inverse of `limit`."""
        return {"threshold": limit}

    def with_slack(self, values: Array) -> Array:
        """Limits as `region` compares scores with them."""
        return values

    def as_compared(self, scores: Array) -> Array:
        """Lowering a score by the slack for ties is the same as raising its limit."""
        return scores

    def output(self, rows: Rows) -> Array:
        return rows.output

    def watched(self, scores: Scores) -> Array | None:
        """The scores as `drift` compares them, if each row has one."""
        return scores[self.sides[-1]]
