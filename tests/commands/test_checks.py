"""The named checks: what each stops, what it spares, and how it yields."""

import json
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import PETS, calibrate, classified, covered, forecast_panel, probabilities, read_json, regressed, save

import conformal_cli
from conformal_cli import checks

PETS_ROWS, NUMBERS, PANEL = classified(400), regressed(400)[["id", "y", "pred"]], forecast_panel()
BINARY = classified(400, classes=("0", "1"))[["id", "label", "p_1"]]
TAGS = PETS_ROWS.join(pd.get_dummies(PETS_ROWS.label, prefix="y", dtype=int)).drop(columns="label")
LISTS = PETS_ROWS[["label"]].assign(labels=[list(PETS)] * 400, scores=probabilities(PETS_ROWS).tolist())
SWAPPED = {"p_cat": "p_dog", "p_dog": "p_cat"}


def decided(rows):
    return rows.assign(label=np.array(PETS)[probabilities(rows).argmax(axis=1)])


MISTAKES = {
    "decisions": (decided(PETS_ROWS), "", "too-good"),
    "binary decisions": (BINARY.assign(label=(BINARY.p_1 > 0.5) * 1), "--method venn-abers", "too-good"),
    "kept items": (BINARY.assign(label=(BINARY.p_1 > 0.5) * 1), "--method recall", "too-good"),
    "top candidates": (LISTS.assign(label=decided(PETS_ROWS).label), "--partial", "too-good"),
    "copied numbers": (NUMBERS.assign(y=NUMBERS.pred), "", "too-good"),
    "copied folds": (NUMBERS.assign(y=NUMBERS.pred, fold=NUMBERS.id % 3), "--fold fold", "too-good"),
    "copied forecasts": (PANEL.assign(y=PANEL.Model), "--series unique_id --pred Model", "too-good"),
    "flipped": (BINARY.assign(p_1=1 - BINARY.p_1), "", "worse-than-nothing"),
    "distances": (BINARY.assign(p_1=-BINARY.p_1), "--method recall", "worse-than-nothing"),
    "far candidates": (LISTS.assign(scores=(1 - probabilities(PETS_ROWS)).tolist()), "--partial", "worse-than-nothing"),
    "low anomalies": (BINARY.assign(score=-BINARY.p_1), "--method outlier", "worse-than-nothing"),
    "cents": (NUMBERS.assign(pred=100 * NUMBERS.pred), "", "worse-than-nothing"),
    "negated": (NUMBERS.assign(pred=110 - NUMBERS.pred), "", "worse-than-nothing"),
    "swapped classes": (PETS_ROWS.rename(columns=SWAPPED), "", "class-order"),
    "swapped tags": (TAGS.rename(columns=SWAPPED), "--method recall", "class-order"),
    "respelt label": (PETS_ROWS.assign(label=PETS_ROWS.label.mask(PETS_ROWS.id == 7, "Cat")), "", "near-match"),
    "respelt group": (NUMBERS.assign(site=["north", "North"] * 200), "--by site", "near-match"),
    "only cats": (PETS_ROWS[PETS_ROWS.label == "cat"], "", "one-class-truth"),
    "every tag": (TAGS.assign(y_cat=1, y_dog=1, y_fox=1), "--method recall", "one-class-truth"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_stopped_by_name_and_can_be_allowed(conformal, mistake):
    rows, flags, check = MISTAKES[mistake]
    line = f"calibrate {save(rows, 'a.parquet')} {flags} -o t.json"
    conformal(line, 3, f"pass --allow {check}")
    assert not Path("t.json").exists()
    conformal(f"{line} --allow {check}")
    assert read_json("t.json")["provenance"]["allowed"] == [check]


@pytest.mark.parametrize("command", ["inspect", "compare --repeats 2"])
def test_inspect_and_compare_check_too_and_pass_the_flag_on(conformal, command):
    line = f"{command} {save(NUMBERS.assign(pred=100 * NUMBERS.pred), 'a.csv')} --json"
    conformal(line, 3, "worse-than-nothing")
    assert "--allow worse-than-nothing" in conformal(f"{line} --allow worse-than-nothing").json["command"]
    conformal(f"{line} --allow worse", 2, "'worse-than-nothing'")


def test_the_api_names_the_check():
    with pytest.raises(conformal_cli.CheckError) as failure:
        calibrate(decided(PETS_ROWS))
    assert calibrate(decided(PETS_ROWS), allow=failure.value.check).provenance.allowed == ["too-good"]


def test_every_row_must_agree_wherever_the_chunks_end(conformal, small_chunks):
    rows = regressed(2000)
    nearly = save(rows.assign(y=rows.pred + (rows.id == 1900)), "a.parquet")
    conformal(f"calibrate {nearly}")
    small_chunks(rows=300)
    conformal(f"calibrate {nearly}")
    conformal(f"calibrate {save(rows.assign(y=rows.pred), 'a.parquet')}", 3, "all 2,000 rows")


def test_a_generous_grader_and_a_shifted_prior_are_no_mistakes():
    rng = np.random.default_rng(0)
    quality = rng.uniform(0, 5, 2000)
    weights = np.exp(-2 * (np.arange(5) + 0.5 - quality[:, None] - 0.8) ** 2)
    grades = {"label": quality.astype(int), "probs": weights / weights.sum(axis=1, keepdims=True)}
    assert (grades["probs"].argmax(axis=1) == grades["label"]).mean() < 0.5
    calibrate(grades)
    calibrate(BINARY.assign(p_1=BINARY.p_1 / 3))


def test_a_decayed_model_may_lean_the_wrong_way():
    rng = np.random.default_rng(0)
    prob = rng.random(3000)
    label = rng.random(3000) < np.where(prob > 0.5, 0.4, 0.6)
    assert checks.skill(prob[None], label[None]) < -3.5
    calibrate({"label": label, "prob": prob})


def test_the_means_of_other_folds_do_not_run_backwards():
    y, folds = np.random.default_rng(0).normal(size=400), np.arange(400) % 100
    pred = np.array([y[folds != fold].mean() for fold in folds])
    assert checks.skill(pred[None], y[None]) < -3.5
    calibrate({"y": y, "pred": pred, "fold": folds}, fold="fold")


@pytest.mark.parametrize("columns", [2, 7])
def test_skill_has_mean_0_and_variance_1_over_all_shuffles(columns):
    rng = np.random.default_rng(0)
    outputs, truths = rng.integers(0, 4, (columns, 5)), rng.random((columns, 5)) < 0.4
    skills = [checks.skill(outputs, truths[:, list(order)]) for order in permutations(range(5))]
    assert (np.mean(skills), np.var(skills)) == pytest.approx((0, 1))


# After calibration


@pytest.mark.parametrize("options", ["", "--max 112", "--method signed", "--side upper", "--method normalized"])
def test_a_prediction_under_the_targets_name_fails_the_report(conformal, options):
    new = regressed(800, 1)
    conformal(f"calibrate {save(regressed(800), 'cal.csv')} --pred pred {options} -o t.json")
    conformal(f"predict {save(new[['id', 'sigma']].assign(y=new.pred), 'new.csv')} -t t.json --pred y -o out.csv")
    report = conformal("report out.csv -t t.json --json", 4, "--allow too-good")
    assert report.overall["coverage"] == 1
    conformal("report out.csv -t t.json --allow too-good")
    overall = conformal(f"report out.csv -t t.json --truth {save(new[['id', 'y']], 'truth.csv')} --json").overall
    assert overall["covered"] == covered(pd.read_csv("out.csv").assign(y=new.y)).sum() < 800


def test_raw_predictions_are_no_labels(conformal):
    conformal(f"calibrate {save(NUMBERS, 'cal.csv')} -o t.json")
    line = f"report {save(NUMBERS[['id']].assign(y=NUMBERS.pred), 'new.csv')} -t t.json --pred y"
    assert conformal(f"{line} --json").overall["unlabelled"] == 400
    conformal(f"{line} --check", 3, "no column holds the labels")
    conformal(f"{line} --label y", 3, "is the model's output")
    conformal("predict new.csv -t t.json --pred y --online", 3, "no column holds the labels")


def test_several_targets_are_no_exception(conformal):
    old, new = (rows.assign(z=rows.y * 3, pred_z=rows.pred * 3) for rows in (NUMBERS, regressed(400, 1)))
    conformal(f"calibrate {save(old, 'cal.csv')} --label y,z --pred pred,pred_z -o t.json")
    save(new[["id"]].assign(y=new.pred, z=new.pred_z), "new.csv")
    conformal("predict new.csv -t t.json --pred y,z -o out.csv")
    conformal("report new.csv -t t.json --pred y,z", 3, "is the model's output")
    for line in ("report out.csv -t t.json", "report out.csv"):
        conformal(line, 4, "too-good")
    line = f"report out.csv --truth {save(new[['id', 'y', 'z']], 'truth.csv')} --json"
    without, with_threshold = (conformal(line + more).json["levels"][0] for more in ("", " -t t.json"))
    assert without["targets"] == with_threshold["targets"]
    assert without["overall"]["covered"] == with_threshold["overall"]["covered"] < 400


def test_only_evidence_beyond_chance_fails_a_later_night():
    threshold, night = calibrate(NUMBERS), regressed(600, 1).assign(y=lambda own: own.pred)
    assert [conformal_cli.report(night[:rows], threshold).passed for rows in (120, 600)] == [True, False]
    mostly_exact = calibrate(NUMBERS.assign(y=NUMBERS.y.where(NUMBERS.id < 20, NUMBERS.pred)))
    assert conformal_cli.report(night, mostly_exact).passed
    assert conformal_cli.report(night, calibrate(NUMBERS, allow="too-good")).passed


@pytest.mark.parametrize("recorded", [True, False])
def test_decisions_as_labels_fail_where_calibration_had_errors(recorded):
    content = json.loads(calibrate(PETS_ROWS).to_json())
    if not recorded:
        # As earlier releases wrote it.
        del content["provenance"]["sampled_rows"], content["provenance"]["sampled_errors"]
    threshold = conformal_cli.Threshold.from_json(json.dumps(content))
    assert "too-good" in conformal_cli.report(decided(classified(600, 1)), threshold).failures[0]
    easy = decided(classified(3000, 1))
    assert conformal_cli.report(easy[probabilities(easy).max(axis=1) > 0.97], threshold).passed


def test_a_respelt_label_is_a_miss_and_a_warning_later(conformal):
    conformal(f"calibrate {save(PETS_ROWS, 'cal.csv')} -o t.json")
    line = f"report {save(classified(50, 1).assign(label='Cat'), 'new.csv')} -t t.json --json"
    assert conformal(line, says="'Cat' differs from the class 'cat'").overall["covered"] == 0
    assert "differs" not in conformal(f"{line} --allow near-match").err


def test_copied_labels_move_no_threshold_and_no_state(conformal):
    conformal(f"calibrate {save(NUMBERS, 'cal.csv')} -o t.json")
    conformal(f"drift {save(regressed(50, 2), 'calm.csv')} -t t.json --state state.json")
    copy = regressed(600, 1, first_id=50).assign(y=lambda own: own.pred)
    before = [Path(name).read_bytes() for name in ("t.json", "state.json")]
    conformal(f"predict {save(copy, 'copy.csv')} -t t.json -o out.csv")
    conformal("predict out.csv -t t.json --keep id,y --pred pred -o bare.csv")
    lines = [
        "adapt out.csv -t t.json -o t.json",
        "adapt bare.csv -t t.json -o t.json",
        "predict copy.csv -t t.json --online --save t.json -o online.csv",
        "drift copy.csv -t t.json --state state.json -o drift.json",
        "drift out.csv -t t.json --tolerance 0.05",
    ]
    for line in lines:
        conformal(line, 4, ["check failed", "--allow too-good"])
    assert [Path(name).read_bytes() for name in ("t.json", "state.json")] == before
    assert len(pd.read_csv("online.csv")) == 600
    assert "too-good" in read_json("drift.json")["advice"]
    with pytest.raises(conformal_cli.FailedCheck):
        conformal_cli.predict(copy, "t.json", online=True)
    assert conformal("adapt out.csv -t t.json --allow too-good").out != before[0].decode()
