"""The methods for sets. A class is in the set when its score is at most the limit.

Each formula is written once, over `Candidates`, and serves calibration and prediction alike.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.rows import ClassRows
from conformal_cli.kinds.method import Method, Param, by_name
from conformal_cli.kinds.sets.candidates import Block, Candidates
from conformal_cli.kinds.sets.learning import prevalences
from conformal_cli.schema.calibration import Learned, ParamValue


@dataclass(frozen=True)
class Settings:
    params: Mapping[str, ParamValue]
    learned: Mapping[str, Array]
    # The classes' places from the lowest class to the highest, if they do not stand so.
    order: Array | None = None

    def __getitem__(self, name: str) -> float:
        return float(self.params[name])


@dataclass(frozen=True, kw_only=True)
class SetMethod(Method):
    score: Callable[[Candidates, Settings], Array]
    # Only saves work: a probability below which no class can score within the limit. 0 is always right.
    floor: Callable[[Block, Array, Settings], Array] = lambda block, limit, settings: np.zeros(1)
    # Whether the score needs each class's rank within its row.
    ranked: bool = False
    # For a score that is a difference, the size of its terms, on which the slack for ties is based.
    slack_unit: float = 0.0
    # Whether the score is 1 - p, which is held as -p so that tiny probabilities stay apart.
    complement: bool = False
    # Whether the score is minus a probability, or a multiple of one.
    multiplies: bool = False
    # Whether the order of the classes means something. Only the user can know that, so `auto` never tries it.
    ordered: bool = False


def lac(c: Candidates, _: Settings) -> Array:
    return -c.p


def pas(c: Candidates, settings: Settings) -> Array:
    return -c.p / settings.learned["priors"][c.label]


def margin(c: Candidates, _: Settings) -> Array:
    return c.best_other - c.p


def aps(c: Candidates, _: Settings) -> Array:
    return c.mass_before + c.u * c.p


def raps(c: Candidates, settings: Settings) -> Array:
    return aps(c, settings) + settings["lambda"] * np.maximum(0, c.before + 1 - settings["k_reg"])


def saps(c: Candidates, settings: Settings) -> Array:
    top, u = c.top, c.u
    return np.where(c.before == 0, u * top, top + (c.before - 1 + u) * settings["lambda"])


def topk(c: Candidates, settings: Settings) -> Array:
    return c.before + (c.u if settings["randomized"] else 1.0)


def ordinal(c: Candidates, settings: Settings) -> Array:
    return -c.lowest_on_the_way(settings.order)


def _mass_floor(block: Block, limit: Array, _: Settings) -> Array:
    classes = len(block.probs)
    # A class can enter only if it and those behind it hold this much; at probability p they hold at most classes * p.
    needed = block.total * (1 - 1e-7 * (classes + 10)) - limit
    if classes < 128:
        return needed / classes
    # With many classes that is loose. Capping each at a trial floor bounds what those below the floor hold.
    trial = (np.clip(needed, 0, 1) / 24).astype(block.probs.dtype)
    return np.where(np.minimum(block.probs, trial).sum(axis=0) < 0.99 * needed, trial, needed / classes)


def _saps_floor(block: Block, limit: Array, settings: Settings) -> Array:
    return block.largest((limit - block.top) / settings["lambda"] + 2)


def _learn_priors(tuning: ClassRows) -> Learned:
    priors = prevalences(tuning.probs) if tuning.count else np.ones(len(tuning.probs))
    return {"priors": priors.tolist()}


def for_pooled_classes(method: str) -> str:
    """In a class's own cell, pas gives the sets of lac. In a shared cell, it keeps them small."""
    return "pas" if method == "lac" else method


_RANDOMIZED = Param("randomized", True)
_RAPS_PAPER = (
    "Angelopoulos, Bates, Malik and Jordan (2021), Uncertainty Sets for Image Classifiers using Conformal Prediction"
)

SET_METHODS = by_name(
    SetMethod(
        "lac",
        "1 - p; the smallest sets on average",
        paper="Sadinle, Lei and Wasserman (2019), Least Ambiguous Set-Valued Classifiers with Bounded Error Levels",
        score=lac,
        floor=lambda block, limit, settings: -limit,
        score_range=(0, 1),
        complement=True,
        multiplies=True,
    ),
    SetMethod(
        "aps",
        "mass ranked ahead; grows on hard rows",
        paper="Romano, Sesia and Candès (2020), Classification with Valid and Adaptive Coverage",
        params=(_RANDOMIZED,),
        variants=({"randomized": False},),
        score=aps,
        floor=_mass_floor,
        score_range=(0, 1),
        ranked=True,
    ),
    SetMethod(
        "raps",
        "aps with a cost for long sets",
        paper=_RAPS_PAPER,
        params=(_RANDOMIZED, Param("lambda", 0.01, least=1e-9), Param("k_reg", 1)),
        score=raps,
        floor=_mass_floor,
        ranked=True,
    ),
    SetMethod(
        "saps",
        "top probability, then rank alone",
        paper="Huang and others (2024), Conformal Prediction for Deep Classifier via Label Ranking",
        params=(_RANDOMIZED, Param("lambda", 0.2, least=1e-9)),
        score=saps,
        floor=_saps_floor,
        ranked=True,
    ),
    SetMethod(
        "margin",
        "gap to the best other class",
        paper="Aleksandrova and Chertov (2021), How Nonconformity Functions and Difficulty of Datasets Impact the "
        "Efficiency of Conformal Classifiers",
        score=margin,
        floor=lambda block, limit, settings: block.top - np.maximum(limit, 0),
        score_range=(-1, 1),
        slack_unit=1.0,
    ),
    SetMethod(
        "topk",
        "the same number of classes for every row",
        paper=_RAPS_PAPER,
        params=(Param("randomized", False),),
        score=topk,
        floor=lambda block, limit, settings: block.largest(limit + 1),
        ranked=True,
    ),
    SetMethod(
        "pas",
        "p over the class's prevalence; favours rare classes",
        paper="Ding, Fermanian and Salmon (2025), Conformal Prediction for Long-Tailed Classification",
        score=pas,
        floor=lambda block, limit, settings: -limit * settings.learned["priors"][:, None],
        learn=_learn_priors,
        multiplies=True,
    ),
    SetMethod(
        "ordinal",
        "sets with no gaps, for classes that have an order",
        paper="A variant of Lu, Angelopoulos and Pomerantz (2022), Improving Trustworthiness of AI Disease Severity "
        "Rating in Medical Imaging with Ordinal Conformal Prediction Sets",
        score=ordinal,
        floor=lambda block, limit, settings: -limit,
        score_range=(-1, 0),
        multiplies=True,
        ordered=True,
    ),
)
