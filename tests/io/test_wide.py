"""Wide Parquet files, which are read a few columns at a time."""

import io
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import calibrate, classified

import conformal_cli
from conformal_cli.io.formats import parquet

CLASSES = [f"c{j}" for j in range(100)]
FRAME = classified(35_001, 1, CLASSES, sharp=5)


@pytest.fixture(scope="module")
def threshold():
    return calibrate(classified(500, 0, CLASSES, sharp=5))


@pytest.mark.parametrize("group_rows", [35_001, 33_333, 11_000, 6000, 500])
def test_any_row_groups_give_the_frames_rows(threshold, group_rows):
    table = pa.table(FRAME).replace_schema_metadata()
    table = table.append_column("extra", pa.array(np.arange(len(FRAME)) / 8, mask=FRAME.id.to_numpy() % 7 == 0))
    table = table.cast(pa.schema([f.with_type(pa.float32()) if f.name.endswith("7") else f for f in table.schema]))
    pq.write_table(table, "a.parquet", row_group_size=group_rows)
    for keep in ("id,extra,p_c5", "*"):
        assert conformal_cli.predict("a.parquet", threshold, keep=keep) == conformal_cli.predict(
            table, threshold, keep=keep
        )


def test_a_missing_value_is_named_by_row_and_column(threshold):
    FRAME.assign(p_c70=FRAME.p_c70.mask(FRAME.id == 12_345)).to_parquet("a.parquet")
    with pytest.raises(conformal_cli.DataError, match="row 12346, column 'p_c70'"):
        conformal_cli.predict("a.parquet", threshold)


def test_arrow_holds_no_pages_beside_the_values():
    pq.write_table(pa.table(classified(12_000, 0, [f"c{j}" for j in range(400)], sharp=5)), "a.parquet")
    code = """
import pyarrow
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.formats.parquet import ParquetReader
for piece in ParquetReader("a.parquet", "a").pieces(Request()):
    pass
print(pyarrow.default_memory_pool().max_memory())
"""
    peak = int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert peak < 2 * 8 * 12_000 * 400


def test_threads_that_share_one_open_file_each_read_their_own_columns():
    class Slow(io.BytesIO):
        def seek(self, *where):
            place = super().seek(*where)
            # Another thread gets its turn between this one's seek and its read.
            time.sleep(0.0001)
            return place

    table = pa.table({f"p_{place}": np.full(3000, place) + np.arange(3000) / 4096 for place in range(600)})
    pq.write_table(table, file := Slow(), use_dictionary=False)
    readers = parquet.ParquetReader(file, "wide")._readers([], 4)
    assert parquet.read_by_columns(readers, 0, table.column_names, set(table.column_names)).equals(table)
