"""What TREC's own columns tell without flags."""

from dataclasses import replace

from conformal_cli.io.source import Source
from conformal_cli.names import TREC_QRELS, TREC_RUN
from conformal_cli.options import ColumnOptions

_KEY = ("query", "doc")


def _is_run(source: Source) -> bool:
    """Also what `split` and `predict` make of one."""
    return tuple(source.schema.names[: len(TREC_RUN)]) == TREC_RUN


def with_trec_defaults(source: Source, flags: ColumnOptions) -> ColumnOptions:
    return replace(flags, example=flags.example or "query") if _is_run(source) else flags


def document_key(source: Source) -> tuple[str, ...]:
    return _KEY if _is_run(source) else ()


def is_qrels(truth: Source) -> bool:
    return tuple(truth.schema.names) == TREC_QRELS


def with_qrels_defaults(source: Source, truth: Source, flags: ColumnOptions) -> ColumnOptions:
    """Qrels judge a query's documents, and one that they leave out is not relevant."""
    if not is_qrels(truth):
        return flags
    if not flags.id and set(_KEY) <= set(source.schema.names):
        flags = replace(flags, id=_KEY)
    return flags if flags.missing_label is not None else replace(flags, missing_label="0")
