"""The arithmetic of one kind of prediction, under one recipe. NumPy only."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.bets import to_float32
from conformal_cli.core.calibrators import EXAMPLES, TIE_DRAWS, WEIGHTS, ByRank, Calibrator, Scores
from conformal_cli.core.conformal import LevelLimits
from conformal_cli.core.draws import Purpose, uniform
from conformal_cli.core.rows import Rows
from conformal_cli.kinds.method import AUTO_METHOD, TUNING, Method
from conformal_cli.kinds.sample import Candidate, Sample
from conformal_cli.kinds.scored import Scored
from conformal_cli.options import CalibrateOptions
from conformal_cli.roles import SCORE
from conformal_cli.schema.calibration import Entry, Recipe

Made = TypeVar("Made")
Chosen = TypeVar("Chosen", bound=Method)
_MOST_TUNING_ROWS = 50_000
_MOST_TUNING_VALUES = 4_000_000


class Task(ABC, Generic[Made, Chosen]):
    """`Made` is the kind's region. A new kind must give `scores` and `region`; the rest has plain defaults."""

    method_type: ClassVar[type[Method]] = Method
    sides: tuple[Side | None, ...] = (None,)
    unseen_limit = math.inf
    tracks_logarithm = False
    # Whether every calibration score is stored, even without --keep-scores.
    stores_scores = False
    # Whether --keep-scores stores them. Intervals keep their residuals instead.
    has_p_values = True
    # Whether its columns are those of `Layout.targets`.
    has_targets = False
    # Whether a row's region depends on other rows of the input, which `take_first_pass` must then see.
    needs_first_pass = False
    # In a long table, whether an item that is listed twice would change the result.
    counts_items = False
    # For a score that is a difference, the size of its terms, on which the slack for ties is based.
    slack_unit = 0.0
    # Whether scores are negative numbers whose ratios matter, so that --each should add effects to their logarithm.
    multiplies = False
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
    def region(self, rows: Rows, limits: LevelLimits) -> Made:
        """Every answer whose score would be within its limit."""

    def prepared(self, rows: Rows) -> Rows:
        """With whatever `region` needs at every level."""
        return rows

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

    def nested(self, regions: list[Made]) -> list[Made]:
        return regions

    def quantile_tasks(self) -> list[tuple["Task[Any, Any]", list[float]]]:
        """A corrected quantile is a bound on one side. These are the tasks for them, with their alphas."""
        return []

    def as_marks(self, region: Made) -> Array:
        """Booleans of shape (classes, rows)."""
        raise NotImplementedError

    @property
    def rows_are_items(self) -> bool:
        """Whether the rows of an example are judged together, rather than each on its own."""
        return False

    # Calibrating

    @property
    def adapts(self) -> bool:
        from conformal_cli.kinds.table import takes

        return takes(self.recipe, "adapt")

    def calibration_rows(self, rows: Rows) -> Rows:
        return rows.with_labels()

    def calibration_scores(self, rows: Rows, keep_scores: bool = False) -> Scores:
        scores = self.scores(rows, Purpose.CALIBRATION)
        if WEIGHTS in rows.numbers:
            scores[WEIGHTS] = rows.numbers[WEIGHTS]
        if rows.example is not None and not self.rows_are_items:
            scores[EXAMPLES] = rows.example
        if rows.tie_keys is not None:
            scores[TIE_DRAWS] = uniform(self.recipe.seed, Purpose.CALIBRATION_TIES, rows.tie_keys)
        return scores

    def notes(self, rows: Rows, options: CalibrateOptions) -> dict[str, Array]:
        """What else calibration keeps of each row: its class, and what `drift` and `file_fields` need."""
        notes = {}
        if SCORE.name not in rows.numbers:
            notes["output"] = to_float32(self.output(rows))
        if rows.label is not None and (classes := self.recipe.classes):
            notes["label"] = rows.label.astype(np.int16 if len(classes) < 2**15 else np.int32)
        return notes

    def calibrator(self, keep_sorted: bool, tuning: Rows | None) -> Calibrator:
        return ByRank(self.sides, self.recipe.half_life, keep_sorted, self.slack_unit)

    def file_fields(self, scored: Scored, tuning: Rows | None, options: CalibrateOptions, name: str) -> dict[str, Any]:
        """Keys of the threshold file that only this kind writes."""
        return {}

    # Learning from the tuning rows

    @property
    def method_learns(self) -> bool:
        return self.method.learn is not None

    def needs_tuning(self, options: CalibrateOptions) -> bool:
        return self.chooses or self.method_learns or bool(self.recipe.bins) or self.recipe.pool_rare

    @property
    def tuning_share(self) -> float:
        return float(self.recipe.params.get(TUNING.name, TUNING.default))

    @property
    def most_tuning_rows(self) -> int:
        return min(_MOST_TUNING_ROWS, _MOST_TUNING_VALUES // len(self.recipe.classes or [""]))

    def tuned(self, tuning: Rows, options: CalibrateOptions) -> Recipe:
        if self.method.learn is None or not self.method_learns:
            return self.recipe
        return self.recipe.with_learned(self.method.learn(tuning))

    # Choosing a method, for kinds that offer `auto`

    # What `costs` are called in a sentence, and in the figures of `trial`.
    cost_name = ""
    cost_figure = ""

    def candidates(self, sample: Sample, with_distribution: bool) -> list[Candidate]:
        """The methods that these rows allow, the default first."""
        raise NotImplementedError

    # Whether what the method learns would flatter it on the rows that it was learned from.
    overfits = False

    def not_tried(self) -> str | None:
        """A method that `candidates` had to leave out for want of a library."""
        return None

    def check_comparable(self, rows: Rows, alpha: float, name: str) -> None:
        """Refuse rows on which no method could keep the promise."""
        return

    def costs(self, region: Made, rows: Rows, alpha: float) -> Array:
        """For each row; lower is better."""
        raise NotImplementedError

    def trial(self, region: Made, rows: Rows, alpha: float) -> dict[str, Array]:
        """Values whose means `compare` shows. The first, `coverage`, has one for each row."""
        raise NotImplementedError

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
