"""Grids of quantiles, ordered classes, whole numbers, and the CRPS."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from support import calibrate, classified, covered, errors, forecast_panel, read_json, regressed, save

import conformal_cli
from conformal_cli import Threshold

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")
LEVELS = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95)
NAMES = [f"q_{level}" for level in LEVELS]


def gridded(rows, seed=0):
    """The model is too sure and a little high, and its quantiles sometimes cross."""
    table, rng = regressed(rows, seed), np.random.default_rng(seed + 99)
    grid = {
        name: table.pred + table.sigma * (0.2 + 0.7 * norm.ppf(level) + 0.1 * rng.normal(size=rows))
        for name, level in zip(NAMES, LEVELS, strict=True)
    }
    return table[["id", "y", "site"]].assign(**grid)


OLD, NEW = gridded(3000), gridded(8000, 1)


def in_order(rows):
    return rows.assign(**dict(zip(NAMES, np.sort(rows[NAMES].to_numpy()).T, strict=True)))


@pytest.mark.parametrize(
    ("options", "pair"),
    [
        ({"alpha": 0.5}, (0.25, 0.75)),
        ({"alpha": 0.01}, (0.05, 0.95)),
        ({"alpha": 0.15, "by": "site"}, (0.05, 0.95)),
        ({"alpha": 0.2, "param": "symmetric=false"}, (0.1, 0.9)),
        ({"alpha": 0.25, "side": "upper"}, (0.25, 0.75)),
    ],
)
def test_a_level_is_cqr_on_its_nearest_pair(options, pair):
    by_pair = calibrate(in_order(OLD), lower=f"q_{pair[0]}", upper=f"q_{pair[1]}", **options)
    by_grid = calibrate(OLD, quantile_columns="q_*", **options)
    expected, result = conformal_cli.predict(in_order(NEW), by_pair), conformal_cli.predict(NEW, by_grid)
    assert result.filter(like="interval").equals(expected.filter(like="interval"))


def test_levels_stay_nested_and_arrays_agree():
    threshold = calibrate(OLD[:60], quantile_columns="q_*", alpha=[0.5, 0.3, 0.2, 0.1])
    result = conformal_cli.predict(NEW, threshold)
    assert (np.diff(result.filter(like="interval_lower")) <= 0).all()
    assert (np.diff(result.filter(like="interval_upper")) >= 0).all()
    for given in (NEW, NEW[NAMES].to_numpy()):
        assert (threshold.intervals(quantiles=given, alpha=0.2)[1] == result.interval_upper_80).all()
    assert threshold.intervals(quantiles=NEW[NAMES].iloc[0].tolist(), alpha=0.5)[0] == result.interval_lower_50[0]


@pytest.mark.parametrize("options", [{}, {"by": "site", "pool_rare": True}, {"side": "lower", "keep_scores": True}])
def test_corrected_quantiles_hold_their_levels_in_order(options):
    threshold = Threshold.from_json(calibrate(OLD, quantile_columns="q_*", **options).to_json())
    quantiles = conformal_cli.predict(NEW, threshold, quantiles=LEVELS).filter(like="quantile_")
    assert quantiles.ge(NEW.y, axis=0).mean().tolist() == pytest.approx(LEVELS, abs=0.03)
    assert (np.diff(quantiles) >= 0).all()


@pytest.mark.parametrize(
    "spelling",
    [
        str,
        lambda level: f"p{level * 100:.0f}",
        lambda level: f"RawFormulaVal:Alpha={level}",
        lambda level: f"M2-{'lo' if level < 0.5 else 'hi'}-{abs(level - 0.5) * 200:.0f}",
    ],
)
def test_names_hold_their_levels(spelling):
    rows = OLD.rename(columns=dict(zip(NAMES, map(spelling, LEVELS), strict=True))).iloc[:, ::-1]
    assert calibrate(rows, quantile_columns="*").columns.quantile_levels == LEVELS


@pytest.mark.parametrize("spelling", [str, "q{}".format, lambda place: f"q_{place + 1}"])
def test_numbers_that_count_the_columns_are_no_levels(spelling):
    rows = OLD[[*NAMES, "y"]].rename(columns={name: spelling(place) for place, name in enumerate(NAMES)})
    with pytest.raises(conformal_cli.DataError, match="count the columns"):
        calibrate(rows, quantile_columns="*")


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        (["q1", "q5", "q9"], "percentages or tenths"),
        (["q2_5", "q50", "q97_5"], "decimal point"),
    ],
)
def test_levels_that_may_have_lost_their_point_are_refused(names, problem):
    rows = OLD[["y", "q_0.1", "q_0.25", "q_0.9"]].set_axis(["y", *names], axis=1)
    with pytest.raises(conformal_cli.DataError, match=problem):
        calibrate(rows, quantile_columns="q*")


def test_a_median_is_found_by_name():
    rows = OLD[["y", "q_0.1", "q_0.5", "q_0.9"]].set_axis(["y", "M-lo-80", "M-median", "M-hi-80"], axis=1)
    assert calibrate(rows, quantile_columns="M*").columns.quantile_levels == (0.1, 0.5, 0.9)


def test_an_array_has_no_levels(conformal):
    np.save("a.npy", OLD[NAMES].to_numpy())
    line = f"calibrate a.npy --truth {save(OLD[['y']], 'y.csv')} --quantile-columns column_1,column_{len(NAMES)}"
    conformal(line, 3, "--lower and --upper")


def test_every_percentile_is_a_level():
    rows = OLD[["y"]].join(pd.DataFrame({f"p{percent}": OLD["q_0.5"] + percent for percent in range(1, 100)}))
    assert calibrate(rows, quantile_columns="p*").columns.quantile_levels[4] == 0.05


def test_a_grid_is_pointed_to_and_long_form_is_named(conformal):
    conformal(f"calibrate {save(OLD, 'wide.csv')}", 3, "--quantile-columns 'q_0.05,")
    long = OLD[:50].melt(["id", "y"], NAMES, "quantile", "pred").assign(quantile=lambda rows: rows["quantile"].str[2:])
    conformal(f"calibrate {save(long, 'long.csv')} --quantile-columns quantile", 3, "long form")
    conformal("calibrate wide.csv --quantile-columns 'q_*' -o t.json")
    conformal("inspect wide.csv -t t.json")
    conformal("report wide.csv -t t.json", says="no test")
    conformal(f"drift {save(NEW, 'new.csv')} -t t.json")
    conformal("predict wide.csv -t t.json --quantiles 0.3", 2, "0.05, 0.1, 0.25")
    conformal("predict wide.csv -t t.json --quantile-columns q_0.1,q_0.9", 3, "calibration had the levels")
    conformal("predict wide.csv -t t.json --online", 2, "cannot adapt")
    file = read_json("t.json")
    file["quantile_bounds"].pop()
    Path("t.json").write_text(json.dumps(file))
    conformal("predict wide.csv -t t.json", 3, "correction of a quantile is missing")


def test_forecasts_take_a_grid():
    rows = forecast_panel(300, 25)
    rows = rows.assign(**{str(level): rows.Model * (1 + 0.02 * norm.ppf(level)) for level in LEVELS})
    options = {"series": "unique_id", "quantile_columns": "0.*", "alpha": [0.5, 0.1]}
    last = rows.cutoff.max()
    threshold = Threshold.from_json(calibrate(rows[rows.ds <= last], **options).to_json())
    tonight = rows[rows.cutoff == last]
    result = conformal_cli.predict(tonight.drop(columns="cutoff"), threshold, quantiles=[0.1, 0.5, 0.9])
    assert [covered(result, suffix).mean() for suffix in ("_50", "_90")] == pytest.approx([0.52, 0.92], abs=0.05)
    assert result.filter(like="quantile_").ge(result.y, axis=0).mean().tolist() == pytest.approx(
        [0.1, 0.5, 0.9], abs=0.05
    )
    for given in (rows, tonight):
        backtest = conformal_cli.predict(given, threshold, online=True).loc[tonight.index]
        np.testing.assert_allclose(backtest.filter(like="interval"), result.filter(like="interval"), rtol=1e-6)


@pytest.mark.parametrize("classes", [5, 40])
def test_ordinal_sets_are_the_run_of_likely_classes_around_the_top(classes):
    names = [str(place) for place in range(classes)]
    threshold = calibrate(classified(500, 0, names, sharp=1), method="ordinal")
    new = classified(3000, 1, names, sharp=1)
    least = -threshold.thresholds[0].threshold
    for probs, members in zip(
        new.filter(like="p_").to_numpy(), conformal_cli.predict(new, threshold).prediction_set, strict=True
    ):
        low = high = probs.argmax()
        while low > 0 and probs[low - 1] >= least:
            low -= 1
        while high < classes - 1 and probs[high + 1] >= least:
            high += 1
        assert list(members) == names[low : high + 1]


def test_an_order_that_may_be_an_accident_is_refused(conformal):
    save(classified(300, 0, ("high", "low", "medium")), "words.csv")
    conformal("calibrate words.csv --method ordinal", 3, "sorted by name")
    conformal(
        f"calibrate {save(classified(300, 0, tuple('HLM')), 'initials.csv')} --method ordinal", 3, "sorted by name"
    )
    conformal(f"calibrate {save(classified(300, 0, tuple('ABC')), 'grades.csv')} --method ordinal")
    conformal("calibrate words.csv --method ordinal --probs p_low,p_medium,p_high -o t.json")
    assert read_json("t.json")["classes"] == ["low", "medium", "high"]
    assert "low|high" not in conformal("predict words.csv -t t.json").out
    save(classified(300, 0, ("1", "10", "2")), "numbers.csv")
    conformal("calibrate numbers.csv --method ordinal", 3, "--order '1,2,10'")


def visits(rows, seed=0):
    rng = np.random.default_rng(seed)
    pred = rng.gamma(2, 1, rows)
    return pd.DataFrame({"pred": pred, "y": rng.poisson(pred)})


@pytest.mark.parametrize("method", ["absolute", "relative", "signed"])
def test_whole_ends_cover_the_same_labels(method):
    new = visits(3000, 1)
    plain, whole = (
        conformal_cli.predict(new, calibrate(visits(500), method=method, whole=own)) for own in (False, True)
    )
    assert (whole.filter(like="interval") % 1 == 0).all(axis=None)
    holds_one = np.ceil(plain.interval_lower) <= plain.interval_upper
    assert (covered(whole) == covered(plain))[holds_one].all()
    assert (whole.interval_upper - whole.interval_lower).mean() < (
        plain.interval_upper - plain.interval_lower
    ).mean() - 0.4


def test_whole_refuses_fractions_and_the_summary_names_min(conformal):
    conformal(f"calibrate {save(regressed(50), 'rows.csv')} --whole", 3, "is not a whole number")
    conformal(f"calibrate {save(visits(500), 'rows.csv')} --verbose", says="pass --min 0")
    assert "--min 0" not in conformal("calibrate rows.csv --min 0 --verbose").err
    assert "--min 0" not in conformal(f"calibrate {save(errors(range(-1, 30)), 'rows.csv')} --pred pred --verbose").err


@pytest.mark.parametrize("options", [{}, {"sigma": "sigma", "by": "site"}, {"min": 8, "max": 110}])
def test_the_crps_equals_its_definition(options):
    old, new = (regressed(rows, seed).assign(y=lambda rows: rows.y.clip(8, 110)) for rows, seed in ((80, 0), (50, 1)))
    expected = []
    for row in new.itertuples():
        own = old[old.site == row.site] if "by" in options else old
        draws = row.pred + ((own.y - own.pred) * (row.sigma / own.sigma if "sigma" in options else 1)).to_numpy()
        draws = draws.clip(options.get("min", -np.inf), options.get("max", np.inf))
        expected.append(np.abs(draws - row.y).mean() - np.abs(draws[:, None] - draws).mean() / 2)
    report = conformal_cli.report(new, calibrate(old, keep_scores=True, **options)).to_dict()
    assert report["levels"][0]["overall"]["crps"] == pytest.approx(np.mean(expected))


def test_a_level_with_a_decimal_comma_is_read_and_one_with_no_point_is_refused():
    with_commas = OLD.rename(
        columns={name: f"q{level}".replace(".", ",") for name, level in zip(NAMES, LEVELS, strict=True)}
    )
    assert calibrate(with_commas, quantile_columns="q*").columns.quantile_levels == LEVELS
    with pytest.raises(conformal_cli.DataError, match="decimal point"):
        calibrate(with_commas.rename(columns=lambda name: name.replace(",", "_")), quantile_columns="q*")
    for name in ("q025", "q975"):
        with pytest.raises(conformal_cli.DataError, match="decimal point"):
            calibrate(with_commas.assign(**{name: 1.0}), quantile_columns="q*")


def test_a_whole_target_is_above_two_exactly_when_it_is_above_two_and_a_bit():
    new = visits(5000, 1)
    threshold = calibrate(visits(5000), method="normalized", whole=True, min=0, keep_scores=True)
    result = conformal_cli.predict(new, threshold, above=[2, 2.99])
    assert (result["prob_above_2"] == result["prob_above_2.99"]).all()
    assert result["prob_above_2"].mean() == pytest.approx((new.y > 2).mean(), abs=0.025)
