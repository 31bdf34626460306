"""What Venn-Abers takes."""

from conformal_cli.kinds.accepted import Accepted, refusing
from conformal_cli.kinds.sets.options import set_options
from conformal_cli.schema.calibration import Recipe

# Refused before the file is searched for its columns.
NOT_WITH_VENN_ABERS = {
    **refusing(
        ("--partial", "--candidates", "--features", "--pred", "--sigma", "--lower", "--upper", "--score-column"),
        "venn-abers takes a binary model's --probs, and has no use for {flag}. For a margin, add --logits",
    ),
    "--example": "--example has no guarantee with venn-abers. Keep one row of each",
}


def venn_abers_options(recipe: Recipe) -> Accepted:
    why = (
        "{flag} has no guarantee for the probabilities of venn-abers. Leave it out or, for sets alone, use --method lac"
    )
    return {
        **set_options(recipe),
        **refusing(("--weight", "--half-life", "--clustered", "--pool-rare", "--each"), why),
        "--probabilities": None,
        "adapt": "the probabilities of venn-abers cannot adapt or take --tolerance. Calibrate again on recent rows",
    }
