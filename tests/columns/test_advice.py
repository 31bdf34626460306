"""Advice names only columns that could play the role."""

import json

import numpy as np
import pandas as pd
import pytest
from support import advice, classified, forecast_panel, regressed, save, write

NUMBERS = regressed(60)[["y", "pred", "pred_lo", "pred_hi"]]


@pytest.mark.parametrize(
    ("frame", "flags", "offered", "withheld"),
    [
        (NUMBERS.assign(model_a=NUMBERS.pred, model_b="v2"), "--pred model", "model_a", "model_b"),
        (NUMBERS.assign(weight1=1.0, weights="heavy"), "--weight weight", "weight1", "weights"),
        (classified(60).assign(sites=[[0.5]] * 60), "--by sitee", "site", "sites"),
        (
            classified(60).assign(output=[[1.0]] * 60, outputs="x"),
            "--probs outpt",
            "output",
            "outputs",
        ),
    ],
)
def test_a_misspelt_flag_is_offered_columns_of_its_type(conformal, frame, flags, offered, withheld):
    flag = flags.split()[0]
    result = conformal(f"calibrate {save(frame, 'a.parquet')} {flags}", 3, f"{flag} '{offered}'")
    assert f"{flag} '{withheld}'" not in result.err


def test_a_lost_column_is_not_replaced_by_text_or_by_another_role(conformal):
    conformal(f"calibrate {save(NUMBERS, 'a.csv')} --method cqr -o t.json")
    later = NUMBERS.rename(columns={"pred_lo": "pred_low"}).assign(pred_loc="north")
    result = conformal(f"predict {save(later, 'b.csv')} -t t.json", 3, "--lower 'pred_low'")
    assert "--lower 'pred_loc'" not in result.err
    assert "--lower 'pred_hi'" not in result.err


def test_sets_of_numbers_are_not_offered_as_probabilities(conformal):
    conformal(f"calibrate {save(classified(60, classes=('0', '1')), 'a.csv')} -o t.json")
    conformal("predict a.csv -t t.json -o out.csv")
    assert "--probs 'prediction_set'" not in conformal("drift out.csv -t t.json", 3, ["--probs", "--keep '*'"]).err


def test_the_mean_of_a_statsmodels_summary_is_offered_before_its_ends(conformal):
    summary = NUMBERS.set_axis(["y", "mean", "mean_ci_lower", "mean_ci_upper"], axis=1)
    save(summary.assign(mean_ci_lower=summary.y), "a.csv")
    assert advice(conformal("calibrate a.csv", 3))[0] == "--pred 'mean'"


def test_the_likelihoods_of_an_evaluation_harness_are_offered(conformal):
    samples = [
        {"target": str(row % 2), "filter": "none", "filtered_resps": [[str(-row / 9), "False"], ["-1.5", "True"]]}
        for row in range(30)
    ]
    write("a.jsonl", "".join(json.dumps(sample) + "\n" for sample in samples))
    flags = advice(conformal("calibrate a.jsonl", 3))[0]
    assert conformal(f"calibrate a.jsonl {flags}").json["classes"] == ["0", "1"]


@pytest.mark.parametrize("truth", ["label", "relevant"])
def test_a_retrievers_scores_are_not_taken_for_ready_made_ones(conformal, truth):
    rows = pd.DataFrame({"qid": np.arange(200) // 4, "score": np.arange(200) % 7 + 1.5, truth: np.arange(200) % 2})
    flags = "--method " + conformal(f"calibrate {save(rows, 'a.csv')}", 3).err.split("--method ")[1].split(";")[0]
    threshold = conformal(f"calibrate a.csv {flags}").json
    assert (threshold["method"], threshold["columns"]["example"]) == ("hit", "qid")


def test_a_score_beside_marks_of_correctness_needs_a_flag(conformal):
    save(pd.DataFrame({"score": np.arange(100) / 100, "correct": np.arange(100) % 2}), "a.csv")
    conformal("calibrate a.csv", 3, ["--method recall --label 'correct'", "--score-column 'score'"])
    assert conformal("calibrate a.csv --method recall --label correct").json["thresholds"][0]["threshold"] == 0.09
    assert conformal("calibrate a.csv --score-column score").json["thresholds"][0]["threshold"] == 0.9


def test_an_index_is_not_offered_as_the_prediction(conformal):
    NUMBERS[["y", "pred"]].rename(columns={"pred": "loc"}).to_csv("a.csv")
    assert "--pred ''" not in conformal("calibrate a.csv", 3, "--pred 'loc'").err
    assert "--score-column ''" not in conformal("calibrate a.csv --method outlier", 3, "--score-column 'loc'").err


def test_the_ends_of_an_interval_are_offered_as_such(conformal):
    save(NUMBERS[["y"]].assign(b=NUMBERS.pred + 9, a=NUMBERS.pred - 9), "a.csv")
    flags = advice(conformal("calibrate a.csv", 3))[0]
    assert flags == "--lower 'a' --upper 'b'"
    assert conformal(f"calibrate a.csv {flags}").json["method"] == "cqr"


def test_a_score_beside_a_binary_label_may_be_an_anomaly_score(conformal):
    save(pd.DataFrame({"score": np.arange(100) / 7, "y": np.arange(100) // 90}), "a.csv")
    conformal("calibrate a.csv", 3, "--method outlier")
    assert conformal("calibrate a.csv --method outlier").json["thresholds"][0]["n"] == 90


def test_forecasts_with_a_column_for_each_origin_are_told_to_melt(conformal):
    write("a.csv", "month,2020-01,2020-02\n2020-02,1.5,\n2020-03,2.5,3.5\n")
    conformal("calibrate a.csv --series none", 3, "melt")


@pytest.mark.parametrize("command", ["calibrate", "compare", "inspect"])
@pytest.mark.parametrize("flags", ["", "--pred Model", "--pred Model --by unique_id", "--lower Model --upper high"])
def test_forecasts_never_get_the_promise_of_exchangeable_rows(conformal, command, flags):
    save(forecast_panel().assign(high=lambda own: own.Model + 1), "a.csv")
    conformal(f"{command} a.csv {flags}", 3, "those of forecasts. For intervals by series and step")


def test_the_advice_for_forecasts_works(conformal):
    line = f"calibrate {save(forecast_panel().rename(columns={'Model': 'pred'}), 'a.csv')}"
    assert conformal(f"{line} {advice(conformal(line, 3))[0]}").json["task"] == "forecast"
    assert conformal(f"{line} --example unique_id").json["task"] == "regression"
