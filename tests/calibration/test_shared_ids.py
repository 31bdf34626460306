"""Rows that share an id: the id is the unit, or the run stops."""

import re

import numpy as np
import pandas as pd
import pytest
from support import classified, regressed, save

from conformal_cli.commands.compare import halves


def visits(frame):
    return frame.assign(id=frame.id % (len(frame) // 10))


@pytest.mark.parametrize("flags", ["--method precision --alpha 0.3", "--method recall --delta 0.1"])
def test_risk_control_with_a_delta_stops(conformal, flags):
    line = f"calibrate {save(visits(classified(2000, classes=('0', '1'))), 'cal.csv')} -o t.json"
    conformal(f"{line} {flags}", 3, ["1,800 rows repeat", "--id none"])
    conformal(f"{line} {flags} --id none")
    conformal(f"{line} {flags} --example id")


@pytest.mark.parametrize("command", ["report new.csv --check", "drift new.csv"])
def test_the_gate_and_drift_stop(conformal, small_chunks, command):
    conformal(f"calibrate {save(regressed(500), 'cal.csv')} -o t.json")
    conformal(f"calibrate {save(visits(regressed(500)), 'cal.csv')} -o shared.json")
    small_chunks(size=2000)
    save(regressed(400, 1), "new.csv")
    conformal(f"{command} -t shared.json", 3, ["450 calibration rows", "--id none"])
    conformal(f"{command} -t shared.json --id none")
    save(regressed(400, 1).replace({"id": {399: 0}}), "new.csv")
    conformal(f"{command} -t t.json", 3, ["1 row repeat", "--id none"])
    conformal(f"{command} -t t.json --id none")
    conformal("report new.csv -t shared.json --strict")


def test_drift_lets_files_reuse_ids(conformal):
    conformal(f"calibrate {save(regressed(500), 'cal.csv')} -o t.json")
    result = conformal(f"drift {save(regressed(300, 1), 'a.csv')} {save(regressed(300, 2), 'b.csv')} -t t.json --json")
    assert result.json["monitors"][0]["rows"] == 600


def sides(conformal, frame, flags):
    conformal(f"split {save(frame, 'all.csv')} --calibration a.csv --test b.csv {flags}")
    return set(pd.read_csv("a.csv").id), set(pd.read_csv("b.csv").id)


@pytest.mark.parametrize("flags", ["", "--stratify"])
def test_split_keeps_an_id_together_in_any_order(conformal, flags):
    frame = visits(classified(1000, skew=3))
    first, second = sides(conformal, frame, flags)
    assert (len(first), len(second), first & second) == (50, 50, set())
    assert sides(conformal, frame[::-1], flags) == (first, second)
    if flags:
        rare = set(frame.id[frame.label == "fox"])
        assert abs(len(rare & first) - len(rare & second)) <= 1


def test_split_by_time_does_not_divide_an_id(conformal):
    frame = classified(1000).assign(ts=lambda own: own.id, id=lambda own: own.id // 10)
    assert sides(conformal, frame, "--time ts") == (set(range(50)), set(range(50, 100)))
    line = "split all.csv --calibration a.csv --test b.csv --time ts --fraction 0.505"
    error = conformal(line, 3, "1 value of 'id' on both sides").err
    conformal(f"{line} {re.search(r'--example [^ ]+', error)[0]}")
    assert len(pd.read_csv("a.csv")) == 500
    conformal(f"{line} --id none")
    assert len(pd.read_csv("a.csv")) == 505


def test_halves_divide_no_unit():
    units = np.repeat(np.arange(101), np.arange(101) % 7 + 1)
    parts = halves(units, 0, 3, 0.2)
    assert sorted(np.concatenate(parts)) == list(range(len(units)))
    assert [len(set(units[part])) for part in parts] == [10, 41, 50]


def test_compare_shows_the_spread_of_whole_ids(conformal):
    copies = save(pd.concat([regressed(200)] * 25), "all.csv")
    by_id, by_row = (conformal(f"compare {copies} --json {flags}").json["methods"] for flags in ("", "--id none"))
    assert by_id[0]["coverage_sd"] > 2.5 * by_row[0]["coverage_sd"]
    conformal("compare all.csv --delta 0.1", 3, "--id none")
    conformal("compare all.csv --id site", 3, ["54 values of 'site'", "--id none"])
    conformal("compare all.csv --id site --by site --repeats 2")


def test_compare_refuses_two_models_on_the_same_ids(conformal):
    line = f"compare {save(regressed(200), 'a.csv')} {save(regressed(200, 1), 'b.csv')} --repeats 2"
    conformal(line, 3, ["200 rows", "--against"])
    assert conformal(f"{line} --id none --json").json["rows"] == 400
    save(regressed(200, 1, first_id=200), "b.csv")
    assert conformal(f"{line} --json").json["rows"] == 400
