"""What forecast intervals promise, which is less than exchangeable rows would allow."""

from conformal_cli.errors import counted
from conformal_cli.kinds.forecasts.periods import period_in_words
from conformal_cli.kinds.forecasts.reader import time_column
from conformal_cli.kinds.forecasts.spec import Forecasts
from conformal_cli.kinds.intervals.promise import SUBJECTS
from conformal_cli.kinds.promise import (
    population,
    promised_levels,
)
from conformal_cli.layout import converted
from conformal_cli.schema.calibration import Calibration

EACH_SERIES = "series or night"


def forecasts_guarantee(threshold: Calibration, adapting: bool) -> str:
    claim = f"{SUBJECTS[threshold.side]} for about {promised_levels(threshold)} of forecasts at each step"
    return (
        f"{claim}, {population(threshold, EACH_SERIES)}. "
        "This assumes that errors, divided by their series' recent scale, go on as they did in the history, and "
        "that the model had not seen the values that it forecast. Forecasts are not exchangeable, so this is no "
        "finite-sample guarantee: a shock makes many series miss at once, and a whole path is covered less often "
        "than one step."
    )


def forecasts_summary(threshold: Calibration) -> list[str]:
    history, layout = threshold.series_history, converted(threshold.columns, Forecasts)
    assert history is not None
    steps = counted(max(entry.step or 0 for entry in threshold.thresholds), "step")
    period = period_in_words(history.period, calendar=layout.clock != "numbers")
    last = time_column(layout, "").show(history.times[-1])
    return [f"{len(history.series.names):,} series, {steps} of {period}, with labels up to {last}."]
