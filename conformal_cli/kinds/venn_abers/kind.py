"""Venn-Abers, as the table of kinds lists it."""

from conformal_cli.core import Array
from conformal_cli.core.rows import Rows
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import written_sets
from conformal_cli.kinds.sets.measure import SetMeasure
from conformal_cli.kinds.sets.reader import ClassReader
from conformal_cli.kinds.venn_abers.columns import VennAbersColumns
from conformal_cli.kinds.venn_abers.fitted import VennAbersFitted
from conformal_cli.kinds.venn_abers.options import venn_abers_options
from conformal_cli.kinds.venn_abers.outputs import VennAbersOutputs
from conformal_cli.kinds.venn_abers.promise import VennAbersPromise
from conformal_cli.kinds.venn_abers.task import TASK_NAME, VENN_ABERS_METHODS, VennAbersTask


class VennAbersMeasure(SetMeasure):
    fitted: VennAbersFitted

    def calibrated(self, prepared: Rows) -> Array:
        return self.fitted.merged(*self.fitted.pair(prepared))


VENN_ABERS = Kind(
    name=TASK_NAME,
    title="The method for binary probabilities",
    methods=VENN_ABERS_METHODS,
    options=venn_abers_options,
    task=VennAbersTask,
    columns=VennAbersColumns,
    reader=ClassReader.of,
    outputs=VennAbersOutputs,
    promise=VennAbersPromise,
    written=written_sets,
    measure=VennAbersMeasure,
    report_kinds=(),
    fitted=VennAbersFitted,
)
