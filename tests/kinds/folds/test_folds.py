import json
import re

import numpy as np
import pandas as pd
import pytest
from mapie.regression import CrossConformalRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold
from sklearn.tree import DecisionTreeRegressor
from support import calibrate, covered, read_json, save, write

import conformal_cli
from conformal_cli import limits
from conformal_cli.kinds.folds import FoldErrors


def tables(rows=200, folds=4, new_rows=60, seed=0):
    rng = np.random.default_rng(seed)
    pred = rng.uniform(10, 20, rows)
    old = pd.DataFrame({"y": pred + rng.normal(size=rows), "pred": pred, "fold": np.arange(rows) % folds})
    centre = rng.uniform(10, 20, new_rows)
    new = pd.DataFrame({f"pred_{fold}": centre + rng.normal(0, 0.5, new_rows) for fold in range(folds)})
    new["y"] = centre + rng.normal(size=new_rows)
    return old.assign(site=rng.choice(["a", "b"], rows)), new.assign(site=rng.choice(["a", "b"], new_rows))


@pytest.fixture
def files(conformal):
    old, new = tables()
    save(new, "new.csv")
    conformal(f"calibrate {save(old, 'old.csv')} --method cv+ --fold fold -o t.json")
    return old, new


def ends(result, suffix=""):
    return result[[f"interval_lower{suffix}", f"interval_upper{suffix}"]].to_numpy()


def by_definition(old, new, rank, side=None):
    preds = new[[f"pred_{fold}" for fold in old.fold]].to_numpy()
    errors = (old.y - old.pred).to_numpy()
    below, above = (abs(errors), abs(errors)) if side is None else (-errors, errors)
    lower = np.sort(preds - below)[:, -rank] if side != "upper" else np.full(len(new), -np.inf)
    upper = np.sort(preds + above)[:, rank - 1] if side != "lower" else np.full(len(new), np.inf)
    return np.column_stack([lower, upper])


@pytest.mark.parametrize("model", [LinearRegression, lambda: DecisionTreeRegressor(random_state=0)])
@pytest.mark.parametrize(("rows", "folds"), [(203, 5), (40, 40)])
def test_cv_plus_equals_mapie(model, rows, folds):
    rng = np.random.default_rng(1)
    x, new_x = rng.normal(size=(rows, 3)), rng.normal(size=(80, 3))
    y = (x @ [3, -2, 1] + rng.normal(size=rows)).round()
    splitter = KFold(folds, shuffle=True, random_state=0)
    old, new = pd.DataFrame({"y": y, "pred": 0.0, "fold": 0}), {}
    for fold, (train, held) in enumerate(splitter.split(x)):
        fitted = model().fit(x[train], y[train])
        old.loc[held, "pred"], old.loc[held, "fold"] = fitted.predict(x[held]), fold
        new[f"pred_{fold}"] = fitted.predict(new_x)
    mapie = CrossConformalRegressor(model(), confidence_level=[0.8, 0.9], method="plus", cv=splitter)
    _, expected = mapie.fit_conformalize(x, y).predict_interval(new_x)
    result = conformal_cli.predict(pd.DataFrame(new), calibrate(old, method="cv+", alpha=[0.2, 0.1]))
    for place, suffix in enumerate(["_80", "_90"]):
        np.testing.assert_allclose(ends(result, suffix), expected[:, :, place], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("sizes", [(1, 1), (0, 7, 1), (40, 3, 0, 25), (1,) * 30, (2,) * 70, (300, 2)])
@pytest.mark.parametrize("spread", [0, 1, 100])
def test_every_rank_is_found_among_ties_and_uneven_folds(sizes, spread):
    rng = np.random.default_rng(2)
    errors = [np.sort(rng.integers(-5, 9, size)).astype(float) for size in sizes]
    preds = rng.integers(-spread, spread + 1, (20, len(sizes))).astype(float)
    every = np.sort(np.repeat(preds, sizes, axis=1) + np.concatenate(errors))
    for rank in range(1, sum(sizes) + 1):
        assert (sum(FoldErrors(errors).at_rank(preds, rank)) == every[:, rank - 1]).all()


@pytest.mark.parametrize("side", [None, "lower", "upper"])
def test_each_group_and_side_follows_the_definition(conformal, small_chunks, side):
    old, new = tables()
    new.loc[0, "site"] = "never seen"
    small_chunks()
    conformal(f"calibrate {save(old, 'old.csv')} --fold fold --by site -o t.json" + f" --side {side}" * bool(side))
    conformal(f"predict {save(new, 'new.parquet')} -t t.json -o out.csv", says="never saw")
    result = pd.read_csv("out.csv")
    assert ends(result)[0].tolist() == [-np.inf, np.inf]
    for site, own in old.groupby("site"):
        expected = by_definition(own, new[new.site == site], -(-9 * (len(own) + 1) // 10), side)
        np.testing.assert_allclose(ends(result[new.site == site]), expected, rtol=1e-12)


def test_a_value_exactly_on_an_end_is_inside_and_limits_clip():
    old = pd.DataFrame({"y": [100.8, 0.2] * 10, "pred": [100.7, 0.3] * 10, "fold": ["x", "z"] * 10})
    new = pd.DataFrame({"pred_x": [0.7, 0.05], "pred_z": [0.7, 0.05], "y": [0.8, 0]})
    result = conformal_cli.predict(new, calibrate(old, method="cv+", min=0))
    np.testing.assert_allclose(ends(result), [[0.6, 0.8], [0, 0.15]])
    assert covered(result).all()


@pytest.mark.parametrize(
    ("rows", "folds", "proven"), [(1000, 5, "79.2%"), (100, 10, "71.8%"), (101, 10, "65.4%"), (50, 50, "80%")]
)
def test_the_guarantee_states_what_is_proven_and_what_is_aimed_at(rows, folds, proven):
    guarantee = calibrate(tables(rows, folds)[0], method="cv+").guarantee
    assert f"for at least {proven} of new rows" in guarantee
    assert "aims at 90%" in guarantee


def test_the_promise_holds_for_a_model_that_memorises():
    rng = np.random.default_rng(3)
    coverages = []
    for _ in range(40):
        x = rng.normal(size=(240, 1))
        y = x[:, 0] + rng.standard_t(3, 240)
        old = pd.DataFrame({"y": y[:40], "pred": 0.0, "fold": np.arange(40) % 4})
        new = pd.DataFrame({"y": y[40:]})
        for fold in range(4):
            train = np.flatnonzero(old.fold != fold)
            nearest = y[train][np.abs(x - x[train].T).argmin(axis=1)]
            old["pred"] = old.pred.where(old.fold != fold, nearest[:40])
            new[f"pred_{fold}"] = nearest[40:]
        coverages.append(covered(conformal_cli.predict(new, calibrate(old, method="cv+"))).mean())
    assert 0.88 < np.mean(coverages) < 0.96


def test_a_fold_with_no_labelled_row_needs_no_column(conformal):
    old, new = tables()
    old = old.assign(id=old.index)
    save(old[old.fold != 3][["id", "y"]], "labels.csv")
    conformal(f"calibrate {save(old.drop(columns='y'), 'old.csv')} --truth labels.csv --fold fold -o t.json")
    result = conformal_cli.predict(new.drop(columns="pred_3"), "t.json")
    np.testing.assert_allclose(ends(result), by_definition(old[old.fold != 3], new, 136))


def test_other_names_for_the_columns_of_new_rows(conformal, files):
    renamed = save(files[1].rename(columns=lambda name: name.replace("pred", "Model")), "renamed.csv")
    conformal(f"predict {renamed} -t t.json", 3, ["pred_0", "refitted", "--pred"])
    conformal(f"predict {renamed} -t t.json --pred model -o out.csv")
    np.testing.assert_allclose(ends(pd.read_csv("out.csv")), by_definition(*files, 181))


def test_bad_values_are_named_or_set_aside(conformal, files, monkeypatch):
    old, new = files
    gap = save(old.assign(fold=old.fold.mask(old.index == 7)), "gap.csv")
    conformal(f"calibrate {gap} --method cv+", 3, "the row's fold is needed")
    assert conformal(f"calibrate {gap} --method cv+ --rejects bad.csv").json["thresholds"][0]["n"] == 199
    infinite = new.copy()
    infinite.loc[3, ["pred_1", "pred_2"]] = np.inf, -np.inf
    conformal(f"predict {save(infinite, 'inf.csv')} -t t.json", 3, "pred_1")
    conformal("predict inf.csv -t t.json --rejects bad.csv -o out.csv")
    assert len(pd.read_csv("out.csv")) == len(new) - 1
    conformal(f"calibrate {save(old.assign(fold=1), 'one.csv')} --method cv+", 3, "two folds or more")
    conformal(f"calibrate {save(old.drop(columns='fold'), 'none.csv')} --method cv+", 3, "--fold")
    conformal(f"calibrate {save(old.assign(fold=['a', 'A'] * 100), 'case.csv')} --method cv+", 3, "letter case")
    conformal(f"calibrate {save(old.head(8), 'few.csv')} --method cv+", 3, "9 rows are needed")
    monkeypatch.setattr(limits, "FOLDS", 3)
    conformal("calibrate old.csv --method cv+", 3, "more than 3 folds")


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("calibrate old.csv --fold fold --method absolute", "--fold is for --method cv+"),
        ("calibrate old.csv --fold fold --method auto", "--fold is for --method cv+"),
        ("calibrate old.csv --fold fold --series site --time y", "cv+"),
        ("calibrate old.csv --fold y", "--fold names the label"),
        ("calibrate old.csv --method cv+ --by pred:3", "cannot group new rows"),
        ("calibrate old.csv --method cv+ --by fold", "cannot group new rows"),
        ("calibrate old.csv --method cv+ --sigma y", "no use for --sigma"),
        ("calibrate old.csv --method cv+ --keep-scores", "no guarantee with cv+"),
        ("compare old.csv --fold fold", "--fold"),
        ("predict new.csv -t t.json --quantiles 0.5", "no guarantee with cv+"),
        ("predict new.csv -t t.json --probabilities", "classifier"),
        ("predict new.csv -t t.json --online", "Calibrate again"),
        ("adapt new.csv -t t.json", "Calibrate again"),
        ("drift new.csv -t t.json", "cannot watch cv+"),
        ("drift new.csv -t t.json --tolerance 0.1", "cv+"),
        ("inspect new.csv -t t.json --fold site", "belong to no fold"),
    ],
)
def test_what_has_no_guarantee_is_refused(conformal, files, line, says):
    conformal(line, 2, says)


def test_report_inspect_and_hardest_work_and_the_gate_says_why_not(conformal, files):
    conformal("predict new.csv -t t.json -o out.csv")
    result = pd.read_csv("out.csv")
    conformal("report new.csv -t t.json --check", 2, ["follows no known distribution", "--fail-under"])
    raw = conformal("report new.csv -t t.json --json")
    assert raw.overall == conformal("report out.csv -t t.json --json").overall
    assert raw.overall["covered"] == covered(result).sum()
    conformal("report new.csv -t t.json --fail-under 0.999", 4)
    assert "Cross-validated conformal" in conformal("report new.csv -t t.json --to html").out
    conformal("predict new.csv -t t.json --hardest 1 -o hardest.csv")
    assert np.diff(ends(pd.read_csv("hardest.csv"))).item() == np.diff(ends(result)).max()

    assert "pred_0 to pred_3" in conformal("inspect t.json --json").json["summary"][0]
    assert re.search(r"--method cv\+ .*--fold fold", conformal("inspect old.csv --method cv+").out)
    columns = conformal("inspect new.csv -t t.json --json").json["columns"]
    assert [column["part"] for column in columns[:4]] == ["pred"] * 4


def test_arrays_go_through_predict(files):
    threshold = conformal_cli.Threshold.load("t.json")
    with pytest.raises(conformal_cli.UsageError, match="each fold's model"):
        threshold.intervals([15.0])
    with pytest.raises(conformal_cli.UsageError, match="gives no sets"):
        threshold.sets([0.5, 0.5])
    table = conformal_cli.predict({name: values.to_numpy() for name, values in files[1].items()}, threshold)
    np.testing.assert_allclose(ends(table.to_pandas()), by_definition(*files, 181))


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.pop("scores"),
        lambda file: file["scores"].pop(),
        lambda file: file["scores"].append(file["scores"][0]),
        lambda file: file["scores"][0]["values"].pop(),
        lambda file: file["scores"][0]["values"].reverse(),
        lambda file: file["scores"][0].update(fold="9"),
        lambda file: file["scores"][0].update(group={"site": "a"}),
        lambda file: file["columns"]["folds"].pop(),
        lambda file: file["columns"].pop("pred"),
        lambda file: file["thresholds"][0].update(threshold=9),
        lambda file: file["thresholds"][0].update(alpha=0.2),
    ],
)
def test_a_damaged_file_is_refused(conformal, files, damage):
    file = read_json("t.json")
    damage(file)
    conformal(f"predict new.csv -t {write('t.json', json.dumps(file))}", 3, "not a sound threshold file")


def test_folds_that_were_floats_may_name_their_columns_so(conformal, files):
    old, new = files
    conformal(f"calibrate {save(old.astype({'fold': float}), 'floats.csv')} --fold fold -o floats.json")
    save(new.rename(columns=lambda name: f"{name}.0" if name.startswith("pred") else name), "renamed.csv")
    renamed = conformal("predict renamed.csv -t floats.json --keep y")
    assert renamed.out == conformal("predict new.csv -t t.json --keep y").out


def test_several_targets_are_refused_by_name(conformal, files):
    save(files[0].assign(z=1.5, pred_z=2.5), "two.csv")
    conformal("calibrate two.csv --label y,z --pred pred,pred_z --fold fold", 2, "cv+ takes one target")


def test_the_models_of_a_longer_cross_validation_are_refused(conformal):
    conformal(f"calibrate {save(tables(folds=4)[0], 'old.csv')} --method cv+ -o t.json")
    conformal(f"predict {save(tables(folds=6)[1], 'new.csv')} -t t.json", 3, "'pred_4' is of a fold")
