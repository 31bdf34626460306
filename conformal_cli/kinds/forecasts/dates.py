"""Many rows share their origin, time and step, so those are worked on once and the rows carry a code."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.core.codes import Codes
from conformal_cli.core.ranks import numbered
from conformal_cli.values.arrays import to_arrow, to_numpy
from conformal_cli.values.text import decoded

# A shorter cycle is taken several times over, as NumPy is slow on many short stretches.
_SHORTEST_CYCLE = 2**9
_LONGEST_CYCLE = 2**15


@dataclass(frozen=True)
class Dates:
    """Origins or steps are 0 while they are not known."""

    origins: Array
    times: Array
    steps: Array

    @property
    def columns(self) -> tuple[Array, Array, Array]:
        return self.origins, self.times, self.steps

    @classmethod
    def merged(cls, parts: Sequence["Dates"]) -> tuple[list[Array], "Dates"]:
        """For each part, its dates' places among the distinct ones. Those are in order of origin, then time."""
        columns = [np.concatenate(own) for own in zip(*(part.columns for part in parts), strict=True)]
        codes, some_row = distinct_rows([to_arrow(column) for column in columns])
        order = np.lexsort([column[some_row] for column in reversed(columns)])
        ends = np.cumsum([len(part.times) for part in parts])
        places = codes.spread(np.argsort(order))
        return np.split(places, ends[:-1]), cls(*(column[some_row[order]] for column in columns))


def distinct_rows(columns: Sequence[pa.Array]) -> tuple[Codes, Array]:
    """A code for each row's combination of values, and a row that has each code."""
    rows = len(columns[0])
    columns = [decoded(column) for column in columns]
    cycle = _cycle_length(columns)
    codes, some_row = _hashed_rows([column.slice(0, cycle) for column in columns])
    return Codes(codes, rows), some_row


def _cycle_length(columns: Sequence[pa.Array]) -> int:
    """Where all series have the same dates, those come round again and again. Otherwise the cycle is all the rows."""
    rows = len(columns[0])
    if rows < 2 * _SHORTEST_CYCLE:
        return rows
    later = [column.slice(_SHORTEST_CYCLE, _LONGEST_CYCLE) for column in columns]
    like_first = [to_numpy(pc.equal(values, column[0])) for values, column in zip(later, columns, strict=True)]
    cycle = _SHORTEST_CYCLE + int(np.argmax(np.logical_and.reduce(like_first)))
    comes_round = all(column.slice(cycle).equals(column.slice(0, rows - cycle)) for column in columns)
    return cycle if comes_round else rows


def _hashed_rows(columns: Sequence[pa.Array]) -> tuple[Array, Array]:
    codes = np.zeros(len(columns[0]), np.intp)
    count = 1
    for column in columns:
        encoded = pc.dictionary_encode(column, null_encoding="encode")
        codes *= len(encoded.dictionary)
        codes += to_numpy(encoded.indices)
        count *= len(encoded.dictionary)
        if count > len(codes):
            codes, distinct = numbered(codes)
            count = len(distinct)
    some_row = np.full(count, -1)
    some_row[codes] = np.arange(len(codes))
    occurs = some_row >= 0
    if occurs.all():
        return codes, some_row
    return (np.cumsum(occurs) - 1).take(codes), some_row[occurs]
