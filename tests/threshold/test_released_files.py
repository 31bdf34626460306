"""Threshold and state files of each released format must open whole, and give the results that they gave then."""

import json
import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
from support import ROOT

from conformal_cli import Threshold
from conformal_cli.schema.drift_state import DriftState

RELEASED = ROOT / "tests" / "released"
# Each line of a commands.txt is the file with the expected output, then the command.
COMMANDS = [
    (file.parent, *line.split(": "))
    for file in RELEASED.glob("*/commands.txt")
    for line in file.read_text().splitlines()
]


@pytest.mark.parametrize("file", sorted(RELEASED.glob("*/*.json")), ids=lambda file: file.stem)
def test_nothing_is_lost_on_opening(file):
    kind = DriftState if "state" in file.stem else Threshold
    assert json.loads(kind.load(file).to_json()) == json.loads(file.read_text())


@pytest.mark.parametrize(("folder", "expected", "command"), COMMANDS, ids=[command[1] for command in COMMANDS])
def test_results_stay_the_same(conformal, folder, expected, command):
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    conformal(f"{command} -o result.csv")
    pd.testing.assert_frame_equal(pd.read_csv("result.csv"), pd.read_csv(f"expected/{expected}"), rtol=1e-9)


def test_states_carry_on(conformal):
    shutil.copytree(RELEASED / "format-1", ".", dirs_exist_ok=True)
    for name in ("adapted_log", "adapted_level"):
        conformal(f"adapt expected/{name}_input.csv -t {name}.json -o again.json")
        assert json.loads(Path("again.json").read_text()) == json.loads(Path(f"{name}.json").read_text())
    monitors = conformal("drift values.csv more_values.csv -t absolute.json --state drift_state.json --json", 4).json[
        "monitors"
    ]
    expected = json.loads(Path("expected/drift.txt").read_text())["monitors"]
    for found, then in zip(monitors, expected, strict=True):
        assert (found["new_rows"], found["alarm"]) == (40, then["alarm"])
        # The eight bets of that release now hold eight ninths of the stakes, and the new one has won little.
        assert math.log10(8 / 9) - 1e-5 <= found["log10_evidence"] - then["log10_evidence"] <= 0.01
    carried_on = DriftState.load("drift_state.json").monitors
    for name, totals in json.loads(Path("expected/drift_bets.json").read_text()).items():
        assert [bet.total for bet in carried_on[name].bets[:8]] == pytest.approx(totals, abs=1e-9)
