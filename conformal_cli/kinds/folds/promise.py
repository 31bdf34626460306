"""What CV+ promises: less than its level, which it nevertheless tends to reach."""

import math

from conformal_cli.kinds.intervals.promise import SUBJECTS
from conformal_cli.kinds.promise import (
    EACH_GROUP,
    population,
    promised_levels,
)
from conformal_cli.schema.calibration import Calibration, Entry


def proven_coverage(threshold: Calibration, entry: Entry) -> float:
    """For one cell at one level. docs/folds.md derives it."""
    folds = len(threshold.columns.folds)
    loss = 2 * (1 - entry.alpha) * (folds - 1) / (entry.n + folds)
    # The paper's bound for many small folds needs them equal, and each model trained on all the other rows.
    is_whole = not threshold.columns.by and entry.n == threshold.provenance.rows
    if is_whole and len({len(stored.values) for stored in threshold.scores}) == 1:
        loss = min(loss, (1 - folds / entry.n) / (folds + 1))
    return max(1 - 2 * entry.alpha - loss, 0.0)


def folds_guarantee(threshold: Calibration, adapting: bool) -> str:
    proven = " and ".join(_least_proven(threshold, alpha) for alpha in threshold.alphas)
    assumption = (
        "This assumes that new rows are exchangeable with the calibration rows, that the folds were drawn at "
        f"random, and that {threshold.columns.pred}_<fold> comes from the model that predicted that fold and never "
        "trained on it."
    )
    if threshold.provenance.repeated_ids:
        assumption += " Some calibration rows share an id; if such rows are related, the promise is approximate."
    claim = f"{SUBJECTS[threshold.side]} for at least {proven} of new rows, {population(threshold, EACH_GROUP)}"
    return (
        f"{claim}, on average over calibration sets. "
        f"It aims at {promised_levels(threshold)}, and usually comes close, but that is not promised. {assumption}"
    )


def folds_summary(threshold: Calibration) -> list[str]:
    folds, pred = threshold.columns.folds, threshold.columns.pred
    return [
        f"There are {len(folds):,} folds, so new rows need the columns {pred}_{folds[0]} to {pred}_{folds[-1]}. "
        "A threshold is how far an end lies from their predictions where these agree."
    ]


def _least_proven(threshold: Calibration, alpha: float) -> str:
    """An unbounded interval always covers, so its cell does not count."""
    bounded = [entry for entry in threshold.thresholds if entry.alpha == alpha and math.isfinite(entry.threshold)]
    least = min((proven_coverage(threshold, entry) for entry in bounded), default=1.0)
    # Rounded down, but not for an error in the last bit.
    return f"{math.floor(least * 1000 + 1e-9) / 10:g}%"
