"""The update rules stay sane, and every row weighs the same."""

import math

import numpy as np
import pandas as pd
import pytest
from support import calibrate, classified, covered, errors, regressed, save

from conformal_cli import Threshold, adapt, drift, predict

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")


def limit(threshold):
    return threshold.thresholds[0].threshold


def run_nights(threshold, nights, predicting=None, **adapting):
    """The last threshold, and each night's coverage."""
    coverages = []
    for rows in nights:
        issued = predict(rows, threshold, **(predicting or {}))
        coverages.append(covered(issued).mean())
        threshold = adapt(issued, threshold, **adapting)
    return threshold, coverages


def nights_of(count, rows, first=0, **options):
    return [regressed(rows, night + 1, first_id=night * rows, **options) for night in range(first, first + count)]


def test_a_replay_of_raw_scores_equals_a_plain_loop():
    y = np.random.default_rng(0).normal(0, 25, (30, 40))
    position = math.log(18)
    for day in y:
        position += np.mean(np.abs(day) > math.exp(position)) - 0.1
    rows = errors(y.ravel()).assign(ts=np.repeat(pd.date_range("2026-01-01", periods=30), 40))
    replayed = adapt(rows.sample(frac=1, random_state=0), calibrate(errors(range(1, 20))), time="ts", every="day")
    assert limit(replayed) == pytest.approx(math.exp(position))


def series(values, name="slow", first_id=0):
    return errors(values).assign(unique_id=name, id=np.arange(len(values)) + first_id)


@pytest.fixture
def zero_and_big():
    big = np.random.default_rng(0).normal(0, 3000, 50)
    return calibrate(pd.concat([series([0] * 50), series(big, "big", 50)]), by="unique_id")


@pytest.mark.parametrize("online", [False, True])
def test_a_cell_moves_in_its_own_units(zero_and_big, online):
    def after(rows):
        if not online:
            threshold = adapt(predict(rows, zero_and_big), zero_and_big)
            return predict(rows[:1], threshold).interval_upper[0]
        return predict(pd.concat([rows, rows[:1]]), zero_and_big, online=True).interval_upper.iloc[-1]

    assert after(series([0])) == 0
    assert after(series([0, 2])) == pytest.approx(2)
    assert after(series([3, -1, 2], "new")) == pytest.approx(3)
    assert after(series([0, 0], "new")) == 0


def test_a_target_that_is_mostly_zero_recovers_within_a_few_nights():
    rng = np.random.default_rng(0)
    shares = [0.02] * 5 + [0.3] * 3 + [0.02] * 100 + [0.3] * 20
    nights = [
        series(rng.poisson(3, 200) * (rng.random(200) < share), first_id=200 * night)
        for night, share in enumerate(shares)
    ]
    _, coverages = run_nights(calibrate(series([0] * 50)), nights)
    assert np.mean(coverages[-18:]) > 0.87


@pytest.mark.parametrize("method", ["absolute", "cqr"])
@pytest.mark.parametrize("online", [False, True])
def test_levels_stay_nested(method, online):
    def rows(values):
        return errors(values, 100).assign(pred_lo=100.0, pred_hi=100.0, id=np.arange(len(values)))

    threshold = calibrate(rows(np.linspace(-5, 5, 200)), alpha=[0.2, 0.05], method=method)
    # Misses of the loose level only.
    new = rows([4.5] * 300)
    if not online:
        for start in range(0, 40, 4):
            threshold = adapt(predict(new[start : start + 4], threshold), threshold)
            assert threshold.thresholds[0].threshold <= threshold.thresholds[1].threshold
    result = predict(new, threshold, online=online)
    assert (result.interval_upper_80 <= result.interval_upper_95).all()
    assert result.interval_upper_80.max() > 104.4


def test_a_small_delay_on_large_nights_is_stable():
    calibrated = calibrate(regressed(2000))
    threshold, coverages = run_nights(calibrated, nights_of(12, 5000), delay=50)
    assert limit(threshold) == pytest.approx(limit(calibrated), rel=0.05)
    assert min(coverages) > 0.87


@pytest.mark.parametrize("method", ["absolute", "cqr"])
def test_one_large_backfill_does_not_slow_the_nights_after_it(method):
    threshold = calibrate(regressed(2000), method=method)
    backfill = regressed(30_000, 99, first_id=10**6)
    threshold = adapt(predict(backfill.assign(y=backfill.y.where(backfill.id % 10 > 0)), threshold), threshold)
    _, coverages = run_nights(threshold, nights_of(25, 200, noise=2.5))
    assert np.mean(coverages[-10:]) == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("method", ["absolute", "cqr"])
def test_a_history_that_never_adapted_does_not_run_away(method):
    calibrated = calibrate(regressed(2000), method=method)
    rows = regressed(30_000, 1, noise=2).assign(ts=np.repeat(pd.date_range("2026-01-01", periods=100), 300))
    replayed = adapt(predict(rows, calibrated), calibrated, time="ts", every="day")
    assert 0.88 < covered(predict(regressed(5000, 2, noise=2), replayed)).mean() < 0.97


def test_a_folder_of_nights_gives_what_its_nights_give_one_by_one():
    calibrated = one_by_one = calibrate(regressed(500), by="site")
    for night, rows in enumerate(nights_of(6, 300, noise=2)):
        name = save(predict(rows, one_by_one), f"sets/{night}.parquet")
        one_by_one = adapt(name, one_by_one)
    assert adapt("sets", calibrated).thresholds == one_by_one.thresholds


def test_labels_that_are_still_awaited_for_other_nights_do_not_slow_a_step():
    calibrated = calibrate(regressed(500))
    nights = nights_of(8, 300, noise=2)
    for night, rows in enumerate(nights):
        save(predict(rows.drop(columns="y"), calibrated), f"sets/{night}.parquet")
    truth = nights[0][["id", "y"]]
    assert (
        adapt("sets", calibrated, truth=truth).thresholds == adapt("sets/0.parquet", calibrated, truth=truth).thresholds
    )


@pytest.mark.parametrize("keep", [None, "*"])
def test_filled_sets_do_not_wind_the_level_up(keep):
    calm = [classified(200, night + 1, sharp=12, first_id=200 * night + 2000) for night in range(60)]
    shifted = [classified(200, night + 1, sharp=2, first_id=200 * night + 2000) for night in range(60, 80)]
    _, coverages = run_nights(calibrate(classified(2000, sharp=12)), calm + shifted, {"non_empty": True, "keep": keep})
    assert np.mean(coverages[70:]) > 0.87


@pytest.mark.parametrize(
    "line",
    [
        "adapt sets.csv -t t.json -o t.json",
        "predict new.csv -t t.json --online --save t.json",
        "drift new.csv -t t.json",
    ],
)
def test_a_new_class_is_a_miss(conformal, line):
    calibrate(classified(300), output="t.json")
    new = classified(200, 1, first_id=300)
    save(new.assign(label=new.label.where(new.id > 302, "zebra")), "new.csv")
    conformal("predict new.csv -t t.json -o sets.csv")
    conformal(line, says="'zebra' is none of the classes, so 3 rows counted as missed")
    if line.startswith("adapt"):
        misses = Threshold.load("t.json").thresholds[0].tracking.misses
        assert misses == round(200 * (1 - conformal("report sets.csv --json").overall["coverage"]))


@pytest.mark.parametrize("tolerance", [None, 0.05])
def test_many_rows_of_a_new_class_are_drift(tolerance):
    new = classified(400, 1)
    new.loc[new.id % 2 == 0, "label"] = "zebra"
    assert drift(new, calibrate(classified(1000)), tolerance=tolerance).findings[0].alarm.direction == "up"


@pytest.mark.filterwarnings("error::conformal_cli.ConformalWarning")
def test_a_label_with_no_column_needs_no_warning_if_calibration_saw_it():
    def rows(seed):
        frame = classified(300, seed, first_id=300 * seed)
        return frame.assign(label=frame.label.where(frame.id % 50 > 0, "owl"))

    threshold = calibrate(rows(0))
    issued = predict(rows(1), threshold)
    assert adapt(issued, threshold).thresholds[0].tracking.misses == (~covered(issued)).sum()


def test_a_night_on_which_every_row_took_one_route_counts():
    threshold = calibrate(classified(300))
    issued = predict(classified(1000, 1, first_id=300), threshold, route=True)
    for _, night in issued.groupby("route"):
        assert adapt(night, threshold).thresholds[0].tracking.labels == len(night)


def uneven_days(sizes, spreads, seed):
    rng = np.random.default_rng(seed)
    day = np.repeat(np.arange(len(sizes)), sizes)
    rows = errors(rng.normal(0, np.repeat(spreads, sizes)))
    return rows.assign(id=np.arange(len(day)), ts=pd.Timestamp("2026-01-05") + pd.to_timedelta(day, unit="D"))


# The rows and the spread of the errors on each day of a week.
WEEKS = {
    "busy days are hard": ([600] * 2 + [60] * 5, [3] * 2 + [1] * 5),
    "one day has most rows": ([1500] + [10] * 6, [3] + [1] * 6),
    "quiet days are hard": ([400] * 5 + [5] * 2, [1] * 5 + [50] * 2),
}


@pytest.mark.parametrize("method", ["absolute", "signed"])
@pytest.mark.parametrize("week", WEEKS)
def test_the_promise_is_of_rows_however_uneven_the_days(week, method):
    sizes, spreads = WEEKS[week]
    # Too narrow at first, so that standing still does not pass.
    calibrated = calibrate(uneven_days(sizes, np.multiply(spreads, 0.8), 0), method=method)
    rows = uneven_days(sizes * 12, spreads * 12, 1)
    stepped, coverages = run_nights(calibrated, [day for _, day in rows.groupby("ts")], time="ts")
    assert np.average(coverages[42:], weights=sizes * 6) == pytest.approx(0.9, abs=0.01)
    replayed = adapt(rows, calibrated, time="ts", every="day")
    assert replayed.thresholds == stepped.thresholds
    online = covered(predict(rows, calibrated, online=True, delay=50))
    assert online[len(rows) // 2 :].mean() == pytest.approx(0.9, abs=0.01)


def test_the_coverage_alarm_weighs_days_by_their_rows():
    def alarm(week, width):
        sizes, spreads = WEEKS[week]
        issued = uneven_days(sizes * 10, spreads * 10, 1).assign(interval_lower=-width, interval_upper=width)
        found = drift(issued, calibrate(errors(range(1, 20))), time="ts", every="day", tolerance=0.05).alarm
        return (
            found,
            round(covered(issued).mean(), 1),
            round(pd.Series(covered(issued)).groupby(issued.ts).mean().mean(), 1),
        )

    assert alarm("busy days are hard", 2.8) == (True, 0.7, 0.9)
    assert alarm("quiet days are hard", 1.7) == (False, 0.9, 0.7)


def test_steps_speed_up_again_after_the_volume_has_fallen():
    sizes = [3000] * 4 + [100] * 56
    rows = uneven_days(sizes, [1] * 35 + [2] * 25, 1)
    replayed = adapt(rows, calibrate(uneven_days([1000], [1], 0)), time="ts", every="day")
    assert limit(replayed) == pytest.approx(2 * 1.645, rel=0.1)


@pytest.mark.parametrize("every", [None, "day"])
def test_rows_that_await_a_label_slow_a_replay_as_they_slow_a_step(every):
    calibrated = calibrate(errors(range(1, 20)))
    rows = errors([50] * 5 + [1] * 5 + [np.nan] * 990).assign(id=range(1000), ts="2026-01-01")
    issued = predict(rows, calibrated)
    twice = pd.concat([issued.assign(y=np.nan), issued])
    for given in (issued, twice):
        assert limit(adapt(given, calibrated, time="ts", every=every)) == pytest.approx(18 * math.exp(4 / 1000))
