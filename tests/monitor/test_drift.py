from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import SAMPLES, calibrate, classified, read_json, regressed, save

from conformal_cli import drift


def stream(rng, spreads, tied=False):
    pred, noise = rng.normal(0, 1, len(spreads)), rng.normal(0, spreads)
    pred, noise = (pred.round(), noise.round()) if tied else (pred, noise)
    return pa.table({"y": pred + noise, "pred": pred, "t": np.arange(len(spreads))})


def watch(rows, threshold, level=0.01):
    return drift(rows, threshold, time="t", level=level)


@pytest.mark.parametrize("tied", [False, True])
def test_calm_streams_stay_within_the_level(tied):
    rng = np.random.default_rng(0)
    runs = [
        watch(stream(rng, np.ones(30_000), tied), calibrate(stream(rng, np.ones(200), tied), pred="pred"), 0.1)
        for _ in range(100)
    ]
    assert sum(run.alarm for run in runs) <= 10


def test_more_noise_after_a_long_calm_is_found_soon():
    rng, delays, starts = np.random.default_rng(0), [], []
    for _ in range(21):
        rows = stream(rng, np.repeat([1, 1.5], [100_000, 2000]))
        alarm = watch(rows, calibrate(stream(rng, np.ones(1000)))).state.monitors["scores"].alarm
        assert alarm.direction == "up"
        delays.append(alarm.raised.row - 100_000)
        starts.append(abs(alarm.began.row - 100_000))
    assert 0 < np.median(delays) < 330
    assert np.median(starts) < 50


@pytest.mark.parametrize("frame", [regressed, classified])
@pytest.mark.parametrize("options", ["", "--method auto"])
def test_a_sorted_export_raises_no_alarm(conformal, frame, options):
    conformal(f"calibrate {save(frame(2000), 'cal.csv')} {options} -o t.json")
    new = frame(5000, seed=1).sort_values("pred" if frame is regressed else "p_cat")
    for rows in (new.assign(id=range(5000)), new.drop(columns="id")):
        assert not conformal(f"drift {save(rows, 'new.csv')} -t t.json --json").json["drift"]
    assert not conformal(f"drift {save(new.assign(id=7), 'new.csv')} -t t.json --id none --json").json["drift"]


def test_drift_shows_without_labels(conformal):
    conformal(f"calibrate {save(classified(1000, sharp=3), 'cal.csv')} -o t.json")
    save(classified(500, seed=1, sharp=1).drop(columns="label"), "new.csv")
    (monitor,) = conformal("drift new.csv -t t.json --json", 4, "outputs have changed").json["monitors"]
    assert (monitor["monitor"], monitor["alarm"]["direction"]) == ("outputs", "down")
    assert "The top probability moved down" in conformal("drift new.csv -t t.json", 4).out
    conformal("drift new.csv -t t.json -o drift.html", 4)
    assert "<svg" in Path("drift.html").read_text()


def evidence(state):
    return {
        name: {key: own.get(key) for key in ("rows", "counts", "alarm")} | {"e": round(own["log10_evidence"], 4)}
        for name, own in read_json(state)["monitors"].items()
    }


def test_ten_runs_agree_with_one_and_retries_change_nothing(conformal):
    conformal(f"calibrate {save(regressed(500), 'cal.csv')} -o t.json")
    rows = pd.concat([regressed(3000, 1), regressed(2000, 2, noise=1.6, first_id=3000)], ignore_index=True)
    rows["ts"] = pd.Timestamp("2026-01-01") + pd.to_timedelta(rows.id // 10, unit="h")
    conformal(
        f"drift {save(rows.sample(frac=1, random_state=0), 'all.parquet')} -t t.json --time ts --state one.json", 4
    )
    alarm = read_json("one.json")["monitors"]["scores"]["alarm"]
    assert "2026-01-13" in alarm["began"]["time"]
    for night in range(10):
        code = 4 * (alarm["raised"]["row"] <= 500 * night + 500)
        line = f"drift {save(rows[500 * night : 500 * night + 500], 'night.csv')} -t t.json --time ts --state ten.json"
        conformal(line, code)
        before = Path("ten.json").read_bytes()
        conformal(line, code)
        assert Path("ten.json").read_bytes() == before
    assert evidence("ten.json") == evidence("one.json")


@pytest.mark.parametrize("ids", ["unique", "restarting", "none"])
def test_labels_in_instalments_count_once(conformal, ids):
    conformal(f"calibrate {save(regressed(500), 'cal.csv')} -o t.json")
    for night in range(3):
        rows = regressed(300, night + 1, first_id=300 * night * (ids == "unique"))
        for arrived in (100, 200, 300, 300):
            some = rows.assign(y=rows.y.where(rows.index < arrived))
            conformal(f"drift {save(some.drop(columns=['id'] * (ids == 'none')), 'new.csv')} -t t.json --state s.json")
    assert [own["rows"] for own in evidence("s.json").values()] == [900, 900]


def test_state_belongs_to_one_threshold_and_level(conformal):
    conformal(f"calibrate {save(regressed(500), 'cal.csv')} -o t.json")
    conformal(f"calibrate {save(regressed(500, 2), 'cal.csv')} -o other.json")
    conformal(f"drift {save(regressed(100, 1), 'new.csv')} -t t.json --state s.json")
    before = Path("s.json").read_bytes()
    conformal("drift new.csv -t other.json --state s.json", 3, "another threshold")
    conformal("drift new.csv -t t.json --state s.json --level 0.2", 2, "--level 0.01")
    conformal("drift new.csv -t t.json --state other.json", 3, "not a sound drift state")
    conformal("drift new.csv -t t.json --state t.json", 2, "also an input")
    conformal("predict new.csv -t t.json -o out.csv")
    conformal("adapt out.csv -t t.json -o t.json")
    conformal("drift new.csv -t t.json --state s.json")
    assert Path("s.json").read_bytes() == before


def test_real_flights_drift(conformal):
    conformal(f"split {SAMPLES}/flights.parquet --time ts --fraction 0.125 --calibration cal.csv --test new.csv")
    conformal("calibrate cal.csv -o t.json")
    conformal("drift new.csv -t t.json --time ts", 4)


@pytest.mark.parametrize("flags", ["", "--method lac"])
def test_ready_made_scores_stay_calm_before_and_after_adapting(conformal, flags):
    old = classified(1000)
    scores = [1 - row[f"p_{row['label']}"] for row in old.to_dict("records")]
    conformal(f"calibrate {save(pd.DataFrame({'score': scores}), 'cal.csv')} {flags} -o t.json")
    conformal(f"predict {save(classified(1000, seed=1, first_id=1000), 'new.csv')} -t t.json -o out.csv")
    conformal("adapt out.csv -t t.json -o next.json")
    for threshold in ("t.json", "next.json"):
        (monitor,) = conformal(f"drift new.csv -t {threshold} --json").json["monitors"]
        assert (monitor["rows"], monitor["alarm"]) == (1000, None)


@pytest.mark.parametrize("collapse", [lambda pred: pred / 2, lambda pred: pred.clip(-0.7, 0.7), lambda pred: pred * 0])
def test_outputs_that_collapse_towards_their_middle_raise_the_alarm(collapse):
    rng = np.random.default_rng(0)
    threshold = calibrate(stream(rng, np.ones(3000)))
    alarm = drift({"pred": collapse(rng.normal(size=500))}, threshold).state.monitors["outputs"].alarm
    assert alarm.direction == "inward"


def test_an_empty_window_is_not_taken_for_calm(conformal):
    conformal(f"calibrate {save(regressed(200), 'cal.csv')} -o t.json")
    line = f"drift {save(regressed(200, seed=1).assign(day='2024-01-01'), 'new.csv')} -t t.json --time day --strict"
    conformal(line)
    conformal(f"{line} --since 2030-01-01", 3, "nothing new was tested")


@pytest.mark.parametrize(("options", "adapts"), [("", True), ("--each site", False), ("--half-life 500", False)])
def test_adapting_is_advised_only_where_it_works(conformal, options, adapts):
    conformal(f"calibrate {save(regressed(1000), 'cal.csv')} {options} -o t.json")
    result = conformal(f"drift {save(regressed(1000, seed=1, noise=3), 'new.csv')} -t t.json", 4, "Errors have grown")
    assert ("conformal adapt" in result.err) == adapts
    assert "no places in a file" in result.out


def test_a_threshold_whose_draws_follow_ids_stays_calm_on_rows_with_none():
    # Release 0.1 wrote such a threshold for rows with no id too.
    threshold = calibrate(classified(2000).drop(columns="id"), method="aps").changed(draws="id")
    calm = classified(3000, 1).drop(columns="id")
    assert not drift(calm, threshold).alarm
    assert drift(calm.assign(label=np.roll(calm.label, 1)), threshold).alarm
