"""The sets are those of `lac`. The same rows also give each group its steps of calibrated probability."""

from dataclasses import replace

from conformal_cli.core import Array
from conformal_cli.core.rows import ClassRows
from conformal_cli.core.ties import to_float64
from conformal_cli.kinds.method import by_name
from conformal_cli.kinds.sets.methods import SET_METHODS
from conformal_cli.kinds.sets.probability_figures import positive_place
from conformal_cli.schema.calibration import Recipe

TASK_NAME = "binary_probabilities"
VENN_ABERS_METHODS = by_name(
    replace(
        SET_METHODS["lac"],
        name="venn-abers",
        summary="the sets of lac, and calibrated probabilities for predict --probabilities",
        paper="Vovk and Petej (2014), Venn-Abers Predictors",
    )
)


def positive_probability(recipe: Recipe, rows: ClassRows) -> Array:
    return to_float64(rows.probs[positive_place(recipe)])
