"""`report --gaps` beside plain `report`, on written intervals in a Parquet file of 30 columns."""

import sys

from benchmarks.timing import header, row

WORKLOADS = {"1M rows": 1_000_000, "10M rows": 10_000_000}
_ROWS_OF_GROUP = 250_000


def gaps(bench):
    header("report --gaps, 30 columns", "Workload", "report", "report --gaps", "Ratio")
    for name, rows in WORKLOADS.items():
        if not bench.wanted(name):
            continue
        file = f"gaps_{rows}.parquet"
        if not (bench.folder / file).exists():
            bench.run_python("gaps", str(bench.folder / file), str(rows))
        for keyed, flags in (("with ids", ""), ("without ids", " --id none")):
            line = f"conformal report {file} --alpha 0.1 -q{flags}"
            plain, searched = bench.side_by_side(line, f"{line} --gaps")
            row(f"{name}, {keyed}", plain, searched, f"{searched.seconds / plain.seconds:.2f}x")


def write(path, rows):
    """Besides the id, label, prediction and ends: 12 measurements, 7 counts and 6 columns of text."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, size = np.random.default_rng(0), _ROWS_OF_GROUP
    names = pa.array([f"value {place}" for place in range(20)])

    def part(start):
        pred = rng.normal(size=size)
        columns = {"id": start + np.arange(size), "pred": pred}
        columns |= {f"x{place}": rng.normal(size=size).astype(np.float32) for place in range(12)}
        columns |= {f"n{place}": rng.poisson(3**place, size) for place in range(7)}
        columns |= {f"c{place}": names.take(rng.integers(len(names), size=size)) for place in range(6)}
        y = pred + rng.normal(size=size) * np.where(columns["x0"] > 1.3, 2, 1)
        return pa.table(columns | {"y": y, "interval_lower": pred - 1.83, "interval_upper": pred + 1.83})

    with pq.ParquetWriter(path, part(0).schema) as writer:
        for start in range(0, rows, size):
            writer.write_table(part(start))


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2]))
