"""What outliers take."""

from conformal_cli.kinds.accepted import NO_SIZE, NO_TABLE_FOR_EACH, Accepted, output_columns, taking
from conformal_cli.schema.calibration import Recipe

NOT_WITH_OUTLIERS = NO_SIZE | NO_TABLE_FOR_EACH


def outlier_options(recipe: Recipe) -> Accepted:
    return {
        **taking("--keep-scores", "--fdr", "--p-values"),
        **output_columns(recipe),
        **NOT_WITH_OUTLIERS,
        "--delta": "--delta has no guarantee for outlier p-values, which hold on average over calibration sets",
    }
