"""Lists that would be miscounted or misrouted."""

import pandas as pd
from support import save

ROWS = pd.DataFrame({"label": ["a", "b"] * 20, "labels": [["a", "b"]] * 40, "scores": [[0.6, 0.3]] * 40, "g": "en"})


def test_a_truth_of_white_space_is_not_taken_for_a_missing_one(conformal):
    conformal(f"calibrate {save(ROWS, 'rows.jsonl')} --partial -o t.json")
    save(ROWS.assign(label=["a", "\n"] * 20), "new.jsonl")
    conformal("report new.jsonl -t t.json", 3, ["row 2", "token ids"])
    assert (
        conformal(f"report {save(ROWS.assign(label=['a', ''] * 20), 'new.jsonl')} -t t.json --json").overall[
            "unlabelled"
        ]
        == 20
    )


def test_the_only_candidate_of_an_unseen_group_goes_to_review(conformal):
    conformal(f"calibrate {save(ROWS, 'rows.jsonl')} --partial --by g -o t.json")
    save(pd.DataFrame({"labels": [["a"]] * 2, "scores": [[0.9], [0.0001]], "g": ["en", "fr"]}), "new.jsonl")
    lines = conformal("predict new.jsonl -t t.json --route --keep g").out.split()
    assert [line.split(",")[3] for line in lines] == ["route", "auto", "review"]


def test_repeats_that_add_up_to_more_than_one_are_refused(conformal):
    save(ROWS.assign(labels=[["a", "a"]] * 40, scores=[[0.9, 0.9]] * 40), "rows.jsonl")
    conformal("calibrate rows.jsonl --partial", 3, "add up to more than 1")


def test_a_high_alpha_is_no_slip_for_lists(conformal):
    assert conformal(f"calibrate {save(ROWS, 'rows.jsonl')} --partial --alpha 0.7").err == ""
