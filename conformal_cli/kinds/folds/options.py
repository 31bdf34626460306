"""What CV+ takes."""

from conformal_cli.errors import quoted
from conformal_cli.kinds.accepted import PROBABILITY_COLUMNS, Accepted, refusing, taking, untestable
from conformal_cli.schema.calibration import Recipe

# Refused before the file is searched for its columns.
NOT_WITH_FOLDS = {
    **refusing(
        (*PROBABILITY_COLUMNS, "--positive", "--features", "--sigma", "--lower", "--upper", "--score-column"),
        "cv+ takes --pred and --fold, and has no use for {flag}",
    ),
    "--example": "--example has no guarantee with cv+. Keep one row of each, or calibrate one model on held-out rows",
}


def fold_options(recipe: Recipe) -> Accepted:
    # In a later file, `locate` has a plainer refusal of --fold.
    accepted = taking("--side", "--min", "--max", "--hardest", "--pred", "--fold")
    accepted |= refusing(
        ("--delta", "--weight", "--half-life", "--pool-rare", "--each", "--keep-scores"),
        "{flag} has no guarantee with cv+. Leave it out, or calibrate one model on held-out rows",
    )
    accepted |= refusing(
        ("--quantiles", "--above"),
        "--quantiles and --above have no guarantee with cv+. Calibrate with several --alpha instead",
    )
    for name in {*recipe.columns.by} & {recipe.columns.pred, recipe.columns.fold}:
        accepted["--by"] = (
            f"--by {quoted(name)} cannot group new rows, which have a prediction from every fold. Leave it out"
        )
    return accepted | {
        **untestable("the errors of cv+ are not independent, so its coverage follows no known distribution"),
        "adapt": "cv+ has no one limit that could adapt or take --tolerance. Calibrate again on recent rows",
        "drift": (
            "drift cannot watch cv+, whose calibration errors come from several models and are not independent. "
            "Use report --fail-under"
        ),
        "intervals()": (
            "a cv+ threshold needs a prediction from each fold's model. Use conformal_cli.predict, which also takes a "
            "mapping of arrays"
        ),
    }
