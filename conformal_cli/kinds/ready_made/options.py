"""What ready-made scores take while they have no method."""

from conformal_cli.kinds.accepted import Accepted, adapting, taking, weighting
from conformal_cli.schema.calibration import Recipe


def undecided_options(recipe: Recipe) -> Accepted:
    accepted = taking("--delta", "--per-class", "--keep-scores") | weighting(recipe) | adapting(recipe)
    accepted["--example"] = (
        "--example needs to know the --method of ready-made scores. If they are a retriever's, pass --method hit, "
        "and the relevant items with --label COL or --truth FILE"
    )
    return accepted
