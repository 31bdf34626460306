"""What sets from lists promise."""

from conformal_cli.kinds.promise import (
    assumption_on_lists,
    counts_as_miss,
    units_of,
)
from conformal_cli.kinds.sets.promise import automatic_error, guarantee_of_sets
from conformal_cli.schema.calibration import Calibration


def lists_guarantee(threshold: Calibration, adapting: bool) -> str:
    unlisted = "A truth that is not listed"
    if adapting:
        claims = [f"{unlisted} counts as a miss, so this holds only while the lists themselves hold it that often."]
    else:
        claims = [counts_as_miss(unlisted, threshold, units_of(threshold)), assumption_on_lists(threshold) or ""]
    return guarantee_of_sets(threshold, adapting, *claims, automatic_error(threshold, adapting))
