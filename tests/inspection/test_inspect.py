import json
import shlex

import numpy as np
import pandas as pd
import pytest
from support import SHAPES, classified, probabilities, read_json, regressed, save, write

FRAME = classified(200, sharp=4)
BINARY = classified(200, classes=("ham", "spam"), sharp=4)
MARKS = (probabilities(FRAME) > 0.3) * 1
SCORES = {
    "wide": (FRAME, "--by site --per-class"),
    "odd names": (FRAME.rename(columns=lambda name: name.replace("p_", "it's $HOME ")), '--probs "it\'s $HOME *"'),
    "named as classes": (FRAME.rename(columns=lambda name: name.removeprefix("p_")), ""),
    "one probability": (BINARY.drop(columns="p_ham"), ""),
    "vector": (FRAME[["label"]].assign(probs=probabilities(FRAME).tolist()), "--classes cat,dog,fox"),
    "positions": (pd.DataFrame({"y": MARKS.argmax(1), "probs": probabilities(FRAME).tolist()}), ""),
    "intervals": (regressed(200), "--method normalized"),
    "quantiles": (regressed(200).drop(columns="pred"), ""),
    "ready-made": (pd.DataFrame({"nonconformity": np.arange(50)}), ""),
    "recall": (BINARY, "--method recall --positive spam"),
    "tags": (FRAME.filter(like="p_").join(pd.DataFrame(MARKS, columns=["y_cat", "y_dog", "y_fox"])), "--method recall"),
    "outliers": (pd.DataFrame({"score": np.arange(50)}), "--method outlier --param direction=low"),
}


@pytest.mark.parametrize("kind", SCORES)
def test_the_printed_line_gives_the_same_threshold(conformal, kind):
    frame, flags = SCORES[kind]
    found = conformal(f"inspect {save(frame, 'a.parquet')} {flags} --json").json
    expected = conformal(f"calibrate a.parquet {flags}").json
    assert (found["rows"], found["task"], found["classes"]) == (len(frame), expected["task"], expected["classes"])
    conformal(shlex.join(shlex.split(found["command"])[1:]))
    assert read_json("threshold.json")["thresholds"] == expected["thresholds"]
    assert conformal(f"inspect a.parquet {flags}").out.endswith(found["command"] + "\n")


def test_each_column_has_its_part_and_the_reason(conformal):
    save(FRAME.rename(columns={"label": "pet"}), "a.csv")
    found = conformal("inspect a.csv --label pet --json").json
    assert (found["format"], found["labelled_rows"]) == ("CSV", 200)
    assert [(column["name"], column["part"], column["why"]) for column in found["columns"]][:3] == [
        ("id", "id", "a common name"),
        ("pet", "label", "named by --label"),
        ("p_cat", "probs", "matches p_*"),
    ]
    assert found["columns"][-1]["part"] is None
    assert conformal("inspect a.csv --json").json["labelled_rows"] == 0
    conformal("calibrate a.csv --label pet -o t.json")
    later = conformal("inspect a.csv -t t.json --json").json
    assert {column["why"] for column in later["columns"][:-1]} == {"remembered by the threshold"}


def test_spark_labels_are_shown_as_positions(conformal):
    shown = conformal(f"inspect {SHAPES / 'spark_parquet'}").out
    assert "DM, PP, PB, DO" in shown
    assert "Each label is a position" in shown


def test_what_calibrate_would_refuse_is_refused(conformal):
    conformal(f"inspect {save(FRAME.assign(p_cat=FRAME.p_cat.mask(FRAME.id == 150)), 'a.csv')}", 3, "row 151")
    conformal(f"inspect {save(BINARY.assign(p=BINARY.p_ham)[['label', 'p']], 'a.csv')} --positive spam", 3, "--allow")


def test_a_threshold_shows_its_promise_and_cells(conformal):
    conformal(f"calibrate {save(FRAME, 'a.csv')} --by site -o t.json")
    file, found = read_json("t.json"), conformal("inspect t.json --json").json
    assert found["guarantee"] == file["guarantee"]
    assert [(cell["group"], cell["n"], cell["threshold"]) for cell in found["cells"]] == [
        (entry["group"], entry["n"], entry["threshold"]) for entry in file["thresholds"]
    ]
    assert "site='north'" in conformal("inspect t.json").out
    conformal("inspect t.json --label y", 2, "no flags")
    conformal(f"inspect {write('sorted.json', json.dumps(file, sort_keys=True))}")
    conformal("inspect t.json a.csv", 3, "not a threshold file")


def test_two_thresholds_show_only_what_differs(conformal):
    conformal(f"calibrate {save(FRAME, 'a.csv')} --by site -o a.json")
    conformal(f"calibrate {save(FRAME, 'b.csv')} --by site -o b.json")
    assert conformal("inspect a.json b.json --json").json["same"]
    more = pd.concat([FRAME, FRAME[FRAME.site == "south"].assign(site="west")]).drop(columns="id")
    conformal(f"calibrate {save(more, 'c.csv')} --by site -o c.json")
    found = conformal("inspect a.json c.json --json").json
    assert not found["same"]
    assert [(cell["cell"], cell["first"]) for cell in found["cells"]] == [("site='west'", None)]
    assert {"key": "columns.id", "first": "id", "second": None} in found["settings"]
    assert "differ" in conformal("inspect a.json c.json").out


def test_a_threshold_is_never_written_under_another_formats_name(conformal):
    conformal(f"calibrate {save(FRAME, 'a.csv')} -o t.sql", 2, "End -o in .json")
