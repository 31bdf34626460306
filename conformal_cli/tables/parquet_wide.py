"""Wide row groups, decoded whole, a few columns at a time.

Streaming holds a dictionary and two pages for every column, which in a wide file can be thrice the values themselves.
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from conformal_cli.tables.sizes import batch_rows

WIDE, _COLUMNS_AT_ONCE = 64, 32


def cheaper_by_columns(groups: Sequence[pq.RowGroupMetaData], columns: int, values_per_row: float) -> bool:
    if columns <= WIDE or not groups:
        return False
    rows, stored = max(group.num_rows for group in groups), max(group.total_byte_size for group in groups)
    # Either count can mislead alone: values may be long texts, and bytes may be codes for far more.
    fits = values_per_row * rows <= max(2**17 * columns, 2**25) and stored <= max(2**20 * columns, 2**27)
    # Small row groups are better joined into one batch.
    return fits and 4 * rows >= batch_rows(values_per_row)


def read_by_columns(parquet: pq.ParquetFile, group: int, names: list[str], threaded: bool) -> pa.Table:
    columns: dict[str, pa.Array] = {}
    for start in range(0, len(names), _COLUMNS_AT_ONCE):
        some = parquet.read_row_group(group, names[start : start + _COLUMNS_AT_ONCE], use_threads=threaded)
        arrays, rows = some.columns, some.num_rows
        if threaded and rows and pa.types.is_floating(arrays[0].type) and len(set(some.schema.types)) == 1:
            # Each column lies in a buffer up to twice its size; a copy gives the rest back.
            joined = pa.concat_arrays([chunk for array in arrays for chunk in array.chunks])
            arrays = [joined.slice(first, rows) for first in range(0, len(joined), rows)]
        columns.update(zip(some.column_names, arrays, strict=True))
    return pa.Table.from_arrays(list(columns.values()), list(columns))
