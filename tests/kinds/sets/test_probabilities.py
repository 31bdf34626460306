"""`predict --probabilities` after a temperature, and what `report` says of probabilities."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, log_loss
from support import PETS, calibrate, classified, probabilities, regressed, save

import conformal_cli


def sharpened(rows, power=2.5):
    probs = probabilities(rows) ** power
    rows[rows.filter(regex="^p_").columns] = probs / probs.sum(axis=1, keepdims=True)
    return rows


def judged(rows, threshold=None, **options):
    return conformal_cli.report(rows, threshold, **options).to_dict()["probabilities"]


def gap(stated, happened):
    bins = pd.DataFrame({"gap": stated - happened}).groupby(np.searchsorted(np.arange(1, 10) / 10, stated))
    return bins.gap.sum().abs().sum() / len(stated)


def test_a_fitted_temperature_gives_the_true_probabilities_back():
    threshold = calibrate(sharpened(classified(20_000)), param="temperature=fit")
    result = conformal_cli.predict(sharpened(classified(3000, 1)), threshold, probabilities=True)
    calibrated = result[[f"calibrated_{name}" for name in PETS]].to_numpy()
    assert np.abs(calibrated - probabilities(classified(3000, 1))).max() < 0.04

    figures = judged(sharpened(classified(3000, 1)), threshold)
    assert figures["calibrated"]["log_loss"] == pytest.approx(log_loss(result.label, calibrated), abs=1e-6)
    assert figures["calibrated"]["calibration_error"] < 0.03 < 0.1 < figures["raw"]["calibration_error"]
    assert figures["raw"] == judged(sharpened(classified(3000, 1)))["raw"]


def test_probabilities_are_refused_with_advice_that_works(conformal):
    save(classified(300, classes=("no", "yes")), "rows.csv")
    conformal("calibrate rows.csv -o t.json")
    advised = re.findall(r"--(?:param|method) \S+", conformal("predict rows.csv -t t.json --probabilities", 2).err)
    assert len(advised) == 2
    for flags in advised:
        conformal(f"calibrate rows.csv {flags} -o t.json")
        assert "calibrated_no,calibrated_yes" in conformal("predict rows.csv -t t.json --probabilities").out
    conformal("calibrate rows.csv --partial -o t.json")
    conformal("predict rows.csv -t t.json --probabilities", 2, "--partial")
    assert "probabilities" not in conformal("report rows.csv -t t.json --json").json


@pytest.mark.parametrize("classes", [("no", "yes"), PETS])
def test_the_figures_equal_those_of_scikit_learn_in_any_chunks(conformal, small_chunks, classes):
    rows = sharpened(classified(600, classes=classes))
    rows.loc[::9, "label"] = None
    conformal(f"calibrate {save(classified(99, 1, classes), 'old.csv')} -o t.json")
    small_chunks(rows=50)
    content = conformal(f"report {save(rows, 'new.parquet')} -t t.json --by site --json").json["probabilities"]
    assert content["binned_class"] == ("yes" if len(classes) == 2 else None)
    assert "calibrated" not in content
    rows = rows.dropna()
    slices = [
        (rows, content["raw"]),
        *((rows[rows.site == own["group"]["site"]], own) for own in content["raw"]["groups"]),
    ]
    assert len(slices) == 3
    for own, figures in reversed(slices):
        probs = probabilities(own)
        stated, happened = probs.max(axis=1), own.label == np.array(classes)[probs.argmax(axis=1)]
        if len(classes) == 2:
            stated, happened = probs[:, 1], own.label == "yes"
        expected = [len(own), brier_score_loss(own.label, probs), log_loss(own.label, probs), gap(stated, happened)]
        found = [figures[name] for name in ("rows", "brier", "log_loss", "calibration_error")]
        assert found == pytest.approx(expected, abs=1e-6)
    curve = [[own[name] for own in figures["reliability"]] for name in ("observed", "stated")]
    np.testing.assert_allclose(curve, calibration_curve(happened, stated, n_bins=10), atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ties_share_the_credit_and_edges_keep_their_bin(dtype):
    rows = pd.DataFrame({"p_a": [0.4] * 10, "p_b": 0.4, "p_c": 0.2}, dtype=dtype).assign(label=list("aaaabbbbcc"))
    raw = judged(rows)["raw"]
    assert raw["calibration_error"] == 0
    assert [(own["from"], own["to"], own["observed"]) for own in raw["reliability"]] == [(0.3, 0.4, 0.4)]


def test_a_truth_with_no_probability_is_counted_and_stays_finite(conformal):
    rows = pd.DataFrame({"p_a": [1.0, 1, 1], "p_b": 0.0, "p_c": 0.0, "label": ["a", "b", "z"]})
    raw = conformal(f"report {save(rows, 'rows.csv')} --json", says="no probability column").json["probabilities"][
        "raw"
    ]
    assert (raw["ruled_out"], raw["brier"]) == (2, pytest.approx(4 / 3))
    assert raw["log_loss"] == pytest.approx(2 / 3 * 15 * np.log(10))
    assert "log-loss takes 1e-15" in conformal("report rows.csv").out


def test_predictions_and_unlabelled_rows_have_no_such_figures():
    rows, threshold = classified(200, 1), calibrate(classified(200))
    for data in (conformal_cli.predict(rows, threshold, keep="*"), rows.drop(columns="label"), rows.assign(label="")):
        assert "probabilities" not in conformal_cli.report(data, threshold).to_dict()


def test_with_no_threshold_there_is_accuracy_but_no_coverage(conformal):
    rows = classified(300)
    save(rows, "rows.csv")
    result = conformal("report rows.csv --each site --json")
    right = rows.label == np.array(PETS)[probabilities(rows).argmax(axis=1)]
    assert result.overall["accuracy"] == pytest.approx(right.mean())
    assert "coverage" not in result.out
    assert "no coverage was measured" in conformal("report rows.csv --by site").out
    for form in ("csv", "markdown", "prometheus"):
        assert "accuracy" in conformal(f"report rows.csv --to {form}").out.lower()
    conformal("report rows.csv --min-labels 301", 4)
    save(rows[["id", "label"]], "labels.csv")
    joined = conformal(f"report {save(rows.drop(columns='label'), 'bare.csv')} --truth labels.csv --json")
    assert joined.json["probabilities"] == result.json["probabilities"]


@pytest.mark.parametrize("gate", ["--fail-under 0.1", "--max-size 9", "--alpha 0.1"])
def test_a_job_that_forgot_its_threshold_does_not_pass_on_accuracy(conformal, gate):
    conformal(f"report {save(classified(99), 'rows.csv')} {gate}", 3, "pass -t FILE")


def test_raw_scores_that_cannot_be_judged_are_refused(conformal, small_chunks):
    conformal(f"report {save(regressed(99), 'values.csv')}", 3, "no predictions")
    conformal(f"report {save(classified(99).drop(columns='label'), 'bare.csv')}", 3, "no predictions")
    conformal(f"report {save(classified(99).drop(columns='p_fox'), 'cut.csv')}", 3, "do not sum to 1")
    conformal(f"report {save(classified(99), 'rows.csv')} --example site", 2, "row by row")
    small_chunks()
    third_class_last = pd.DataFrame({"p": 0.4, "label": [0, 1] * 3000 + [2]})
    conformal(f"report {save(third_class_last, 'late.csv')}", 3, "2")


def test_the_page_has_a_reliability_diagram_in_which_names_stay_text(conformal):
    save(classified(400, classes=("no", "<b>$yes$")), "rows.csv")
    conformal("calibrate rows.csv --method venn-abers -o t.json")
    for threshold, curves in (("-t t.json", 2), ("", 1)):
        page = conformal(f"report rows.csv {threshold} --to html").out
        assert "probability of class &lt;b&gt;$yes$" in page
        assert "<b>" not in page
        assert len(re.findall(r">(?:raw|calibrated)</text>", page)) == curves
        assert ("Target" in page) == bool(threshold)
