"""Forecasts, as the table of kinds lists them."""

from conformal_cli.io.scan import Run
from conformal_cli.kinds.forecasts.calibrating import EACH_SERIES, forecasts_guarantee, forecasts_summary
from conformal_cli.kinds.forecasts.columns import (
    check_forecasts,
    find_forecasts,
    forecast_options,
    locate_actual_values,
    locate_forecasts,
)
from conformal_cli.kinds.forecasts.predicting import ForecastOutputs, ForecastPredictor, forecast_first_pass
from conformal_cli.kinds.forecasts.reader import Forecasts, forecast_reader
from conformal_cli.kinds.forecasts.report import ForecastMeasure
from conformal_cli.kinds.forecasts.scoring import FORECAST_METHODS, TASK_NAME, ForecastScoring
from conformal_cli.kinds.intervals.scoring import UNBOUNDED
from conformal_cli.kinds.kind import Kind, Plan
from conformal_cli.kinds.level_columns import written_intervals
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.forecasts.calibrating import calibrate_forecasts

    return calibrate_forecasts(plan, options, run)


FORECASTS = Kind(
    name=TASK_NAME,
    title="Methods for forecasts, with --series",
    methods=FORECAST_METHODS,
    options=forecast_options,
    scoring=ForecastScoring,
    spec=Forecasts,
    find=find_forecasts,
    locate=locate_forecasts,
    locate_labels=locate_actual_values,
    check_file=check_forecasts,
    reader=forecast_reader,
    outputs=ForecastOutputs,
    calibrate=_calibrate,
    guarantee=forecasts_guarantee,
    unseen_effect=lambda threshold: UNBOUNDED,
    averaged_over=EACH_SERIES,
    summary=forecasts_summary,
    written=written_intervals,
    measure=ForecastMeasure,
    params=(),
    load=ForecastPredictor,
    first_pass=forecast_first_pass,
)
