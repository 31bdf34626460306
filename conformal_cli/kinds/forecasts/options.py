"""What forecasts take."""

from conformal_cli.kinds.accepted import Accepted, refusing, untestable
from conformal_cli.kinds.intervals.options import any_interval
from conformal_cli.schema.calibration import Recipe


def forecast_options(recipe: Recipe) -> Accepted:
    return any_interval(recipe) | {
        **refusing(
            ("--above",) if recipe.columns.quantiles else ("--quantiles", "--above"),
            "for forecasts, --quantiles needs a threshold made with --quantile-columns, and there is no --above",
        ),
        **untestable("forecasts are not independent, so their coverage follows no known distribution"),
        "--online": None,
        "--delay": "a backtest takes each label at its own time, so --delay has no meaning for it",
        "adapt": "this threshold follows its history when it is calibrated again. Run calibrate",
        "drift": "drift cannot watch forecasts, whose rows are not independent. Use report --fail-under",
    }
