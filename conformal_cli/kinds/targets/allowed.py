"""The options that go with several targets. One that is not listed is refused, so that none is silently ignored."""

from collections.abc import Collection
from dataclasses import fields

from conformal_cli.options import CalibrateOptions, ColumnOptions, PredictOptions, flag_name, require

CALIBRATE = (
    *("alpha", "method", "param", "seed"),
    *("by", "each", "pool_rare", "delta", "half_life"),
    *("side", "min", "max"),
)
COLUMNS = (
    *("label", "pred", "sigma", "lower", "upper", "features", "weight"),
    *("id", "example", "model", "truth", "missing_label"),
    *("time", "time_format", "since", "until"),
)
PREDICT = ("keep",)


def refuse_others(options: CalibrateOptions | ColumnOptions | PredictOptions, allowed: Collection[str]) -> None:
    for spec in fields(options):
        require(
            spec.name in allowed or getattr(options, spec.name) == spec.default,
            f"{flag_name(spec.name)} does not go with several targets. Leave it out, or calibrate each target alone",
        )
