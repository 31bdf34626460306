"""What intervals take."""

from conformal_cli.errors import missing_extra
from conformal_cli.kinds.accepted import RANDOM_TIES, Accepted, adapting, output_columns, taking, weighting
from conformal_cli.kinds.intervals.methods import INTERVAL_METHODS
from conformal_cli.options import flag_name
from conformal_cli.roles import PRED, REGRESSION_ROLES
from conformal_cli.schema.calibration import Calibration, Recipe


def interval_options(recipe: Recipe) -> Accepted:
    # There is none while `auto` is still to choose.
    method = INTERVAL_METHODS.get(recipe.method)
    accepted = taking("--delta", "--pool-rare", "--each") | weighting(recipe) | adapting(recipe) | any_interval(recipe)
    if recipe.columns.quantiles:
        # A grid keeps all that its quantiles need in any case.
        accepted |= taking("--keep-scores")
        del accepted["--weight"]
    elif method is None or method.centred:
        accepted |= taking("--keep-scores")
    if not recipe.columns.quantiles and (method is None or method.has_features):
        accepted["--features"] = missing_extra("learned", "--features") if recipe.columns.features else None
    if method is not None and method.has_features and not recipe.columns.features:
        accepted["--method"] = missing_extra("learned", "--method learned")
    if method is not None and recipe.columns.score_column is not None:
        accepted[RANDOM_TIES] = "ties=random needs the model's own output"
        apart = method.sides_apart(recipe.params)
        if (apart or recipe.side) and not (apart and method.centred):
            accepted["--method"] = (
                "bounding a side on its own needs signed errors (label - prediction) and --method signed"
            )
    return accepted


def any_interval(recipe: Recipe) -> dict[str, str | None]:
    """What an interval for one target and one model takes, however its limit is found."""
    accepted = taking("--side", "--min", "--max", "--whole", "--hardest", "--quantiles", "--above", "intervals()")
    # The same flags as at calibration: those that `auto` chose among, and a prediction beside quantiles.
    was_chosen = isinstance(recipe, Calibration) and recipe.provenance.choice
    accepted |= taking(*(flag_name(role.name) for role in (REGRESSION_ROLES if was_chosen else (PRED,))))
    if recipe.columns.quantiles:
        accepted["--quantile-columns"] = None
        accepted["--above"] = "--above needs a point prediction and --keep-scores, not a grid of quantiles"
    return accepted | output_columns(recipe)
