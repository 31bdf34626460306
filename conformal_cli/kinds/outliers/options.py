"""What outliers take."""

from conformal_cli.kinds.accepted import Accepted, output_columns, taking
from conformal_cli.schema.calibration import Recipe


def outlier_options(recipe: Recipe) -> Accepted:
    return {
        **taking("--keep-scores", "--fdr", "--p-values"),
        **output_columns(recipe),
        "--delta": "--delta has no guarantee for outlier p-values, which hold on average over calibration sets",
    }
