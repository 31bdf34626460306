"""Cuts on saturated or tied scores, and what mean recall and precision leave out."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from support import calibrate, read_json, save

import conformal_cli


def saturated(rows, seed, steepness=15, dtype=float):
    rng = np.random.default_rng(seed)
    z = rng.normal(-1, 2, rows)
    return pd.DataFrame({"label": (rng.random(rows) < expit(z)).astype(int), "p": expit(steepness * z).astype(dtype)})


def test_precision_holds_on_saturated_scores():
    new = saturated(100_000, 99)
    for seed in range(10):
        threshold = calibrate(saturated(20_000, seed), method="precision")
        kept = conformal_cli.predict(new, threshold).keep
        assert (kept == (new.p >= threshold.thresholds[0].threshold)).all()
        assert 0.9 <= new.label[kept].mean() < 0.94


@pytest.mark.parametrize("dtype", [float, np.float32])
def test_recall_claims_and_the_automatic_route_hold_on_saturated_scores(dtype):
    old, new = (saturated(rows, rows, 8, dtype).assign(ex=lambda own: own.index // 3) for rows in (30_000, 60_000))
    kept = conformal_cli.predict(new, calibrate(old, method="recall", alpha=0.5)).keep
    assert kept[new.label == 1].mean() > 0.49
    kept = conformal_cli.predict(new, calibrate(old, method="claims", example="ex", alpha=0.05)).keep
    assert (kept & (new.label == 0)).groupby(new.ex).any().mean() < 0.055
    routed = conformal_cli.predict(new, calibrate(old, max_auto_error=0.07))
    auto = routed[routed.route == "auto"]
    assert len(auto) > 10_000
    assert (auto.decision.astype(int) != auto.label).mean() <= 0.07


@pytest.mark.parametrize("cut", [0.7, 0.3])
def test_a_tie_with_the_precision_cut_is_kept_in_every_spelling(cut):
    frame = pd.DataFrame({"label": [1, 0] * 500, "p": [cut, 0.1] * 500})
    narrow = frame.astype({"p": np.float32})
    spellings = [frame, narrow, narrow.astype({"p": float})]
    for old in spellings:
        threshold = calibrate(old, method="precision", allow="too-good")
        assert all((conformal_cli.predict(new, threshold).keep == frame.label).all() for new in spellings)


def ranked(examples, seed, first=0):
    """Each query has one right item of ten; the input lists its best three."""
    rng = np.random.default_rng(seed)
    p = rng.dirichlet(np.full(10, 0.2), examples)
    right = (p.cumsum(axis=1) < rng.random((examples, 1))).sum(axis=1).clip(max=9)
    q, best = np.arange(examples) + first, np.argsort(-p)[:, :3]
    top = pd.DataFrame({"q": q.repeat(3), "item": best.ravel(), "p": np.take_along_axis(p, best, 1).ravel()})
    top["label"] = (top.item == right.repeat(3)).astype(int)
    return top.assign(site=top.q % 2), pd.DataFrame({"q": q, "item": right, "label": 1})


def test_examples_with_no_positive_are_counted(conformal):
    top, _ = ranked(500, 0)
    lost = 500 - top.label.sum()
    words = f"leaves out {lost} of 500 examples"
    conformal(f"calibrate {save(top, 'cal.csv')} --method recall --example q -o t.json", says=[words, "--truth"])
    assert words in conformal("report cal.csv -t t.json", says=words).out.split("\n\n")[1]
    assert conformal("report cal.csv -t t.json --json").overall["no_positive"] == lost


def test_examples_with_nothing_kept_are_counted(conformal):
    line = f"calibrate {save(ranked(3000, 0)[0], 'cal.csv')} --method precision --example q --alpha 0.3 -o t.json"
    conformal(line, says=["mean precision leaves out", "nothing kept"])
    conformal(f"predict {save(ranked(500, 1)[0], 'new.csv')} -t t.json -o out.csv")
    bare = 500 - pd.read_csv("out.csv").groupby("q").keep.any().sum()
    assert conformal("report out.csv -t t.json --json", says=f"{bare} of 500").overall["none_kept"] == bare


def test_negative_rows_of_a_binary_file_are_no_cause_for_a_warning(conformal):
    conformal(f"calibrate {save(saturated(500, 0), 'cal.csv')} --method recall --strict -o t.json")
    assert "leaves out" not in conformal(f"report {save(saturated(400, 1), 'new.csv')} -t t.json --strict").out


JOIN = "--id q,item --truth truth.csv --missing-label 0"


@pytest.mark.parametrize("by", ["", "--by site"])
def test_positives_that_the_input_lacks_are_misses(conformal, by):
    (old, old_truth), (new, new_truth) = ranked(3000, 0), ranked(4000, 1, first=3000)
    save(pd.concat([old_truth, new_truth]), "truth.csv")
    save(old.drop(columns="label"), "cal.csv")
    lacking = f"{3000 - old.label.sum()} positives that the input lacks"
    conformal(f"calibrate cal.csv --method recall --example q {JOIN} {by} --alpha 0.2 -o t.json", says=lacking)
    assert sum(entry["n"] for entry in read_json("t.json")["thresholds"]) == 3000
    conformal(f"predict {save(new.drop(columns='label'), 'new.csv')} -t t.json -o out.csv")
    hits = (pd.read_csv("out.csv").keep & (new.label == 1)).groupby(new.q).sum()
    assert hits.mean() == pytest.approx(0.8, abs=0.025)
    report = conformal(f"report out.csv -t t.json {JOIN} --by site --json --strict").json
    (level,) = report["levels"]
    assert (level["overall"]["recall"], level["overall"]["no_positive"]) == (pytest.approx(hits.mean()), 0)
    assert [own["recall"] for own in level["groups"]] == pytest.approx([hits[::2].mean(), hits[1::2].mean()])
    assert report["truth"]["unlisted_positives"] == 4000 - new.label.sum()
    conformal(
        f"calibrate cal.csv --method recall --example q {JOIN} {by} --alpha 0.2,0.05",
        3,
        "sure to reach",
    )


def test_a_missing_positive_takes_its_group_from_the_truth_or_stops_the_run(conformal):
    top, truth = ranked(3000, 0)
    save(truth, "truth.csv")
    save(top.drop(columns="label").assign(rank=top.index % 3), "cal.csv")
    line = f"calibrate cal.csv --method recall --example q {JOIN} --alpha 0.3 --delta 0.1 -o t.json"
    conformal(f"{line} --by item")
    assert [entry["n"] for entry in read_json("t.json")["thresholds"]] == truth.groupby("item").size().tolist()
    save(pd.read_csv("cal.csv")[3:], "new.csv")
    report = conformal(f"report new.csv -t t.json {JOIN} --check --json").json
    assert [own["positives"] for own in report["levels"][0]["groups"]] == truth[1:].groupby("item").size().tolist()
    assert report["check"]["tested"] == 10
    conformal(f"{line} --by rank", 3, "cannot be told")
    conformal(f"report new.csv -t t.json {JOIN} --by rank", 3, "cannot be told")


def test_a_truth_file_that_does_not_name_the_example_stops_the_run(conformal):
    top, truth = (own.assign(id=own.q * 10 + own.item) for own in ranked(300, 0))
    save(truth[["id", "label"]], "truth.csv")
    line = f"calibrate {save(top, 'cal.csv')} --method recall --example q --truth truth.csv --missing-label 0 -o t.json"
    conformal(line, 3, "Give it the column 'q'")
    assert not Path("t.json").exists()
    save(truth[["id", "q", "label"]], "truth.csv")
    conformal(f"{line} --alpha 0.3", says="never be recalled")
