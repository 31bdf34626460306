"""Flags decide, then names and types. Values never pick a reading."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import PETS, classified, probabilities, read_json, regressed, save, text_table, write

DIGITS = tuple("0123456789")
FRAME = classified(300, sharp=4).drop(columns="site")
KEYS, PROBS = FRAME[["id", "label"]], probabilities(FRAME)
POSITIONS = KEYS.assign(label=KEYS.label.map(PETS.index))
BINARY = classified(400, classes=("0", "1"), sharp=4)


def cut(result):
    return [entry["threshold"] for entry in result.json["thresholds"]]


@pytest.fixture
def plain_cut(conformal):
    return cut(conformal(f"calibrate {save(FRAME, 'plain.csv')}"))


def spark_vectors(probs):
    return [{"type": 1, "size": None, "indices": None, "values": row} for row in probs.tolist()]


@pytest.mark.parametrize("sharp", [0.3, 5])
@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_a_probability_column_settles_the_task(conformal, sharp, name):
    frame = classified(300, classes=DIGITS, sharp=sharp)
    probs = probabilities(frame)
    vectors = spark_vectors(probs) if name == "a.parquet" else [json.dumps(row) for row in probs.tolist()]
    spark = frame[["id"]].assign(label=frame.label.astype(float), probability=vectors, prediction=probs.argmax(1) * 1.0)
    assert cut(conformal(f"calibrate {save(spark, name)}")) == cut(conformal(f"calibrate {save(frame, 'b.csv')}"))


def test_a_regression_with_features_named_like_probabilities_needs_its_flag(conformal):
    frame = regressed(200).assign(p_urban=0.25, p_rural=0.75)
    for each in (frame, frame.drop(columns="p_rural")):
        conformal(f"calibrate {save(each, 'a.csv')}", 3)
        assert conformal("calibrate a.csv --pred pred").json["task"] == "regression"


def test_a_third_class_far_down_refuses_a_single_probability(conformal, small_chunks):
    small_chunks(size=400)
    frame = BINARY[["label", "p_1"]].rename(columns={"p_1": "p"})
    save(pd.concat([frame, frame[:1].assign(label="2")]), "a.csv")
    conformal("calibrate a.csv", 3, ["row 401", "third class"])


def test_a_late_minus_one_among_anomaly_labels_is_refused(conformal, small_chunks):
    small_chunks(size=200)
    save(pd.DataFrame({"score": np.arange(500), "label": [1] * 495 + [-1] * 5}), "a.csv")
    conformal("calibrate a.csv --method outlier", 3, "--positive=-1")


def test_columns_named_as_classes_are_found_in_a_file_sorted_by_a_feature(conformal, small_chunks, plain_cut):
    small_chunks(size=2000)
    frame = FRAME.rename(columns=lambda name: name.removeprefix("p_")).assign(is_new=(FRAME.label == "fox") * 1)
    assert cut(conformal(f"calibrate {save(frame.sort_values('label'), 'a.csv')}")) == plain_cut


def test_a_remembered_column_is_never_replaced_by_a_common_name(conformal):
    frame = regressed(100).rename(columns={"y": "sold"})
    conformal(f"calibrate {save(frame.assign(lgbm=frame.pred), 'a.csv')} --label sold --pred lgbm -o t.json")
    save(frame.assign(lgbm_v2=frame.pred, pred=0), "new.csv")
    conformal("predict new.csv -t t.json", 3, ["calibration used the column 'lgbm'", "--pred COL"])
    conformal("predict new.csv -t t.json --pred lgbm_v2 -o out.csv")
    save(pd.read_csv("out.csv").rename(columns={"sold": "target"}), "other.csv")
    conformal("report other.csv -t t.json", 3, "--label COL")


def test_another_binary_model_is_not_taken_for_the_calibrated_one(conformal):
    spam = pd.DataFrame({"label": BINARY.label.map({"0": "ham", "1": "spam"}), "p_spam": BINARY.p_1})
    conformal(f"calibrate {save(spam, 'a.csv')} -o t.json")
    write("new.csv", "id,p_fraud\n1,0.99\n")
    conformal("predict new.csv -t t.json", 3, "'p_spam', which is missing")
    assert conformal("predict new.csv -t t.json --probs p_fraud").out.endswith("1,spam,1\n")


@pytest.mark.parametrize("rows", [1, 100])
def test_probabilities_are_not_taken_for_logits(conformal, rows):
    logits = KEYS.join(np.log(FRAME.filter(like="p_")) + 3)
    conformal(f"calibrate {save(logits, 'a.csv')} --logits -o t.json")
    conformal(f"predict {save(logits[:rows], 'new.csv')} -t t.json")
    conformal(f"predict {save(FRAME[:rows], 'new.csv')} -t t.json -o out.csv", 3, "every row holds probabilities")
    conformal(f"calibrate {save(FRAME, 'a.csv')} --logits", 3, "without --logits")


def test_a_sorted_logit_whose_first_rows_look_like_probabilities_is_read(conformal, small_chunks):
    small_chunks(rows=60)
    frame = BINARY[["label"]].assign(logit=np.log(BINARY.p_1 / BINARY.p_0) / 8)
    save(frame.sort_values("logit", key=lambda values: (values - 0.5).abs()), "a.parquet")
    assert conformal("calibrate a.parquet --logits").json["columns"]["probs"] == ["logit"]


def test_logits_are_preferred_when_the_flag_asks_for_them(conformal, plain_cut):
    both = FRAME.join(np.log(FRAME.filter(like="p_")).rename(columns=lambda name: name.replace("p_", "logit_")))
    assert cut(conformal(f"calibrate {save(both, 'a.csv')} --logits")) == pytest.approx(plain_cut)
    vector = POSITIONS.assign(logits=np.log(PROBS).tolist(), embedding=[[0.5, 2.0]] * len(KEYS))
    assert cut(conformal(f"calibrate {save(vector, 'a.parquet')} --logits")) == pytest.approx(plain_cut)


@pytest.mark.parametrize("flags", ["--logits", "--logits --probs 'column_*'"])
def test_headerless_logits_count_their_classes_from_zero(conformal, plain_cut, flags):
    np.savetxt("logits.txt", np.log(PROBS))
    np.savetxt("labels.txt", POSITIONS.label, fmt="%d")
    assert cut(conformal(f"calibrate logits.txt --truth labels.txt {flags}")) == pytest.approx(plain_cut)


def test_an_id_among_headerless_logits_is_no_class(conformal, plain_cut):
    np.savetxt("logits.txt", np.column_stack([FRAME.id, np.log(PROBS)]))
    np.savetxt("labels.txt", POSITIONS.label, fmt="%d")
    line = "calibrate logits.txt --truth labels.txt --logits"
    conformal(line, 3, "--probs COLS")
    assert cut(conformal(f"{line} --probs column_2,column_3,column_4")) == pytest.approx(plain_cut)


def ranked(names="labels"):
    order = np.argsort(-PROBS, axis=1)
    return KEYS.assign(**{names: np.array(PETS)[order].tolist()}, scores=np.take_along_axis(PROBS, order, 1).tolist())


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
@pytest.mark.parametrize("flags", ["", "--classes fox,cat,dog"])
def test_scores_sorted_within_each_row_go_by_their_list_of_names(conformal, plain_cut, name, flags):
    assert cut(conformal(f"calibrate {save(ranked(), name)} {flags}")) == plain_cut
    conformal(f"calibrate {name} {flags} -o t.json")
    conformal("calibrate plain.csv -o plain.json")
    lines = f"predict {name} -t t.json", "predict plain.csv -t plain.json"
    found, expected = (list(text_table(conformal(line).out).prediction_set) for line in lines)
    assert found == expected
    conformal(f"predict {save(ranked().drop(columns='labels'), name)} -t t.json", 3, "'labels' at calibration")


def test_a_list_of_names_under_another_name_must_be_named(conformal, plain_cut):
    line = f"calibrate {save(ranked('top3'), 'a.jsonl')}"
    conformal(line, 3, "--candidates COL")
    assert cut(conformal(f"{line} --candidates top3")) == plain_cut
    tags = save(ranked().drop(columns="label"), "b.jsonl")
    conformal(f"calibrate {tags} --method recall --classes cat,dog,fox", 3, "one-class-truth")


def test_a_spark_target_of_zeros_and_ones_indexed_the_other_way(conformal):
    expected = cut(conformal(f"calibrate {save(BINARY, 'plain.csv')}"))
    churn, vectors = BINARY.label.astype(int), spark_vectors(probabilities(BINARY)[:, ::-1])
    save(pd.DataFrame({"label": 1.0 - churn, "probability": vectors}), "a.jsonl")
    assert cut(conformal("calibrate a.jsonl --classes 1,0")) == expected

    indexed = {"churn_idx": ["1", "0"], "is_new_idx": ["0", "1"]}
    fields = [{"name": name, "metadata": {"ml_attr": {"vals": names}}} for name, names in indexed.items()]
    columns = {"churn": churn, "is_new_idx": BINARY.id % 2 * 1.0, "churn_idx": 1.0 - churn, "probability": vectors}
    metadata = {"org.apache.spark.sql.parquet.row.metadata": json.dumps({"fields": fields})}
    pq.write_table(pa.table(columns, metadata=metadata), "a.parquet")
    for label in ("churn", "churn_idx"):
        assert cut(conformal(f"calibrate a.parquet --label {label}")) == expected
        conformal(f"calibrate a.parquet --label {label} -o t.json")
        assert conformal("report a.parquet -t t.json --json").overall["mean_set_size"] < 1.2


@pytest.mark.parametrize("wrong", ["dog,fox,cat", "cat,fox,dog"])
def test_classes_in_the_wrong_order_are_refused(conformal, plain_cut, wrong):
    save(KEYS.assign(probs=PROBS.tolist()).sort_values("label"), "a.parquet")
    conformal(f"calibrate a.parquet --classes {wrong}", 3, "class-order")
    assert cut(conformal("calibrate a.parquet --classes cat,dog,fox")) == plain_cut


def test_a_probability_of_the_other_class_is_refused_however_rare_the_positives(conformal):
    frame = classified(3000, classes=("0", "1"), skew=7)
    save(frame[["label"]].assign(p=frame.p_0), "a.csv")
    conformal("calibrate a.csv", 3, "--positive")
    assert cut(conformal("calibrate a.csv --positive 0")) == cut(conformal(f"calibrate {save(frame, 'b.csv')}"))


def test_weak_and_biased_models_are_not_taken_for_misread_ones(conformal):
    for seed in range(20):
        noise = classified(200, seed, DIGITS[: 2 + seed % 5]).assign(label=lambda own: own.label.to_numpy()[::-1])
        conformal(f"calibrate {save(noise, 'a.csv')}")
    # Trained with balanced weights, it calls most rows positive, though few are.
    frame = classified(5000, classes=("0", "1"), skew=6)
    conformal(f"calibrate {save(frame[['label']].assign(p=frame.p_1**0.09), 'a.csv')}")


def test_the_labels_show_which_way_anomaly_scores_point(conformal):
    rng = np.random.default_rng(0)
    odd = np.arange(400) < 20
    save(pd.DataFrame({"label": odd * 1, "decision_function": rng.normal(-6 * odd)}), "a.csv")
    line = "calibrate a.csv --method outlier --score-column decision_function"
    conformal(line, 3, "--param direction")
    conformal(f"{line} --param direction=down", 2, "high or low")
    conformal(f"{line} --param direction=low -o t.json")
    found = conformal("report a.csv -t t.json --json").overall
    assert (found["found"], round(found["coverage"], 2)) == (20, 0.9)


@pytest.mark.parametrize(
    "method", ["claims --example answer --probs conf", "recall --probs conf", "outlier --score-column conf"]
)
def test_a_positive_label_that_no_row_has_is_refused(conformal, method):
    rng = np.random.default_rng(0)
    true = rng.random(400) < 0.4
    frame = pd.DataFrame({"answer": np.arange(400) // 4, "conf": rng.random(400) + true, "verdict": true})
    save(frame.assign(verdict=np.where(true, "Y", "N")), "a.csv")
    line = f"calibrate a.csv --method {method} --label verdict"
    conformal(f"{line} --positive yes", 3, ["'N', 'Y'", "--positive 'Y'"])
    conformal(f"{line} --positive Y -o t.json")
    assert read_json("t.json")["columns"]["negatives"] == ["N"]
    later = save(frame.assign(verdict=np.where(true, "yes", "no")), "later.csv")
    conformal(f"report {later} -t t.json", says="none that calibration saw")


def test_a_file_of_normal_rows_needs_no_anomaly(conformal):
    save(pd.DataFrame({"score": np.arange(50), "label": "normal"}), "a.csv")
    assert conformal("calibrate a.csv --method outlier --positive attack").json["thresholds"][0]["n"] == 50


def pairs(names):
    return [[{"label": name, "score": p} for name, p in zip(names, row, strict=True)] for row in PROBS.tolist()]


def prefixed(pattern, frame=FRAME):
    return frame.rename(columns={f"p_{name}": pattern.format(name) for name in PETS})


SIGNED = classified(300, classes=("-1", "0", "1"), sharp=4).rename(columns=lambda name: name.replace("p_", "p"))
WITHOUT_FLAGS = {
    "pmml": prefixed("probability({})"),
    "catboost": prefixed("Probability:Class={}").rename(columns={"id": "SampleId", "label": "Label"}),
    "h2o with a negative class": SIGNED,
    "postgresql": POSITIONS.assign(probs=["{" + ",".join(map(repr, row)) + "}" for row in PROBS.tolist()]),
}
NAMED = "--classes cat,dog,fox"
WITH_FLAGS = {
    "another prefix": (prefixed("model_a_{}"), "--probs 'model_a_*'"),
    "a suffix": (prefixed("{}_score"), "--probs '*_score'"),
    "positions beside names": (FRAME.assign(label=POSITIONS.label), NAMED),
    "a vector with no names": (KEYS.assign(probs=PROBS.tolist()), NAMED),
    "a vector of logits": (POSITIONS.assign(logits=np.log(PROBS).tolist()), "--logits"),
    "a label under another name": (FRAME.rename(columns={"label": "species"}).assign(size=3), "--label species"),
}


@pytest.mark.parametrize("layout", WITHOUT_FLAGS)
def test_more_systems_need_no_flags(conformal, plain_cut, layout):
    assert cut(conformal(f"calibrate {save(WITHOUT_FLAGS[layout], 'a.csv')}")) == plain_cut


@pytest.mark.parametrize("layout", WITH_FLAGS)
def test_the_error_names_the_flag_that_reads_the_file(conformal, plain_cut, layout):
    frame, flags = WITH_FLAGS[layout]
    conformal(f"calibrate {save(frame, 'a.csv')}", 3, flags.split()[0])
    assert cut(conformal(f"calibrate a.csv {flags}")) == pytest.approx(plain_cut)


@pytest.mark.parametrize("frame", [POSITIONS.assign(scores=pairs(PETS)), KEYS.assign(scores=pairs(range(3)))])
def test_pairs_and_labels_meet_through_classes_where_one_side_has_numbers(conformal, plain_cut, frame):
    assert cut(conformal(f"calibrate {save(frame, 'a.jsonl')} --classes cat,dog,fox")) == plain_cut
    conformal("calibrate a.jsonl --classes cat,dog,fox -o t.json")
    assert conformal("report a.jsonl -t t.json --json").overall["covered"] == 271


def test_a_probability_beside_a_predicted_class_is_found(conformal):
    expected = cut(conformal(f"calibrate {save(BINARY, 'plain.csv')}"))
    both = pd.DataFrame({"y_true": BINARY.label, "y_pred": (BINARY.p_1 > 0.5) * 1, "y_prob": BINARY.p_1})
    assert cut(conformal(f"calibrate {save(both, 'a.csv')}")) == expected


def test_flags_that_would_do_nothing_are_refused(conformal):
    conformal(f"calibrate {save(regressed(50), 'a.csv')} -o t.json")
    for flags in ("--sigma sigma", "--probs pred", "--weight sigma", "--lower pred_lo"):
        conformal(f"predict a.csv -t t.json {flags}", 2, "has no use for")
    conformal(f"calibrate {save(FRAME, 'a.csv')} --positive cat", 2, "single probability column")
    conformal("calibrate a.csv --param temperature=2 --param temperature=3", 2, "given twice")


def test_a_top_score_beside_probabilities_is_not_taken_for_ready_made_scores(conformal):
    save(FRAME.rename(columns={"label": "species"}).assign(score=PROBS.max(axis=1)), "a.csv")
    conformal("calibrate a.csv", 3, "two ways")
