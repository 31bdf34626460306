"""What the checks need to know of every row, counted in the tally of whichever pass reads the labels."""

from collections import Counter
from collections.abc import Callable
from functools import singledispatch

import numpy as np

from conformal_cli import checks
from conformal_cli.checks import Agreement
from conformal_cli.core import Array
from conformal_cli.core.rows import NOT_READ, ClassRows, ItemRows, NumberRows, Rows
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk
from conformal_cli.layout import PRED

# In a tally, the first three come before the name of a label column, and the last before a sentence.
_ROWS, _HAS_ERRORS, _EXPECTED = "compared rows of ", "chunks with errors in ", "expected errors in "
_SPELLING = "spelling: "
_FIRST_LOOK = 256
# A tally holds whole numbers.
_PARTS = 1_000_000


@singledispatch
def agreement_of(rows: Rows) -> Agreement | None:
    """For labelled rows. None where the model gives no answer of its own, or that answer is not at hand."""
    return None


@agreement_of.register
def _of_classes(rows: ClassRows) -> Agreement | None:
    return None if rows.probs is NOT_READ else checks.class_agreement(rows.probs, rows.label)


@agreement_of.register
def _of_items(rows: ItemRows) -> Agreement | None:
    return None if rows.probs is NOT_READ else checks.item_agreement(rows.probs, rows.marks)


@agreement_of.register
def _of_numbers(rows: NumberRows) -> Agreement | None:
    return checks.number_agreement(rows.numbers[PRED.name], rows.label) if PRED.name in rows.numbers else None


def note_agreement(chunk: Chunk, label: str, rows: Rows) -> None:
    def among(places: Array) -> Agreement | None:
        return agreement_of(rows if len(places) == rows.count else rows.take(places))

    count_agreement(chunk, label, rows, among)


def count_agreement(chunk: Chunk, label: str, rows: Rows, among: Callable[[Array], Agreement | None]) -> None:
    """`among` judges the rows at some places. One error settles it, and the first rows nearly always have one."""
    agreement = among(np.flatnonzero(rows.labelled[:_FIRST_LOOK]))
    if agreement is not None and not agreement.errors and rows.count > _FIRST_LOOK:
        agreement = among(np.flatnonzero(rows.labelled))
    if agreement is None:
        return
    # Not added to, since a chunk with bad rows comes through here again.
    chunk.tally[_ROWS + label] = agreement.rows
    chunk.tally[_HAS_ERRORS + label] = agreement.errors > 0
    if agreement.expected is not None:
        chunk.tally[_EXPECTED + label] = round(agreement.expected * _PARTS)


def compared_labels(tally: Counter[str]) -> list[str]:
    return [key.removeprefix(_ROWS) for key in tally if key.startswith(_ROWS)]


def without_errors(tally: Counter[str], label: str) -> Agreement | None:
    """How this label agreed with the model, if it did so in every row of the pass."""
    if not tally[_ROWS + label] or tally[_HAS_ERRORS + label]:
        return None
    expected = tally[_EXPECTED + label] / _PARTS if _EXPECTED + label in tally else None
    return Agreement(tally[_ROWS + label], 0, expected)


def note_spelling(where: Chunk | Run, problem: str) -> None:
    where.tally[_SPELLING + problem] = 1


def spelling_problems(tally: Counter[str]) -> list[str]:
    return sorted(key.removeprefix(_SPELLING) for key in tally if key.startswith(_SPELLING))
