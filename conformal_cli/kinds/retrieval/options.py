"""What retrieval takes."""

from conformal_cli.kinds.accepted import NO_TABLE_FOR_EACH, OWN_CANDIDATES, Accepted, output_columns, taking
from conformal_cli.kinds.retrieval.methods import merit_of
from conformal_cli.schema.calibration import Recipe


def hit_options(recipe: Recipe) -> Accepted:
    return (
        taking("--delta")
        | output_columns(recipe)
        | NO_TABLE_FOR_EACH
        | {"sets()": OWN_CANDIDATES if merit_of(recipe) else None}
    )
