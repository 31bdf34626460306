"""Forecasts, as the table of kinds lists them."""

from typing import TYPE_CHECKING

from conformal_cli.io.scan import Run
from conformal_cli.kinds.forecasts.backtest import forecast_first_pass
from conformal_cli.kinds.forecasts.finding import (
    check_forecasts,
    find_forecasts,
    locate_actual_values,
    locate_forecasts,
)
from conformal_cli.kinds.forecasts.fitted import ForecastPredictor
from conformal_cli.kinds.forecasts.measure import ForecastMeasure
from conformal_cli.kinds.forecasts.methods import FORECAST_METHODS, TASK_NAME
from conformal_cli.kinds.forecasts.options import forecast_options
from conformal_cli.kinds.forecasts.outputs import ForecastOutputs
from conformal_cli.kinds.forecasts.promise import EACH_SERIES, forecasts_guarantee, forecasts_summary
from conformal_cli.kinds.forecasts.reader import forecast_reader
from conformal_cli.kinds.forecasts.spec import Forecasts
from conformal_cli.kinds.forecasts.task import ForecastTask
from conformal_cli.kinds.intervals.promise import UNBOUNDED
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import written_intervals
from conformal_cli.kinds.plan import Plan
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration

if TYPE_CHECKING:
    from conformal_cli.kinds.sql.form import Sql


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.forecasts.calibrating import calibrate_forecasts

    return calibrate_forecasts(plan, options, run)


def _sql() -> "Sql":
    from conformal_cli.kinds.forecasts.sql import FORECASTS_SQL

    return FORECASTS_SQL


FORECASTS = Kind(
    name=TASK_NAME,
    title="Methods for forecasts, with --series",
    methods=FORECAST_METHODS,
    options=forecast_options,
    task=ForecastTask,
    spec=Forecasts,
    find=find_forecasts,
    locate=locate_forecasts,
    locate_labels=locate_actual_values,
    check_file=check_forecasts,
    reader=forecast_reader,
    outputs=ForecastOutputs,
    sql=_sql,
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
