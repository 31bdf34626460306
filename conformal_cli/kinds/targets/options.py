"""What several targets take. Any other option is refused, so that none is silently ignored."""

from dataclasses import fields

from conformal_cli.kinds.accepted import NO_SIZE, Accepted, refusing
from conformal_cli.kinds.intervals.options import interval_options
from conformal_cli.kinds.targets.spec import Targets
from conformal_cli.layout import converted
from conformal_cli.options import CalibrateOptions, ColumnOptions, PredictOptions, flag_name
from conformal_cli.schema.calibration import Recipe, StoredLayout

_WITH_TARGETS = (
    *("--alpha", "--method", "--param", "--seed"),
    *("--by", "--each", "--pool-rare", "--delta", "--half-life"),
    *("--side", "--min", "--max"),
    *("--label", "--pred", "--sigma", "--lower", "--upper", "--features", "--weight"),
    *("--id", "--example", "--model", "--truth", "--missing-label"),
    *("--time", "--time-format", "--since", "--until"),
    "--keep",
)
_EVERY_FLAG = [
    flag_name(spec.name) for options in (CalibrateOptions, ColumnOptions, PredictOptions) for spec in fields(options)
]
NOT_WITH_TARGETS = NO_SIZE | refusing(
    (flag for flag in _EVERY_FLAG if flag not in _WITH_TARGETS),
    "{flag} does not go with several targets. Leave it out, or calibrate each target alone",
)


def targets_options(recipe: Recipe) -> Accepted:
    first = converted(recipe.columns, Targets).per_target[0]
    return {
        **interval_options(recipe.changed(columns=converted(first, StoredLayout))),
        **NOT_WITH_TARGETS,
        "adapt": "several targets cannot adapt or take --tolerance. Calibrate on recent rows",
        "intervals()": "intervals() is for one target. For several, use conformal_cli.predict",
    }
