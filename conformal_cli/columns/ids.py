"""A key for each row, from its id columns or its place, and how often keys repeat. Saved files depend on the keys."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.draws import combine
from conformal_cli.errors import DataError, counted, listed
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.values.arrays import is_text
from conformal_cli.values.keys import key_values, row_keys

Keys: TypeAlias = Array | range
MISSING_ID = "stands where an id is needed. Fill it in, or remove the row"


def keys_in(chunk: Chunk, names: Sequence[str]) -> Array:
    """A 64-bit key for each row, from one column or several. A missing id is a fault."""
    parts, missing = _key_parts(chunk, names)
    for name, rows in zip(names, missing, strict=True):
        chunk.fault(rows, name, MISSING_ID)
    return reduce(combine, parts)


def keys_or_places(chunk: Chunk, names: Sequence[str]) -> Array:
    """As `keys_in`. With no columns, a row is known by its place in the input."""
    return keys_in(chunk, names) if names else chunk.selected_numbers.astype(np.uint64)


def keys_if_any(chunk: Chunk, names: Sequence[str]) -> Array | None:
    return keys_in(chunk, names) if names else None


def places_in_file(chunk: Chunk) -> Array:
    """Keys for rows with no id that stay the same when other files join the input."""
    return (chunk.start_in_file + chunk.positions).astype(np.uint64)


def unchecked_keys(chunk: Chunk, names: Sequence[str]) -> Array:
    """As `keys_in`, where a missing id may count as one more value."""
    return reduce(combine, _key_parts(chunk, names)[0])


def present_keys(chunk: Chunk, names: Sequence[str]) -> Array:
    """The keys of the rows that have an id."""
    parts, missing = _key_parts(chunk, names)
    keys = reduce(combine, parts)
    absent = reduce(np.logical_or, missing)
    return keys[~absent] if absent.any() else keys


def _key_parts(chunk: Chunk, names: Sequence[str]) -> tuple[list[Array], list[Array]]:
    """Each column's keys, and where it is empty."""
    columns = [chunk.batch.column(name) for name in names]
    if len(columns) == 1:
        # Saved draws and ledgers depend on these keys, so a lone column must keep them.
        keys, missing = row_keys(columns[0])
        return [keys], [missing]
    parts = [key_values(column, repetitive=is_text(column.type)) for column in columns]
    return [part.by_row(part.tokens) for part in parts], [part.missing for part in parts]


def keys_to_count(chunk: Chunk, names: Sequence[str]) -> Keys:
    return compacted(present_keys(chunk, names))


def compacted(keys: Array) -> Keys:
    """For `count_repeats`. Row numbers, the usual ids, take no memory."""
    if len(keys) and int(keys[-1]) - int(keys[0]) == len(keys) - 1 and _rise(keys):
        return range(int(keys[0]), int(keys[-1]) + 1)
    return keys


def _rise(keys: Keys) -> bool:
    return isinstance(keys, range) or bool((keys[1:] > keys[:-1]).all())


def count_repeats(parts: Sequence[Keys]) -> int:
    """How many keys are equal to an earlier one."""
    parts = [keys for keys in parts if len(keys)]
    borders_rise = all(int(earlier[-1]) < int(later[0]) for earlier, later in pairwise(parts))
    if borders_rise and all(map(_rise, parts)):
        return 0
    arrays = [np.arange(keys.start, keys.stop, dtype=np.uint64) if isinstance(keys, range) else keys for keys in parts]
    ordered = np.concatenate(arrays)
    ordered.sort()
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))


def repeats_in(source: Source, key: Sequence[str], run: Run) -> int:
    """`count_repeats` in a pass of its own."""
    keys = scan(source, Request(key), lambda chunk: keys_to_count(chunk, key), run.preliminary())
    return count_repeats(list(keys))


def dependent_rows(name: str, key: Sequence[str], repeats: int, needed_by: str, joined: bool) -> DataError:
    return DataError(
        f"{name}: {counted(repeats, 'row')} repeat the {listed(key)} of another, and {needed_by} needs independent "
        f"rows. Keep one row for each id or, {if_independent(joined)}"
    )


def if_independent(joined: bool) -> str:
    """How to go on with a repeated id. Where the labels are `joined` on it, --id none would undo the join."""
    step = "join the labels beforehand, and drop the id column" if joined else "pass --id none"
    return f"if rows that share it are independent all the same, {step}"
