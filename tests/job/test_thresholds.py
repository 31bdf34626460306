"""Which threshold a row gets: its model's, an adapted one, or one calibrated afresh. And every kind of them."""

import os
import tomllib

import numpy as np
import pandas as pd
import pytest
from nights import dated, day, deliver, job, level, morning_after, predictions, rows_of, threshold
from support import calibrate, classified, forecast_panel, read_json, regressed, save, write

import conformal_cli
from conformal_cli import DataError, Threshold, UsageError


def half_widths(name):
    rows = predictions(name)
    return ((rows.interval_upper - rows.interval_lower) / 2).to_numpy()


def test_each_row_gets_the_threshold_of_its_model():
    limits = {
        name: threshold(f"t/{name}.json", name, noise).thresholds[0].threshold for name, noise in [("a", 1), ("b", 3)]
    }
    job(threshold="t/")
    rows = deliver(0, rows_of(0).assign(model_version=np.resize(list("bba"), 30)))
    deliver(1, rows_of(1).assign(model_version=np.resize(list("abc"), 30)))
    status = morning_after(1)
    assert half_widths(0) == pytest.approx(rows.model_version.map(limits), rel=1e-5)
    assert "row 3 (line 4), column 'model_version': 'c' is a model that has no" in status.failed[f"scores/{day(1)}.csv"]
    threshold("t/c.json", "c")
    write("t/d.json", "{")
    status = morning_after(1)
    assert (list(status.failed), level()["overall"]["rows"]) == (["t/d.json"], 60)
    assert [own["models"] for own in status.to_dict()["thresholds"]] == [["a"], ["b"], ["c"]]


def test_two_models_may_each_have_a_row_in_one_file():
    threshold("t/a.json", "a"), threshold("t/b.json", "b")
    job(threshold="t/")
    deliver(0, pd.concat([rows_of(0).assign(model_version=name) for name in "ab"]))
    status = morning_after(0)
    assert (status.failed, status.to_dict()["labelled_rows"]) == ({}, 60)


def test_a_retrain_may_add_and_drop_classes():
    job(threshold="t/", adapt=True)
    for night, classes in enumerate([["cat", "dog", "fox"], ["cat", "dog", "owl", "pig"]]):
        write(
            f"t/{night}.json",
            calibrate(classified(300, 9, classes).assign(model_version=f"v{night}"), per_class=True).to_json(),
        )
        rows = classified(50, night, classes, first_id=100 * night).assign(model_version=f"v{night}")
        deliver(night, dated(rows, night), labels=("id", "label"))
        assert morning_after(night).failed == {}
        held = sum(map(lambda label, members: label in members, rows.label, predictions(night).prediction_set))
        assert level()["periods"][night]["covered"] == held


def test_a_replaced_threshold_starts_a_new_history():
    threshold(), job(adapt=True), deliver(0)
    morning_after(0)
    before = half_widths(0)
    limit = threshold(noise=2).thresholds[0].threshold
    deliver(1)
    morning_after(1)
    assert (half_widths(0) == before).all()
    assert half_widths(1) == pytest.approx(limit, rel=1e-5)
    assert [own["period"] for own in level()["periods"]] == [day(1)]


@pytest.mark.parametrize(("every", "sets"), [("day", False), ("day", True), ("hour", False), ("month", False)])
def test_adapting_is_the_replay_of_the_whole_history(every, sets):
    make, label = (classified, "label") if sets else (regressed, "y")
    write("t.json", calibrate(make(400, 99), by="site", alpha=[0.2, 0.1]).to_json())
    job('[predict]\nkeep = "*"', adapt=True, every=every)
    for night in (0, 6, 7, 31, 40):
        rows = deliver(night, dated(make(60, night, first_id=100 * night), night), labels=None)
        if night == 40:
            # A correction far back, after which the replay must start again from there.
            save(make(20, 5)[["id", label]], "labels/fix.csv")
        else:
            save(rows[["id", label]][:50], f"labels/{day(night)}.csv")
        assert not morning_after(night).failed
    labels = pd.concat([pd.read_csv(f"labels/{name}") for name in sorted(os.listdir("labels"))])
    history = {"truth": labels.drop_duplicates("id", keep="last"), "time": "ts", "every": every}
    replayed = conformal_cli.adapt("out/predictions", "t.json", **history)
    assert Threshold.load("out/thresholds/t.json").thresholds == replayed.thresholds
    issued_by = conformal_cli.adapt("out/predictions", "t.json", until=day(40), **history)
    own = conformal_cli.predict(f"scores/{day(40)}.csv", issued_by, keep="*").to_pandas()
    assert predictions(40).iloc[:, -4:].astype(str).equals(own.iloc[:, -4:].astype(str))


def test_calibrating_afresh_from_the_history_and_the_labelled_rows():
    past = regressed(100, 50)[["id", "y", "pred"]]
    save(past, "past.parquet")
    job('[calibrate]\nhistory = "past.parquet"\nalpha = 0.2', threshold=None)
    for night in range(3):
        rows = deliver(night, rows_of(night, noise=2), labels=None)
        assert morning_after(night).exit_code == 0
        assert half_widths(night) == pytest.approx(calibrate(past, alpha=0.2).thresholds[0].threshold, rel=1e-5)
        save(rows[["id", "y"]][:20], f"labels/{day(night)}.csv")
        past = pd.concat([past, rows[["id", "y", "pred"]][:20]])
    assert level()["overall"]["rows"] == 90
    write("past.parquet", "cut short")
    assert list(morning_after(2).failed) == ["past.parquet"]
    assert Threshold.load("out/thresholds/calibrated.json").provenance.rows == 160


def test_the_history_to_calibrate_on_may_have_its_labels_in_truth():
    past = classified(200)
    save(past.drop(columns="label"), "past.csv"), save(past[["id", "label"]], "labels/past.csv")
    job('[calibrate]\nhistory = "past.csv"', threshold=None)
    deliver(0, dated(classified(50, 1, first_id=1000), 0), labels=("id", "label"))
    assert morning_after(0).to_dict()["labelled_rows"] == 50
    assert Threshold.load("out/thresholds/calibrated.json").provenance.rows == 250


def test_forecasts_are_calibrated_on_the_backtest_and_the_nights_since():
    panel = forecast_panel(origins=24)
    save(panel[panel.cutoff < day(20)].assign(y=panel.y.where(panel.ds <= day(19))), "backtest.parquet")
    job('[calibrate]\nhistory = "backtest.parquet"\nseries = "unique_id"', threshold=None, time=None)
    for night in range(20, 24):
        tonight = panel[panel.cutoff == day(night)].drop(columns="y")
        save(tonight, f"scores/{day(night)}.csv")
        save(panel[panel.ds == day(night)][["unique_id", "ds", "y"]].drop_duplicates(), f"labels/{day(night)}.csv")
        assert morning_after(night).exit_code == 0
        known = panel[(panel.ds <= day(night)) & (panel.cutoff < day(night))]
        own = conformal_cli.predict(tonight, calibrate(known, series="unique_id"))
        assert predictions(night).interval_upper.tolist() == pytest.approx(own.interval_upper.tolist())
    assert [own["rows"] - own["unlabelled"] for own in level()["steps"]] == [36, 24, 12]
    assert morning_after(26).alarms == ["no_scores"]


@pytest.mark.parametrize(("steps", "keys"), [(1, ""), (3, 'cumulative = true\nside = "upper"')])
def test_ten_nights_of_forecasts_with_no_origin_and_late_actuals(steps, keys):
    panel = forecast_panel(origins=30)
    save(panel[(panel.cutoff < day(20)) & (panel.ds <= day(20))], "backtest.parquet")
    job(f'[calibrate]\nhistory = "backtest.parquet"\nseries = "unique_id"\n{keys}', threshold=None, time=None)
    issued = panel[(panel.cutoff >= day(20)) & ((panel.ds - panel.cutoff).dt.days <= steps)]
    history = pd.concat([pd.read_parquet("backtest.parquet"), issued])
    # One series is a day late on one night, and all of them on another.
    is_late = ((history.ds == day(23)) & (history.unique_id == "s0")) | (history.ds == day(26))
    arrivals = history.ds + pd.to_timedelta(is_late.astype(int), "D")
    for night in range(20, 30):
        tonight = issued[issued.cutoff == day(night)].drop(columns="y")
        save(tonight.drop(columns="cutoff"), f"scores/{day(night)}.csv")
        save(history[arrivals == day(night)][["unique_id", "ds", "y"]].drop_duplicates(), f"labels/{day(night)}.csv")
        assert morning_after(night).exit_code == 0
        threshold = calibrate(history[arrivals <= day(night)], series="unique_id", **tomllib.loads(keys))
        expected = conformal_cli.predict(tonight, threshold).interval_upper
        assert (pd.to_datetime(predictions(night).cutoff) == day(night)).all()
        assert predictions(night).interval_upper.tolist() == pytest.approx(expected.tolist())
    overall = level()["overall"]
    assert overall["rows"] - overall["unlabelled"] == (issued.ds <= day(29)).sum()
    assert overall["coverage"] > 0.8


def forecast_job(keys=""):
    job(f'[calibrate]\nhistory = "backtest.parquet"\nseries = "unique_id"\n{keys}', threshold=None, time=None)


def backtested_panel():
    panel = forecast_panel(origins=30)
    panel = panel[(panel.cutoff >= day(20)) | (panel.ds <= day(20))]
    save(panel[panel.cutoff < day(20)], "backtest.parquet")
    return panel


def deliver_forecasts(panel, night):
    """With no origin, and with the actual values so far."""
    save(panel[panel.cutoff == day(night)].drop(columns=["y", "cutoff"]), f"scores/{day(night)}.csv")
    save(panel[panel.ds <= day(night)][["unique_id", "ds", "y"]].drop_duplicates(), "labels/all.csv")


@pytest.mark.parametrize(
    ("before", "after"), [("", "cumulative = true"), ("cumulative = true", ""), ("alpha = 0.5", 'side = "upper"')]
)
def test_changed_settings_start_a_new_history_and_calibrate_on_the_old(before, after):
    panel = backtested_panel()
    for night, keys in zip(range(20, 24), [before, before, after, after], strict=True):
        forecast_job(keys), deliver_forecasts(panel, night)
        status = morning_after(night)
        assert (status.failed, status.alarms) == ({}, [])
    assert [own["origin"][:10] for own in level()["origins"]] == [day(22), day(23)]
    assert status.to_dict()["rows"] == level()["overall"]["rows"]
    threshold = calibrate(panel[panel.ds <= day(23)], series="unique_id", **tomllib.loads(after))
    expected = conformal_cli.predict(panel[panel.cutoff == day(23)], threshold).interval_upper
    assert predictions(23).interval_upper.tolist() == pytest.approx(expected.tolist())


@pytest.mark.parametrize("keys", ["", "cumulative = true"])
def test_forecasts_that_come_after_their_labels_get_only_what_was_known_before(keys):
    panel = backtested_panel()
    forecast_job(keys)
    for night in range(20, 25):
        deliver_forecasts(panel, night)
        if night not in (22, 23):
            assert morning_after(night).failed == {}
    panel.loc[panel.cutoff == day(21), "Model"] += 1
    deliver_forecasts(panel, 21), deliver_forecasts(panel, 24)
    assert morning_after(24).failed == {}
    assert [set(pd.to_datetime(predictions(night).cutoff)) for night in range(20, 25)] == [
        {pd.Timestamp(day(night))} for night in range(20, 25)
    ]
    known = calibrate(panel[panel.ds <= day(21)], series="unique_id", **tomllib.loads(keys))
    expected = conformal_cli.predict(panel[panel.cutoff == day(21)], known).interval_upper
    assert predictions(21).interval_upper.tolist() == pytest.approx(expected.tolist())


def test_the_alarms_of_a_job_that_calibrates_give_advice_that_it_can_follow():
    panel = backtested_panel()
    panel.loc[panel.cutoff >= day(20), "Model"] += 20
    forecast_job()
    for night in range(20, 30):
        deliver_forecasts(panel, night)
    messages = morning_after(29).to_dict()["messages"]
    assert messages.keys() == {"broken_model", "tolerance"}
    for (line,) in messages.values():
        assert "since in [calibrate]" in line
        assert "backtest.parquet" not in line
    save(panel[(panel.cutoff >= day(20)) & (panel.ds <= day(29))], "backtest.parquet")
    forecast_job(f'since = "{day(21)}"')
    status = morning_after(29)
    assert (status.failed, status.alarms) == ({}, [])


def test_fitted_past_values_are_not_taken_for_a_late_forecast():
    panel = backtested_panel()
    forecast_job(), deliver_forecasts(panel, 20)
    rows = panel[panel.cutoff.isin(pd.to_datetime([day(17), day(20)]))]
    save(rows.drop(columns=["y", "cutoff"]), f"scores/{day(20)}.csv")
    assert "rows of the past" in morning_after(20).failed[f"scores/{day(20)}.csv"]


@pytest.mark.filterwarnings("ignore:.*had an origin before the last label")
@pytest.mark.parametrize("cumulative", [False, True])
def test_intervals_of_totals_and_of_single_steps_are_not_judged_as_each_other(cumulative):
    panel = forecast_panel(origins=30)
    made, other = (calibrate(panel, series="unique_id", cumulative=own) for own in (cumulative, not cumulative))
    with pytest.raises(DataError, match="for totals"):
        conformal_cli.report(conformal_cli.predict(panel, made, keep="*"), other)


def binary(rows, seed):
    rng = np.random.default_rng(seed)
    p = rng.beta(0.5, 0.8, rows)
    return pd.DataFrame({"id": np.arange(rows) + 1000 * seed, "p": p, "label": (rng.random(rows) < p).astype(int)})


def documents(rows, seed):
    return binary(rows, seed).assign(query=np.arange(rows) // 5 + 1000 * seed).rename(columns={"p": "score"})


def anomalies(rows, seed):
    rng = np.random.default_rng(seed)
    label = (rng.random(rows) < 0.1 * (seed < 9)).astype(int)
    return pd.DataFrame({"id": np.arange(rows) + 1000 * seed, "score": rng.normal(3 * label), "label": label})


def two_targets(rows, seed):
    a, b = regressed(rows, seed, first_id=1000 * seed), regressed(rows, seed + 50)
    return pd.DataFrame({"id": a.id, "a": a.y, "b": b.y, "pred_a": a.pred, "pred_b": b.pred})


def several_labels(rows, seed):
    a, b = binary(rows, seed), binary(rows, seed + 50)
    return pd.DataFrame({"id": a.id, "p_a": a.p, "p_b": b.p, "y_a": a.label, "y_b": b.label})


def candidates(rows, seed):
    frame = classified(rows, seed, first_id=1000 * seed)
    lists = frame.filter(regex="^p_")
    names = [[name[2:] for name in lists]] * rows
    return frame[["id", "label"]].assign(names=names, probs=lists.to_numpy().tolist())


def folds(rows, seed):
    frame = regressed(rows, seed, first_id=1000 * seed)[["id", "y", "pred"]]
    if seed == 9:
        return frame.assign(fold=np.arange(rows) % 2)
    return frame.assign(pred_0=frame.pred, pred_1=frame.pred + 0.1).drop(columns="pred")


KINDS = {
    "aps": (lambda rows, seed: classified(rows, seed, first_id=1000 * seed), ["label"], {"method": "aps"}),
    "venn-abers": (binary, ["label"], {"method": "venn-abers"}),
    "recall": (binary, ["label"], {"method": "recall"}),
    "long table": (documents, ["label"], {"method": "recall", "example": "query", "probs": "score"}),
    "several labels": (several_labels, ["y_a", "y_b"], {"method": "recall", "label": "y_*", "probs": "p_*"}),
    "outliers": (anomalies, ["label"], {"method": "outlier", "score_column": "score"}),
    "targets": (two_targets, ["a", "b"], {"label": "a,b", "pred": "pred_a,pred_b"}),
    "lists": (candidates, ["label"], {"probs": "probs", "candidates": "names", "partial": True}),
    "folds": (folds, ["y"], {"method": "cv+", "fold": "fold"}),
}


@pytest.mark.filterwarnings("ignore:mean recall leaves out")
@pytest.mark.parametrize(("make", "labels", "options"), KINDS.values(), ids=KINDS)
def test_every_kind_gets_the_report_of_its_predictions(make, labels, options):
    write("t.json", calibrate(make(400, 9), **options).to_json())
    job()
    for night in (0, 8):
        rows = dated(make(100, night), night)
        # Of a long table, the labels also list items that were never scored.
        save(rows.drop(columns=labels)[rows.id % 5 > 0], f"scores/{day(night)}.parquet")
        save(rows[[*rows.columns.intersection(["id", "query"]), *labels]], f"labels/{day(night)}.csv")
    status = morning_after(8)
    assert (status.failed, status.alarms) == ({}, [])
    own = conformal_cli.report("out/predictions", "t.json", truth="labels", time="ts", every="day").to_dict()
    assert read_json("out/report.json")["levels"] == own["levels"]


def test_labels_may_list_one_class_and_have_other_names():
    write("t.json", calibrate(binary(400, 9)).to_json())
    job('[predict]\nreview = "review/"', id="id=case", missing_label=0)
    rows = deliver(0, dated(binary(100, 0), 0), labels=None)
    save(rows[rows.label == 1][["id"]].rename(columns={"id": "case"}), "labels/frauds.csv")
    assert morning_after(0).exit_code == 0
    assert level()["classes"][1]["rows"] == rows.label.sum()
    assert level()["overall"].items() >= conformal_cli.report(rows, "t.json").to_dict()["levels"][0]["overall"].items()
    assert len(predictions(0)) + len(pd.read_parquet(f"review/{day(0)}.parquet")) == 100
    assert set(predictions(0).route) == {"auto"}


@pytest.mark.parametrize(
    ("text", "keys", "says"),
    [
        ("", {"scoers": "x"}, "unknown field `scoers`"),
        ("", {"every": "night"}, "every"),
        ("", {"time": None}, "needs time"),
        ("", {"threshold": None}, "either threshold or"),
        ("", {"output": "scores/out"}, "lies in the input"),
        ("[alarms]\nno_score = 3", {}, "unknown field `no_score`"),
        ("[alarms]\nsince = 'May'", {}, "ISO 8601"),
        ("[predict]\nroot = true", {}, "'root' is not an option"),
        ("[predict]\nroute = true", {}, "is for prediction sets"),
        ("[predict]\nonline = true", {}, "adapt = true"),
        ("[report]\nfail_under = 90", {}, "is a share"),
        ("[report", {}, "job.toml: Expected"),
    ],
)
def test_a_wrong_job_file_is_refused(text, keys, says):
    threshold(), job(text, **keys), deliver(0)
    with pytest.raises(UsageError, match=says):
        morning_after(0)
    assert not os.path.exists("out/predictions")


def test_what_a_kind_cannot_do_is_refused_before_any_file_comes():
    write("t.json", calibrate(binary(400, 9), method="recall").to_json())
    job(adapt=True)
    with pytest.raises(UsageError, match=r"t\.json: .*adapt"):
        morning_after(0)


@pytest.mark.parametrize(("second", "says"), [("a", "both for the model 'a'"), (None, "records no model")])
def test_thresholds_that_cannot_be_told_apart_are_refused(second, says):
    threshold("t/a.json", "a"), threshold("t/b.json", second, noise=2), job(threshold="t/")
    with pytest.raises(DataError, match=says):
        morning_after(0)
