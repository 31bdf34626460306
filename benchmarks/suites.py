"""What is timed. Each suite prints one Markdown table."""

import os
import sys
from statistics import geometric_mean

from benchmarks.timing import header, row

MAIN = {
    "10M x 10, Parquet": ("tall_cal.parquet", "tall.parquet"),
    "2M x 10, CSV": ("tall_cal.parquet", "tall.csv"),
    "100k x 1,000, Parquet": ("wide_cal.parquet", "wide.parquet"),
    "10M regression, Parquet": ("reg_cal.parquet", "reg.parquet"),
    "1,000 x 10, CSV": ("tall_cal.parquet", "small.csv"),
}


def _main_workloads(bench):
    for name, (calibration, source) in MAIN.items():
        if bench.wanted(name):
            bench.run(f"conformal calibrate -q {calibration} -o t.json")
            yield name, calibration, source, source.rsplit(".")[-1]


def _ratio(theirs, ours):
    return f"{theirs.seconds:.2f} s ({theirs.seconds / ours.seconds:.1f}x)"


def predict(bench):
    header("predict", "Workload", "conformal", "MAPIE", "Polars", "DuckDB", "crepes", "Reading only")
    ratios = {}
    for name, calibration, source, kind in _main_workloads(bench):
        # crepes takes many minutes over a large file of sets.
        peers = ["mapie", "polars", "duckdb"] + ["crepes"] * source.startswith(("reg", "small"))
        scripts = [f"peer {peer}_predict {calibration} {source} out.{kind}" for peer in peers]
        line = f"conformal predict {source} -t t.json -o out.{kind}"
        ours, *theirs, floor = bench.side_by_side(line, *scripts, f"peer read {source}")
        row(name, ours, *[*(_ratio(one, ours) for one in theirs), "not run"][:4], f"{floor.seconds:.2f} s")
        ratios[source] = [one.seconds / ours.seconds for one in theirs]
    large = [min(own[1:3]) for source, own in ratios.items() if source != "small.csv"] or [1]
    print(f"\nGeometric means: {geometric_mean(own[0] for own in ratios.values()):.1f}x MAPIE;", end=" ")
    print(f"on the large workloads, {geometric_mean(large):.2f}x the faster of Polars and DuckDB.")


def chain(bench):
    header(
        "calibrate and report",
        "Workload",
        "calibrate",
        "pandas and MAPIE",
        "report",
        "pandas and MAPIE",
        "The predict before it",
    )
    for name, _, source, kind in _main_workloads(bench):
        bench.run(f"conformal predict {source} -t t.json -o kept.{kind}")
        timings = bench.side_by_side(
            f"conformal calibrate -q {source}",
            f"peer mapie_calibrate {source}",
            f"conformal report kept.{kind} -t t.json",
            f"peer mapie_report kept.{kind} {'intervals' if 'reg' in source else 'sets'}",
            f"conformal predict {source} -t t.json -o out.{kind}",
        )
        row(
            name,
            timings[0],
            _ratio(timings[1], timings[0]),
            timings[2],
            _ratio(timings[3], timings[2]),
            f"{timings[4].seconds:.2f} s",
        )


# The options of calibrate, our line, and the peer's line.
METHODS = {
    "`aps`, 100k x 1,000 (MAPIE)": (
        "wide_cal.parquet --method aps",
        "predict wide.parquet -o out.parquet",
        "mapie_predict wide_cal.parquet wide.parquet out.parquet aps",
    ),
    "`recall`, 5,000 x 28 labels (MAPIE)": (
        None,
        "calibrate tags.parquet --method recall",
        "mapie_recall tags.parquet",
    ),
    "`--online`, 5,000 rows (crepes)": (
        "reg_cal.parquet",
        "predict stream.parquet --online -o out.parquet",
        "crepes_online reg_cal.parquet stream.parquet out.parquet",
    ),
    "`drift`, 5,000 rows (crepes)": (
        "reg_cal.parquet",
        "drift stream.parquet",
        "crepes_drift reg_cal.parquet stream.parquet",
    ),
}


def _line(bench, calibration, command):
    if calibration is None:
        return f"conformal {command} -q"
    bench.run(f"conformal calibrate -q {calibration} -o t.json")
    feed, _, command = command.rpartition("| ")
    return f"{feed}{'| ' * bool(feed)}conformal {command} -q -t t.json"


def methods(bench):
    header("Other methods", "Workload", "conformal", "Peer")
    for name, (calibration, command, peer) in METHODS.items():
        if bench.wanted(name):
            ours, theirs = bench.side_by_side(_line(bench, calibration, command), f"peer {peer}")
            row(name, ours, _ratio(theirs, ours))


def _predicting(source, calibration="tall_cal.parquet", flags="", to="parquet"):
    return calibration, f"predict {source} {flags} -o out.{to}", source


_NAMED = "--classes " + ",".join(f"c{j}" for j in range(10))
_SCORED, _RICH = "tall_cal.parquet --keep-scores", "rich_cal.parquet"
_LONG = "pixels.parquet --example image --method"
# The options of calibrate, the command, and the files that it must read.
CORNERS = {
    "10M x 2": _predicting("binary.parquet", "binary_cal.parquet"),
    "1M x 100": _predicting("hundred.parquet", "hundred_cal.parquet"),
    "100k x 1,000, 90 MB row groups": _predicting("wide_groups.parquet", "wide_cal.parquet"),
    "4,000 x 20,000": _predicting("huge.parquet", "huge_cal.parquet"),
    "3M x 10": _predicting("mid.parquet"),
    "3M x 10, float64": _predicting("float64.parquet"),
    "3M x 10, text ids, `aps`": _predicting("text_ids.parquet", "tall_cal.parquet --method aps"),
    "3M x 10, 10,000 groups": _predicting("stores.parquet", "stores_cal.parquet --by store"),
    "10M x 10, one row group": _predicting("one_group.parquet"),
    "3M x 10, 3,000 row groups": _predicting("many_groups.parquet"),
    "3M x 10, 1,000 files": _predicting("parts"),
    "3M x 10, three alphas": _predicting("mid.parquet", "tall_cal.parquet --alpha 0.1,0.05,0.01"),
    "3M x 10, `--per-class`": _predicting("mid.parquet", "tall_cal.parquet --per-class"),
    **{
        f"3M x 10, `{name}`": _predicting("mid.parquet", f"tall_cal.parquet --method {name}")
        for name in ("raps", "saps", "margin", "topk", "pas")
    },
    "3M x 10, temperature": _predicting("mid.parquet", "tall_cal.parquet --param temperature=2"),
    "3M x 10, `--p-values`": _predicting("mid.parquet", _SCORED, "--p-values"),
    "3M x 10, `--review`": _predicting("mid.parquet", flags="--review out2.parquet"),
    "3M x 10, `--hardest 1000`": _predicting("mid.parquet", flags="--hardest 1000"),
    "3M x 10, `--online`": _predicting("mid.parquet", flags="--online"),
    "3M x 10, to CSV": _predicting("mid.parquet", to="csv"),
    "3M x 10, to JSON Lines": _predicting("mid.parquet", to="jsonl"),
    "3M x 10, to gzip CSV": _predicting("mid.parquet", to="csv.gz"),
    "3M x 10, vector column": _predicting("vector.parquet", flags=_NAMED),
    "1M x 10, label/score pairs": _predicting("pairs.parquet"),
    "1M x 10, vector cells in CSV": _predicting("vector.csv", flags=_NAMED, to="csv"),
    "2M x 10, fully quoted CSV": _predicting("quoted.csv", to="csv"),
    "2M x 10, CSV from a pipe": ("tall_cal.parquet", "cat tall.csv | predict", "tall.csv"),
    "20k x 1,000, CSV": _predicting("wide.csv", "wide_cal.parquet", to="csv"),
    "1M x 10, gzip CSV": _predicting("tall.csv.gz", to="csv"),
    "1M x 10, JSON Lines": _predicting("tall.jsonl", to="jsonl"),
    "3M regression, CSV": _predicting("reg.csv", "reg_cal.parquet", to="csv"),
    "10M regression, float32": _predicting("narrow.parquet", "reg_cal.parquet"),
    "3M regression, `cqr`": _predicting("rich.parquet", f"{_RICH} --method cqr"),
    "3M regression, `--weight`": _predicting("rich.parquet", f"{_RICH} --weight sigma"),
    "3M regression, `--quantiles --above`": _predicting(
        "rich.parquet", f"{_RICH} --keep-scores", "--quantiles 0.1,0.9 --above 100"
    ),
    "3M regression, `--online --delay 300`": _predicting("rich.parquet", _RICH, "--online --delay 300"),
    "3M regression, `--online`, `cqr`": _predicting("rich.parquet", f"{_RICH} --method cqr", "--online"),
    "10M outliers, `--fdr`": _predicting("anomalies.parquet", "anomalies_cal.parquet --method outlier", "--fdr 0.1"),
    "calibrate 3M x 10, `auto`": (None, "calibrate mid.parquet --method auto", "mid.parquet"),
    "calibrate 3M x 10, 10,000 groups": (None, "calibrate stores.parquet --by store", "stores.parquet"),
    "calibrate 10M x 10, `--truth`": (
        None,
        "calibrate tall.parquet --truth truth.parquet",
        "tall.parquet truth.parquet",
    ),
    "calibrate 3M x 10, `--truth` by text id": (
        None,
        "calibrate text_ids.parquet --truth text_truth.csv",
        "text_ids.parquet text_truth.csv",
    ),
    **{
        f"calibrate 10M long table, `{name}`": (None, f"calibrate {_LONG} {name}", "pixels.parquet")
        for name in ("recall", "precision", "claims")
    },
    "report 10M long table": (f"{_LONG} recall", "report pixels.parquet", "pixels.parquet"),
    "report 3M x 10, 10,000 groups, `--check`": (
        "stores_cal.parquet --by store",
        "report stores.parquet --check",
        "stores.parquet",
    ),
    "report 3M regression, by day, HTML": (_RICH, "report rich.parquet --time ts --to html", "rich.parquet"),
    "drift 10M regression": ("reg_cal.parquet", "drift reg.parquet", "reg.parquet"),
    "drift 3M x 10, `--state`": ("tall_cal.parquet", "drift mid.parquet --state out.json", "mid.parquet"),
    "adapt 3M regression": (_RICH, "conformal predict rich.parquet -t t.json --to parquet | adapt", "rich.parquet"),
    "split 3M x 10": (None, "split mid.parquet --calibration out.parquet --test out2.parquet", "mid.parquet"),
    "compare 10k x 10": (None, "compare tall_cal.parquet", "tall_cal.parquet"),
}


def corners(bench):
    header("Every path, slowest first", "Workload (`predict` unless named)", "conformal", "Reading only", "Ratio")
    results = []
    for name, (calibration, command, sources) in CORNERS.items():
        if bench.wanted(name):
            results.append((name, *bench.side_by_side(_line(bench, calibration, command), f"peer read {sources}")))
            print(*results[-1], sep="; ", file=sys.stderr)
    for name, ours, floor in sorted(results, key=lambda result: -result[1].seconds / result[2].seconds):
        row(name, ours, f"{floor.seconds:.2f} s", f"{ours.seconds / floor.seconds:.1f}")


def growth(bench):
    header("Ten times the rows", "Workload", "As it is", "Ten copies, one process", "Ten copies, `xargs -P`")
    workloads = MAIN | {"100k x 1,000, Parquet": ("wide_cal.parquet", "wide_groups.parquet")}
    for name, (calibration, source) in list(workloads.items())[:4]:
        if not bench.wanted(name):
            continue
        kind = source.rsplit(".")[-1]
        once = _line(bench, calibration, f"predict {source} -o out.{kind}")
        bench.run(f"rm -rf ten && mkdir ten && for n in $(seq 10); do ln {source} ten/$n-kept.{kind}; done")
        each = "conformal predict ten/{} -t t.json --threads 1 -o out{}"
        row(
            name,
            *bench.side_by_side(
                once,
                f"conformal predict ten -t t.json -o out.{kind}",
                f"ls ten | xargs -P {os.cpu_count()} -I{{}} {each}",
            ),
        )


def api(bench):
    bench.run_python("in_process", "frames", str(bench.runs))


def spark(bench):
    bench.run("conformal calibrate -q tall_cal.parquet -o t.json && ls tall.parquet")
    (command,) = bench.side_by_side("conformal predict tall.parquet -t t.json -o out.parquet")
    bench.run_python("in_process", "spark", str(bench.runs), str(bench.folder), str(command.seconds))


SUITES = {suite.__name__: suite for suite in (predict, chain, methods, corners, growth, api, spark)}
