"""Forecasts, as the table of kinds lists them."""

from conformal_cli.kinds.forecasts.calibrating import (
    EACH_SERIES,
    calibrate_forecasts,
    forecasts_guarantee,
    forecasts_summary,
)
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
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import written_intervals
from conformal_cli.kinds.promise import Description
from conformal_cli.schema.calibration import Calibration


def _describe(threshold: Calibration) -> Description:
    return Description(UNBOUNDED, units=None, averaged_over=EACH_SERIES, notes=forecasts_summary(threshold))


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
    calibrate=calibrate_forecasts,
    guarantee=forecasts_guarantee,
    describe=_describe,
    written=written_intervals,
    measure=ForecastMeasure,
    params=(),
    load=ForecastPredictor,
    first_pass=forecast_first_pass,
)
