"""Long tables after a careless export or join."""

import numpy as np
import pandas as pd
import pytest
from support import save

JOIN = "--example query --truth relevant.csv --missing-label 0 --alpha 0.3"


@pytest.fixture(autouse=True)
def rows():
    """The truth file lists each query's relevant documents, and the run lacks a few of them."""
    rng = np.random.default_rng(0)
    query, doc = (axis.ravel() for axis in np.indices((200, 10)))
    relevant = rng.random(2000) < 0.3
    rows = pd.DataFrame({"query": query, "doc": doc, "score": rng.normal(relevant * 3.0), "label": relevant * 1})
    save(rows[relevant].drop(columns="score"), "relevant.csv")
    save(rows[doc < 9].drop(columns="label"), "run.csv")
    return rows


@pytest.mark.parametrize("method", ["recall", "precision"])
def test_an_item_that_is_there_twice_is_refused(conformal, method):
    save(pd.concat([pd.read_csv("run.csv")] * 2), "twice.csv")
    options = f"--method {method} --id query,doc {JOIN}"
    conformal(f"calibrate twice.csv {options}", 3, "1,800 rows repeat the 'query', 'doc'")
    conformal(f"calibrate run.csv {options} -o t.json")
    conformal("predict twice.csv -t t.json -o kept.csv")
    for name in ("twice.csv", "kept.csv"):
        conformal(f"report {name} -t t.json --truth relevant.csv", 3, "would count twice")


def test_ids_that_name_no_item_can_be_waved_aside(conformal, rows):
    line = f"calibrate {save(rows.assign(id=rows['query'] // 2), 'a.csv')} --method recall --example query"
    conformal(line, 3, "--id none")
    conformal(f"{line} --id none")


@pytest.mark.parametrize(("key", "advice"), [("doc", "--id doc,query"), ("query", "--id 'query,COL'")])
def test_half_a_key_is_refused(conformal, key, advice):
    conformal(f"calibrate run.csv --method hit --id {key} {JOIN}", 3, advice)
    conformal(f"calibrate run.csv --method hit --id doc,query {JOIN} --strict -o t.json")
    conformal(f"report run.csv -t t.json --id {key} --truth relevant.csv", 3, advice)


def test_an_id_of_its_own_needs_no_example_in_the_key(conformal, rows):
    rows = rows.assign(id=range(len(rows)))
    save(rows.drop(columns="label"), "run.csv")
    save(rows[["id", "query", "label"]], "relevant.csv")
    joined = conformal(f"calibrate run.csv --method hit {JOIN}").json
    plain = conformal(f"calibrate {save(rows, 'a.csv')} --method hit --example query --alpha 0.3").json
    assert joined["thresholds"] == plain["thresholds"]


@pytest.mark.parametrize("method", ["precision", "claims", "hit"])
def test_negatives_that_were_set_aside_are_missed(conformal, rows, method):
    save(rows.assign(label=rows.label.where(rows.label == 1)), "a.csv")
    conformal(
        f"calibrate a.csv --method {method} --example query --rejects bad.csv --max-rejects 1",
        3,
        "every labelled item is posi",
    )


def test_scores_that_point_the_other_way_are_refused(conformal, rows):
    line = "--method hit --example query --strict"
    conformal(f"calibrate {save(rows, 'a.csv')} {line}")
    conformal(f"calibrate {save(rows.assign(score=-rows.score), 'a.csv')} {line}", 3, "worse-than-nothing")


def test_each_examples_own_level_says_nothing_of_the_direction(conformal, rows):
    level = -40 * rows.groupby("query").label.transform("sum")
    line = "--method hit --param score=relative --example query --strict"
    conformal(f"calibrate {save(rows.assign(score=level + rows.score), 'a.csv')} {line}")
    conformal(f"calibrate {save(rows.assign(score=-level - rows.score), 'a.csv')} {line}", 3, "run against")


def test_a_repeated_item_matters_to_a_hit_only_by_its_rank(conformal, rows):
    line = f"calibrate {save(pd.concat([rows] * 2), 'a.csv')} --method hit --example query --id doc --param"
    conformal(f"{line} score=rank", 3, "would count twice")
    conformal(f"{line} score=raw")


def test_an_export_of_true_claims_alone_is_refused(conformal, rows):
    conformal(f"calibrate {save(rows[rows.label == 1], 'a.csv')} --method claims --example query", 3, "is positive")
