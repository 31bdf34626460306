"""A column as numbers, with a fault for every cell that is not one."""

import numpy as np
import pyarrow as pa

from conformal_cli.core import Array
from conformal_cli.core.ties import to_float64
from conformal_cli.errors import DataError, quoted
from conformal_cli.io.source import Chunk
from conformal_cli.values.arrays import matches
from conformal_cli.values.text import MARKED_NUMBER, as_text, parse_numbers

# Past this, a difference or a square could overflow.
LARGEST = 1e150


def note_wrong_text(chunk: Chunk, name: str, wrong: Array | None) -> None:
    if wrong is None or not wrong.any():
        return
    other_mark = "." if chunk.decimal == "," else ","
    marked = wrong & matches(as_text(chunk.batch.column(name)), MARKED_NUMBER)
    reason = (
        f"is not a number with the decimal mark '{chunk.decimal}'. If '{other_mark}' is the mark, pass "
        f"--decimal '{other_mark}'; if thousands are marked, export without that"
    )
    chunk.fault(marked, name, reason)
    chunk.fault(wrong & ~marked, name, "is not a number. Correct it, or remove the row")


def raw_numbers(chunk: Chunk, name: str) -> Array:
    column = chunk.batch.column(name)
    if pa.types.is_temporal(column.type):
        raise DataError(
            f"column {quoted(name)} is of type {column.type}. Convert it to a plain number, such as seconds"
        )
    numbers, wrong = parse_numbers(column, chunk.decimal)
    note_wrong_text(chunk, name, wrong)
    return numbers


def note_not_finite(chunk: Chunk, name: str, numbers: Array, optional: bool = False) -> None:
    # A NaN fails this comparison too.
    if not len(numbers) or -LARGEST < float(numbers.min()) <= float(numbers.max()) < LARGEST:
        return
    if not optional:
        chunk.fault(np.isnan(numbers), name, "stands where a number is needed. Fill it in, or remove the row")
    chunk.fault(np.abs(numbers, dtype=np.float64) >= LARGEST, name, "is infinite or too large. Correct it")


def finite_numbers(chunk: Chunk, name: str, optional: bool = False) -> Array:
    """As float64. If `optional`, a missing value is NaN rather than a fault."""
    numbers = raw_numbers(chunk, name)
    note_not_finite(chunk, name, numbers, optional)
    return to_float64(numbers)
