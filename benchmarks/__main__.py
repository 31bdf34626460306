import argparse
import compileall
import os
import platform
import sysconfig
from importlib.metadata import version
from pathlib import Path

from benchmarks.suites import SUITES, USUAL
from benchmarks.timing import ROOT, Bench

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}, or all; by default the first {USUAL}")
parser.add_argument("--runs", type=int, default=3, help="timed runs of each line")
parser.add_argument("--only", default="", help="a pattern that workload names must match")
parser.add_argument("--folder", type=Path, default=ROOT / "build" / "bench", help="where inputs are kept (up to 10 GB)")
arguments = parser.parse_args()
chosen = list(SUITES) if arguments.suites == ["all"] else arguments.suites or list(SUITES)[:USUAL]
if unknown := set(chosen) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")

# pip compiles what it installs, but uv does not. Compiling anew at every start would double the time of a short line.
for code in (ROOT / "conformal_cli", ROOT / "benchmarks", sysconfig.get_path("purelib")):
    compileall.compile_dir(code, quiet=2)
packages = ", ".join(
    f"{name} {version(name)}" for name in ("pyarrow", "numpy", "pandas", "mapie", "crepes", "polars", "duckdb")
)
print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {packages}")
bench = Bench(arguments.folder.resolve(), arguments.runs, arguments.only)
for name in chosen:
    SUITES[name](bench)
