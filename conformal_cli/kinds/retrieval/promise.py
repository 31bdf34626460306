"""What retrieval promises."""

from conformal_cli.kinds.promise import (
    assumption_on_lists,
    counts_as_miss,
    usual_guarantee,
)
from conformal_cli.kinds.retrieval.methods import HIT_METHODS
from conformal_cli.kinds.risk.promise import risk_claim
from conformal_cli.schema.calibration import Calibration

EACH_EXAMPLE = "group or example"


def retrieval_guarantee(threshold: Calibration, adapting: bool) -> str:
    claim = risk_claim(threshold, HIT_METHODS[threshold.method])
    unlisted = counts_as_miss("An example that lists no positive", threshold, "examples")
    return usual_guarantee(threshold, adapting, claim, EACH_EXAMPLE, unlisted, assumption_on_lists(threshold))
