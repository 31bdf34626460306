"""Forecasts through the commands: the libraries' files, the report, and what is refused."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import calibrate, covered, forecast_panel, read_json, save, write

import conformal_cli

ROWS = forecast_panel()
LAST = ROWS.ds.max()
TONIGHT = forecast_panel(origins=1, start=LAST, seed=1).drop(columns=["y", "cutoff"])


@pytest.fixture
def nightly(conformal):
    conformal(f"calibrate {save(ROWS, 'history.csv')} --series unique_id -o t.json")
    save(TONIGHT, "tonight.csv")


def limits(name="t.json"):
    return read_json(name)["thresholds"]


def test_the_nightly_job_is_silent(conformal, nightly):
    assert conformal("predict tonight.csv -t t.json -o out.csv").err == ""
    result = pd.read_csv("out.csv", parse_dates=["cutoff"])
    assert list(result) == ["unique_id", "ds", "Model", "cutoff", "interval_lower", "interval_upper"]
    assert (result.cutoff == LAST).all()
    assert "no finite-sample guarantee" in read_json("t.json")["guarantee"]


def test_actuals_may_come_apart_under_other_names_and_late(conformal, nightly):
    pending = pd.concat([ROWS.drop(columns="y"), TONIGHT.assign(cutoff=LAST)])
    actuals = ROWS[["unique_id", "ds", "y"]].drop_duplicates()
    save(pending, "log.parquet")
    save(actuals.rename(columns={"ds": "date"}), "actuals.csv")
    line = "calibrate log.parquet --series unique_id --truth actuals.csv --id ds=date -o u.json"
    assert conformal(line).err == ""
    assert limits("u.json") == limits()
    conformal("predict log.parquet -t u.json --online --truth actuals.csv")
    save(actuals.iloc[1:].rename(columns={"ds": "date"}), "actuals.csv")
    conformal(line, says="1 row of log.parquet that had no label")
    conformal(f"{line} --missing-label 0", 2, "--until")
    conformal(f"{line} --missing-label 0 --until 2024-01-24")
    assert sum(entry["n"] for entry in limits("u.json")) == len(ROWS)


def test_a_series_of_several_columns_must_be_named_whole(conformal, nightly):
    number = ROWS.unique_id.str[1:].astype(int)
    save(ROWS.drop(columns="unique_id").assign(store=number // 4, item=number % 4), "rows.csv")
    conformal(
        "calibrate rows.csv --series store --pred Model", 3, "more than one forecast of the series '0' for 2024-01-02"
    )
    conformal("calibrate rows.csv --series store,item -o u.json")
    assert limits("u.json") == limits()


def test_the_model_is_named_where_there_are_several(conformal):
    save(ROWS.assign(Other=1.0, **{"Other-lo-80": 0.0}), "rows.csv")
    conformal("calibrate rows.csv --series unique_id", 3, "--pred COL")


def test_prophet_has_one_series_and_forecasts_the_past_too(conformal):
    one = forecast_panel(1, 60).rename(columns={"Model": "yhat"}).drop(columns="unique_id")
    save(one.assign(yhat_lower=one.yhat - 1, yhat_upper=one.yhat + 1), "cv.csv")
    save(pd.DataFrame({"ds": pd.date_range("2024-01-01", "2024-03-06"), "yhat": 9.0}), "future.csv")
    conformal("inspect cv.csv", 3, "--series none")
    conformal("calibrate cv.csv --series none -o t.json")
    conformal("predict future.csv -t t.json", 3, "--since")
    conformal("predict future.csv -t t.json --since 2024-03-04 -o out.csv")
    assert np.isfinite(pd.read_csv("out.csv").interval_upper).tolist() == [True] * 3


def test_darts_names_its_forecasts_as_the_actuals_and_saves_no_origin(conformal):
    one = forecast_panel(1, 60)
    third = one[(one.ds - one.cutoff).dt.days == 3]
    save(third[["ds", "Model"]].rename(columns={"Model": "y"}), "forecasts.csv")
    save(third[["ds", "y"]], "actuals.csv")
    conformal("calibrate forecasts.csv --series none", 3, "--step 1")
    conformal("calibrate forecasts.csv --step 3", 3, "--pred 'y' --label 'y' --truth FILE")
    conformal("calibrate forecasts.csv --step 3 --pred y --label y --truth actuals.csv -o t.json")
    assert limits() == json.loads(calibrate(third.assign(h=3), series="unique_id", step="h").to_json())["thresholds"]
    conformal("predict forecasts.csv -t t.json --step 3 -o out.csv")
    write("new.csv", "ds,y\n2024-03-06,9\n")
    conformal("predict new.csv -t t.json", 2, "--step")
    assert "inf" not in conformal("predict new.csv -t t.json --step 3").out


def test_a_step_beyond_the_last_is_unbounded_and_counted(conformal, nightly):
    save(TONIGHT.assign(ds=TONIGHT.ds + pd.Timedelta("1D")), "late.csv")
    result = conformal("predict late.csv -t t.json --origin-at 2024-01-23", says="12 rows lay beyond step 3")
    assert (result.out.count("-inf,inf"), result.err.count("warning")) == (12, 1)
    told = conformal("predict late.csv -t t.json --origin-at 2024-01-24").out
    assert "inf" not in told
    assert conformal("predict late.csv -t t.json", says=["too early for 12 forecasts", "--origin-at"]).out == told


def test_each_series_goes_on_from_its_own_end():
    short = ROWS[(ROWS.unique_id != "s0") | (ROWS.ds <= "2024-01-15")]
    new = pd.DataFrame({"unique_id": ["s0", "s1"], "ds": pd.to_datetime(["2024-01-16", "2024-01-24"]), "Model": 9.0})
    result = conformal_cli.predict(new, calibrate(short, series="unique_id"))
    assert (result.ds - result.cutoff).dt.days.tolist() == [1, 1]


def test_hindsight_is_warned_of(conformal, nightly):
    conformal("predict history.csv -t t.json", says="720 rows had an origin before the last label")
    conformal("report history.csv -t t.json", says="use predict --online")


def test_the_report_slices_by_step_series_and_origin(conformal, nightly):
    conformal("predict history.csv -t t.json --online -o out.parquet")
    rows = pd.read_parquet("out.parquet").astype({"y": float})
    hit = pd.Series(covered(rows))
    result = conformal("report out.parquet -t t.json --json")
    level = result.json["levels"][0]
    assert (result.err, level["periods"]) == ("", [])
    for name, key, by in (("steps", "step", rows.index % 3 + 1), ("series", "series", rows.unique_id)):
        assert {own[key]: own["coverage"] for own in level[name]} == pytest.approx(hit.groupby(by).mean().to_dict())
    assert [own["coverage"] for own in level["origins"]] == pytest.approx(hit.groupby(rows.cutoff).mean().tolist())
    assert (level["trend"][0]["origins"], len(level["trend"])) == ("2024-01-01 to 2024-01-02", 12)
    unaided = conformal("report out.parquet --series unique_id --alpha 0.1 --json").json["levels"][0]
    assert unaided == level
    assert conformal("report out.parquet -t t.json --to csv").out.count(",series,") == 12
    assert conformal("report out.parquet -t t.json --to html").out.count("among the worst covered") == 2
    conformal("report out.parquet -t t.json --check", 2, ["not independent", "--fail-under"])
    write("again.parquet", Path("out.parquet").read_bytes())
    conformal("report out.parquet again.parquet -t t.json", 3, "the series, origin and time of 720 rows repeat")
    # Another night's threshold speaks for these predictions too.
    conformal("calibrate history.csv --series unique_id --until 2024-01-20 -o u.json")
    assert conformal("report out.parquet -t u.json").err == ""


def test_the_report_fits_a_screen_and_names_only_series_that_are_really_low(conformal):
    rows = forecast_panel(300, 40, 14).assign(interval_lower=-1.0, interval_upper=1.0)
    # All the steps of a forecast miss together, one time in ten, and six in ten for one series.
    missed = np.random.default_rng(0).random(300 * 40).repeat(14) < np.where(rows.unique_id == "s7", 0.6, 0.1)
    line = f"report {save(rows.assign(y=2.0 * missed), 'rows.parquet')} --series unique_id --alpha 0.1"
    level = conformal(f"{line} --json").json["levels"][0]
    assert level["low_series"] == ["s7"]
    assert (level["nonzero"]["rows"], level["nonzero"]["coverage"]) == (missed.sum(), 0)
    shown = conformal(line).out
    assert len(shown.splitlines()) <= 24
    assert "1 of 300 series" in shown
    assert f"Coverage of the other {missed.sum():,} is 0.0%" in shown
    save(rows.assign(y=0.5), "rows.parquet")
    assert "Most actual values" not in conformal(line).out


def test_many_series_add_up_across_chunks(small_chunks):
    rows = forecast_panel(5000, 2, 1).sample(frac=1, random_state=0)
    small_chunks(rows=900)
    report = conformal_cli.report(rows.assign(a=0, b=20), series="unique_id", lower="a", upper="b").to_dict()
    expected = (rows.y <= 20).groupby(rows.unique_id).sum().to_dict()
    assert {own["series"]: own["covered"] for own in report["levels"][0]["series"]} == expected


def test_another_tools_intervals_are_judged(conformal):
    write("own.csv", "y,a,b,interval_lower,interval_upper\n0,-1,1,9,9\n1,-1,1,9,9\n0.5,-1,1,9,9\n3,-1,1,9,9\n")
    result = conformal("report own.csv --lower a --upper b --alpha 0.2 --json")
    assert (result.overall["coverage"], result.overall["winkler"], result.err) == (0.75, 2 + 10 * 2 / 4, "")
    conformal("report own.csv --lower b --upper a", 3, "does not make an interval")
    conformal("report own.csv --lower a", 2, "both ends")
    write("own.csv", "y,a,b\n0,-1,1\n0,,\n")
    conformal("report own.csv --lower a --upper b", 3, "row 2")


def test_inspect_points_to_series_and_spells_the_reading_out(conformal, nightly):
    conformal("inspect history.csv", 3, "--series 'unique_id'")
    command = conformal("inspect history.csv --series unique_id --json").json["command"]
    assert "--time ds" in command
    conformal(command.removeprefix("conformal "))
    assert limits("threshold.json") == limits()
    assert "12 series, 3 steps of 1 day" in conformal("inspect t.json").out


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("calibrate history.csv --series unique_id --method auto", "forecasts take --method"),
        ("calibrate history.csv --series unique_id --delta 0.1", "--delta"),
        ("calibrate history.csv --series unique_id --sigma y", "--sigma"),
        ("calibrate history.csv --series ds", "different columns"),
        ("calibrate history.csv --series unique_id --step 0", "counts from 1"),
        ("predict tonight.csv -t t.json --quantiles 0.5", "--quantiles"),
        ("predict history.csv -t t.json --origin-at 2024-01-01", "no origins"),
        ("predict history.csv -t t.json --online --delay 3", "--delay"),
        ("predict history.csv -t t.json --online --save u.json", "--save"),
        ("drift history.csv -t t.json", "cannot watch forecasts"),
        ("adapt history.csv -t t.json", "Run calibrate"),
        ("report history.csv -t t.json --alpha 0.1", "--alpha"),
    ],
)
def test_what_has_no_meaning_is_refused(conformal, nightly, line, says):
    conformal(line, 2, says)


@pytest.mark.parametrize(
    ("column", "value", "says"),
    [
        ("ds", "2024-01-01", "not after its 'cutoff'"),
        ("cutoff", "soon", "is not a time"),
        ("unique_id", "", "a series is needed"),
        ("y", "1e35", "the limit for forecasts"),
    ],
)
def test_a_bad_row_is_named_or_set_aside(conformal, column, value, says):
    rows = ROWS.astype(str)
    rows.loc[40, column] = value
    conformal(f"calibrate {save(rows, 'rows.csv')} --series unique_id", 3, ["row 41", says])
    conformal("calibrate rows.csv --series unique_id --rejects bad.csv -o t.json")
    assert limits() == calibrate(ROWS.drop(40), series="unique_id").to_dict()["thresholds"]


def test_too_short_a_history_is_refused(conformal):
    conformal(
        f"calibrate {save(forecast_panel(2, 3), 'rows.csv')} --series unique_id", 3, "9 past forecasts are needed"
    )
    conformal(f"calibrate {save(ROWS.assign(y=np.nan), 'rows.csv')} --series unique_id", 3, "no forecast with a label")


DAMAGE = {
    "a threshold": lambda file: file["thresholds"].pop(),
    "a name": lambda file: file["series_history"]["series"]["names"].pop(),
    "a time": lambda file: file["series_history"]["times"].pop(),
    "the counts": lambda file: file["series_history"]["pools"][0].update(counts="AAAA"),
    "a step": lambda file: file["series_history"]["pools"][0].update(last_step=2),
    "the levels": lambda file: file["series_history"]["errors"].pop("levels"),
    "the history": lambda file: file.pop("series_history"),
}


@pytest.mark.parametrize("lost", DAMAGE)
def test_a_damaged_threshold_is_refused(conformal, nightly, lost):
    file = read_json("t.json")
    DAMAGE[lost](file)
    Path("t.json").write_text(json.dumps(file))
    conformal("predict tonight.csv -t t.json", 3, "not a sound threshold file")


def test_dates_in_an_unnamed_index_can_be_the_time(conformal, nightly):
    ROWS.set_index("ds").rename_axis(None).to_csv("indexed.csv")
    conformal("calibrate indexed.csv --series unique_id", 3, ["--time COL", "'' (text: '2024-01-02'"])
    assert conformal("calibrate indexed.csv --series unique_id --time ''").json["thresholds"] == limits()


def test_steps_that_count_from_zero_stop_the_run_even_with_rejects(conformal):
    save(ROWS.assign(ahead=(ROWS.ds - ROWS.cutoff).dt.days - 1).drop(columns="cutoff"), "a.csv")
    conformal("calibrate a.csv --series unique_id --step ahead --rejects bad.csv", 3, ["row 1", "add 1"])


@pytest.mark.parametrize(("known", "given"), [("007", "7"), ("7", "007"), ("north", "North")])
def test_a_series_that_lost_its_zeros_or_case_is_new_with_a_warning(conformal, known, given):
    first = ROWS.unique_id.iloc[0]
    conformal(f"calibrate {save(ROWS.replace({first: known}), 'a.csv')} --series unique_id -o t.json")
    conformal(f"predict {save(TONIGHT.replace({first: given}), 'b.csv')} -t t.json", says="--allow near-match")
    conformal("predict b.csv -t t.json --strict --allow near-match")
    conformal(f"predict {save(TONIGHT.replace({first: given + 'x'}), 'b.csv')} -t t.json --strict")


def test_case_tells_series_apart_where_it_did_in_the_history(conformal):
    first, second = ROWS.unique_id.unique()[:2]
    save(ROWS.replace({first: "ab", second: "AB"}), "a.csv")
    conformal("calibrate a.csv --series unique_id -o t.json")
    conformal(f"predict {save(TONIGHT.replace({first: 'aB', second: 'AB'}), 'b.csv')} -t t.json --strict")


def test_a_night_of_mostly_new_series_is_warned_of(conformal, nightly):
    save(TONIGHT.assign(unique_id="shop " + TONIGHT.unique_id), "renamed.csv")
    conformal("predict renamed.csv -t t.json", says=f"most rows ({len(TONIGHT)}) are of series that the history lacks")


def test_a_stray_time_is_named_as_the_cause_of_a_short_period(conformal):
    rows = ROWS.copy()
    rows.loc[rows.index[-1], "ds"] += pd.Timedelta(hours=1)
    conformal(f"calibrate {save(rows, 'a.csv')} --series unique_id", says=["A step is 1 hour", "stray time"])
