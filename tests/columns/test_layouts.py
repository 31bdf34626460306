"""Each system's way of laying out its scores."""

import json
from dataclasses import fields

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import PETS, SHAPES, classified, probabilities, read_json, regressed, save, text_table, write

from conformal_cli import limits
from conformal_cli.columns.find_classes import match_classes
from conformal_cli.kinds.table import MODULES, kind_named
from conformal_cli.schema.calibration import StoredLayout

FRAME = classified(120).drop(columns="site")
KEYS, PROBS = FRAME[["id", "label"]], probabilities(FRAME)
TOP = np.array(PETS)[PROBS.argmax(axis=1)]


def renamed(pattern):
    return FRAME.rename(columns={f"p_{name}": pattern.format(name) for name in PETS})


def pairs(score="score"):
    return [
        [{"label": PETS[j], score: row[j]} for j in np.argsort(-row)]
        for row in PROBS.tolist()
        for row in [np.array(row)]
    ]


def sparse_vectors():
    rows = [{"type": 0, "size": 3, "indices": [2, 0, 1], "values": [p[2], p[0], p[1]]} for p in PROBS.tolist()]
    rows[::2] = [{"type": 1, "size": None, "indices": None, "values": p} for p in PROBS.tolist()[::2]]
    return rows


NAMED = "--classes cat,dog,fox"
LAYOUTS = {
    "prob_": (renamed("prob_{}"), "a.csv", ""),
    "probability_": (renamed("Probability_{}"), "a.parquet", ""),
    "tidymodels": (renamed(".pred_{}").assign(**{".pred_class": TOP}), "a.parquet", ""),
    "h2o and autogluon": (renamed("{}").assign(predict=TOP, age=30), "a.csv", ""),
    "a pattern": (renamed("m1[{}]"), "a.csv", "--probs 'm1[*]'"),
    "a list": (renamed("s_{}"), "a.csv", "--probs s_cat,s_dog,s_fox"),
    "a list, named": (FRAME.set_axis(["id", "label", "u", "v", "w"], axis=1), "a.csv", f"--probs u,v,w {NAMED}"),
    "logits": (
        KEYS.join(pd.DataFrame(np.log(PROBS) + 3, columns=[f"logit_{n}" for n in PETS])),
        "a.csv",
        "--probs 'logit_*' --logits",
    ),
    "arrow list": (KEYS.assign(probs=PROBS.tolist()), "a.parquet", NAMED),
    "json list": (KEYS.assign(output=PROBS.tolist()), "a.jsonl", NAMED),
    "quoted cell": (KEYS.assign(probabilities=[str(row) for row in PROBS.tolist()]), "a.csv", NAMED),
    "numpy cell": (KEYS.assign(p=[np.array2string(row, precision=17) for row in PROBS]), "a.csv", NAMED),
    "spark sparse": (KEYS.assign(probability=sparse_vectors()), "a.parquet", NAMED),
    "spark sparse json": (KEYS.assign(probability=sparse_vectors()), "a.jsonl", NAMED),
    "hugging face": (KEYS.assign(scores=pairs()), "a.jsonl", ""),
    "pairs in csv": (KEYS.assign(scores=[json.dumps(row) for row in pairs()]), "a.csv", ""),
    "pairs from pandas": (KEYS.assign(scores=[json.dumps(row).replace('"', "'") for row in pairs()]), "a.csv", ""),
    "bigquery": (KEYS.assign(predicted_label=TOP, predicted_label_probs=pairs("prob")), "a.parquet", ""),
}


@pytest.fixture
def expected(conformal):
    conformal(f"calibrate {save(FRAME, 'plain.csv')} --per-class -o plain.json")
    return list(text_table(conformal("predict plain.csv -t plain.json").out).prediction_set)


def sets(result):
    return list(text_table(result.out).prediction_set)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_sets(conformal, expected, small_chunks, layout):
    frame, name, flags = LAYOUTS[layout]
    small_chunks(rows=50, size=3000)
    conformal(f"calibrate {save(frame, name)} --per-class {flags} -o t.json")
    assert sets(conformal(f"predict {name} -t t.json")) == expected
    conformal(f"predict {name} -t plain.json", 3, "calibration used")
    columns = read_json("t.json")["columns"]
    named = "" if "--probs" in flags else f"--probs {','.join(columns['probs'])}"
    assert sets(conformal(f"predict {name} -t plain.json {named} {flags}")) == expected
    assert sets(conformal("predict plain.csv -t t.json --probs 'p_*'")) == expected


def test_headerless_files_take_labels_by_position_or_column(conformal, expected):
    np.savetxt("scores.txt", PROBS)
    write("labels.txt", "\n".join(FRAME.label))
    conformal("calibrate scores.txt --truth labels.txt", 3, "--classes A,B,...")
    conformal(f"calibrate scores.txt --truth labels.txt {NAMED} --per-class -o t.json")
    assert sets(conformal("predict scores.txt -t t.json")) == expected
    conformal("predict scores.txt -t plain.json", 3, "--classes")
    write("sagemaker.csv.out", "".join(f'"{row}"\n' for row in PROBS.tolist()))
    assert sets(conformal(f"predict sagemaker.csv.out -t plain.json {NAMED}")) == expected
    FRAME.drop(columns="id").to_csv("both.csv", header=False, index=False)
    conformal(f"calibrate both.csv {NAMED}", 3, "--label")
    conformal(f"calibrate both.csv {NAMED} --label column_1 --per-class -o t.json")
    assert sets(conformal("predict scores.txt -t t.json")) == expected


def test_bare_hugging_face_lines(conformal, expected):
    write("out.jsonl", "".join(json.dumps(row) + "\n" for row in pairs()))
    assert sets(conformal("predict out.jsonl -t plain.json --probs scores")) == expected


@pytest.mark.parametrize("name", ["lightgbm.txt", "numpy_savetxt.txt", "pandas_default.csv"])
@pytest.mark.parametrize("flags", ["", "--classes DM,DO,PB,PP"])
def test_real_unlabelled_outputs(conformal, name, flags):
    probs = np.loadtxt(SHAPES / "lightgbm.txt")
    np.savetxt("labels.txt", probs.argmax(axis=1))
    conformal(f"calibrate {SHAPES / name} --truth labels.txt {flags} -o t.json")
    assert read_json("t.json")["thresholds"][0]["probability"] == np.sort(probs.max(axis=1))[3]
    names = np.array(flags.split()[1].split(",") if flags else list("0123"))
    assert sets(conformal(f"predict {SHAPES / name} -t t.json")) == [
        "|".join(names[row >= np.sort(probs.max(axis=1))[3]]) for row in probs
    ]
    assert conformal(f"report {SHAPES / name} --truth labels.txt -t t.json --json").overall["covered"] == 37


@pytest.mark.parametrize(
    ("folder", "flags"), [("spark_parquet", ""), ("spark_hive", "--by sex"), ("spark_json", "--classes DM,PP,PB,DO")]
)
def test_real_spark_outputs(conformal, folder, flags):
    conformal(f"calibrate {SHAPES / folder} {flags} -o t.json")
    by_name = conformal(f"calibrate {SHAPES / folder} {flags} --label species").json
    assert by_name["classes"] == ["DM", "PP", "PB", "DO"]
    assert by_name["thresholds"] == read_json("t.json")["thresholds"]
    for output in ("out.csv", "out.parquet", "out.jsonl"):
        conformal(f"predict {SHAPES / folder} -t t.json -o {output}")
        levels = conformal(f"report {output} -t t.json --json").json["levels"]
        assert levels[0]["overall"]["coverage"] >= 0.9
        assert levels[0]["classes"] == conformal(f"report {output} --label species --json").json["levels"][0]["classes"]
        conformal(f"report {output}", 3, "-t FILE")


def test_spark_class_names_survive_a_split(conformal):
    conformal(f"split {SHAPES / 'spark_parquet'} --calibration a.parquet --test b.parquet")
    assert conformal("calibrate a.parquet").json["classes"] == ["DM", "PP", "PB", "DO"]


def test_labels_counted_from_one_are_not_taken_for_positions(conformal):
    frame = KEYS.assign(label=KEYS.label.map({"cat": 1, "dog": 2, "fox": 3}), probs=PROBS.tolist())
    conformal(f"calibrate {save(frame, 'a.parquet')}", 3, "--classes")
    conformal(f"calibrate a.parquet {NAMED}", 3, "worse-than-nothing")


def test_h2o_integer_classes_and_nixtla_forecasts(conformal):
    frame = classified(60, classes=("0", "1")).rename(columns={"p_0": "p0", "p_1": "p1"}).assign(predict=0)
    assert conformal(f"calibrate {save(frame, 'h2o.csv')}").json["classes"] == ["0", "1"]
    names = {"site": "unique_id", "pred": "M", "pred_lo": "M-lo-90", "pred_hi": "M-hi-90"}
    save(regressed(90).drop(columns=["id", "sigma"]).rename(columns=names), "nixtla.csv")
    conformal("calibrate nixtla.csv", 3, ["--pred", "'M'"])
    assert conformal("calibrate nixtla.csv --lower M-lo-90 --upper M-hi-90 --by unique_id").json["method"] == "cqr"


BINARY = pd.DataFrame({"label": [0, 1] * 20, "x": np.linspace(0.01, 0.99, 40)})


@pytest.mark.parametrize(
    ("frame", "says"),
    [
        (KEYS.assign(prediction=TOP, score=PROBS.max(axis=1)), "top class"),
        (KEYS.assign(label=TOP, score=PROBS.max(axis=1)), "top class"),
        (KEYS.assign(scores=[json.dumps(row[:1]) for row in pairs()]), "top class"),
        (KEYS.assign(probability=PROBS.max(axis=1)), "top class"),
        (BINARY.rename(columns={"x": "score"}), ["--probs COLS", "--score-column COL"]),
        (BINARY.assign(label=BINARY.label + 1).rename(columns={"x": "p"}), "--positive"),
        (FRAME.assign(y=FRAME.label), ["--label 'label'", "--label 'y'"]),
        (FRAME.join(renamed("prob_{}").filter(like="prob")), ["--probs 'p_*'", "--probs 'prob_*'"]),
        (FRAME.assign(nonconformity=0.5), ["--score-column", "--probs"]),
        (LAYOUTS["logits"][0], "--logits"),
        (KEYS.join(np.log(FRAME.filter(like="p_"))), ["row 1", "not a probability"]),
        (FRAME.drop(columns="p_fox"), "do not sum to 1"),
        (FRAME.assign(label=FRAME.label.where(FRAME.id != 9, "Cat")), ["near-match", "'Cat'", "'cat'"]),
        (FRAME.assign(label=FRAME.label.where(FRAME.id != 9, "d-o-g")), ["'d-o-g'", "'dog'"]),
        (FRAME.assign(label=FRAME.label.where(FRAME.id != 9, "")), ["row 10", "label is needed"]),
        (FRAME.drop(columns="label"), ["--label", "--truth"]),
    ],
)
def test_a_doubtful_file_gets_the_flags_that_settle_it(conformal, frame, says):
    conformal(f"calibrate {save(frame, 'a.csv')}", 3, says)


def test_a_label_with_no_column_is_never_covered(conformal):
    frame = FRAME.assign(label=FRAME.label.where(FRAME.id > 2, "owl"))
    conformal(f"calibrate {save(frame, 'a.csv')} -o t.json", says=["'owl'", "3 rows"])
    assert read_json("t.json")["thresholds"][0]["n"] == 120
    classes = conformal("report a.csv -t t.json --json", says="'owl'").json["levels"][0]["classes"]
    assert (classes[-1]["class"], classes[-1]["covered"]) == ("owl", 0)


def test_composed_and_decomposed_letters_are_one_class(conformal):
    frame = classified(60, classes=("caf\u00e9", "tea"))
    frame["label"] = frame.label.str.normalize("NFD")
    assert not conformal(f"calibrate {save(frame, 'a.csv')} --per-class").err


@pytest.mark.parametrize(
    ("frame", "name", "says"),
    [
        (FRAME.drop(columns="p_fox"), "a.csv", "no probability for the class 'fox'"),
        (FRAME.assign(p_owl=0.0), "a.csv", "'p_owl' are new"),
        (FRAME.rename(columns={"p_fox": "p_owl"}), "a.csv", "'p_owl' is new"),
        (KEYS.assign(probs=PROBS.tolist()), "a.parquet", "--probs COLS"),
        (FRAME.assign(Set_Size=1), "a.csv", "--keep"),
    ],
)
def test_predict_refuses_other_classes(conformal, expected, frame, name, says):
    conformal(f"predict {save(frame, name)} -t plain.json", 3, says)


def test_a_row_that_lacks_a_class_is_named(conformal, expected):
    save(KEYS.assign(scores=[row[: 3 - (at == 4)] for at, row in enumerate(pairs())]), "a.parquet")
    conformal("predict a.parquet -t plain.json --probs scores", 3, "row 5")


@pytest.mark.parametrize("bad", [None, [0.5, 0.5], [0.5, None, 0.5]])
def test_a_misshapen_vector_does_not_shift_its_neighbours(conformal, expected, bad):
    save(KEYS.assign(probs=[bad if at == 4 else row for at, row in enumerate(PROBS.tolist())]), "a.parquet")
    conformal(f"predict a.parquet -t plain.json --probs probs {NAMED}", 3, "row 5")
    assert (
        sets(conformal(f"predict a.parquet -t plain.json --probs probs {NAMED} --rejects bad.jsonl"))
        == expected[:4] + expected[5:]
    )


def test_ready_made_scores_take_their_meaning_from_the_file(conformal):
    scores = 1 - PROBS[np.arange(120), [PETS.index(label) for label in FRAME.label]]
    save(FRAME, "probs.csv")
    for flags, columns in (("", {}), ("--per-class", {"label": FRAME.label}), ("--method lac --keep-scores", {})):
        conformal(f"calibrate {save(pd.DataFrame({'nonconformity': scores} | columns), 's.csv')} {flags} -o s.json")
        conformal(f"calibrate probs.csv {flags} -o t.json")
        more = "--p-values" * ("keep" in flags)
        assert (
            conformal(f"predict probs.csv -t s.json {more}").out == conformal(f"predict probs.csv -t t.json {more}").out
        )
    conformal(f"calibrate {save(pd.DataFrame({'score': range(1, 20)}), 's.csv')} -o s.json")
    assert conformal(f"predict {save(pd.DataFrame({'pred': [100]}), 'r.csv')} -t s.json").out.endswith(
        "100,82.0,118.0\n"
    )
    conformal("predict probs.csv -t s.json", 3, "not 1 - p")
    conformal("calibrate s.csv --method lac", 3, ["row 2", "outside the range"])
    conformal(f"calibrate {save(pd.DataFrame({'score': range(-5, 20)}), 's.csv')}", 3, "outside the range")


def test_ready_made_float32_scores_keep_their_ties(conformal):
    save(pd.DataFrame({"score": [np.float32(1) - np.float32(0.003)] * 20}), "s.parquet")
    conformal("calibrate s.parquet -o t.json")
    write("new.csv", "p_a,p_b,p_c\n0.003,0.002,0.995\n")
    assert sets(conformal("predict new.csv -t t.json")) == ["a|c"]


def test_twenty_five_thousand_classes_work_and_the_limit_is_named(conformal, monkeypatch):
    probs = np.random.default_rng(0).dirichlet(np.full(25_000, 0.001), 12).astype("float32")
    columns = {"label": probs.argmax(axis=1)} | {f"p_{j}": probs[:, j].copy() for j in range(25_000)}
    pq.write_table(pa.table(columns), "wide.parquet")
    conformal("calibrate wide.parquet --allow too-good -o t.json")
    assert conformal("report wide.parquet -t t.json --json").overall["coverage"] == 1
    monkeypatch.setattr(limits, "CLASSES", 1000)
    conformal("calibrate wide.parquet", 3, "limit of 1,000")


def test_grouping_by_an_id_gets_one_useful_message(conformal, monkeypatch):
    save(regressed(3000), "a.csv")
    assert conformal("calibrate a.csv --by id", 3, ["If it is an id", "COL:N"]).err.count("\n") == 1
    conformal("calibrate a.csv --by y:3", 2, "is the label")
    monkeypatch.setattr(limits, "CELLS", 1000)
    conformal("calibrate a.csv --by id", 3, "limit of 1,000")
    conformal("calibrate a.csv -o t.json")
    conformal("report a.csv -t t.json --by id", 3, "If a column is an id")


@pytest.mark.parametrize("task", MODULES)
def test_the_threshold_file_has_a_key_for_each_field_of_a_spec(task):
    """Any other would be lost without a word when the threshold is saved."""
    assert {field.name for field in fields(kind_named(task).spec)} <= {field.name for field in fields(StoredLayout)}


@pytest.mark.parametrize(
    ("names", "classes", "places", "missing", "new"),
    [
        (["dog", "cat"], ["cat", "dog"], [1, 0], [], []),
        (["DOG", "Cat"], ["cat", "dog"], [1, 0], [], []),
        (["1.0", "0.0"], ["0", "1"], [1, 0], [], []),
        (["A", "a"], ["a", "A"], [1, 0], [], []),
        (["A", "a", "b"], ["a", "b"], [1, 2], [], ["A"]),
        (["cat", "fox"], ["cat", "dog"], [0], ["dog"], ["fox"]),
    ],
)
def test_letter_case_counts_only_where_it_tells_classes_apart(names, classes, places, missing, new):
    match = match_classes(names, classes)
    assert (match.places, match.missing, match.new) == (places, missing, new)
