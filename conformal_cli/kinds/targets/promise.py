"""What intervals for several targets promise."""

from typing import Any

from conformal_cli.errors import abridged
from conformal_cli.kinds.intervals.promise import intervals_widening
from conformal_cli.kinds.promise import (
    EACH_GROUP,
    each_example_counts_once,
    promised_share,
    usual_guarantee,
)
from conformal_cli.kinds.table import spec_of
from conformal_cli.kinds.targets.spec import target_names
from conformal_cli.kinds.targets.stored import target_recipes
from conformal_cli.schema.calibration import Calibration

_PLACES = {None: "in their intervals", "upper": "at most their upper bounds", "lower": "at least their lower bounds"}


def targets_guarantee(threshold: Calibration, adapting: bool) -> str:
    subject = f"The true values of {abridged(target_names(spec_of(threshold)))}"
    claim = f"{subject} are all {_PLACES[threshold.side]} at once for {promised_share(threshold, adapting)} of new rows"
    return usual_guarantee(threshold, adapting, claim, EACH_GROUP, each_example_counts_once(threshold))


def targets_widening(threshold: Calibration) -> list[dict[str, Any]]:
    return [
        effect | {"feature": f"{effect['feature']} (for {name})"}
        for name, recipe in zip(target_names(spec_of(threshold)), target_recipes(threshold), strict=True)
        for effect in intervals_widening(recipe)
    ]
