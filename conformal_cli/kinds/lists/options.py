"""What lists of candidates take."""

from conformal_cli.kinds.accepted import OWN_CANDIDATES, Accepted, refusing
from conformal_cli.kinds.sets.options import set_options
from conformal_cli.schema.calibration import Recipe

NO_CLASSES = "needs the same classes in every row, and these rows list their own"


def list_options(recipe: Recipe) -> Accepted:
    by_class = ("--per-class", "--clustered", "--keep-scores", "--p-values")
    weighted = "--weight and --half-life can call for every class, which a partial list cannot give. Leave them out"
    return {
        **set_options(recipe),
        **refusing(by_class, f"{{flag}} {NO_CLASSES}. Leave it out"),
        **refusing(("--weight", "--half-life"), weighted),
        "--each": "--each has no guarantee where the truth may not be listed. Use --by",
        "sets()": OWN_CANDIDATES,
    }
