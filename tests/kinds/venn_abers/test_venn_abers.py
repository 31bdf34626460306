import json

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import isotonic_regression
from support import calibrate, classified, read_json, save, write

import conformal_cli
from conformal_cli.kinds.venn_abers import fit_steps

PAIR = ["calibrated_low", "calibrated_high"]


def binary(rows, seed=0, digits=15):
    """A model that is too sure of the positive class."""
    rng = np.random.default_rng(seed)
    p = rng.random(rows).round(digits)
    return pd.DataFrame({"p": p, "label": (rng.random(rows) < p**2).astype(int), "site": rng.choice(["a", "b"], rows)})


def of_package(old, new):
    # Importing it turns NumPy's warnings off for good.
    with np.errstate(divide="ignore", invalid="ignore"):
        from venn_abers import VennAbers

        peer = VennAbers()
        peer.fit(np.column_stack([1 - old.p, old.p]), old.label.to_numpy())
        return np.hstack(peer.predict_proba(np.column_stack([1 - new.p, new.p])))


def probabilities(new, threshold):
    return conformal_cli.predict(new, threshold, probabilities=True).filter(like="calibrated_")


@pytest.fixture
def files(conformal):
    save(binary(400, 1), "new.csv")
    conformal(f"calibrate {save(binary(300), 'old.csv')} --method venn-abers -o t.json")


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("digits", [1, 2, 15])
@pytest.mark.parametrize("rows", [30, 3000])
def test_venn_abers_equals_the_package(rows, digits):
    old = binary(rows, digits=digits)
    new = pd.concat([binary(500, 1), old, pd.DataFrame({"p": [0.0, 1.0]})], ignore_index=True)[["p"]]
    result = probabilities(new, calibrate(old, method="venn-abers"))
    assert list(result) == ["calibrated_0", "calibrated_1", *PAIR]
    np.testing.assert_allclose(result, of_package(old, new), atol=1e-12)


def test_the_steps_are_the_isotonic_fits_with_the_new_row_added():
    def refitted(scores, labels, score, label):
        distinct, codes, counts = np.unique([*scores, score], return_inverse=True, return_counts=True)
        means = np.bincount(codes, [*labels, label]) / counts
        return isotonic_regression(means, weights=counts).x[np.searchsorted(distinct, score)]

    rng = np.random.default_rng(0)
    new = np.arange(-1, 20) / 2
    for _ in range(120):
        scores = rng.integers(0, 10, rng.integers(0, 40)).astype(float)
        labels = rng.random(len(scores)) < np.interp(scores, [0, 9], rng.choice([0, 0.3, 0.7, 1], 2))
        expected = [[refitted(scores, labels, score, label) for score in new] for label in (0, 1)]
        np.testing.assert_allclose(fit_steps(scores, labels).at(new), expected, atol=1e-12)


def test_the_probability_that_the_label_picks_is_calibrated_exactly():
    """Each row in turn is the new one, which is all that exchangeability says."""
    rows = binary(150, digits=2)
    scores, labels = rows.p.to_numpy(), rows.label.to_numpy()
    picked = [
        fit_steps(np.delete(scores, row), np.delete(labels, row) == 1).at(scores[[row]])[labels[row]].item()
        for row in rows.index
    ]
    observed = rows.label.groupby(np.round(picked, 12)).mean()
    assert len(observed) > 4
    np.testing.assert_allclose(observed, observed.index, atol=1e-11)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("cells", ["", "--per-class"])
def test_each_group_has_its_own_steps_and_an_unseen_one_knows_nothing(conformal, small_chunks, cells):
    old, new = binary(400), binary(100, 1)
    new.loc[0, "site"] = "never seen"
    small_chunks()
    conformal(f"calibrate {save(old, 'old.parquet')} --method venn-abers --by site {cells} -o t.json")
    conformal(f"predict {save(new, 'new.parquet')} -t t.json --probabilities -o out.csv", says="from 0 to 1")
    result = pd.read_csv("out.csv").filter(like="calibrated_")
    assert result.iloc[0].tolist() == [0.5, 0.5, 0, 1]
    for site, own in old.groupby("site"):
        np.testing.assert_allclose(result[new.site == site], of_package(own, new[new.site == site]), atol=1e-12)


def test_every_form_of_a_binary_output_gives_the_same_probabilities():
    old, new = (rows.assign(p=rows.p.clip(0.01, 0.99)) for rows in (binary(500, digits=2), binary(200, 1, 2)))
    expected = probabilities(new, calibrate(old, method="venn-abers"))[PAIR]
    forms = [
        (lambda rows: rows.assign(p_0=1 - rows.p, p_1=rows.p).drop(columns="p"), {}),
        (lambda rows: rows.assign(p_1=rows.p, p_0=1 - rows.p).drop(columns="p"), {"classes": "0,1"}),
        (lambda rows: rows.assign(p=np.log(rows.p / (1 - rows.p))), {"probs": "p", "logits": True}),
        (lambda rows: rows.assign(label=rows.label.map({0: "ok", 1: "bad"})), {"positive": "bad"}),
    ]
    for form, flags in forms:
        assert probabilities(form(new), calibrate(form(old), method="venn-abers", **flags))[PAIR].equals(expected)
    wide = forms[0][0]
    narrow = wide(new).astype({"p_0": "float32", "p_1": "float32"})
    assert probabilities(narrow, calibrate(wide(old), method="venn-abers"))[PAIR].equals(expected)


def test_the_sets_are_those_of_lac_in_every_command(conformal, files):
    conformal("calibrate old.csv -o lac.json")
    assert conformal("predict new.csv -t t.json").out == conformal("predict new.csv -t lac.json").out
    ours, plain = (conformal(f"report new.csv -t {name} --check --json").json for name in ("t.json", "lac.json"))
    assert (ours["levels"], ours["check"]) == (plain["levels"], plain["check"])
    assert ours["probabilities"]["calibrated"]["brier"] < ours["probabilities"]["raw"]["brier"] - 0.02
    assert conformal("drift new.csv -t t.json").out == conformal("drift new.csv -t lac.json").out
    assert conformal_cli.Threshold.load("t.json").sets(0.01).tolist() == [True, False]
    assert "(high for class 1)" in conformal("inspect t.json --json").json["guarantee"]
    assert "--method venn-abers" in conformal("inspect old.csv --method venn-abers").out
    conformal("report old.csv -t t.json", says="no test")


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("calibrate old.csv --method venn-abers --param temperature=fit", "no parameter"),
        ("calibrate old.csv --method venn-abers --score-column p", "--logits"),
        ("calibrate old.csv --method venn-abers --partial", "no use for --partial"),
        ("calibrate old.csv --method venn-abers --half-life 50", "no guarantee"),
        ("compare old.csv --method venn-abers", "--method"),
        ("predict new.csv -t t.json --online", "Calibrate again"),
        ("adapt new.csv -t t.json", "Calibrate again"),
        ("drift new.csv -t t.json --tolerance 0.1", "Calibrate again"),
    ],
)
def test_what_has_no_guarantee_is_refused(conformal, files, line, says):
    conformal(line, 2, says)


def test_anything_but_two_plain_classes_is_refused(conformal):
    conformal(f"calibrate {save(classified(99), 'three.csv')} --method venn-abers", 3, "--param temperature=fit")
    stray = classified(99, classes=("cat", "dog"))
    stray.loc[98, "label"] = "fox"
    conformal(f"calibrate {save(stray, 'stray.csv')} --method venn-abers", 3, "is neither of")
    clash = save(classified(99, classes=("low", "high")), "clash.csv")
    conformal(f"calibrate {clash} --method venn-abers", 3, "would share its column")
    conformal(f"calibrate {save(binary(99).drop(columns='p'), 'none.csv')} --method venn-abers", 3, "--probs")


@pytest.mark.parametrize(
    "damage",
    [
        lambda steps: steps.clear(),
        lambda steps: steps.append(steps[0]),
        lambda steps: steps[0]["cuts"].pop(),
        lambda steps: steps[0]["cuts"].reverse(),
        lambda steps: steps[0]["high"].reverse(),
        lambda steps: steps[0].update(low=steps[0]["high"]),
        lambda steps: steps[0].update(high=[2] * len(steps[0]["high"])),
        lambda steps: steps[0].update(group={"site": "a"}),
    ],
)
def test_a_damaged_file_is_refused(conformal, files, damage):
    file = read_json("t.json")
    damage(file["probability_steps"])
    conformal(f"predict new.csv -t {write('t.json', json.dumps(file))}", 3, "not a sound threshold file")
