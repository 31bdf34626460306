"""What risk control takes."""

from conformal_cli.kinds.accepted import NO_TABLE_FOR_EACH, RANDOM_TIES, Accepted, output_columns, taking
from conformal_cli.kinds.risk.methods import RISK_METHODS
from conformal_cli.schema.calibration import Recipe


def risk_options(recipe: Recipe) -> Accepted:
    accepted = taking("--delta", "sets()") | output_columns(recipe) | NO_TABLE_FOR_EACH
    if not RISK_METHODS[recipe.method].has_ties:
        accepted[RANDOM_TIES] = f"{recipe.method} has no guarantee with ties=random. Leave it out"
    return accepted
