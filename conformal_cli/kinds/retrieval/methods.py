"""`hit`: an example's score is minus the merit of its best positive item, and infinite if it has none."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.calibrators import ByRank, CellFit, Scores
from conformal_cli.core.ranks import numbered
from conformal_cli.core.ties import to_float64
from conformal_cli.kinds.method import Param, by_name
from conformal_cli.kinds.retrieval.leaders import Leaders
from conformal_cli.kinds.risk.cuts import Items
from conformal_cli.kinds.risk.methods import RiskMethod, at_least_the_cut
from conformal_cli.schema.calibration import Recipe

AUTO_SCORE = "auto"


@dataclass(frozen=True)
class Merit:
    """How an item is rated, from its example's leaders and code and its own score. Higher means keep."""

    rate: Callable[[Leaders, Array, Array], Array]
    # How many of an example's best items decide what reaches a cut.
    depth: Callable[[float], int]


# The first is what `auto` keeps unless another is clearly better. A raw score is its own merit.
MERITS = {
    "relative": Merit(Leaders.gaps, depth=lambda cut: 1),
    "raw": None,
    "rank": Merit(lambda leaders, codes, scores: -leaders.ranks(codes, scores), depth=lambda cut: math.ceil(-cut)),
}
SCORE = Param("score", AUTO_SCORE, words=("raw", "relative", "rank", AUTO_SCORE))


def merits_among(merit: Merit | None, examples: Array, scores: Array, chosen: Array | slice) -> Array:
    """Of the `chosen` items, where whole examples are at hand."""
    if merit is None:
        return to_float64(scores[chosen])
    leaders = Leaders(examples, scores)
    return merit.rate(leaders, leaders.index().find(examples[chosen]), scores[chosen])


@dataclass(frozen=True)
class HitCuts:
    """The conformal rank of each example's best positive item."""

    merit: Merit | None

    def positives(self, scores: Scores) -> Items:
        """With their merits as scores."""
        examples, positive = scores["example"], scores["marks"][0]
        codes, distinct = numbered(examples)
        merits = merits_among(self.merit, examples, scores["probs"][0], positive)
        return Items(merits, np.ones(len(merits), bool), codes[positive], len(distinct))

    def fit(self, cell: int, scores: Scores, alphas: Sequence[float], delta: float | None) -> CellFit:
        positives = self.positives(scores)
        by_rank = ByRank((None,), from_lists=True).fit(cell, {None: -positives.highest(slice(None))}, alphas, delta)
        return CellFit({key: positives.with_cut(limit, 0.0 - limit.value) for key, limit in by_rank.limits.items()})


@dataclass(frozen=True, kw_only=True)
class HitMethod(RiskMethod):
    """Its calibrator is made from the merit that its parameter names."""


HIT_METHODS = by_name(
    HitMethod(
        "hit",
        "keep a positive item in 1 - alpha of the examples",
        paper=(
            "Li, Park, Lee and Bastani (2024), TRAQ: Trustworthy Retrieval Augmented Question Answering via "
            "Conformal Prediction"
        ),
        params=(SCORE,),
        calibrator=HitCuts,
        keeps=at_least_the_cut,
        claim="At least one kept item is positive in at least {levels} of new examples",
        controlled="coverage",
        unseen_limit=-math.inf,
        needs_example=True,
    )
)


def merit_of(recipe: Recipe) -> Merit | None:
    """None where an item's own score is its merit, whatever else its example holds."""
    return MERITS.get(str(recipe.params[SCORE.name]))
