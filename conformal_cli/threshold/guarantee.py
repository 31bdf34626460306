"""The sentence that says what a threshold promises, to whom, and under which assumption."""

import math

from conformal_cli.errors import counted, listed
from conformal_cli.kinds.outliers.promise import discovery_guarantee
from conformal_cli.kinds.promise import population
from conformal_cli.kinds.table import kind_of
from conformal_cli.options import PredictOptions
from conformal_cli.schema.calibration import Calibration


def guarantee(threshold: Calibration, online: bool = False) -> str:
    adapting = threshold.adapted or online
    promise = kind_of(threshold).guarantee(threshold, adapting)
    return " ".join(filter(None, [promise, None if adapting else _left_out(threshold), _clipping(threshold)]))


def promise_of_run(threshold: Calibration, options: PredictOptions) -> str:
    """What holds for the rows that `predict` wrote with these options."""
    if options.hardest:
        return "Only the hardest were written, and nothing is promised for rows chosen that way."
    if options.fdr:
        return discovery_guarantee(options.fdr)
    return guarantee(threshold, online=True) if options.online else threshold.guarantee


def covered_population(threshold: Calibration) -> str:
    return population(threshold, kind_of(threshold).averaged_over)


def unseen_groups_warning(threshold: Calibration, rows: int) -> str:
    """It speaks of the threshold, since written predictions may have been made in another way."""
    effect = kind_of(threshold).unseen_effect(threshold)
    if threshold.auto_lane is not None:
        effect += " and the route review"
    return (
        f"{counted(rows, 'row')} had a group of {listed(threshold.columns.by)} that calibration never saw. The "
        f"threshold gives such rows {effect}. Spell the groups as calibration did, or calibrate again with rows "
        "from them"
    )


def _left_out(threshold: Calibration) -> str | None:
    made = threshold.provenance
    if made.usable_share is None:
        return None
    # Rounded down, so that it is never 100%.
    share = f"{math.floor(made.usable_share * 1000) / 10:g}%"
    kinds = ["labelled"] * bool(made.unlabelled_rows) + ["valid"] * bool(made.rejected_rows)
    return f"It also assumes that the {' and '.join(kinds)} rows, {share} of the input, are a random sample of it."


def _clipping(threshold: Calibration) -> str | None:
    ends = (("below", threshold.min), ("above", threshold.max))
    beyond = " or ".join(f"{side} {end:.15g}" for side, end in ends if end is not None)
    musts = ["be a whole number"] * threshold.whole + [f"never be {beyond}"] * bool(beyond)
    return f"The true value must {', and '.join(musts)}." if musts else None
