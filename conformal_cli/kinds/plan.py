"""What `calibrate` and `compare` hand to a kind, and what `compare` and `auto` ask of it."""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct

from conformal_cli.columns.finder import Finder
from conformal_cli.core import Array
from conformal_cli.kinds.fitted import Predictor
from conformal_cli.kinds.sample import Candidate, Sample
from conformal_cli.schema.calibration import Recipe


class Plan(Struct, frozen=True):
    """The recipe before anything is learned, and how many bins each binned column is to have."""

    recipe: Recipe
    bins: dict[str, int]
    finder: Finder


class Comparable(Protocol):
    """How a kind's methods are tried against each other, on rows of its own type that are in memory."""

    # What `costs` are called in a sentence, and among the `figures`.
    cost_name: str
    cost_figure: str

    @property
    def not_tried(self) -> str | None:
        """A method that had to be left out for want of a library."""

    def candidates(self, recipe: Recipe, sample: Sample) -> list[Candidate]:
        """The methods that these rows allow, the default first."""

    def tuning_share(self, recipe: Recipe) -> float:
        """0 if there is nothing to learn."""

    def learn(self, recipe: Recipe, tuning: Any) -> Recipe: ...

    def fit(self, recipe: Recipe, rows: Any, alphas: Sequence[float], tuning: Any) -> Predictor: ...

    def costs(self, recipe: Recipe, region: Any, rows: Any, alpha: float) -> Array:
        """For each row; lower is better."""

    def figures(self, recipe: Recipe, region: Any, rows: Any, alpha: float) -> dict[str, Array]:
        """Values whose means `compare` shows. The first, `coverage`, has one for each row."""
