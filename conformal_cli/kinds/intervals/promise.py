"""What intervals promise."""

from typing import Any

import numpy as np

from conformal_cli.kinds.intervals.additive import widening
from conformal_cli.kinds.promise import Calibrating, Promise

_MANY = 0.05
_SUBJECTS = {
    None: "The interval holds the true value",
    "upper": "The true value is at most the upper bound",
    "lower": "The true value is at least the lower bound",
}


class IntervalPromise(Promise):
    unseen_effect = "unbounded intervals"
    starved_effect = "Their intervals are unbounded"

    def claim(self, levels: str, bound: str) -> str:
        return f"{_SUBJECTS[self.recipe.side]} for {bound} {levels} of new rows"

    def widening(self) -> list[dict[str, Any]]:
        return widening(self.recipe.learned, self.recipe.categories) if self.task.method.has_features else []

    def hints(self, calibrating: Calibrating) -> list[str]:
        fitted, scored = calibrating.fitted, calibrating.scored
        if self.recipe.min is not None or self.recipe.side == "upper" or scored.probe is None or self.task.ready_made:
            return []
        lower = fitted.predict(fitted.cells.placed(scored.probe))[-1].lower
        below_zero = np.mean((lower < 0) & np.isfinite(lower))
        if scored.has_negative_labels or below_zero < _MANY:
            return []
        return [
            f"No label is negative, but about {below_zero:.0%} of the lower ends are. If none can be, pass --min 0."
        ]
