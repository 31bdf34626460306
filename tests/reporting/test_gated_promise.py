"""The gate tests the promise that was made, and the sentence states it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import calibrate, classified, regressed, save

import conformal_cli
from conformal_cli.options import PredictOptions
from conformal_cli.threshold.guarantee import promise_of_run


def anomalies(rows, seed, shift=0.0):
    rng = np.random.default_rng(seed)
    label = rng.random(rows) < 0.3
    return pd.DataFrame({"score": rng.normal(4 * label + shift, 1), "is_anomaly": label})


@pytest.mark.parametrize(("alpha", "shift"), [("0.01", 0), ("0.3", 0.5), ("0.01,0.3", 0)])
def test_flags_cut_by_fdr_are_not_held_to_alpha(conformal, small_chunks, alpha, shift):
    conformal(f"calibrate {save(anomalies(2000, 0), 'cal.csv')} --method outlier --alpha {alpha} -o t.json")
    conformal(f"predict {save(anomalies(3000, 1, shift), 'new.csv')} -t t.json --fdr 0.1 -o out.csv")
    small_chunks(size=9000)
    conformal("report out.csv -t t.json --check", 2, ["--fdr", "--fail-under"])
    report = conformal("report out.csv -t t.json --json").json
    assert report["levels"][0]["alpha"] is None
    assert "of the flags are false" in report["guarantee"]
    conformal("predict new.csv -t t.json -o out.csv")
    for name in ("new.csv", "out.csv"):
        assert conformal(f"report {name} -t t.json --check --json", 4 if shift else 0).json["check"]["applies"]
    conformal("report out.csv --max-size 2", 2, "--max-size")


def overconfident(rows, seed):
    """Sure rows go wrong while unsure ones come right, so that coverage holds."""
    frame = classified(rows, seed)
    probs = frame.filter(like="p_")
    order = np.argsort(-probs.to_numpy(), axis=1)
    names, top = np.array([name[2:] for name in probs]), probs.max(axis=1)
    wrong = (top > 0.9) & (frame.id % 6 == 0)
    return frame.assign(label=np.where(wrong, names[order[:, 1]], names[order[:, 0]]))


def test_the_automatic_error_is_gated(conformal):
    conformal(f"calibrate {save(classified(4000), 'cal.csv')} --max-auto-error 0.05 -o t.json")
    conformal(f"predict {save(overconfident(3000, 1), 'new.csv')} -t t.json --review review.csv -o auto.csv")
    for names in ("new.csv", "auto.csv review.csv", "auto.csv"):
        check = conformal(f"report {names} -t t.json --check --json", 4, "--max-auto-error 0.05").json["check"]
        assert [own.get("route") for own in check["failed"]] == ["auto"]
        assert ("untested" in check) == (names == "auto.csv")
    conformal("predict new.csv -t t.json -o out.csv")
    save(pd.read_csv("out.csv").drop(columns="route"), "bare.csv")
    conformal("report bare.csv -t t.json --check", says="cannot test the error of the automatic route")


@pytest.mark.parametrize("options", [{}, {"non_empty": True}, {"online": True}])
def test_calm_runs_pass(options):
    failures = 0
    for seed in range(20):
        threshold = calibrate(classified(1000, seed, sharp=4), max_auto_error=0.1, alpha=0.2)
        result = conformal_cli.predict(classified(800, seed + 100, sharp=4), threshold, **options)
        report = conformal_cli.report(result, threshold, check=True, level=0.05)
        assert report.to_dict()["check"]["tested"] == 2
        failures += not report.passed
    assert failures <= 3


def test_one_file_of_review_is_not_taken_for_all_rows(conformal):
    conformal(f"calibrate {save(classified(2000, sharp=4), 'cal.csv')} --alpha 0.2 -o t.json")
    conformal(f"predict {save(classified(1500, 1, sharp=4), 'new.csv')} -t t.json --review review.csv -o auto.csv")
    conformal("report auto.csv -t t.json --check")
    conformal("report review.csv -t t.json --check", 3, ["cannot judge", "both of its files"])
    assert conformal("report auto.csv review.csv -t t.json --check --json").json["check"]["passed"]


@pytest.mark.parametrize("flags", ["", "--online --save next.json"])
def test_groups_that_calibration_never_saw_go_to_review(conformal, flags):
    conformal(f"calibrate {save(classified(3000), 'cal.csv')} --by site --max-auto-error 0.1 -o t.json")
    save(classified(600, 1).assign(site=["north", "east", "west"] * 200), "new.csv")
    conformal(f"predict new.csv -t t.json {flags} -o a.csv")
    conformal(f"predict new.csv -t {'next' if flags else 't'}.json -o b.csv")
    for result in map(pd.read_csv, ("a.csv", "b.csv")):
        assert set(result.site[result.route == "auto"]) == {"north"}
    assert Path("next.json").exists() == bool(flags)


def test_sentences_claim_no_more_than_holds():
    frame = classified(3000)
    assert "each level on its own" in calibrate(frame, alpha=[0.2, 0.1], delta=0.1).guarantee
    assert "on its own" not in calibrate(frame, delta=0.1).guarantee
    lane = calibrate(frame, by="site", max_auto_error=0.1, delta=0.1)
    assert "Separately, with probability 90%" in lane.guarantee
    assert "wrong decision, over all groups together and not within each." in lane.guarantee
    assert "never be below 0 or above 500." in calibrate(regressed(99), min=0, max=500).guarantee
    assert "share an id" in calibrate(frame.assign(id=frame.id // 2)).guarantee
    plain = calibrate(frame)
    assert promise_of_run(plain, PredictOptions()) == plain.guarantee
    assert "nothing is promised" in promise_of_run(plain, PredictOptions(hardest=5))
    assert "in the long run" in promise_of_run(plain, PredictOptions(online=True))
    outliers = calibrate(anomalies(99, 0), method="outlier")
    assert "At most 20% of the flags are false" in promise_of_run(outliers, PredictOptions(fdr=0.2))
