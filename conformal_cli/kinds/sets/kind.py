"""Sets, as the table of kinds lists them."""

from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import written_sets
from conformal_cli.kinds.method import TIES, TUNING
from conformal_cli.kinds.sets.accuracy import RAW_PROBABILITIES
from conformal_cli.kinds.sets.columns import SetColumns
from conformal_cli.kinds.sets.measure import SetMeasure
from conformal_cli.kinds.sets.methods import SET_METHODS
from conformal_cli.kinds.sets.options import set_options
from conformal_cli.kinds.sets.outputs import SetOutputs
from conformal_cli.kinds.sets.promise import SetPromise
from conformal_cli.kinds.sets.reader import ClassReader
from conformal_cli.kinds.sets.task import CLUSTERS, TEMPERATURE, SetTask

SETS = Kind(
    name="classification",
    title="Methods for sets",
    methods=SET_METHODS,
    options=set_options,
    task=SetTask,
    columns=SetColumns,
    reader=ClassReader.of,
    outputs=SetOutputs,
    promise=SetPromise,
    written=written_sets,
    measure=SetMeasure,
    report_kinds=("sets", RAW_PROBABILITIES),
    params=(TEMPERATURE, TUNING, CLUSTERS, TIES),
    offers_auto=True,
)
