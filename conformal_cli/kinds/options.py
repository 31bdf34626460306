"""What a kind takes: one mapping from each option or use, as it is typed, to None or to why it is refused.

A kind lists what it takes of those that not every kind does, and what it refuses for a reason of its own.
"""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import TypeAlias

from conformal_cli.errors import UsageError
from conformal_cli.layout import NUMBER_ROLES, WEIGHT
from conformal_cli.options import PROBABILITY_FLAGS, CalibrateOptions, ColumnOptions, PredictOptions, flag_name
from conformal_cli.schema.calibration import Recipe

Accepted: TypeAlias = Mapping[str, str | None]

RANDOM_TIES = "--param ties=random"
REPORT_EACH = "report --each"
PROBABILITY_COLUMNS = tuple(map(flag_name, PROBABILITY_FLAGS))
# The flags that name the model's output.
OUTPUT_COLUMNS = (
    *PROBABILITY_COLUMNS,
    *("--quantile-columns", "--fold"),
    *(flag_name(role.name) for role in NUMBER_ROLES),
)
OWN_CANDIDATES = (
    "sets() has a column for each class, but this threshold is for each row's or example's own candidates. "
    "Use conformal_cli.predict, which also takes a mapping of arrays"
)
_CALIBRATE_NEEDS = {
    "--per-class": "a set method",
    "--clustered": "class probabilities",
    "--max-auto-error": "class probabilities",
    "--order": "the method ordinal",
    "--pool-rare": "a set or interval method",
    "--each": "a set or interval method",
    "--features": "the method learned",
    "--quantile-columns": "the method cqr",
    "--side": "an interval method",
    "--min": "an interval method",
    "--max": "an interval method",
    "--whole": "an interval method for one target and one model",
    "--cumulative": "forecasts, named with --series",
    "--weight": "a set or interval method",
    "--half-life": "a set or interval method",
    "--keep-scores": "a method with p-values",
    "--delta": "a method that can promise it",
}
_PREDICT_NEEDS = {
    "--non-empty": "--non-empty is for prediction sets",
    "--route": "--route or --review is for prediction sets",
    "--hardest": "--hardest is for prediction sets and intervals",
    "--fdr": "--fdr needs a threshold made with --method outlier",
    "--p-values": "--p-values is for prediction sets (for intervals see --quantiles)",
    "--probabilities": "--probabilities is for a classifier's sets",
    "--quantiles": "--quantiles and --above are for regression",
    "--above": "--quantiles and --above are for regression",
}


def enforce(accepted: Accepted, wanted: Iterable[str]) -> None:
    for name in wanted:
        if why_not := accepted.get(name):
            raise UsageError(why_not)


def given_flags(options: CalibrateOptions | ColumnOptions | PredictOptions) -> list[str]:
    return [flag_name(spec.name) for spec in fields(options) if getattr(options, spec.name) != spec.default]


def general_refusals(method: str, subject: str) -> dict[str, str | None]:
    """Of all that a kind must list in order to take it. `subject` is what is being calibrated."""
    return {
        **{flag: _no_use(method, flag) for flag in OUTPUT_COLUMNS},
        **{flag: f"{flag} needs {need}, so it has no meaning for {subject}" for flag, need in _CALIBRATE_NEEDS.items()},
        **{flag: f"{need}, and this threshold's method is {method}" for flag, need in _PREDICT_NEEDS.items()},
        "adapt": f"only set and interval methods can adapt or take --tolerance, and this one is {method}",
        "sets()": f"a {method} threshold gives no sets. Use intervals() or conformal_cli.predict",
        "intervals()": f"a {method} threshold gives no intervals. Use sets() or conformal_cli.predict",
    }


def _no_use(method: str, flag: str) -> str:
    return f"this {method} threshold has no use for {flag}. Leave it out, or calibrate with it"


# Parts of the kinds' mappings


NO_SIZE = {
    "--max-size": (
        "--max-size is for sets, kept items and one target's intervals; these results have no size. Leave it out"
    )
}
NO_TABLE_FOR_EACH = {
    REPORT_EACH: "--each is for sets and intervals. Use --by",
    "--gaps": "--gaps is for sets and intervals, whose rows are each covered or not. Use --by",
}


def untestable(reason: str) -> dict[str, str]:
    """For a promise that no rows could test."""
    return {"--check": f"--check has no test to make: {reason}. Use --fail-under for a plain limit"}


def taking(*names: str) -> dict[str, str | None]:
    return dict.fromkeys(names)


def refusing(flags: Iterable[str], why: str) -> dict[str, str | None]:
    """`why` has the flag's place in it, as {flag}."""
    return {flag: why.format(flag=flag) for flag in flags}


def output_columns(recipe: Recipe) -> dict[str, str | None]:
    """The flags that name, in a later file, the output that the threshold was made with."""
    columns = recipe.columns
    flags = [flag_name(role.name) for role in columns.roles if role != WEIGHT]
    if columns.probs:
        flags += [flag for flag in PROBABILITY_COLUMNS if flag != "--partial" or columns.partial]
    return taking(*flags)


def weighting(recipe: Recipe) -> dict[str, str | None]:
    """A later file has weights only if calibration had."""
    return {"--half-life": None, "--weight": None if recipe.columns.weight else _no_use(recipe.method, "--weight")}


def adapting(recipe: Recipe) -> dict[str, str | None]:
    """Refused after an option whose limits cannot each follow their own cell's misses."""
    in_the_way = {
        "--pool-rare": recipe.pool_rare,
        "--each": recipe.each,
        "--class-alpha": bool(recipe.class_alphas),
        "--quantile-columns": bool(recipe.columns.quantiles),
        "--example": recipe.columns.example is not None,
        "ties=random": recipe.breaks_ties,
    }
    for option, given in in_the_way.items():
        if given:
            return {
                "adapt": f"a threshold made with {option} cannot adapt or take --tolerance. Calibrate on recent rows"
            }
    return taking("adapt")
