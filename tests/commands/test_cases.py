"""Small inputs with known right answers, one for each kind of fault that conformal tools are prone to."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import calibrate, classified, covered, errors, read_json, regressed, save, text_table, write

import conformal_cli


@pytest.mark.parametrize(
    ("rows", "alpha", "rank"), [(19, 0.1, 18), (9, 0.1, 9), (149, 0.18, 123), (9, 0.7, 3), (39, 0.025, 39)]
)
def test_the_rank_is_exact(conformal, rows, alpha, rank):
    save(errors(range(1, rows + 1)), "cal.csv")
    entries = conformal(f"calibrate cal.csv --alpha {alpha}").json["thresholds"]
    assert entries == [{"alpha": alpha, "n": rows, "rank": rank, "threshold": rank}]


def test_too_few_rows_says_how_many_are_needed(conformal):
    conformal(f"calibrate {save(errors(range(1, 9)), 'cal.csv')}", 3, "9 rows are needed")
    conformal(f"calibrate {save(errors(range(15)), 'cal.csv')} --method signed", 3, ["19 rows", "each side uses 0.05"])
    conformal(f"calibrate {save(errors(range(20)), 'cal.csv')} --delta 0.1", 3, "22 rows are needed")


def test_alpha_above_a_half_warns(conformal):
    conformal(f"calibrate {save(errors(range(30)), 'cal.csv')} --alpha 0.9", says="--alpha 0.1")


def test_bounds_are_clean_and_hold_their_ends(conformal):
    conformal(f"calibrate {save(errors([2] * 9), 'cal.csv')} -o t.json")
    write("new.csv", "y,pred\n8,10\n12,10\n0,2\n")
    conformal("predict new.csv -t t.json -o out.csv")
    assert conformal("predict new.csv -t t.json").out.splitlines()[1:] == [
        "8,10,8.0,12.0",
        "12,10,8.0,12.0",
        "0,2,0.0,4.0",
    ]
    assert conformal("report out.csv --json").overall["covered"] == 3


@pytest.mark.parametrize("made", ["decimal", "float sum"])
@pytest.mark.parametrize("formats", ["csv csv", "32 csv", "csv 32", "32 32", "64 32", "64 64"])
def test_labels_exactly_on_the_threshold_are_covered(conformal, made, formats):
    rng = np.random.default_rng(0)
    pred = rng.integers(1, 9000, 2000) / 10
    y = pred + rng.choice([-0.3, 0.3], 2000)
    frame = pd.DataFrame({"y": y.round(1) if made == "decimal" else y, "pred": pred})
    files = [
        save(part, f"{at}.csv") if kind == "csv" else save(part.astype(f"float{kind}"), f"{at}.parquet")
        for at, (part, kind) in enumerate(zip((frame[:50], frame[50:]), formats.split(), strict=True))
    ]
    conformal(f"calibrate {files[0]} -o t.json")
    assert read_json("t.json")["thresholds"][0]["threshold"] == 0.3
    conformal(f"predict {files[1]} -t t.json -o out.parquet")
    assert conformal("report out.parquet --json").overall["coverage"] == 1
    result = pd.read_parquet("out.parquet")
    assert covered(result.assign(y=[float(value) for value in result.y])).all()


def test_an_unseen_group_is_unbounded(conformal):
    save(errors(range(40)).assign(g=["a", "b"] * 20), "cal.csv")
    conformal("calibrate cal.csv --by g -o t.json")
    write("new.csv", "g,pred\nc,100\n")
    result = conformal("predict new.csv -t t.json", says="1 row had a group")
    assert result.out.splitlines()[1] == "c,100,-inf,inf"
    assert result.err.count("warning") == 1


def test_a_class_with_no_rows_is_in_every_set(conformal):
    frame = classified(300)
    conformal(f"calibrate {save(frame[frame.label != 'fox'], 'cal.csv')} --per-class -o t.json", says="'fox'")
    assert read_json("t.json")["thresholds"][2] == {"alpha": 0.1, "class": "fox", "n": 0, "rank": 1, "threshold": "inf"}
    sets = text_table(conformal(f"predict {save(frame, 'new.csv')} -t t.json").out).prediction_set
    assert sets.str.endswith("fox").all()


def test_column_order_does_not_matter(conformal):
    frame = classified(200)
    conformal(f"calibrate {save(frame, 'cal.csv')} --per-class -o t.json")
    save(frame[["id", "label", "p_fox", "p_cat", "p_dog", "site"]], "new.csv")
    assert conformal("predict new.csv -t t.json").out == conformal("predict cal.csv -t t.json").out


def test_numeric_labels_match_by_name(conformal):
    frame = classified(200, classes=("2", "10", "33"))
    expected = conformal(f"calibrate {save(frame, 'plain.csv')} --per-class").json["thresholds"]
    for name, labels in [
        ("a.csv", frame.label + ".0"),
        ("b.parquet", frame.label.astype(float)),
        ("c.parquet", frame.label.astype("int8")),
        ("d.csv", " " + frame.label + " "),
        ("e.csv", frame.label.astype(float).map("{:.18e}".format)),
    ]:
        assert (
            conformal(f"calibrate {save(frame.assign(label=labels), name)} --per-class").json["thresholds"] == expected
        )


@pytest.mark.parametrize("output", ["sets.csv", "sets.parquet", "sets.jsonl", "sets.tsv.gz"])
def test_odd_labels_survive_as_text(conformal, output):
    names = ("007", "7", "NA", "None", "a|b", "[/x]", "<b>", "=1+1", "c\\", 'q"uo,te', "é")
    frame = classified(900, classes=names)
    conformal(f"calibrate {save(frame, 'cal.csv')} -o t.json")
    conformal(f"predict {save(frame[1:], 'new.csv')} -t t.json -o {output}")
    expected = frame[1:].assign(hit=covered(conformal_cli.predict(frame[1:], "t.json"))).groupby("label").hit.sum()
    for threshold in ("", "-t t.json"):
        classes = conformal(f"report {output} --json {threshold}").json["levels"][0]["classes"]
        assert {own["class"]: own["covered"] for own in classes} == expected.to_dict()


@pytest.mark.parametrize(("classes", "decimals"), [(10, 3), (10, 2), (300, 2), (300, 4)])
def test_rounded_probabilities_are_accepted(conformal, classes, decimals):
    frame = classified(200, classes=[f"c{j}" for j in range(classes)]).round(decimals)
    assert conformal(f"calibrate {save(frame, 'cal.csv')}").json["thresholds"][0]["n"] == 200


@pytest.mark.parametrize("name", ["new.csv", "new.parquet", "new.jsonl"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -0.2, 1.7])
def test_a_bad_probability_names_its_row_and_column(conformal, name, value):
    frame = classified(30)
    conformal(f"calibrate {save(frame, 'cal.csv')} -o t.json")
    frame.loc[4, "p_dog"] = value
    assert not conformal(f"predict {save(frame, name)} -t t.json", 3, [name, "row 5", "'p_dog'", "--rejects"]).out


@pytest.mark.parametrize("randomized", [True, False])
def test_aps_leaves_out_classes_of_no_probability(randomized):
    rows = pd.DataFrame({"id": range(200), "p_cat": 1.0, "p_dog": 0.0, "p_fox": 0.0})
    old = pd.concat([classified(450, first_id=200), rows[:50].assign(label="cat")])
    threshold = calibrate(old, method="aps", param={"randomized": randomized})
    sets = {tuple(members) for members in conformal_cli.predict(rows, threshold).prediction_set}
    assert sets == ({(), ("cat",)} if randomized else {("cat",)})


@pytest.mark.parametrize("method", ["lac", "aps --param randomized=false", "aps", "margin", "topk", "pas", "saps"])
@pytest.mark.parametrize("trees", [10, 100])
def test_a_forest_gives_the_same_sets_from_every_format(conformal, method, trees):
    frame, rng = classified(1200, classes=tuple("abcde")), np.random.default_rng(0)
    names = [f"p_{name}" for name in "abcde"]
    frame[names] = rng.multinomial(trees, frame[names].to_numpy()) / trees
    narrow = frame.astype(dict.fromkeys(names, "float32"))
    files = [save(narrow, "a.parquet"), save(narrow, "b.csv"), save(frame, "c.parquet")]
    outputs = set()
    for calibration in files:
        conformal(f"calibrate {calibration} --method {method} --alpha 0.2 -o t.json")
        outputs |= {conformal(f"predict {name} -t t.json").out for name in files}
    assert len(outputs) == 1


def test_tiny_probabilities_stay_apart():
    rng = np.random.default_rng(0)
    probs = 10.0 ** rng.uniform(-30, -10, (400, 100))
    probs[:, 0] = 1
    frame = pd.DataFrame(probs, columns=[f"p_c{j}" for j in range(100)]).assign(label="c1")
    threshold = calibrate(frame, alpha=0.5, allow="one-class-truth")
    threshold.save("t.json")
    cut = np.sort(probs[:, 1])[::-1][200]
    assert 1e-22 < cut < 1e-18
    assert (conformal_cli.predict(frame, "t.json").set_size == (probs >= cut).sum(axis=1)).all()


@pytest.mark.parametrize("change", [lambda x: x + 1e9, lambda x: x * 1e9, lambda x: x * 1e-9])
def test_coverage_does_not_depend_on_the_unit(change):
    frame = regressed(3000)[["y", "pred"]]
    results = [conformal_cli.predict(each[1000:], calibrate(each[:1000])) for each in (frame, change(frame))]
    assert (covered(results[0]) == covered(results[1])).all()


def test_an_inside_out_interval_is_empty_and_a_miss(conformal):
    save(pd.DataFrame({"y": [0.0] * 20, "pred_lo": -5, "pred_hi": 5}), "cal.csv")
    conformal("calibrate cal.csv --method cqr -o t.json")
    write("new.csv", "y,pred_lo,pred_hi\n0,-1,1\n0,-6,6\n")
    assert conformal("predict new.csv -t t.json").out.splitlines()[1:] == ["0,-1,1,,", "0,-6,6,-1.0,1.0"]
    for output in ("out.csv", "out.parquet", "out.jsonl"):
        conformal(f"predict new.csv -t t.json -o {output}")
        overall = conformal(f"report {output} --json").overall
        assert (overall["covered"], overall["empty"], overall["mean_width"]) == (1, 1, 2)


@pytest.mark.parametrize("sigma", [0, -1])
def test_sigma_must_be_positive(conformal, sigma):
    frame = regressed(30)
    frame.loc[6, "sigma"] = sigma
    conformal(f"calibrate {save(frame, 'cal.csv')} --sigma sigma", 3, ["row 7", "'sigma'"])


def test_a_randomised_set_follows_its_id(conformal):
    frame = classified(400, seed=1).assign(id=lambda own: "row-" + own.id.astype(str))
    conformal(f"calibrate {save(classified(300), 'cal.csv')} --method aps -o t.json")
    whole = sorted(conformal(f"predict {save(frame, 'all.csv')} -t t.json").out.splitlines())
    for inputs in (save(frame[::-1], "back.parquet"), f"{save(frame[150:], 'b.csv')} {save(frame[:150], 'a.csv')}"):
        assert sorted(conformal(f"predict {inputs} -t t.json").out.splitlines()) == whole


def test_equal_values_share_a_bin():
    frame = regressed(2000).assign(x=lambda own: np.where(own.id % 10, 5.0, own.pred))
    result = conformal_cli.predict(frame, threshold := calibrate(frame, by="x:4"))
    widths = (result.interval_upper - result.interval_lower).round(6)
    assert widths[frame.x == 5].nunique() == 1
    assert len(threshold.thresholds) == 2


@pytest.mark.parametrize("method", ["lac", "aps"])
@pytest.mark.parametrize(
    ("classes", "column", "flags"),
    [
        (("0", "1"), "prob", ""),
        (("False", "True"), "p", ""),
        (("ham", "spam"), "p_spam", ""),
        (("-1", "1"), "proba", ""),
        (("ham", "spam"), "s", "--probs s --positive spam"),
        (("1", "0"), "p_0", ""),
    ],
)
def test_one_probability_column_is_a_binary_file(conformal, method, classes, column, flags):
    frame = classified(300, classes=classes).sort_values("label")
    single = frame.drop(columns=f"p_{classes[0]}").rename(columns={f"p_{classes[1]}": column})
    conformal(f"calibrate {save(frame, 'two.csv')} --method {method} -o two.json")
    conformal(f"calibrate {save(single, 'one.csv')} --method {method} {flags} -o one.json")
    expected = conformal("predict two.csv -t two.json").out.lower()
    assert conformal("predict one.csv -t one.json").out.lower() == expected


def test_twenty_million_rows_get_the_exact_rank():
    y = np.arange(1, 20_000_001, dtype=float)[::-1].copy()
    (entry,) = calibrate(pa.table({"y": y, "pred": np.zeros(len(y))}), allow="worse-than-nothing").thresholds
    assert (entry.rank, entry.threshold) == (18_000_001, 18_000_001)


@pytest.mark.parametrize("frame", [classified, regressed])
def test_a_report_on_the_calibration_file_is_no_test(conformal, frame):
    conformal(f"calibrate {save(frame(200), 'cal.csv')} -o t.json")
    conformal("predict cal.csv -t t.json -o own.parquet")
    conformal("report cal.csv -t t.json", says="no test")
    conformal("report own.parquet -t t.json", says="no test")
    assert not conformal(f"report {save(frame(200, seed=1), 'other.csv')} -t t.json").err
