"""--pool-rare, --each, --example and ties=random: what the contract test does not show."""

import numpy as np
import pandas as pd
import pytest
from support import calibrate, classified, covered, errors, forecast_panel, regressed, save

import conformal_cli
from conformal_cli import Threshold
from conformal_cli.core.overlap import OverlappingGroups

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")
MANY = [f"c{place}" for place in range(30)]


def long_tailed(rows, seed):
    return classified(rows, seed, MANY, skew=0.35, first_id=seed * rows)


def test_pooling_rare_classes_keeps_sets_small_and_the_rare_covered():
    new, shares, sizes = long_tailed(20_000, 99), [], []
    for seed in range(12):
        threshold = Threshold.from_json(calibrate(long_tailed(3000, seed), per_class=True, pool_rare=True).to_json())
        result = conformal_cli.predict(new, threshold)
        rare = ~new.label.isin([entry.class_ for entry in threshold.thresholds])
        shares.append(covered(result[rare]).mean())
        sizes.append(result.set_size.mean())
    assert np.mean(shares) > 0.885
    apart = conformal_cli.predict(new, calibrate(long_tailed(3000, 0), per_class=True)).set_size.mean()
    assert np.mean(sizes) < 0.5 * apart


def test_the_warning_names_the_flag_and_the_flag_ends_it(conformal):
    save(long_tailed(3000, 0), "rows.csv")
    conformal("calibrate rows.csv --per-class", says="--pool-rare lets them share")
    assert conformal("calibrate rows.csv --per-class --pool-rare -o t.json").err == ""
    assert conformal(f"report {save(long_tailed(3000, 1), 'new.csv')} -t t.json --check --json").json["check"]["passed"]
    conformal("calibrate rows.csv --pool-rare", 2, "needs --per-class or --by")
    conformal("predict new.csv -t t.json --online", 2, "--pool-rare cannot adapt")


def test_groups_never_seen_share_the_pooled_threshold(conformal):
    rows = errors(np.arange(2000) % 100).assign(shop=lambda rows: np.where(rows.index < 1500, "big", rows.index // 3))
    rows.loc[rows.shop != "big", "y"] *= 10
    conformal(f"calibrate {save(rows, 'rows.csv')} --pred pred --by shop --pool-rare -o t.json")
    own, pooled = Threshold.load("t.json").thresholds
    assert (own.group, pooled.pooled, own.threshold < 100 < pooled.threshold) == ({"shop": "big"}, True, True)
    result = conformal(f"predict {save(pd.DataFrame({'pred': 0, 'shop': ['new', 'big']}), 'new.csv')} -t t.json")
    assert result.err == ""
    assert [float(line.split(",")[-1]) for line in result.out.split()[1:]] == [pooled.threshold, own.threshold]


def test_with_nothing_to_pool_an_unseen_group_is_still_warned_of(conformal):
    assert conformal(f"calibrate {save(regressed(900), 'rows.csv')} --by site --pool-rare -o t.json").err == ""
    conformal(f"predict {save(regressed(3).assign(site='west'), 'new.csv')} -t t.json", says="never saw")


def overlapping(rows, seed=0):
    rng = np.random.default_rng(seed)
    groups = pd.DataFrame({"a": rng.integers(0, 2, rows), "b": rng.integers(0, 3, rows), "c": rng.integers(0, 2, rows)})
    return groups.assign(pred=0.0, y=rng.normal(size=rows) * (1 + 2 * groups.a + groups.b))


def test_each_equals_mapies_conditional_method():
    from mapie.conditional_conformal_prediction import ConditionalSplitConformalRegressor
    from sklearn.dummy import DummyRegressor

    def memberships(groups):
        return np.hstack([groups[:, [place]] == np.arange(size) for place, size in enumerate((2, 3, 2))]).astype(float)

    rows = overlapping(403)
    patterns = rows.drop_duplicates(["a", "b", "c"])
    model = DummyRegressor(strategy="constant", constant=0).fit([[0, 0, 0]], [0])
    mapie = ConditionalSplitConformalRegressor(memberships, model, confidence_level=0.87)
    mapie.conformalize(rows[["a", "b", "c"]].to_numpy(), rows.y.to_numpy())
    theirs = mapie.predict_interval(patterns[["a", "b", "c"]].to_numpy())[1][:, 1, 0]
    ours = conformal_cli.predict(patterns, calibrate(rows, pred="pred", each=["a", "b", "c"], alpha=0.13))
    np.testing.assert_allclose(ours.interval_upper, theirs, rtol=1e-6)


@pytest.mark.parametrize("rows", [8, 9, 19, 500, 40_000])
@pytest.mark.parametrize("tied", [False, True])
def test_each_with_one_group_is_the_usual_rank(rows, tied):
    scores = np.sort(np.random.default_rng(0).exponential(size=rows).round(1 if tied else 12))
    (limit,) = OverlappingGroups(np.ones((1, 1)), [scores]).limits(0.1)
    assert limit == pytest.approx(np.append(scores, np.inf)[-(-(rows + 1) * 9 // 10) - 1])


def test_each_with_classes_and_one_value_is_per_class():
    rows, new = classified(600).assign(site="one"), classified(500, 1).assign(site="one")
    apart, each = (calibrate(rows, per_class=True, **more) for more in ({}, {"each": "site"}))
    assert conformal_cli.predict(new, each).prediction_set.equals(conformal_cli.predict(new, apart).prediction_set)


def test_each_has_a_table_and_a_test_for_each_column(conformal):
    conformal(f"calibrate {save(overlapping(2000), 'rows.csv')} --pred pred --each a --each b -o t.json")
    new = overlapping(4000, 1)
    conformal(f"predict {save(new, 'new.csv')} -t t.json -o out.csv")
    hit = pd.Series(covered(pd.read_csv("out.csv")))
    expected = [({name: str(value)}, share) for name in "ab" for value, share in hit.groupby(new[name]).mean().items()]
    for flags in ("-t t.json --check", "--each a --each b"):
        groups = conformal(f"report out.csv {flags} --json").json["levels"][0]["groups"]
        assert [(own["group"], pytest.approx(own["coverage"])) for own in groups] == expected
    assert ",group,b=2," in conformal("report out.csv -t t.json --to csv").out
    save(new.assign(y=new.y * np.where(new.b == 2, 1.5, 1)), "new.csv")
    failed = conformal("report new.csv -t t.json --check --json", 4).json["check"]["failed"]
    assert failed[0]["group"] == {"b": "2"}


def test_each_names_a_value_with_too_few_rows_and_has_a_limit(conformal):
    rows = overlapping(3000)
    rows.loc[:4, "b"] = 7
    save(rows.assign(many=rows.index % 600), "rows.csv")
    conformal("calibrate rows.csv --pred pred --each a --each b", says="infinite for b='7' (5).")
    conformal("calibrate rows.csv --pred pred --each a --each many", 3, "2 x 600 patterns, past the limit of 1,000")
    conformal("calibrate rows.csv --pred pred --each a --by b", 2, "no guarantee together")


def test_each_example_weighs_one(conformal):
    rows = errors([1] * 90 + list(range(2, 20))).assign(patient=[0] * 90 + list(range(1, 19)))
    conformal(f"calibrate {save(rows, 'rows.csv')} --pred pred --example patient -o t.json")
    (entry,) = Threshold.load("t.json").thresholds
    assert (entry.n, entry.threshold) == (19, 18)
    new = errors([1, 1, 1, 50, 50]).assign(patient=[0, 0, 0, 0, 1])
    conformal(f"predict {save(new, 'new.csv')} -t t.json -o out.csv")
    for flags in ("-t t.json", "--example patient"):
        overall = conformal(f"report out.csv {flags} --json").overall
        assert (overall["coverage"], overall["examples"], overall["rows"]) == (0.375, 2, 5)
    conformal("drift new.csv -t t.json", 2, "not independent")
    assert Threshold.load("t.json").intervals(0) == (-18, 18)


def votes(rows, seed):
    """Probabilities in fifths, as from a small forest."""
    table = classified(rows, seed)
    counts = np.random.default_rng(seed).multinomial(5, table.filter(regex="^p_").to_numpy())
    return table.assign(**dict(zip(table.filter(regex="^p_"), counts.T / 5, strict=True)))


def counts(rows, seed):
    return errors(np.random.default_rng(seed).poisson(1, rows)).assign(id=np.arange(rows))


@pytest.mark.parametrize(("make", "options"), [(votes, {}), (votes, {"method": "topk"}), (counts, {"pred": "pred"})])
def test_random_ties_give_exact_coverage(make, options):
    def coverage(seed, **more):
        threshold = calibrate(make(499, seed), alpha=0.15, **options, **more)
        return covered(conformal_cli.predict(make(2000, seed + 100), threshold)).mean()

    assert np.mean([coverage(seed, param="ties=random") for seed in range(30)]) == pytest.approx(0.85, abs=0.011)
    assert np.mean([coverage(seed) for seed in range(5)]) > 0.875


def test_random_ties_follow_the_id_in_every_format_and_in_arrays(conformal):
    conformal(f"calibrate {save(votes(500, 0), 'rows.csv')} --param ties=random --alpha 0.15 -o t.json")
    new, threshold = votes(500, 1), Threshold.load("t.json")
    sizes = conformal_cli.predict(new, threshold).set_size
    narrow = new.astype(dict.fromkeys(new.filter(regex="^p_"), np.float32))[::-1]
    assert conformal_cli.predict(narrow, threshold).set_size[::-1].equals(sizes)
    assert (threshold.sets(new.filter(regex="^p_"), ids=new.id).sum(axis=1) == sizes).all()
    conformal(f"predict {save(new.drop(columns='id'), 'new.csv')} -t t.json", 3, "--id none")
    conformal("calibrate new.csv --param ties=random", 2, "--id COL")
    conformal(f"calibrate {save(new.assign(id=new.id // 2), 'new.csv')} --param ties=random", 3, "a draw for each row")


def test_random_ties_let_tied_claims_through():
    def claims(seed):
        rng = np.random.default_rng(seed)
        confidence = rng.integers(1, 4, 3000) / 3
        return pd.DataFrame(
            {"answer": np.arange(3000) // 3, "p": confidence, "label": rng.random(3000) < confidence - 0.2}
        )

    def kept(seed, **more):
        return conformal_cli.predict(
            claims(seed + 50), calibrate(claims(seed), method="claims", example="answer", **more)
        )

    assert not kept(0).keep.any()
    results = [kept(seed, param="ties=random") for seed in range(12)]
    clean = [(rows.label | ~rows.keep).groupby(rows.answer).all().mean() for rows in results]
    assert np.mean(clean) == pytest.approx(0.9, abs=0.012)
    assert np.mean([rows.keep.mean() for rows in results]) > 0.15


def test_the_summary_says_how_far_coverage_wanders(conformal):
    conformal(
        f"calibrate {save(regressed(99), 'rows.csv')} --verbose",
        says="With 99 rows, 9 in 10 calibrations cover between 84.7% and 94.4%. 2,429 would hold that within a point",
    )


SPELLINGS = [
    (["1e-05", "0.5"], [1e-5, 0.5]),
    ([1e-5, 1e-7], ["1e-05", "1e-07"]),
    ([1e20, 12345678901.5], ["1e+20", "12345678901.5"]),
    (["1E-05", "10000000"], ["1.0E-5", "1.0E7"]),
    ([True, False], [1, 0]),
    ([True, False], ["t", "f"]),
    (["t", "f"], [True, False]),
]


def with_kinds(frame, values):
    return frame.assign(kind=[values[row % 2] for row in range(len(frame))])


@pytest.mark.parametrize(("calibrated", "later"), SPELLINGS, ids=str)
def test_a_group_or_model_is_found_however_it_is_printed(conformal, calibrated, later):
    save(with_kinds(regressed(400), calibrated), "cal.parquet")
    conformal("calibrate cal.parquet --by site --by kind --model kind -o t.json")
    new = regressed(400, 1, first_id=400)
    new.loc[::2, "y"] += 50
    same = conformal(f"predict {save(with_kinds(new, calibrated), 'same.parquet')} -t t.json --keep id")
    other = conformal(f"predict {save(with_kinds(new, later), 'other.parquet')} -t t.json --keep id --strict")
    assert other.out == same.out
    conformal("report other.parquet -t t.json --check", 4, "lower than chance explains")


def test_two_spellings_in_calibration_make_one_group(conformal):
    save(with_kinds(regressed(100), ["1e-05", "0.00001"]), "cal.csv")
    assert [entry["n"] for entry in conformal("calibrate cal.csv --by kind").json["thresholds"]] == [100]


@pytest.mark.parametrize(("calibrated", "later"), [(["1", "2"], "t"), (["1.1", "3"], "1.10"), (["0.2", "3"], "2E-1")])
def test_names_that_only_resemble_a_value_stay_apart(conformal, calibrated, later):
    conformal(f"calibrate {save(with_kinds(regressed(100), calibrated), 'cal.csv')} --by kind -o t.json")
    conformal(f"predict {save(regressed(1).assign(kind=later), 'new.csv')} -t t.json", says="never saw")


def test_a_series_is_found_however_its_number_is_printed(conformal):
    panel = forecast_panel(series=4)
    panel["unique_id"] = panel.unique_id.map({"s0": 1e-5, "s1": 1e-7, "s2": 0.5, "s3": 1e20})
    conformal(f"calibrate {save(panel, 'cal.csv')} --series unique_id --pred Model -o t.json")
    new = panel[panel.cutoff == panel.cutoff.max()].drop(columns="y")
    new[["ds", "cutoff"]] += pd.Timedelta(days=3)
    for name in ("new.csv", "new.parquet"):
        conformal(f"predict {save(new, name)} -t t.json -o out_{name}.csv")
    from_text, from_floats = (pd.read_csv(f"out_new.{kind}.csv").iloc[:, -2:] for kind in ("csv", "parquet"))
    assert np.isfinite(from_text.to_numpy()).all()
    pd.testing.assert_frame_equal(from_text, from_floats)
