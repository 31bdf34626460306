"""The sets are those of `lac`. The same rows also give each group its steps of calibrated probability."""

from dataclasses import replace
from typing import Any

from conformal_cli.core import Array
from conformal_cli.core.ranks import rows_of_cells
from conformal_cli.core.rows import Rows
from conformal_cli.core.ties import to_float64
from conformal_cli.errors import DataError, listed
from conformal_cli.kinds.cells import Cells
from conformal_cli.kinds.method import by_name
from conformal_cli.kinds.scored import Scored
from conformal_cli.kinds.sets.methods import SET_METHODS
from conformal_cli.kinds.sets.probability_figures import positive_place
from conformal_cli.kinds.sets.task import SetTask
from conformal_cli.kinds.venn_abers.isotonic import fit_steps
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import ProbabilitySteps

TASK_NAME = "binary_probabilities"
VENN_ABERS_METHODS = by_name(
    replace(
        SET_METHODS["lac"],
        name="venn-abers",
        summary="the sets of lac, and calibrated probabilities for predict --probabilities",
        paper="Vovk and Petej (2014), Venn-Abers Predictors",
    )
)
_PROBABILITY = "probability"


class VennAbersTask(SetTask):
    def positive_probability(self, rows: Rows) -> Array:
        assert rows.probs is not None
        return to_float64(rows.probs[positive_place(self.recipe)])

    def notes(self, rows: Rows, options: CalibrateOptions) -> dict[str, Array]:
        return super().notes(rows, options) | {_PROBABILITY: self.positive_probability(rows)}

    def file_fields(self, scored: Scored, tuning: Rows | None, options: CalibrateOptions, name: str) -> dict[str, Any]:
        if scored.unknown_labels:
            raise DataError(
                f"{name}: venn-abers is for two classes, and the label {listed(scored.unknown_labels)} is neither of "
                f"{listed(self.recipe.classes or ())}. Correct it, or check --label"
            )
        cells = Cells.among(self.recipe, scored.groups)
        groups = cells.of_truth(cells.first_cells(scored.groups), None, scored.count) // cells.width
        positive = scored.notes["label"] == positive_place(self.recipe)
        stored = []
        for group, rows in enumerate(rows_of_cells(groups, len(cells.groups))):
            scores = scored.notes[_PROBABILITY][rows]
            cuts, low, high = (values.tolist() for values in fit_steps(scores, positive[rows]))
            naming = cells.naming(group * cells.width)["group"]
            stored.append(ProbabilitySteps(group=naming, n=len(scores), cuts=cuts, low=low, high=high))
        return super().file_fields(scored, tuning, options, name) | {"probability_steps": stored}
