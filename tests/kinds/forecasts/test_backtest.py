"""What forecasts get: against a plain reference, night by night, and by simulation."""

import json
import math

import duckdb
import numpy as np
import pandas as pd
import pytest
from support import ROOT, calibrate, covered, forecast_panel, save

import conformal_cli
from conformal_cli import Threshold
from conformal_cli.kinds.forecasts import pools, predicting

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")
ENDS = ["interval_lower", "interval_upper"]


def ends(result):
    return result.filter(like="interval_").to_numpy()


def ragged(seed=0):
    """With gaps, late starters, a series that never errs, groups, and the model's own quantiles."""
    rng = np.random.default_rng(seed)
    rows = forecast_panel(24, 16, seed=seed)
    number = rows.unique_id.str[1:].astype(int)
    rows.loc[number < 4, ["y", "Model"]] = 0.0
    rows = rows.assign(site=np.where(number % 2, "odd", "even"), lo=rows.Model * 0.97, hi=rows.Model * 1.05)
    started = (number < 20) | (rows.cutoff >= "2024-01-08")
    return rows[started & (rng.random(len(rows)) > 0.1)].reset_index(drop=True)


def profile(history, sizes):

    def typical(step, time):
        return (sizes[(history.step == step) & (history.ds <= time)] ** 0.25).mean() ** 4

    def of_date(own):
        step, origin = own.name
        return typical(step, origin + pd.Timedelta(days=step)) / typical(1, origin + pd.Timedelta(days=1))

    return sizes.groupby([history.step, history.cutoff]).transform(of_date)


def plain_scale(history, series, origin):
    """Also the periods behind it."""
    known = history[(history.unique_id == series) & (history.ds <= origin)]
    age, periods = known.ds.rank(method="dense", ascending=False), known.ds.nunique()
    if periods < 3:
        return math.nan, math.nan

    def mean(values):
        return 0.75 * np.average(values, weights=0.5 ** (age / 7)) + 0.25 * values.mean()

    error = math.sqrt(mean(known.error**2))
    rise = (np.average(known.level, weights=0.5 ** (age / 3.5)) + 3 * error) / (mean(known.level) + 3 * error)
    return error * (1 + 1.5 / periods) * max(rise, 1) ** 2, periods


def test_intervals_equal_a_plain_reference():
    history = ragged().query("y > 0")
    growth = 1.1**history.ds.dt.day
    history = history.assign(y=history.y * growth, Model=history.Model * growth)
    last = history.ds.max()
    new = pd.DataFrame({"unique_id": "s7", "ds": last + pd.to_timedelta([1, 2, 3], "D"), "cutoff": last, "Model": 50.0})
    result = conformal_cli.predict(new, calibrate(history, series="unique_id", pred="Model"))

    errors = (history.y - history.Model).abs()
    history = history.assign(step=(history.ds - history.cutoff).dt.days)
    history = history.assign(error=errors / (profile(history, errors) / 1.1).clip(lower=1))
    history = history.assign(level=history.Model / profile(history, history.Model))
    forecasts = list(zip(history.unique_id, history.cutoff, strict=True))
    of_forecast = {forecast: plain_scale(history, *forecast) for forecast in set(forecasts)}
    scales, periods = np.transpose([of_forecast[forecast] for forecast in forecasts])
    scores = np.maximum(errors / scales, np.minimum(errors / scales * (1 + 1.5 / periods), 1))
    scored = history.assign(score=scores, weight=2 ** np.floor(np.log2(periods))).dropna().sort_values("score")
    for step, upper in enumerate(result.interval_upper, 1):
        own = scored[scored.step == step]
        share = math.ceil((len(own) + 1) * 0.9) / len(own)
        limit = own.score[own.weight.cumsum() >= share * own.weight.sum()].iloc[0]
        # Scores are rounded up, and levels down.
        assert 0.998 <= (upper - 50) / (limit * plain_scale(history, "s7", last)[0]) <= 1.01


SETTINGS = [
    {"pred": "Model", "alpha": [0.3, 0.1], "min": 0},
    {"pred": "Model", "by": "site", "method": "signed", "alpha": 0.4},
    {"lower": "lo", "upper": "hi", "side": "upper", "alpha": 0.2},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=["levels", "groups", "quantiles"])
def test_the_backtest_equals_calibrating_night_by_night(settings):
    rows = ragged()
    backtest = conformal_cli.predict(rows, calibrate(rows, series="unique_id", **settings), online=True)
    for origin in sorted(set(rows.cutoff))[3:]:
        nightly = calibrate(rows[rows.ds <= origin], series="unique_id", **settings)
        tonight = conformal_cli.predict(rows[rows.cutoff == origin], Threshold.from_json(nightly.to_json()))
        np.testing.assert_allclose(ends(backtest.loc[tonight.index]), ends(tonight), rtol=1e-6)
    assert np.isfinite(ends(tonight)[:, -1]).all()


@pytest.mark.parametrize("settings", SETTINGS, ids=["levels", "groups", "quantiles"])
@pytest.mark.parametrize("split_by", ["cutoff", "ds", "overlap"])
def test_the_thresholds_own_history_comes_first_and_counts_once(settings, split_by):
    rows = ragged()
    whole = conformal_cli.predict(rows, calibrate(rows, series="unique_id", **settings), online=True)
    early = rows["ds" if split_by == "ds" else "cutoff"] < "2024-01-11"
    later = rows.cutoff >= "2024-01-10" if split_by == "overlap" else ~early
    threshold = Threshold.from_json(calibrate(rows[early], series="unique_id", **settings).to_json())
    for given in (rows[later], rows):
        result = conformal_cli.predict(given, threshold, online=True)
        np.testing.assert_allclose(ends(result), ends(whole.loc[given.index]), rtol=1e-6)


@pytest.mark.parametrize("calibrated_on", ["all", "early origins"])
def test_changing_future_labels_changes_no_earlier_interval(calibrated_on):
    def backtest(rows):
        early = rows.cutoff < "2024-01-11"
        history, given = (rows, rows) if calibrated_on == "all" else (rows[early], rows[~early])
        return conformal_cli.predict(given, calibrate(history, series="unique_id", pred="Model"), online=True)

    rows = ragged()
    before = backtest(rows)
    after = backtest(rows.assign(y=rows.y.where(rows.ds <= "2024-01-12", rows.y * 1000 + 5)))
    earlier = before.cutoff <= "2024-01-12"
    assert (ends(before[earlier]) == ends(after[earlier])).all()
    assert (ends(before[~earlier]) != ends(after[~earlier])).all()


def test_a_backtest_that_starts_before_the_stored_history_ends_uses_its_own_labels(conformal):
    rows = ragged()
    later = rows[rows.cutoff >= "2024-01-06"]
    conformal(f"calibrate {save(rows, 'all.csv')} --series unique_id --pred Model -o t.json")
    conformal(f"predict {save(later, 'later.csv')} -t t.json --online -o a.csv", says="only this input's labels")
    alone = conformal_cli.predict(later, calibrate(later, series="unique_id", pred="Model"), online=True)
    np.testing.assert_allclose(ends(pd.read_csv("a.csv")), ends(alone))


def test_the_order_of_rows_and_their_chunks_change_nothing(small_chunks):
    rows = ragged()
    first = calibrate(rows, series="unique_id", pred="Model", by="site")
    small_chunks(rows=37)
    second = calibrate(rows.sample(frac=1, random_state=0), series="unique_id", pred="Model", by="site")
    assert (first.thresholds, first.series_history.pools) == (second.thresholds, second.series_history.pools)
    backtests = [conformal_cli.predict(given, first, online=True).sort_index() for given in (rows, rows[::-1])]
    np.testing.assert_allclose(*map(ends, backtests), rtol=1e-6)


def test_steady_series_are_covered_at_each_step_whatever_their_size():
    rows = forecast_panel(400, 40, 4)
    result = conformal_cli.predict(rows, calibrate(rows, series="unique_id"), online=True)
    result = result[result.cutoff >= "2024-01-20"]
    hit = pd.Series(covered(result), result.index)
    assert hit.groupby(result.ds - result.cutoff).mean().between(0.88, 0.92).all()
    assert hit.groupby(pd.qcut(result.Model, 3), observed=True).mean().between(0.88, 0.92).all()


def simulated(kind, series, origins, steps, apart=1):
    """Errors of very different sizes. The origins are so many periods `apart`."""
    rng = np.random.default_rng(0)
    name, origin, step = (axis.ravel() for axis in np.indices((series, origins, steps)))
    origin *= apart
    time = origin + step + 1
    noise = rng.normal(size=(series, time.max() + 1))
    size = np.exp(rng.normal(size=series))[name]
    if kind == "walk":
        walk = noise.cumsum(axis=1)
        y, pred = 1000 + size * walk[name, time], 1000 + size * walk[name, origin]
    elif kind == "independent":
        y, pred = 1000 + size * noise[name, time], 1000.0
    else:
        pred = size * 1.05**time
        y = pred * (1 + 0.1 * noise[name, time])
    return pd.DataFrame({"unique_id": name, "cutoff": origin, "ds": time, "y": y, "pred": pred})


def backtested(rows, alpha, since):
    threshold = calibrate(rows, series="unique_id", alpha=alpha)
    result = conformal_cli.predict(rows, threshold, online=True)
    return result[result.cutoff >= since]


@pytest.mark.parametrize(("alpha", "within"), [(0.05, 0.01), (0.2, 0.025)])
@pytest.mark.parametrize("kind", ["walk", "independent"])
def test_few_origins_give_the_right_width(kind, alpha, within):
    result = backtested(simulated(kind, 400, 40, 14), alpha, since=25)
    assert covered(result).mean() == pytest.approx(1 - alpha, abs=within)


@pytest.mark.parametrize("windows", [2, 3, 5])
@pytest.mark.parametrize("kind", ["walk", "independent", "growing"])
def test_a_few_windows_that_do_not_overlap_are_enough(kind, windows):
    result = backtested(simulated(kind, 1500, windows + 1, 7, apart=7), 0.1, since=7 * windows)
    assert 0.88 <= covered(result).mean() <= 0.935


@pytest.mark.parametrize("origins", [30, 60])
def test_series_that_grow_are_covered_among_steady_ones(origins):
    steady = simulated("independent", 200, origins, 7).assign(unique_id=lambda rows: rows.unique_id + 200)
    result = backtested(
        pd.concat([simulated("growing", 200, origins, 7), steady], ignore_index=True), 0.1, origins - 10
    )
    assert pd.Series(covered(result), result.index).groupby(result.unique_id < 200).mean().between(0.85, 0.95).all()


def test_series_that_all_grow_are_covered():
    assert 0.88 <= covered(backtested(simulated("growing", 400, 40, 7), 0.1, since=25)).mean() <= 0.92


@pytest.mark.parametrize("kind", ["walk", "independent"])
def test_sums_over_the_steps_are_covered_as_forecasts_are(kind):
    rows = simulated(kind, 400, 40, 14)
    rows[["y", "pred"]] = rows.groupby(["unique_id", "cutoff"])[["y", "pred"]].cumsum()
    result = backtested(rows, 0.1, since=25)
    assert 0.88 <= covered(result[result.ds - result.cutoff == 14]).mean() <= 0.93


def test_scores_that_are_counted_and_searched_in_pieces_give_the_same(monkeypatch, small_chunks):
    def results():
        threshold = calibrate(ragged(), series="unique_id", **SETTINGS[1])
        return threshold.thresholds, ends(conformal_cli.predict(ragged(), threshold, online=True)).tolist()

    small_chunks(rows=100)
    whole = results()
    monkeypatch.setattr(pools, "_KEYS_SORTED_TOGETHER", 150)
    monkeypatch.setattr(pools, "_ENTRIES_SEARCHED_TOGETHER", 64)
    monkeypatch.setattr(predicting, "_LIMITS_FOUND_TOGETHER", 7)
    assert results() == whole


def test_a_backtest_may_add_groups_and_steps_to_the_stored_history():
    rows = ragged()
    early = rows.ds <= "2024-01-10"
    rows = rows[~early | (rows.ds - rows.cutoff < "3D")]
    rows = rows.assign(site=rows.site.mask((rows.cutoff >= "2024-01-10") & (rows.unique_id < "s2"), "a new one"))
    settings = {"series": "unique_id", "pred": "Model", "by": "site", "alpha": 0.3}
    whole = conformal_cli.predict(rows, calibrate(rows, **settings), online=True)
    later = rows[rows.ds > "2024-01-10"].query("cutoff >= '2024-01-08'")
    result = conformal_cli.predict(later, calibrate(rows.drop(index=later.index), **settings), online=True)
    np.testing.assert_allclose(ends(result), ends(whole.loc[later.index]), rtol=1e-6)


def test_series_that_never_err_do_not_thin_the_cover_of_the_others():
    rows = forecast_panel(400, 30)
    dead = rows.unique_id.str[1:].astype(int) >= 100
    rows.loc[dead, ["y", "Model"]] = 0.0
    result = conformal_cli.predict(rows, calibrate(rows, series="unique_id", min=0), online=True)
    late = result.cutoff >= "2024-01-15"
    assert covered(result[late & ~dead]).mean() > 0.88
    assert (result.loc[late & dead, ENDS] == 0).all(axis=None)


def test_new_series_get_finite_intervals_that_cover():
    threshold = calibrate(forecast_panel(500, 10), series="unique_id")
    new = forecast_panel(2000, 1, seed=1, start="2024-01-13").assign(unique_id=lambda rows: "new " + rows.unique_id)
    result = conformal_cli.predict(new, threshold)
    assert np.isfinite(ends(result)).all()
    assert covered(result).mean() == pytest.approx(0.9, abs=0.025)


def test_a_history_of_one_origin_serves_its_own_series_as_new_ones():
    threshold = calibrate(forecast_panel(1000, 1), series="unique_id")
    result = conformal_cli.predict(forecast_panel(1000, 1, start="2024-01-04", seed=1), threshold)
    assert np.isfinite(ends(result)).all()
    assert covered(result).mean() == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("options", [{}, {"side": "upper"}, {"method": "signed"}, {"side": "upper", "min": None}])
def test_intermittent_series_get_finite_intervals_that_cover(options):
    rng = np.random.default_rng(0)
    rows = forecast_panel(300, 40)
    actual = rows.groupby(["unique_id", "ds"]).ngroup()
    rate = np.exp(rng.normal(-3.5, 0.5, 300))[rows.unique_id.str[1:].astype(int)]
    rows = rows.assign(y=rng.poisson(pd.Series(rate).groupby(actual).first())[actual] * 1.0, Model=rate)
    result = conformal_cli.predict(rows, calibrate(rows, series="unique_id", **{"min": 0} | options), online=True)
    result = result[result.cutoff >= "2024-01-10"]
    assert result.interval_upper.max() < 20
    assert covered(result).mean() > 0.89


def test_an_error_that_is_always_the_same_is_covered():
    rows = forecast_panel().assign(Model=0.0, y=0.7)
    result = conformal_cli.predict(rows, calibrate(rows, series="unique_id"), online=True)
    assert covered(result).all()


def test_arrays_get_what_predict_gives():
    rows = forecast_panel()
    threshold = calibrate(rows, series="unique_id")
    new = forecast_panel(origins=1, start="2024-01-23")
    expected = ends(conformal_cli.predict(new, threshold))
    for given in (new, new.drop(columns="cutoff")):
        assert (np.transpose(threshold.intervals(new.Model, columns=given)) == expected).all()
    assert threshold.intervals(new.Model[0], columns={"unique_id": "s0", "ds": "2024-01-24"}) == tuple(expected[0])


def test_steps_that_skip_a_holiday_let_no_later_label_in():
    rows = forecast_panel(freq=pd.offsets.CustomBusinessDay(holidays=["2024-01-15"]))
    rows = rows.assign(h=rows.index % 3 + 1)

    def backtest(rows):
        rows = rows.drop(columns="cutoff")
        return conformal_cli.predict(rows, calibrate(rows, series="unique_id", step="h"), online=True)

    changed = rows.assign(y=rows.y.where(rows.ds != "2024-01-12", 1e6))
    earlier = rows.cutoff < "2024-01-12"
    assert (ends(backtest(rows)[earlier]) == ends(backtest(changed)[earlier])).all()


def test_one_absurd_value_hardly_widens_new_series():
    rows = forecast_panel(200)
    new = pd.DataFrame({"unique_id": ["new"], "ds": [pd.Timestamp("2024-01-24")], "Model": 1.0})
    absurd = rows.assign(y=rows.y.where((rows.unique_id != "s0") | (rows.ds != "2024-01-10"), 1e9))
    usual, after = (conformal_cli.predict(new, calibrate(own, series="unique_id")) for own in (rows, absurd))
    assert after.interval_upper[0] - 1 < 1.2 * (usual.interval_upper[0] - 1)


def test_a_group_for_each_series_adds_few_bytes_for_each_score():
    rows = forecast_panel(200, 30, 7).assign(group=lambda rows: rows.unique_id)
    history = calibrate(rows, series="unique_id", pred="Model", by="group").series_history
    assert len(json.dumps(history.to_dict()["pools"])) < 5 * len(rows)


@pytest.mark.parametrize("release", ["listed", "packed"])
def test_sql_scales_by_the_rule_that_a_released_threshold_was_made_with(conformal, release):
    folder = ROOT / "tests" / "released" / "format-1-forecasts"
    query = conformal(f"sql -t {folder / release}_scores.json --table tonight --dialect duckdb").out
    with duckdb.connect() as engine:
        engine.read_csv(str(folder / "tonight.csv")).create("tonight")
        result = engine.sql(query).df().sort_values(["unique_id", "ds"])
    expected = pd.read_csv(folder / "expected" / f"{release}_tonight.csv").sort_values("unique_id", kind="stable")
    np.testing.assert_allclose(result[ENDS], expected[ENDS], rtol=1e-9)
