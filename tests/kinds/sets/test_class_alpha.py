"""`--class-alpha`. Its promise is simulated with all the others."""

import math
import re

import duckdb
import numpy as np
import pandas as pd
import pytest
from support import PETS, calibrate, classified, probabilities, read_json, regressed, save, text_table

import conformal_cli
from conformal_cli import DataError, UsageError

RATES = {"cat": 0.01, "dog": 0.1, "fox": 0.4}
OWN = "--class-alpha cat=0.01 --class-alpha fox=0.4"


@pytest.fixture
def files(conformal):
    conformal(f"calibrate {save(classified(3000), 'old.csv')} {OWN} -o t.json")
    return save(classified(3000, 1), "new.csv")


def test_sets_arrays_and_sql_follow_each_class_s_own_rank(conformal, files):
    old, new = classified(3000), classified(3000, 1)
    expected = []
    for name, rate in RATES.items():
        own = np.sort(old[f"p_{name}"][old.label == name])
        expected.append(new[f"p_{name}"] >= own[math.floor(rate * (len(own) + 1)) - 1])
    expected = np.column_stack(expected)

    def marks(sets):
        return [[name in own for name in PETS] for own in sets]

    assert (marks(conformal_cli.predict(new, "t.json").prediction_set) == expected).all()
    assert (conformal_cli.Threshold.load("t.json").sets(probabilities(new)) == expected).all()
    query = conformal("sql -t t.json --table scores --dialect duckdb").out
    with duckdb.connect() as engine:
        engine.register("scores", new)
        assert (marks(engine.sql(query).df().sort_values("id").prediction_set) == expected).all()


def test_the_report_holds_each_class_to_its_own_rate(conformal, files):
    report = f"report {files} -t t.json --check --gaps"
    table = conformal(report).out
    assert "target 90% (99% for cat, 60% for fox)" in table
    assert "LOW" not in table and "No gap was found" in table
    assert re.search(r"(?m)^fox .* 60%$", table)
    assert {own["class"]: own["alpha"] for own in conformal(f"{report} --json").json["levels"][0]["classes"]} == RATES
    assert text_table(conformal(f"{report} --to csv").out).set_index("name").alpha["cat"] == "0.01"
    assert re.search(r'class_target_ratio\{.*"cat".* 0.99', conformal(f"{report} --to prometheus").out)
    assert "own target" in conformal(f"{report} --to html").out


@pytest.mark.parametrize("more", [{}, {"example": "id"}, {"delta": 0.1}])
def test_the_check_fails_a_class_that_keeps_only_the_common_rate(more):
    threshold = calibrate(classified(6000), class_alpha={"cat": 0.01, "fox": 0.4}, **more)
    new = classified(6000, 1)
    assert conformal_cli.report(new, threshold, check=True).passed
    new.loc[(new.label == "cat") & (new.id % 20 == 0), ["p_cat", "p_dog", "p_fox"]] = [0, 0.5, 0.5]
    content = conformal_cli.report(new, threshold, check=True).to_dict()
    assert [(test["class"], test["coverage"] > 0.9) for test in content["check"]["failed"]] == [("cat", True)]


def test_a_rare_class_with_its_own_rate_is_not_pooled(conformal):
    rows = classified(2000, classes=tuple("abcdef"), skew=1.5)
    line = f"calibrate {save(rows, 'old.csv')} --class-alpha f=0.01 --pool-rare -o t.json"
    conformal(line, says=["99 rows are needed at --class-alpha 0.01", "class 'f'"])
    assert "f" in [entry.get("class") for entry in read_json("t.json")["thresholds"]]
    assert all("f" in own for own in conformal_cli.predict(rows, "t.json").prediction_set)


def test_classes_are_named_as_labels_are():
    assert calibrate(classified(300, classes=("<50K", ">=50K")), class_alpha=">=50K=0.2").class_alphas == {">=50K": 0.2}
    binary = classified(300, classes=("0", "1"))
    assert calibrate(binary, class_alpha={1.0: 1 - 0.95}, method="venn-abers").class_alphas == {"1": 0.05}
    ready_made = pd.DataFrame({"nonconformity": np.arange(198) / 198, "label": ["a", "b"] * 99})
    assert [entry.rank for entry in calibrate(ready_made, class_alpha="b=0.5").thresholds] == [90, 50]


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--class-alpha cow=0.1", "Choose among 'cat'"),
        ("--class-alpha 0.1", "CLASS=RATE"),
        ("--class-alpha cat=1", "between 0 and 1"),
        ("--class-alpha cat=low", "takes numbers"),
        ("--class-alpha cat=0.1,0.2", "one rate"),
        (f"{OWN} --class-alpha cat=0.2", "twice"),
        (f"{OWN} --alpha 0.1,0.2", "one value"),
        (f"{OWN} --each site", "no guarantee together"),
        (f"{OWN} --half-life 99", "no guarantee together"),
        (f"{OWN} --weight id", "no guarantee together"),
        (f"{OWN} --clustered", "--class-alpha and --clustered"),
    ],
)
def test_refusals(conformal, flags, says):
    conformal(f"calibrate {save(classified(200), 'old.csv')} {flags}", 2, says)


def test_what_cannot_follow_the_rates_is_refused(conformal, files):
    for command in ("adapt", "predict --online", "drift --tolerance 0.05"):
        conformal(f"{command} {files} -t t.json", 2, "made with --class-alpha cannot adapt")
    with pytest.raises(UsageError, match="implies --per-class"):
        calibrate(regressed(100), class_alpha="1=0.1")
    with pytest.raises(DataError, match="no class has enough rows"):
        calibrate(classified(100), class_alpha=dict.fromkeys(PETS, 0.001))
