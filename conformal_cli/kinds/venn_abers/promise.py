"""What Venn-Abers promises, beside the coverage of its sets."""

from conformal_cli.kinds.promise import (
    coverage_summary,
)
from conformal_cli.kinds.sets.probability_figures import positive_place
from conformal_cli.kinds.sets.promise import automatic_error, guarantee_of_sets
from conformal_cli.schema.calibration import Calibration


def venn_abers_guarantee(threshold: Calibration, adapting: bool) -> str:
    positive = f"class {(threshold.classes or [])[positive_place(threshold)]}"
    where = " within each group" if threshold.columns.by else ""
    claim = (
        f"Of calibrated_low and calibrated_high, the one that the label picks (high for {positive}) is a "
        f"calibrated probability of {positive}{where}, on average over calibration sets. The pair is no "
        "confidence interval, and the merged probability has no promise of its own."
    )
    return guarantee_of_sets(threshold, adapting, automatic_error(threshold, adapting), claim)


def venn_abers_summary(threshold: Calibration) -> list[str]:
    return [*coverage_summary(threshold), "predict --probabilities adds the calibrated probabilities."]
