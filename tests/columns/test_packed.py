"""Probabilities in one column: Spark vectors as text, objects keyed by class, and scores sorted within rows."""

import json

import numpy as np
import pandas as pd
import pytest
from support import PETS, SHAPES, classified, probabilities, read_json, regressed, save, text_table, write

FRAME = classified(120).drop(columns="site")
KEYS = FRAME[["id", "label"]]
PROBS = probabilities(FRAME)
NAMED = "--classes cat,dog,fox"
KEYED = [dict(zip(PETS, row, strict=True)) for row in PROBS.tolist()]
DESCENDING = -np.sort(-PROBS)
ZERO_SHOT = KEYS.assign(labels=np.array(PETS)[np.argsort(-PROBS)].tolist(), scores=DESCENDING.tolist())


def spark_vectors():
    rows = [{"type": 0, "size": 3, "indices": [2, 0, 1], "values": [p[2], p[0], p[1]]} for p in PROBS.tolist()]
    rows[::2] = [{"type": 1, "size": None, "indices": None, "values": p} for p in PROBS.tolist()[::2]]
    return rows


def sets(result):
    return list(text_table(result.out).prediction_set)


@pytest.fixture
def expected(conformal):
    conformal(f"calibrate {save(FRAME, 'plain.csv')} -o plain.json")
    return sets(conformal("predict plain.csv -t plain.json"))


LAYOUTS = {
    "keyed json": (KEYED, "a.jsonl", ""),
    "keyed struct": (KEYED, "a.parquet", ""),
    "keyed json text": ([json.dumps(dict(sorted(row.items(), key=lambda e: e[1]))) for row in KEYED], "a.csv", ""),
    "keyed python text": (KEYED, "a.csv", ""),
    "spark json text": ([json.dumps(row) for row in spark_vectors()], "a.csv", NAMED),
    "spark python text": (spark_vectors(), "a.csv", NAMED),
}


@pytest.mark.parametrize("column", ["probs", "output"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_plain_sets(conformal, expected, small_chunks, layout, column):
    cells, name, flags = LAYOUTS[layout]
    small_chunks(rows=50, size=3000)
    conformal(f"calibrate {save(KEYS.assign(**{column: cells}), name)} {flags} -o t.json")
    assert sets(conformal(f"predict {name} -t t.json")) == expected
    assert sets(conformal(f"predict {name} -t plain.json --probs {column} {flags}")) == expected


@pytest.mark.parametrize(
    ("layout", "bad"),
    [
        ("keyed json", {"cat": 0.5, "dog": 0.5}),
        ("keyed struct", None),
        ("keyed json text", '{"cat": 0.5, "dog": 0.5, "owl": 0}'),
        ("keyed json text", '{"cat": 0.5, "cat": 0.5, "fox": 0}'),
        ("keyed json text", '{"cat": 0.5, "dog": 0.5, "fox"'),
        ("spark json text", '{"type":0,"size":3,"indices":[0,1],"values":[1]}'),
        ("spark json text", '{"type":0,"size":3,"indices":[x],"values":[1]}'),
        ("spark json text", '{"type":0,"size":3,"indices":[3],"values":[1]}'),
        ("spark json text", "error: timed out"),
    ],
)
def test_a_bad_cell_spoils_only_its_row(conformal, expected, layout, bad):
    cells, name, flags = LAYOUTS[layout]
    conformal(f"calibrate {save(KEYS.assign(probs=cells), name)} {flags} -o t.json")
    save(KEYS.assign(probs=[*cells[:4], bad, *cells[5:]]), name)
    if "owl" in str(bad):
        conformal(f"predict {name} -t t.json", 3, "'owl' is new")
        return
    conformal(f"predict {name} -t t.json", 3, "row 5")
    assert sets(conformal(f"predict {name} -t t.json --rejects bad.jsonl")) == expected[:4] + expected[5:]


@pytest.mark.parametrize("spell", [json.dumps, str])
def test_keys_in_text_keep_their_marks(conformal, spell):
    classes = ("a, b: 1", "caf\u00e9", 'it\'s "x"')
    frame = classified(60, classes=classes)
    cells = [spell(dict(zip(classes, row, strict=True))) for row in probabilities(frame).tolist()]
    packed = conformal(f"calibrate {save(frame[['label']].assign(probs=cells), 'a.csv')}").json
    assert packed["classes"] == list(classes)
    assert packed["thresholds"] == conformal(f"calibrate {save(frame, 'b.csv')}").json["thresholds"]


def test_an_object_of_other_numbers_leaves_a_regression_alone(conformal):
    frame = regressed(60).assign(confidence=[{"low": 0.25, "high": 0.75}] * 60)
    assert conformal(f"calibrate {save(frame, 'a.jsonl')}").json["task"] == "regression"


def test_real_spark_vectors_survive_a_csv(conformal):
    for kind in ("parquet", "csv"):
        conformal(f"split {SHAPES / 'spark_parquet'} --calibration a.{kind} --test b.{kind}")
    expected = conformal("calibrate a.parquet").json["thresholds"]
    assert conformal("calibrate a.csv").json["thresholds"] == expected
    save(pd.read_parquet("a.parquet"), "pandas.csv")
    by_pandas = conformal("calibrate pandas.csv").json["thresholds"]
    assert by_pandas[0]["threshold"] == pytest.approx(expected[0]["threshold"], abs=1e-7)


@pytest.mark.parametrize(("cell", "name"), [("high", "a.csv"), ({"label": "cat", "score": 0.9}, "a.parquet")])
def test_a_column_with_no_numbers_is_no_probability(conformal, expected, cell, name):
    save(KEYS.assign(probability=[cell] * 120, prediction=KEYS.label), name)
    conformal(f"calibrate {name}", 3, "'probability' holds no numbers")
    conformal(f"predict {name} -t plain.json --probs probability", 3, "'probability' holds no numbers")


@pytest.mark.parametrize("classes", [("ok", "fraud"), PETS])
@pytest.mark.parametrize("seed", range(3))
def test_a_model_of_rare_classes_may_rank_them_alike_in_every_row(conformal, classes, seed):
    frame = classified(200, seed, classes, sharp=0.3, skew=2.5)
    assert (np.diff(probabilities(frame)) < 0).all()
    save(frame[["label"]].assign(scores=probabilities(frame).tolist()), "a.parquet")
    conformal(f"calibrate a.parquet --classes {','.join(classes)} -o t.json")
    assert read_json("t.json")["thresholds"] == conformal(f"calibrate {save(frame, 'b.csv')}").json["thresholds"]
    conformal("predict a.parquet -t t.json")


def test_renamed_class_lists_need_their_flag(conformal, expected):
    conformal(f"calibrate {save(ZERO_SHOT, 'a.parquet')} -o zero_shot.json")
    line = f"predict {save(ZERO_SHOT.rename(columns={'labels': 'names'}), 'b.parquet')} -t zero_shot.json"
    conformal(line, 3, "--candidates COL")
    assert sets(conformal(f"{line} --candidates names")) == expected


@pytest.mark.parametrize("classes", [PETS, ("no", "yes")])
@pytest.mark.parametrize("calibration", ["plain.csv", "pairs.jsonl"])
def test_a_lone_hugging_face_input_gets_the_flag_that_reads_it(conformal, classes, calibration):
    frame = classified(120, classes=classes)
    pairs = [
        [{"label": name, "score": score} for name, score in zip(classes, row, strict=True)]
        for row in probabilities(frame).tolist()
    ]
    save(frame, "plain.csv")
    save(frame[["label"]].assign(scores=pairs), "pairs.jsonl")
    conformal(f"calibrate {calibration} -o t.json")
    line = f"predict {write('one.json', json.dumps(pairs[0]))} -t t.json"
    conformal(line, 3, ["--from jsonl", "--probs COLS"])
    assert (
        sets(conformal(f"{line} --from jsonl --probs scores"))
        == sets(conformal(f"predict {calibration} -t t.json"))[:1]
    )
