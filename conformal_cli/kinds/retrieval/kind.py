"""Retrieval, as the table of kinds lists it."""

from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.retrieval.columns import NAME, HitColumns
from conformal_cli.kinds.retrieval.measure import REPORT_KIND, HitMeasure
from conformal_cli.kinds.retrieval.methods import HIT_METHODS
from conformal_cli.kinds.retrieval.options import hit_options
from conformal_cli.kinds.retrieval.outputs import HitOutputs
from conformal_cli.kinds.retrieval.promise import HitPromise
from conformal_cli.kinds.retrieval.task import HitTask
from conformal_cli.kinds.risk.measure import written_items
from conformal_cli.kinds.risk.reader import ItemReader

RETRIEVAL = Kind(
    name=NAME,
    title="A method for retrieval (a long table, with --example)",
    methods=HIT_METHODS,
    options=hit_options,
    task=HitTask,
    columns=HitColumns,
    reader=ItemReader.of,
    outputs=HitOutputs,
    promise=HitPromise,
    written=written_items,
    measure=HitMeasure,
    report_kinds=(REPORT_KIND,),
)
