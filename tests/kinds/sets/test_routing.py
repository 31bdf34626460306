"""--max-auto-error together with --per-class."""

import numpy as np
import pandas as pd
import pytest
from support import calibrate, classified, read_json, save

import conformal_cli


def rare_positives(rows, seed, apart, share=0.06, decimals=8):
    """The true probabilities, for two normal classes that lie `apart`."""
    rng = np.random.default_rng(seed)
    positive = rng.random(rows) < share
    odds = share / (1 - share) * np.exp(apart * rng.normal(apart * positive) - apart**2 / 2)
    return pd.DataFrame({"label": np.where(positive, "true", "false"), "prob": (odds / (1 + odds)).round(decimals)})


def errors_by_class(result):
    auto = result[result.route == "auto"]
    return (auto.decision != auto.label).groupby(auto.label).mean()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda rows, seed: rare_positives(rows, seed, 2.6, 0.1), {}),
        (lambda rows, seed: rare_positives(rows, seed, 2.8, 0.15, decimals=1), {"alpha": 0.3}),
        (lambda rows, seed: classified(rows, seed, sharp=3, skew=2), {"method": "aps", "by": "site", "alpha": 0.3}),
    ],
)
def test_the_bound_holds_within_each_true_class(make, options):
    population = make(40_000, 999)
    broken, passed = 0, []
    for seed in range(30):
        try:
            threshold = calibrate(make(5000, seed), per_class=True, max_auto_error=0.1, delta=0.1, **options)
        except conformal_cli.DataError:
            continue
        result = conformal_cli.predict(population, threshold)
        broken += errors_by_class(result).max() > 0.1
        passed.append((result.route == "auto").mean())
    assert len(passed) >= 12
    assert broken <= 0.1 * len(passed)
    assert np.mean(passed) > 0.3
    assert "overall and within each true class" in threshold.guarantee


def test_a_decision_lies_in_every_set_of_its_row():
    threshold = calibrate(rare_positives(8000, 0, 3.5), per_class=True, max_auto_error=0.1, alpha=[0.3, 0.05])
    result = conformal_cli.predict(rare_positives(3000, 1, 3.5), threshold)
    decided = result[result.decision.notna()]
    assert 0.5 < len(decided) / len(result) < 0.9
    assert (result.route[result.decision.isna()] == "review").all()
    for column in ("prediction_set_70", "prediction_set_95"):
        assert all(decision in members for decision, members in zip(decided.decision, decided[column], strict=True))


def test_a_class_that_is_always_decided_wrongly_is_shown_or_refused(conformal):
    save(rare_positives(4000, 0, 0.5), "weak.csv")
    conformal("calibrate weak.csv --per-class --max-auto-error 0.08", 3, "within each class")
    conformal(
        f"calibrate {save(rare_positives(400, 0, 4), 'few.csv')} --per-class --max-auto-error 0.08", 3, "'true' has"
    )
    conformal("calibrate weak.csv --max-auto-error 0.08 -o t.json")
    lane = read_json("t.json")["auto_lane"]
    assert lane["wrong_by_class"] == [0, lane["passed_by_class"][1]]
    assert "by true class: 100.0% for true (" in " ".join(
        conformal("calibrate weak.csv --max-auto-error 0.08 --verbose").err.split()
    )
    report = conformal(f"report {save(rare_positives(2000, 1, 0.5), 'new.csv')} -t t.json").out
    assert "by true class: 100.0% for true, 0.0% for false" in " ".join(report.split())


def test_the_gate_tests_each_class(conformal):
    conformal(f"calibrate {save(rare_positives(8000, 0, 3), 'cal.csv')} --per-class --max-auto-error 0.1 -o t.json")
    new = rare_positives(8000, 1, 3)
    conformal(f"report {save(new, 'calm.csv')} -t t.json --check")
    new.loc[new.index % 25 == 0, "label"] = "true"
    check = conformal(f"report {save(new, 'new.csv')} -t t.json --check --json", 4, "of class true routed auto").json
    assert [own.get("class") for own in check["check"]["failed"] if "route" in own] == ["true"]
