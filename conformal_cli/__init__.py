"""Prediction sets and intervals with a coverage guarantee, from any model's scores."""

from importlib import import_module

from conformal_cli.errors import (
    CheckError,
    ConformalError,
    ConformalWarning,
    DataError,
    FailedCheck,
    StorageError,
    UsageError,
)
from conformal_cli.version import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from conformal_cli.commands.adapt import adapt
    from conformal_cli.commands.calibrate import calibrate
    from conformal_cli.commands.compare import compare
    from conformal_cli.commands.drift import drift
    from conformal_cli.commands.inspect import inspect
    from conformal_cli.commands.predict import predict, predict_batches
    from conformal_cli.commands.report import report
    from conformal_cli.commands.run import run
    from conformal_cli.commands.split import split
    from conformal_cli.commands.sql import sql
    from conformal_cli.job.night import Status
    from conformal_cli.monitor.verdict import Drift
    from conformal_cli.reporting.run import Report
    from conformal_cli.threshold import Threshold

__all__ = [
    "CheckError",
    "ConformalError",
    "ConformalWarning",
    "DataError",
    "Drift",
    "FailedCheck",
    "Report",
    "Status",
    "StorageError",
    "Threshold",
    "UsageError",
    "__version__",
    "adapt",
    "calibrate",
    "compare",
    "drift",
    "inspect",
    "predict",
    "predict_batches",
    "report",
    "run",
    "split",
    "sql",
]

# NumPy and Arrow load on first use, so that importing the package stays cheap. A command is in the file of its name.
_HOMES = {
    "Drift": "monitor.verdict",
    "Report": "reporting.run",
    "Status": "job.night",
    "Threshold": "threshold",
    "predict_batches": "commands.predict",
}


def __getattr__(name: str) -> object:
    if name == "spark":
        return import_module(f"{__name__}.spark")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES.get(name, f"commands.{name}")
    return getattr(import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    # Without spark: help() reads every name listed, and pyspark may not be installed.
    return list(__all__)
