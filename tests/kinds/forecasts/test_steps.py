"""Periods and steps, however the times are spaced and written."""

import pandas as pd
import pytest
from support import calibrate, forecast_panel, read_json, save

import conformal_cli

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")
PERIODS = {
    "min": "1 minute",
    "15min": "15 minutes",
    "h": "1 hour",
    "D": "1 day",
    "B": "1 weekday",
    "W": "1 week",
    "4W": "4 weeks",
    "MS": "1 month",
    "ME": "1 month",
    "BMS": "1 business month",
    "BME": "1 business month",
    "QE": "1 quarter",
    "YS": "1 year",
}


def rows_by_step(threshold):
    rows = {}
    for entry in threshold.thresholds:
        rows[entry.step] = rows.get(entry.step, 0) + entry.n
    return rows


def goes_on(rows, period):
    """Calibrates on all but the last origin, whose forecasts must get the same with and without it."""
    last = rows.cutoff.max()
    threshold = calibrate(rows[rows.ds <= last], series="unique_id")
    assert f"3 steps of {period}," in conformal_cli.inspect(threshold)["summary"][0]
    assert rows_by_step(threshold) == {1: 12 * 19, 2: 12 * 18, 3: 12 * 17}
    tonight = rows[rows.cutoff == last].drop(columns="y")
    told, untold = (conformal_cli.predict(new, threshold) for new in (tonight, tonight.drop(columns="cutoff")))
    assert told.interval_upper.equals(untold.interval_upper)
    assert (untold.cutoff == last).all()
    assert told.interval_upper.max() < float("inf")


@pytest.mark.parametrize("freq", PERIODS)
def test_periods_from_minutes_to_years(freq):
    goes_on(forecast_panel(freq=freq), PERIODS[freq])


@pytest.mark.parametrize("zone", ["Europe/London", "Europe/Berlin", "America/New_York"])
@pytest.mark.parametrize(("freq", "start"), [("D", "2024-10-20"), ("D", "2024-03-17"), ("MS", "2024-01-01")])
def test_a_change_of_the_clocks_is_no_step(zone, freq, start):
    goes_on(forecast_panel(freq=freq, start=pd.Timestamp(start, tz=zone)), PERIODS[freq])


def test_months_that_lack_the_day():
    rows = forecast_panel(freq="MS")
    on_30th = {name: rows[name].map(lambda time: time + pd.DateOffset(day=30)) for name in ("ds", "cutoff")}
    goes_on(rows.assign(**on_30th), "1 month")


@pytest.mark.parametrize(("freq", "late"), [("D", "3h12s"), ("D", "23h"), ("MS", "14D"), ("B", "18h"), ("h", "37min")])
@pytest.mark.parametrize("steps", [1, 3])
def test_an_origin_may_be_any_moment(freq, late, steps):
    rows = forecast_panel(freq=freq, steps=steps)
    ran = rows.cutoff + pd.Timedelta(late) + pd.to_timedelta(rows.index // steps % 20 % 3, "s")
    assert rows_by_step(calibrate(rows.assign(cutoff=ran), series="unique_id")) == dict.fromkeys(
        range(1, steps + 1), 240
    )


def test_origins_a_week_apart_do_not_make_a_day_ahead_a_week_ahead():
    rows = forecast_panel(origins=70, steps=1)
    threshold = calibrate(rows[rows.cutoff.dt.day_of_week == 0], series="unique_id")
    result = conformal_cli.predict(forecast_panel(1, 1, 2, start="2024-06-01"), threshold)
    assert (result.interval_upper < float("inf")).tolist() == [True, False]


@pytest.mark.parametrize("freq", ["h", "B", "W", "ME", "BME", "QS"])
def test_steps_in_the_place_of_origins(freq):
    rows = forecast_panel(freq=freq)
    if freq == "W":
        # Series need not share their day of the week.
        days = pd.to_timedelta(rows.unique_id.str[1:].astype(int) % 3, "D")
        rows = rows.assign(ds=rows.ds + days, cutoff=rows.cutoff + days)
    stepped = rows.drop(columns="cutoff").assign(h=rows.index % 3 + 1)
    by_origin, by_step = calibrate(rows, series="unique_id"), calibrate(stepped, series="unique_id", step="h")
    assert by_origin.thresholds == by_step.thresholds
    first = conformal_cli.predict(rows, by_origin, online=True)
    assert conformal_cli.predict(stepped, by_step, online=True).interval_upper.equals(first.interval_upper)


SPELLINGS = {
    "": lambda times: times.dt.strftime("%d %b %Y"),
    "--time-format %d/%m/%Y": lambda times: times.dt.strftime("%d/%m/%Y"),
    "--time-format %Y%m%d": lambda times: times.dt.strftime("%Y%m%d"),
    "--time-format epoch": lambda times: times.astype("M8[ms]").astype("int64"),
    " ": lambda times: times.dt.day_of_year,
}


@pytest.mark.parametrize("flags", SPELLINGS)
def test_tonights_output_joins_the_history_in_any_spelling(conformal, flags):
    rows = forecast_panel(start="2024-01-20")
    spelt = rows.assign(ds=SPELLINGS[flags](rows.ds), cutoff=SPELLINGS[flags](rows.cutoff))
    last = rows.cutoff.max()
    save(spelt[rows.ds <= last], "history.csv")
    save(spelt[rows.cutoff == last].drop(columns=["y", "cutoff"]), "tonight.csv")
    save(spelt[["unique_id", "ds", "y"]].drop_duplicates(), "actuals.csv")
    conformal(f"calibrate history.csv --series unique_id {flags} -o t.json")
    assert (
        read_json("t.json")["thresholds"]
        == calibrate(rows[rows.ds <= last], series="unique_id").to_dict()["thresholds"]
    )
    conformal("predict tonight.csv -t t.json -o out.csv")
    report = conformal("report out.csv -t t.json --truth actuals.csv --json").json["levels"][0]
    assert [(own["step"], own["rows"], own["unlabelled"]) for own in report["steps"]] == [
        (1, 12, 0),
        (2, 12, 0),
        (3, 12, 0),
    ]
    conformal(f"calibrate out.csv --series unique_id --truth actuals.csv {flags} --alpha 0.2")


def test_numbers_that_spell_dates_must_be_named_as_one_or_the_other(conformal):
    rows = forecast_panel(start="2024-01-20")
    spell = SPELLINGS["--time-format %Y%m%d"]
    save(rows.assign(ds=spell(rows.ds), cutoff=spell(rows.cutoff)), "rows.csv")
    conformal("calibrate rows.csv --series unique_id", 3, ["--time-format %Y%m%d", "--time-format ordinal"])
    conformal("calibrate rows.csv --series unique_id --time-format ordinal")


def test_times_with_and_without_a_zone_are_not_compared(conformal):
    rows = forecast_panel(freq="h")
    zoned = rows.assign(ds=rows.ds.dt.tz_localize("Asia/Tokyo"))
    conformal(f"calibrate {save(zoned, 'mixed.parquet')} --series unique_id", 3, "--time-format ISO8601")
    conformal(f"calibrate {save(rows, 'rows.csv')} --series unique_id -o t.json")
    for name in ("new.parquet", "new.csv"):
        conformal(f"predict {save(zoned.drop(columns='cutoff'), name)} -t t.json", 3, "has a zone")


@pytest.mark.parametrize(("freq", "finer", "rows"), [("MS", "D", 3), ("D", "h", 3), ("B", "D", 2)])
def test_forecasts_of_another_period_are_warned_of(conformal, freq, finer, rows):
    history = forecast_panel(freq=freq, start="2024-01-05")
    history = history[history.ds <= "2024-02-02"] if freq == "B" else history
    conformal(f"calibrate {save(history, 'rows.csv')} --series unique_id -o t.json")
    new = forecast_panel(1, 1, freq=finer, start=history.ds.max()).drop(columns="cutoff")
    conformal(f"predict {save(new, 'new.csv')} -t t.json", says=f"{rows} rows lay no whole number of periods")


def test_a_backtest_warns_of_origins_inside_a_period(conformal):
    rows = forecast_panel(freq="MS")
    save(rows.assign(cutoff=rows.cutoff + pd.Timedelta("2D")), "rows.csv")
    conformal("calibrate rows.csv --series unique_id -o t.json")
    conformal("predict rows.csv -t t.json --online", says="origins fall inside periods")


@pytest.mark.parametrize("step", ["3", "horizon", "falling"])
def test_steps_must_rise_within_a_forecast(conformal, step):
    rows = forecast_panel().sample(frac=1, random_state=0)
    days = (rows.ds - rows.cutoff).dt.days
    save(rows.assign(horizon=3, falling=4 - days, right=days), "rows.csv")
    line = "calibrate rows.csv --series unique_id --pred Model -o t.json"
    conformal(f"{line} --step {step}", 3, "its step is no higher")
    conformal(f"{line} --step right")
    conformal(f"predict rows.csv -t t.json --step {step} --keep y", 3, "its step is no higher")


def test_series_may_have_calendars_of_their_own(conformal):
    rows = forecast_panel()
    rows["step"] = (rows.ds - rows.cutoff).dt.days
    rows.loc[rows.unique_id == "s0", "ds"] += pd.Timedelta("1D")
    conformal(f"calibrate {save(rows, 'rows.csv')} --series unique_id --pred Model --step step")


def test_a_told_step_must_agree_only_with_steps_that_were_counted(conformal):
    rows = forecast_panel()
    third = rows[(rows.ds - rows.cutoff).dt.days == 3]
    conformal(f"calibrate {save(rows, 'rows.csv')} --series unique_id -o counted.json")
    conformal(f"calibrate {save(third, 'third.csv')} --series unique_id --step 3 -o told.json")
    conformal("predict third.csv -t counted.json --step 3")
    save(third.assign(ds=third.ds + pd.Timedelta("1D")), "after_a_holiday.csv")
    conformal("predict after_a_holiday.csv -t counted.json --step 3", 3, "Leave --step out")
    assert "inf" not in conformal("predict after_a_holiday.csv -t told.json --step 3").out
