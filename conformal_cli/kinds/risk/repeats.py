"""An item that a long table lists twice would count twice in its example's recall, precision or ranks."""

from collections.abc import Sequence

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.trec import document_key
from conformal_cli.errors import DataError, counted, listed


def item_key(finder: Finder, example: str | None, counts_items: bool) -> tuple[str, ...]:
    """The columns that must tell the items apart. Empty where they have no ids, or where a repeat changes nothing."""
    if example is None:
        return ()
    if key := document_key(finder.source):
        return key
    if not counts_items:
        return ()
    ids = [name for name in finder.key() if name != example]
    return (example, *ids) if ids else ()


def repeats_remedy(finder: Finder) -> str:
    remedy = "Keep one row for each item"
    needs_key = finder.flags.truth is not None or document_key(finder.source)
    return remedy if needs_key else f"{remedy} or, if these columns do not tell items apart, pass --id none"


def refuse_repeated_items(name: str, key: Sequence[str], repeats: int, remedy: str) -> None:
    if repeats:
        raise DataError(
            f"{name}: {counted(repeats, 'row')} repeat the {listed(key)} of another, as when two exports or runs are "
            f"joined, and would count twice. {remedy}"
        )
