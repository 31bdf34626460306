"""What sets take."""

from conformal_cli.kinds.accepted import (
    OWN_CANDIDATES,
    RANDOM_TIES,
    Accepted,
    adapting,
    output_columns,
    refusing,
    taking,
    weighting,
)
from conformal_cli.kinds.sets.methods import SET_METHODS
from conformal_cli.layout import ClassScores, converted
from conformal_cli.schema.calibration import Recipe


def set_options(recipe: Recipe) -> Accepted:
    accepted = taking("--delta", "--per-class", "--keep-scores")
    accepted |= taking("--non-empty", "--route", "--hardest", "--p-values")
    accepted |= output_columns(recipe) | weighting(recipe) | adapting(recipe)
    accepted["--probabilities"] = _why_not_calibrated(recipe)
    accepted["sets()"] = OWN_CANDIDATES if converted(recipe.columns, ClassScores).has_lists else None
    if recipe.columns.score_column is None:
        accepted |= taking("--clustered", "--max-auto-error", "--pool-rare", "--each")
    else:
        accepted["--param temperature"] = "a temperature needs probabilities or logits"
        accepted[RANDOM_TIES] = "ties=random needs the model's own output"
    if recipe.columns.partial:
        accepted["--param temperature"] = (
            "a temperature would make each row sum to 1, so it cannot be combined with --partial"
        )
    if recipe.method in SET_METHODS and SET_METHODS[recipe.method].ordered:
        gaps = f"a threshold for each class would leave gaps in the sets of {recipe.method}. Choose one"
        accepted |= taking("--order") | refusing(("--per-class", "--clustered"), gaps)
    return accepted


def _why_not_calibrated(recipe: Recipe) -> str | None:
    if recipe.columns.partial:
        return "--probabilities needs a probability for every class, which --partial rows lack"
    if "temperature" in recipe.params:
        return None
    binary = " or, for two classes, --method venn-abers" if len(recipe.classes or ()) == 2 else ""
    return (
        "--probabilities needs a threshold that has learned to calibrate them. Calibrate on the model's "
        f"probabilities with --param temperature=fit{binary}"
    )
