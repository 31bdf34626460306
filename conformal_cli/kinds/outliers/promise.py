"""What outlier flags promise."""

from conformal_cli.kinds.promise import (
    EACH_GROUP,
    coverage_summary,
    each_example_counts_once,
    promised_levels,
    units_of,
    usual_guarantee,
)
from conformal_cli.schema.calibration import Calibration


def outliers_guarantee(threshold: Calibration, adapting: bool) -> str:
    claim = f"At least {promised_levels(threshold)} of new normal rows are not flagged"
    return usual_guarantee(threshold, adapting, claim, EACH_GROUP, each_example_counts_once(threshold))


def outliers_summary(threshold: Calibration) -> list[str]:
    return coverage_summary(threshold, units_of(threshold, "normal rows"))


def discovery_guarantee(rate: float | None) -> str:
    """What flags made with --fdr promise in place of the threshold's own guarantee."""
    most = "the share given to --fdr" if rate is None else f"{rate * 100:g}%"
    return (
        f"At most {most} of the flags are false, over the whole input, on average over inputs and calibration sets. "
        "This assumes that new normal rows are independent and distributed like calibration rows that the model never "
        "trained on."
    )
