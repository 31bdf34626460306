"""Timing shell lines. This process stays small, since a child's peak memory starts from its parent's."""

import os
import re
import shlex
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
_FILE = re.compile(r"\b(?:\w+\.(?:parquet|jsonl|csv(?:\.gz)?)|parts)\b")


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


class Bench:
    """In a line, `conformal` is the product, `peer` is benchmarks.peers and `api` is benchmarks.through_api.

    Files named out* are scratch.
    """

    def __init__(self, folder, runs, only):
        self.folder, self.runs, self.only = folder, runs, only
        folder.mkdir(parents=True, exist_ok=True)
        programs = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
        self._environment = os.environ | programs

    def wanted(self, name):
        return re.search(self.only, name) is not None

    def run(self, line):
        missing = [
            name
            for name in _FILE.findall(line)
            if not name.startswith(("out", "kept")) and not (self.folder / name).exists()
        ]
        if missing:
            self.run_python("workloads", str(self.folder), *dict.fromkeys(missing))
            os.sync()
        for scratch in self.folder.glob("out*"):
            scratch.unlink()
        python = f"{shlex.quote(sys.executable)} -W ignore -m benchmarks"
        line = re.sub(r"^api ", f"{python}.through_api ", re.sub(r"\bpeer ", f"{python}.peers ", line))
        start = time.perf_counter()
        process = subprocess.Popen(
            ["bash", "-c", line], cwd=self.folder, env=self._environment, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in (0, 4):
            sys.exit(f"failed: {line}")
        return Timing(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))

    def line(self, calibration, command):
        """The shell line of a command, with the threshold that these options of calibrate give."""
        if calibration is None:
            return f"conformal {command} -q"
        self.run(f"conformal calibrate -q {calibration} -o t.json")
        feed, pipe, command = command.rpartition("| ")
        return f"{feed}{pipe}conformal {command} -q -t t.json"

    def run_python(self, module, *arguments):
        sys.stdout.flush()
        subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments], env=self._environment, check=True)

    def side_by_side(self, *lines, times_the_runs=1):
        """Median times and highest peaks. The lines take turns, so that a slow spell falls on all of them."""
        inputs = [name for name in _FILE.findall(" ".join(lines)) if not name.startswith("out")]
        # So that no line pays for bringing the files into the page cache.
        self.run(f"find {' '.join(set(inputs))} -type f -exec cat {{}} +")
        rounds = [[self.run(line) for line in lines] for _ in range(self.runs * times_the_runs)]
        return [
            Timing(statistics.median(one.seconds for one in own), max(one.megabytes for one in own))
            for own in zip(*rounds, strict=True)
        ]


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(title, *cells):
    print(f"\n### {title}\n")
    row(*cells)
    row(*["---"] * len(cells))
