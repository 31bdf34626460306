"""Each label counts once: by replay with no memory, and step by step with a list of rows."""

import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, advice, calibrate, classified, covered, errors, regressed, save

import conformal_cli
from conformal_cli import ConformalWarning, DataError, Threshold, adapt, drift, limits, predict


def counted(threshold):
    loosest = [entry for entry in threshold.thresholds if entry.alpha == threshold.alphas[0]]
    return sum(entry.tracking.labels for entry in loosest if entry.tracking)


def customers(count, seed, scale=1):
    """Half a percent of them are positive."""
    rng = np.random.default_rng(seed)
    p = rng.beta(0.3, 60, count).round(5)
    return pd.DataFrame({"id": np.arange(count), "p": p * scale, "label": (rng.random(count) < p).astype(int)})


@pytest.mark.parametrize("way", ["sets.parquet", "sets.csv", "online", "online with no id"])
def test_the_same_customers_count_every_night(conformal, way):
    calibrate(customers(5000, 0), output="t.json")
    for night in range(1, 6):
        rows = customers(1000, night, 1 if night == 1 else 3)
        if way.startswith("online"):
            save(rows.drop(columns="id") if way.endswith("id") else rows, "scores.csv")
            conformal("predict scores.csv -t t.json --online --save t.json --strict")
        else:
            conformal(f"predict {save(rows.drop(columns='label'), 'scores.csv')} -t t.json --keep '*' -o {way}")
            conformal(f"adapt {way} --truth {save(rows[['id', 'label']], 'labels.csv')} -t t.json -o t.json --strict")
    assert counted(Threshold.load("t.json")) == 5000


def test_a_folder_of_the_same_customers_counts_every_night_once():
    threshold = calibrate(customers(5000, 0))
    for number, night in enumerate([1, 2, 3, 2]):
        save(predict(customers(1000, night), threshold, keep="*"), f"sets/{number}.parquet")
    assert counted(adapt("sets", threshold)) == 3000
    assert [finding.rows for finding in drift("sets", threshold, state="s.json").findings] == [3000, 3000]


def forecasts_of_one_day():
    """Three origins forecast it, each at its own horizon, and all say the same."""
    rng = np.random.default_rng(0)
    calibration = pd.DataFrame({"h": np.repeat([1, 2, 3], 100), "pred": 100.0, "y": rng.normal(100, 3, 300)})
    threshold = calibrate(calibration, by="h")
    series = [f"s{number}|day3" for number in range(50)]
    issued = [predict(pd.DataFrame({"id": series, "h": h, "pred": 100.0}), threshold) for h in (3, 2, 1)]
    return threshold, issued, pd.DataFrame({"id": series, "y": rng.normal(100, 3, 50)})


def test_one_label_counts_in_each_cell_that_forecast_it():
    threshold, issued, actuals = forecasts_of_one_day()
    for forecasts in issued:
        threshold = adapt(forecasts, threshold, truth=actuals)
    assert [entry.tracking.labels for entry in threshold.thresholds] == [50, 50, 50]


def test_a_corrected_label_is_reported_and_not_counted_again():
    threshold, issued, actuals = forecasts_of_one_day()
    once = adapt(issued[0], threshold, truth=actuals.assign(y=0.0))
    with pytest.warns(ConformalWarning, match="50 labels changed"):
        assert adapt(issued[0], once, truth=actuals) == once


def test_a_duplicated_row_in_an_overlapping_window_counts_once():
    threshold = calibrate(regressed(300))
    issued = predict(regressed(1100, 1), threshold)
    windows = issued[:1000], pd.concat([issued[100:], issued[-1:]])
    assert counted(adapt(windows[1], adapt(windows[0], threshold))) == 1100
    for window in windows:
        result = drift(window, threshold, state="s.json")
    assert [finding.rows for finding in result.findings] == [1100, 1100]


def test_a_file_that_grows_for_many_nights_counts_each_row_once():
    threshold = calibrate(regressed(300))
    issued = predict(regressed(410 * 2, 1), threshold)
    for night in [*range(1, 140), 410]:
        threshold = adapt(issued[: night * 2], threshold)
    assert counted(threshold) == 820


def test_past_what_is_remembered_a_retry_is_safe_and_an_overlap_stops(monkeypatch):
    monkeypatch.setattr(limits, "REMEMBERED_ROWS", 500)
    threshold = calibrate(regressed(300))
    issued = predict(regressed(6000, 1).assign(id=lambda rows: "key-" + rows.id.astype(str)), threshold)
    threshold = adapt(issued[3000:], adapt(issued[:3000], threshold))
    assert counted(threshold) == 6000
    assert len(threshold.to_json()) < 15_000
    assert adapt(issued[:3000], threshold) == threshold
    with pytest.raises(DataError, match=r"remembered only up to 500.*--every"):
        adapt(issued[2000:4000], threshold)


def test_sets_that_were_predicted_again_are_the_same_rows():
    threshold = calibrate(classified(300))
    rows = classified(400, 1, sharp=0.8, first_id=300)
    once = adapt(predict(rows, threshold), threshold)
    again = predict(rows, once)
    assert not again.set_size.equals(predict(rows, threshold).set_size)
    assert adapt(again, once) == once


def test_one_row_with_two_labels_stops_the_run():
    threshold = calibrate(regressed(300))
    issued = predict(regressed(300, 1), threshold)
    with pytest.raises(DataError, match="twice, with two labels"):
        adapt(pd.concat([issued, issued[-1:].assign(y=0.0)]), threshold)


@pytest.mark.parametrize("keep", ["", "--keep '*'"])
@pytest.mark.parametrize("first_id", [0, 1, None])
def test_every_small_night_counts_once_and_bare_sets_say_what_to_keep(conformal, first_id, keep):
    calibrate(customers(2000, 0).drop(columns="id"), output="t.json")
    rng = np.random.default_rng(0)
    for night in range(6):
        rows = pd.DataFrame({"p": rng.random(3) / 50, "label": [0, int(night == 2), 0]})
        save(rows if first_id is None else rows.assign(id=np.arange(3) + first_id), "scores.csv")
        conformal(f"predict scores.csv -t t.json {keep} -o sets.csv")
        assert ("--keep '*'" in conformal("adapt sets.csv -t t.json -o t.json").err) == (not keep)
        conformal("adapt sets.csv -t t.json -o t.json --strict")
    assert counted(Threshold.load("t.json")) == 18


def test_ids_that_come_back_beside_bare_sets_are_not_dropped():
    threshold = calibrate(classified(300))
    first, second = (classified(100, seed, first_id=300) for seed in (1, 2))
    once = adapt(predict(first, threshold), threshold)
    with pytest.warns(ConformalWarning, match=r"recurring ids.*--keep"):
        assert counted(adapt(predict(second, once), once)) == 200
    assert counted(adapt(predict(second, once, keep="*"), once)) == 200


def test_the_numbered_nights_of_a_constant_model_all_count():
    rng = np.random.default_rng(0)
    threshold = calibrate(errors(rng.normal(size=200)))
    nights = [predict(errors(rng.normal(size=count)), threshold) for count in (3, 3, 1, 50, 3)]
    with pytest.warns(ConformalWarning, match="few distinct outputs"):
        threshold = adapt(nights[0], threshold)
    for night in nights * 2:
        threshold = adapt(night, threshold)
    assert counted(threshold) == 60


def test_rows_that_were_known_without_their_time_stop_a_run_with_it():
    threshold = calibrate(regressed(300))
    issued = predict(regressed(50, 1).assign(ts=1), threshold)
    with pytest.raises(DataError, match="could count twice"):
        adapt(issued, adapt(issued, threshold), time="ts")


def test_files_of_the_first_release_count_only_new_rows():
    shutil.copytree(ROOT / "tests" / "released" / "format-1", ".", dirs_exist_ok=True)
    before = Threshold.load("adapted_log.json")
    both = pd.concat([pd.read_csv("expected/adapted_log_input.csv"), predict(pd.read_csv("more_values.csv"), before)])
    after = adapt(both, before)
    assert counted(after) == counted(before) + 40
    assert adapt(both, Threshold.from_json(after.to_json())).thresholds == after.thresholds


def history(make, threshold, rng):
    """Twelve days, whose ids restart each day."""
    days = [make(int(rng.integers(5, 40)), int(rng.integers(10**6))) for _ in range(12)]
    dated = [rows.assign(ts=f"2026-03-{day + 1:02}") for day, rows in enumerate(days)]
    return predict(pd.concat(dated, ignore_index=True), threshold, keep="*" if rng.random() < 0.5 else None)


def cut_into_nights(rows, rng):
    """With overlaps, retries, nights that come late, and duplicated rows."""
    ends = [0, *sorted(rng.choice(np.arange(1, len(rows)), 6, replace=False)), len(rows)]
    nights = [rows[max(start - int(rng.integers(15)), 0) : end] for start, end in pairwise(ends)]
    nights += [nights[place] for place in rng.integers(len(nights), size=2)]
    nights = [pd.concat([night, night.sample(rng.integers(2), random_state=rng)]) for night in nights]
    return [nights[place] for place in rng.permutation(len(nights))]


@pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (regressed, {"by": "site", "alpha": [0.2, 0.1]}),
        (regressed, {"method": "cqr"}),
        (classified, {"per_class": True}),
        (classified, {"method": "aps", "by": "site"}),
    ],
)
def test_however_a_history_is_cut_the_replay_is_the_same_and_the_count_exact(make, options, seed):
    rng = np.random.default_rng(seed)
    label = "y" if make is regressed else "label"
    calibrated = calibrate(make(400), **options)
    rows = history(make, calibrated, rng)
    expected = adapt(rows, calibrated, time="ts", every="day")
    assert counted(expected) == len(rows)

    nights = cut_into_nights(rows, rng)
    Path("sets").mkdir()
    for number, night in enumerate(nights):
        night.to_parquet(f"sets/{number}.parquet", index=False)
    assert adapt("sets", calibrated, time="ts", every="day").to_json() == expected.to_json()
    assert counted(adapt("sets", calibrated, time="ts")) == len(rows)

    # A label was wrong at first, and is then corrected in the truth file.
    truth = rows[["id", "ts", label]]
    wrong = truth.assign(**{label: np.roll(truth[label], 1)})
    late = {"time": "ts", "id": "id,ts"}
    unlabelled = [night.drop(columns=label) for night in nights]
    assert adapt(pd.concat(unlabelled), calibrated, truth=truth, every="day", **late).thresholds == expected.thresholds
    stepped = calibrated
    for night in unlabelled:
        stepped = Threshold.from_json(
            adapt(night, stepped, truth=wrong if rng.random() < 0.3 else truth, **late).to_json()
        )
    assert counted(stepped) == len(rows)


def test_a_replay_and_steps_are_not_mixed(conformal):
    calibrate(regressed(300), output="t.json")
    conformal_cli.predict(regressed(100, 1).assign(ts="2026-01-01"), "t.json", output="sets.csv")
    conformal("adapt sets.csv -t t.json --time ts --every day -o t.json", 2, "also an input")
    conformal("adapt sets.csv -t t.json --every day", 2, "needs --time")
    conformal("adapt sets.csv -t t.json --time ts --every day -o next.json")
    conformal("adapt sets.csv -t next.json --time ts --every day", 2, "calibrated one")
    conformal("adapt sets.csv -t next.json", 2, "made by a replay")


def test_a_label_of_another_day_is_not_joined_to_a_recurring_id(conformal):
    calibrate(regressed(300), output="t.json")
    days = [regressed(100, seed).assign(ts=f"2026-01-0{seed}") for seed in (1, 2)]
    save(pd.concat(days).drop(columns="y"), "scores.csv")
    save(days[0][["id", "y"]].assign(ts=pd.Timestamp("2026-01-01")), "labels.parquet")
    line = "adapt scores.csv --truth labels.parquet -t t.json --time ts --every day"
    refusal = conformal(line, 3, "row 101")
    assert conformal(f"{line} {advice(refusal)[0]}").json["thresholds"][0]["tracking"]["labels"] == 100


def test_a_row_that_was_predicted_twice_gives_one_replay_in_either_order():
    threshold = calibrate(regressed(300))
    first = predict(regressed(200, 1).assign(ts="2026-01-01"), threshold)
    again = first.assign(interval_lower=first.interval_lower + 0.7, interval_upper=first.interval_upper + 0.7)
    one, other = (
        adapt(pd.concat(both), threshold, time="ts", every="day") for both in ([first, again], [again, first])
    )
    assert one == other
    assert one.thresholds[0].tracking.misses == (~covered(first) | ~covered(again)).sum()


def test_with_no_id_rows_that_look_alike_count_however_they_are_cut():
    rng = np.random.default_rng(0)
    p = rng.choice([0.1, 0.6], 700)
    rows = pd.DataFrame({"label": (rng.random(700) < p).astype(int), "p": p, "ts": "2026-01-01"})
    threshold = calibrate(rows[:500])
    issued = predict(rows[500:], threshold, keep="*")
    whole = adapt(issued, threshold, time="ts", every="day")
    assert counted(whole) == 200
    files = [save(issued[start:end], f"{start}.parquet") for start, end in pairwise([0, 90, 100, 200])]
    again = save(issued[:90][::-1], "again.parquet")
    assert adapt([*files, again], threshold, time="ts", every="day") == whole
    for file in [*files, again]:
        threshold = adapt(file, threshold, time="ts")
    assert counted(threshold) == 200


def test_with_no_id_overlapping_windows_and_late_labels_count_once():
    threshold = calibrate(regressed(300).drop(columns="id"))
    rows = regressed(200, 1).assign(ts=np.repeat(np.arange(10), 20), pred=50.0).drop(columns="id")
    issued = predict(rows, threshold)
    for last in range(11):
        window = issued[issued.ts.between(last - 3, last)]
        late = (window.ts == last) & (window.index % 2 == 0)
        threshold = adapt(window.assign(y=window.y.mask(late)), threshold, time="ts")
    assert counted(threshold) == 200


def test_an_online_retry_says_that_its_results_have_seen_their_labels(conformal):
    conformal(f"calibrate {save(regressed(200), 'cal.csv')} -o t.json")
    save(regressed(300, seed=1, noise=3, first_id=200), "new.csv")
    line = "predict new.csv -t t.json --online --save t.json -o out.csv"
    conformal(f"{line} --strict")
    first = Path("out.csv").read_text()
    conformal(f"{line} --strict", 3, "already learned from 300 rows")
    assert Path("out.csv").read_text() == first


def test_a_night_that_differs_from_an_earlier_one_in_one_output_counts_with_a_warning():
    threshold = calibrate(regressed(500), method="absolute")
    night = regressed(400, 1, first_id=10**6)
    adapted = adapt(predict(night, threshold), threshold)
    night.loc[5, "pred"] += 1
    with pytest.warns(ConformalWarning, match="399 rows had the id and output of earlier ones"):
        assert counted(adapt(predict(night, threshold), adapted)) == 800
