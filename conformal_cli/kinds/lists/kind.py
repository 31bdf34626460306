"""Sets from lists of candidates, as the table of kinds lists them."""

from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.level_columns import written_sets
from conformal_cli.kinds.lists.columns import ListColumns
from conformal_cli.kinds.lists.finding import NAME
from conformal_cli.kinds.lists.measure import ListMeasure
from conformal_cli.kinds.lists.options import list_options
from conformal_cli.kinds.lists.outputs import ListOutputs
from conformal_cli.kinds.lists.promise import ListPromise
from conformal_cli.kinds.lists.reader import ListReader
from conformal_cli.kinds.lists.task import LIST_METHODS, ListTask
from conformal_cli.kinds.method import TIES, TUNING

LISTS = Kind(
    name=NAME,
    title="Methods for lists of candidates, with --partial",
    methods=LIST_METHODS,
    options=list_options,
    task=ListTask,
    columns=ListColumns,
    reader=ListReader.of,
    outputs=ListOutputs,
    promise=ListPromise,
    written=written_sets,
    measure=ListMeasure,
    report_kinds=("sets",),
    params=(TUNING, TIES),
    offers_auto=True,
)
