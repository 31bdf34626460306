"""The methods that control a risk. Each ends in a cut on the items' scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.calibrators import Calibrator
from conformal_cli.core.limits import Limits
from conformal_cli.core.ties import lowest_twin, reaches, with_tie_slack
from conformal_cli.kinds.method import Method, by_name
from conformal_cli.kinds.risk.cuts import ClaimCuts, PrecisionCuts, RecallCuts


@dataclass(frozen=True, kw_only=True)
class RiskMethod(Method):
    calibrator: Callable[..., Calibrator]
    # Which items are kept, given their scores, the cuts, and each row's cell.
    keeps: Callable[[Array, Limits, Array], Array]
    # The promise, with {levels} and {unit} to fill in; and how it reads where each row is one item.
    claim: str
    claim_for_rows: str | None = None
    # The report's figure that the promise is about.
    controlled: str
    # The cut that keeps the promise with no calibration rows.
    unseen_limit: float = math.inf
    needs_example: bool = False
    # Whether a draw for each example may break its ties.
    has_ties: bool = False


def at_least_the_cut(scores: Array, cuts: Limits, cells: Array) -> Array:
    return scores >= -with_tie_slack(-cuts.loosest)[cells]


def _above_the_cut(scores: Array, cuts: Limits, cells: Array) -> Array:
    """A claim that ties with the cut may be the false one that set it."""
    return scores > with_tie_slack(cuts.at(cells, np.arange(scores.shape[-1])))


def _from_the_very_cut(scores: Array, cuts: Limits, cells: Array) -> Array:
    """Only this cut was certified: a lower one keeps more, and may keep worse."""
    return reaches(scores, cuts.loosest[cells], cuts.derived(_lowest_twins)[cells])


def _lowest_twins(cuts: Array) -> Array:
    return np.array([lowest_twin(cut) for cut in cuts.tolist()])


RISK_METHODS = by_name(
    RiskMethod(
        "recall",
        "keep at least 1 - alpha of the positives",
        paper="Angelopoulos and others (2022), Conformal Risk Control",
        calibrator=RecallCuts,
        keeps=at_least_the_cut,
        claim="Mean recall is at least {levels} over new {unit}s that have a positive",
        claim_for_rows="At least {levels} of new positive rows are kept",
        controlled="recall",
        unseen_limit=-math.inf,
    ),
    RiskMethod(
        "precision",
        "at least 1 - alpha of what is kept is positive",
        paper="Angelopoulos and others (2021), Learn then Test",
        calibrator=PrecisionCuts,
        keeps=_from_the_very_cut,
        claim="Mean precision is at least {levels} over new {unit}s that keep anything",
        claim_for_rows="At least {levels} of the new rows that are kept are positive",
        controlled="precision",
        default_delta=0.05,
    ),
    RiskMethod(
        "claims",
        "every kept claim is true in 1 - alpha of the answers",
        paper="Mohri and Hashimoto (2024), Language Models with Conformal Factuality Guarantees",
        calibrator=ClaimCuts,
        keeps=_above_the_cut,
        claim="Every kept claim is true in at least {levels} of new answers",
        controlled="coverage",
        needs_example=True,
        has_ties=True,
    ),
)
