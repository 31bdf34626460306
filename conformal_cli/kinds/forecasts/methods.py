"""The methods for forecasts: those of intervals, with each series' scale in the place of sigma."""

from dataclasses import replace
from typing import Any

from conformal_cli.kinds.intervals.methods import INTERVAL_METHODS, IntervalMethod, signed
from conformal_cli.kinds.method import by_name

TASK_NAME = "forecast"
_PAPER = "Stankevičiūtė, Alaa and van der Schaar (2021), Conformal Time-Series Forecasting"


def _for_forecasts(name: str, summary: str, **changes: Any) -> IntervalMethod:
    return replace(INTERVAL_METHODS[name], summary=summary, **changes)


FORECAST_METHODS = by_name(
    _for_forecasts("absolute", "prediction +- a multiple of the series' recent error", paper=_PAPER, formula=signed),
    _for_forecasts("signed", "the same, with each side on its own"),
    _for_forecasts("cqr", "corrects the model's own quantiles, --lower and --upper"),
)
