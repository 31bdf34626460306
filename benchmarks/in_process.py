"""Timings that leave out start-up: the API on frames in memory, and Spark once its session is up."""

import os
import statistics
import sys
import time
import warnings

import conformal_cli
from benchmarks import peers, workloads
from benchmarks.timing import header, row


def median_seconds(call, runs):
    call()
    times = []
    while len(times) < runs or sum(times) < 0.3:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def frames(runs):
    header("The API, on data in memory", "Rows", "DataFrame", "Arrow table", "MAPIE, arrays only")
    for kind, make in (("x 10 classes", workloads.sets), ("regression", workloads.values)):
        old = make(10_000, seed=0).to_pandas()
        threshold, model = conformal_cli.calibrate(old), peers.mapie_model(old)
        columns = peers.class_columns(old) or ["pred"]
        peer = model.predict_interval if "pred" in old else model.predict_set
        for rows in (1, 1000, 100_000, 10_000_000):
            row(f"{rows:,} {kind}", *_side_by_side(make(rows), threshold, peer, columns, runs))


def _side_by_side(table, threshold, peer, columns, runs):
    frame = table.to_pandas()
    calls = [lambda data=data: conformal_cli.predict(data, threshold) for data in (frame, table)]
    ours, arrow, theirs = (
        median_seconds(call, runs) * 1000 for call in (*calls, lambda: peer(frame[columns].to_numpy()))
    )
    return f"{ours:,.1f} ms", f"{arrow:,.1f} ms", f"{theirs:,.1f} ms ({theirs / ours:.1f}x)"


def spark(runs, folder, command_seconds):
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    from pyspark.sql import SparkSession

    start = time.perf_counter()
    settings = {
        "ui.enabled": "false",
        "ui.showConsoleProgress": "false",
        "driver.host": "127.0.0.1",
        "driver.bindAddress": "127.0.0.1",
        "driver.memory": "4g",
    }
    session = (
        SparkSession.builder.master("local[*]")
        .config(map={f"spark.{key}": value for key, value in settings.items()})
        .getOrCreate()
    )
    started = time.perf_counter() - start
    rows, threshold, target = session.read.parquet(f"{folder}/tall.parquet"), f"{folder}/t.json", f"{folder}/spark"
    calls = {
        "Spark `predict`, to Parquet": lambda: conformal_cli.spark.predict(rows, threshold).write.parquet(
            target, mode="overwrite"
        ),
        "Spark `calibrate`": lambda: conformal_cli.spark.calibrate(rows),
        "Spark `report`": lambda: conformal_cli.spark.report(session.read.parquet(target), threshold),
    }
    header(f"Spark in local mode, 10M x 10, after {started:.0f} s of start-up", "Step", "Time", "Each row")
    timings = {"The command's `predict`, start-up included": float(command_seconds)}
    for name, seconds in (timings | {name: median_seconds(call, runs) for name, call in calls.items()}).items():
        row(name, f"{seconds:.1f} s", f"{seconds * 100:,.0f} ns")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"frames": frames, "spark": spark}[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:])
