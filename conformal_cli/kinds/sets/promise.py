"""What sets promise."""

from collections.abc import Mapping

from conformal_cli.errors import counted, listed
from conformal_cli.kinds.level_columns import percent
from conformal_cli.kinds.promise import (
    counts_as_miss,
    each_example_counts_once,
    promised_share,
    units_of,
    usual_guarantee,
)
from conformal_cli.schema.calibration import Calibration

EACH_CLASS = "class or row"


def sets_guarantee(threshold: Calibration, adapting: bool) -> str:
    return guarantee_of_sets(threshold, adapting, automatic_error(threshold, adapting))


def guarantee_of_sets(threshold: Calibration, adapting: bool, *further: str | None) -> str:
    claim = f"The set holds the true class for {promised_share(threshold, adapting)} of new rows"
    sentences = [each_example_counts_once(threshold), _unscored_labels(threshold), *further]
    return usual_guarantee(threshold, adapting, claim, EACH_CLASS, *sentences)


def _unscored_labels(threshold: Calibration) -> str | None:
    if not threshold.columns.unscored_labels:
        return None
    if threshold.per_class or threshold.clusters:
        return "Nothing is promised for a label with no probability column."
    return counts_as_miss("A label with no probability column", threshold, units_of(threshold))


def automatic_error(threshold: Calibration, adapting: bool) -> str | None:
    if (route := threshold.auto_lane) is None:
        return None
    chance = "With probability" if threshold.delta is None or adapting else "Separately, with probability"
    promise = f"at most {route.max_error * 100:g}% of the rows routed auto have a wrong decision"
    claim = f"{chance} {percent(route.delta)}%, {promise}"
    if route.class_cuts:
        claim += ", overall and within each true class"
    if threshold.columns.by:
        claim += ", over all groups together and not within each"
    elif (threshold.per_class or threshold.clusters) and not route.class_cuts:
        claim += ", over all classes together and not within each"
    return claim + (", as long as the data does not drift." if adapting else ".")


def never_covered(unknown_labels: Mapping[str, int]) -> str:
    rows = counted(sum(unknown_labels.values()), "row")
    return f"the label {listed(unknown_labels)} has no probability column, so {rows} can never be covered"
