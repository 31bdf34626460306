"""The nights after the first: outputs that join the history, late actual values, hold-outs and holidays."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import calibrate, forecast_panel, read_json, save

import conformal_cli

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")
ROWS = forecast_panel(origins=26)
ACTUALS = ROWS[["unique_id", "ds", "y"]].drop_duplicates()
NIGHTS = pd.date_range("2024-01-21", periods=4)
BACKTEST = ROWS[(ROWS.cutoff < NIGHTS[0]) & (ROWS.ds <= NIGHTS[0])]
CALIBRATE = "calibrate backtest.parquet outputs/ --series unique_id --truth actuals.csv -o t.json"


def tonight(night, steps=3):
    rows = ROWS[(ROWS.cutoff == night) & ((ROWS.ds - night).dt.days <= steps)]
    return rows.drop(columns=["y", "cutoff"])


@pytest.mark.parametrize(("late", "steps"), [(["s0"], 3), (["s0"], 1), (ROWS.unique_id, 3), (ROWS.unique_id, 1)])
def test_late_actuals_change_no_origin_in_any_mix_of_formats(conformal, late, steps):
    save(BACKTEST, "backtest.parquet")
    Path("outputs").mkdir()
    conformal("calibrate backtest.parquet --series unique_id -o t.json")
    for night, ending in zip(NIGHTS, ["csv", "parquet", "jsonl", "csv"], strict=True):
        is_late = ACTUALS.unique_id.isin(late) & (ACTUALS.ds == night) & (night == NIGHTS[2])
        save(ACTUALS[(ACTUALS.ds <= night) & ~is_late], "actuals.csv")
        if night > NIGHTS[0]:
            conformal(CALIBRATE)
        save(tonight(night, steps), "tonight.csv")
        output = f"outputs/{night.day}.{ending}"
        assert conformal(f"predict tonight.csv -t t.json -o {output}").err == ""
        assert (
            conformal(f"predict tonight.csv -t t.json --origin-at {night.date()}").out
            == conformal("predict tonight.csv -t t.json").out
        )
    issued = ROWS[ROWS.cutoff.isin(NIGHTS) & ((ROWS.ds - ROWS.cutoff).dt.days <= steps) & (ROWS.ds <= NIGHTS[-1])]
    expected = calibrate(pd.concat([BACKTEST, issued]), series="unique_id")
    assert read_json("t.json")["thresholds"] == expected.to_dict()["thresholds"]


def test_later_steps_alone_keep_their_origin():
    threshold = calibrate(BACKTEST, series="unique_id")
    rows = tonight(NIGHTS[0])
    assert (conformal_cli.predict(rows[rows.ds > NIGHTS[1]], threshold).cutoff == NIGHTS[0]).all()


def test_a_forecast_that_is_issued_again_spoils_nothing(conformal):
    again = BACKTEST[(BACKTEST.unique_id == "s0") & (BACKTEST.cutoff == "2024-01-10")].assign(Model=5.0)
    files = f"{save(BACKTEST, 'a.csv')} {save(again, 'b.csv')}"
    conformal(f"calibrate {files} --series unique_id -o t.json")
    assert conformal(f"report {files} -t t.json --json").overall["rows"] == len(BACKTEST) + 3
    conformal(f"calibrate {save(pd.concat([BACKTEST, again]), 'c.csv')} b.csv --series unique_id", 3, "more than one")
    conformal(f"calibrate a.csv {save(BACKTEST.assign(Model=1.0), 'd.csv')} --series unique_id", 3, "more than one")


def test_a_hold_out_takes_its_origin_from_a_flag_and_goes_on(conformal):
    rows = forecast_panel(40, 5)
    first, later = rows[rows.cutoff == "2024-01-01"], rows[rows.cutoff == "2024-01-04"]
    save(first.drop(columns="cutoff"), "held.csv")
    conformal("calibrate held.csv --series unique_id", 3, "--origin-at WHEN")
    conformal("calibrate held.csv --series unique_id --origin-at 2024-01-01 -o t.json")
    assert read_json("t.json")["thresholds"] == calibrate(first, series="unique_id").to_dict()["thresholds"]
    conformal(f"predict {save(later.drop(columns='cutoff'), 'new.csv')} -t t.json -o out.parquet")
    both = conformal("calibrate held.csv out.parquet --series unique_id --origin-at 2024-01-01").json
    assert both["thresholds"] == calibrate(pd.concat([first, later]), series="unique_id").to_dict()["thresholds"]


def trading_days(steps):
    days = pd.bdate_range("2024-01-02", periods=70).drop(pd.to_datetime(["2024-01-15", "2024-02-19", "2024-03-29"]))
    rows = forecast_panel(1, len(days) - steps, steps)
    return rows.assign(**{name: days[(rows[name] - rows.cutoff.min()).dt.days] for name in ("ds", "cutoff")})


@pytest.mark.parametrize("cumulative", [False, True])
@pytest.mark.parametrize("steps", [1, 5])
def test_a_holiday_gives_no_unbounded_interval(conformal, steps, cumulative):
    rows = trading_days(steps)
    save(rows[rows.ds <= "2024-03-28"], "history.csv")
    assert conformal(f"calibrate history.csv --series unique_id -o t.json {'--cumulative' * cumulative}").err == ""
    new = rows[rows.cutoff == "2024-03-28"].drop(columns="y")
    told = conformal(f"predict {save(new, 'new.csv')} -t t.json --strict --keep ds")
    assert "inf" not in told.out
    result = conformal_cli.predict(new.drop(columns="cutoff"), "t.json")
    assert (result.cutoff == "2024-03-28").all()
    assert np.isfinite(result.interval_upper).all()
    further = pd.concat([new, new.tail(1).assign(ds=new.ds.max() + pd.offsets.BDay())])
    conformal(f"predict {save(further, 'new.csv')} -t t.json", says=f"1 row lay beyond step {steps}")
