"""What intervals promise."""

from typing import Any

from conformal_cli.kinds.intervals.additive import widening
from conformal_cli.kinds.intervals.methods import INTERVAL_METHODS
from conformal_cli.kinds.promise import (
    EACH_GROUP,
    each_example_counts_once,
    promised_share,
    usual_guarantee,
)
from conformal_cli.schema.calibration import Calibration, Recipe

UNBOUNDED = "unbounded intervals"
SUBJECTS = {
    None: "The interval holds the true value",
    "upper": "The true value is at most the upper bound",
    "lower": "The true value is at least the lower bound",
}


def intervals_guarantee(threshold: Calibration, adapting: bool) -> str:
    claim = f"{SUBJECTS[threshold.side]} for {promised_share(threshold, adapting)} of new rows"
    return usual_guarantee(threshold, adapting, claim, EACH_GROUP, each_example_counts_once(threshold))


def intervals_widening(recipe: Recipe) -> list[dict[str, Any]]:
    return widening(recipe.learned, recipe.categories) if INTERVAL_METHODS[recipe.method].has_features else []
