"""What Venn-Abers promises, beside the coverage of its sets."""

from conformal_cli.kinds.sets.probability_figures import positive_place
from conformal_cli.kinds.sets.promise import SetPromise
from conformal_cli.schema.calibration import Calibration


class VennAbersPromise(SetPromise):
    unseen_effect = "every class, and probabilities from 0 to 1"

    def further_claim(self, threshold: Calibration, adapting: bool) -> str:
        positive = f"class {(threshold.classes or [])[positive_place(threshold)]}"
        where = " within each group" if threshold.columns.by else ""
        claim = (
            f"Of calibrated_low and calibrated_high, the one that the label picks (high for {positive}) is a "
            f"calibrated probability of {positive}{where}, on average over calibration sets. The pair is no "
            "confidence interval, and the merged probability has no promise of its own."
        )
        return " ".join(filter(None, [super().further_claim(threshold, adapting), claim]))

    def summary(self, threshold: Calibration) -> list[str]:
        return [*super().summary(threshold), "predict --probabilities adds the calibrated probabilities."]

    @property
    def _could_pool(self) -> bool:
        return False
