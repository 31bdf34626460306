"""Joins that would give the wrong labels, and the advice that mends them."""

from datetime import timedelta
from pathlib import Path
from string import ascii_letters

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import read_json, save

from conformal_cli import calibrate
from conformal_cli.errors import DataError

ROWS = np.arange(40)
# Every label is its prediction plus 1, so only the right join gives a threshold of 1.
SALES = pd.DataFrame({"id": ROWS, "pred": ROWS * 7 % 40 * 10.0, "y": ROWS * 7 % 40 * 10.0 + 1})
_RNG = np.random.default_rng(0)
P = _RNG.random(400).round(4)
YES = _RNG.random(400) < P
CLAIMS = pd.DataFrame({"id": np.arange(400), "answer": np.arange(400) // 4})


def cut(result):
    entry = result.json["thresholds"][0]
    return entry["threshold"], entry["n"]


@pytest.mark.parametrize("listed", ["no", "yes"])
@pytest.mark.parametrize(
    ("no", "yes", "scores", "flags"),
    [
        ("0", "1", {"p": P}, "--method claims --example answer"),
        ("0", "1", {"p": P}, "--method recall"),
        ("0", "1", {"p": P}, "--method recall --positive 1"),
        ("0", "1", {"p": 1 - P}, "--method recall --positive 0"),
        ("false", "true", {"p": P}, "--method lac"),
        ("ham", "spam", {"p": P}, "--classes ham,spam"),
        ("ham", "spam", {"p": P}, "--method recall --classes ham,spam"),
        ("ham", "spam", {"p_ham": 1 - P, "p_spam": P}, ""),
        ("ham", "spam", {"ham": 1 - P, "spam": P}, "--classes ham,spam"),
        ("ham", "spam", {"s_ham": 1 - P, "s_spam": P}, "--probs s_ham,s_spam"),
        ("ham", "spam", {"p_ham": 1 - P, "p_spam": P}, "--method recall --positive spam"),
        ("-1", "1", {"p_-1": 1 - P, "p_1": P}, ""),
    ],
)
def test_a_list_of_ids_has_the_other_class(conformal, listed, no, yes, scores, flags):
    rows = CLAIMS.assign(**scores)
    labels = np.where(YES, yes, no)
    missing = no if listed == "yes" else yes
    conformal(f"calibrate {save(rows.assign(label=labels), 'all.csv')} {flags} -o whole.json")
    files = f"{save(rows, 'a.csv')} --truth {save(rows[labels != missing][['id']], 'b.csv')}"
    conformal(f"calibrate {files} {flags} --missing-label={missing} -o t.json")
    assert read_json("t.json")["thresholds"] == read_json("whole.json")["thresholds"]
    expected = conformal("report all.csv -t whole.json --json").overall
    assert conformal(f"report {files} -t t.json --json").overall == expected
    assert conformal(f"report {files} -t whole.json --missing-label={missing} --json").overall == expected


@pytest.mark.parametrize(
    ("scores", "flags"),
    [
        ({"p": P}, "--missing-label ham"),
        ({"p": P}, "--missing-label ham --positive ham"),
        ({"p_0": 1 - P, "p_1": P / 2, "p_2": P / 2}, "--missing-label 0"),
        ({"p_ham": 1 - P, "p_spam": P}, "--missing-label eggs"),
    ],
)
def test_a_list_of_ids_needs_two_known_classes(conformal, scores, flags):
    files = f"{save(CLAIMS.assign(**scores), 'a.csv')} --truth {save(CLAIMS[YES][['id']], 'b.csv')}"
    assert "--positive" not in conformal(f"calibrate {files} {flags}", 3, "Give it a label column").err


@pytest.mark.parametrize("kind", ["parquet", "feather"])
@pytest.mark.parametrize("moved", ["pred", "y"])
@pytest.mark.parametrize("order", [np.argsort(SALES.y), slice(None, None, -1), [*ROWS[:-2], 39, 38]])
def test_an_index_in_the_metadata_shows_that_rows_moved(conformal, small_chunks, kind, moved, order):
    frames = {name: SALES[[name]] for name in ("pred", "y")}
    line = f"calibrate pred.{kind} --truth y.{kind}"

    def write(change=lambda frame: frame):
        for name, frame in frames.items():
            getattr(change(frame), f"to_{kind}")(f"{name}.{kind}")

    small_chunks()
    write()
    assert cut(conformal(line)) == (1, 40)
    frames[moved] = frames[moved].iloc[order]
    write()
    conformal(line, 3, ["the index", "reset_index() on both and pass --id index", "--id none"])
    write(pd.DataFrame.reset_index)
    assert cut(conformal(f"{line} --id index")) == (1, 40)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("names", "truth_names", "key"),
    [
        (["sku"], ["item"], "sku=item"),
        ([None], ["item"], None),
        (["store", "day"], ["shop", "t"], "store=shop,day=t"),
        (["shop", "day"], ["shop", "t"], "shop,day=t"),
        (["store", "day"], [None, None], None),
        ([None, None], ["shop", "t"], None),
        ([None, None], [None, None], None),
    ],
)
def test_a_key_under_other_names_stops_a_join_by_position(conformal, kind, names, truth_names, key):
    levels = [[f"s{row // 8}" for row in ROWS], ROWS % 8] if len(names) > 1 else [ROWS + 5]
    frame = SALES.set_index(list(map(np.array, levels)))
    getattr(frame[["pred"]].rename_axis(names), f"to_{kind}")(f"a.{kind}")
    getattr(frame[["y"]].rename_axis(truth_names).sort_values("y"), f"to_{kind}")(f"b.{kind}")
    line = f"calibrate a.{kind} --truth b.{kind}"
    conformal(line, 3, "cannot be joined by position")
    if key:
        assert cut(conformal(f"{line} --id {key}")) == (1, 40)


def test_a_key_in_arrays(conformal):
    np.save("a.npy", SALES[["id", "pred"]])
    np.save("b.npy", SALES[["id", "y"]].sort_values("y"))
    line = "calibrate a.npy --truth b.npy --pred column_2 --label column_2"
    conformal(line, 3, "cannot be joined by position")
    assert cut(conformal(f"{line} --id column_1")) == (1, 40)


@pytest.mark.parametrize(("reset", "key"), [("pred", "index="), ("y", "=index")])
def test_a_fresh_index_is_not_advised_beside_the_old_one(conformal, reset, key):
    frame = SALES.set_axis(ROWS * 3 % 40 + 7)
    frames = {"pred": frame[["pred"]], "y": frame[["y"]].sort_index()}
    frames[reset] = frames[reset].reset_index()
    for name, one in frames.items():
        one.to_csv(f"{name}.csv")
    conformal("calibrate pred.csv --truth y.csv", 3, ["cannot be joined by position", "--id COL"])
    assert cut(conformal(f"calibrate pred.csv --truth y.csv --id {key}")) == (1, 40)


def test_a_hidden_range_beside_a_named_key(conformal):
    frame = SALES.set_axis(pd.RangeIndex(600, 640))
    frame[["pred"]].rename_axis("row").to_csv("a.csv")
    frame[["y"]].reset_index(drop=True).to_parquet("b.parquet")
    assert cut(conformal("calibrate a.csv --truth b.parquet")) == (1, 40)
    frame[["y"]][::-1].to_parquet("b.parquet")
    conformal("calibrate a.csv --truth b.parquet", 3, "reset_index()")
    frame[["y"]][::-1].reset_index().to_parquet("b.parquet")
    assert cut(conformal("calibrate a.csv --truth b.parquet --id row=index")) == (1, 40)


def test_several_targets_from_arrays_are_reported(conformal):
    np.save("a.npy", np.column_stack([SALES.pred, SALES.pred[::-1]]) + 0.5)
    np.save("b.npy", np.column_stack([SALES.y, SALES.y[::-1]]))
    both = "column_1,column_2"
    conformal(f"calibrate a.npy --truth b.npy --pred {both} --label {both} --alpha 0.3 -o t.json")
    assert conformal("report a.npy --truth b.npy -t t.json --json").overall["covered"] == 40


def test_only_the_truth_files_other_columns_make_a_join_by_position_ask(conformal):
    scores = save(SALES[["pred"]].assign(age=ROWS % 9, visit=ROWS[::-1] + 20), "a.csv")
    assert cut(conformal(f"calibrate {scores} --truth {save(SALES[['y']], 'b.parquet')}")) == (1, 40)
    line = f"calibrate {scores} --truth {save(SALES[['y']].assign(row=ROWS), 'b.parquet')}"
    conformal(line, 3, ["--id COL=row", "--id none"])
    assert cut(conformal(f"{line} --id none")) == (1, 40)


def test_rival_labels_are_not_chosen_between(conformal):
    save(SALES[["id", "y"]].assign(groundtruth=0), "b.csv")
    conformal(f"calibrate {save(SALES[['id', 'pred']], 'a.csv')} --truth b.csv", 3, "--label 'groundtruth'")


def test_a_label_does_not_replace_the_outlier_flag(conformal):
    rows = CLAIMS[["id"]].assign(score=P)
    conformal(f"calibrate {save(rows[:200], 'old.csv')} --method outlier --param direction=high -o t.json")
    conformal(f"predict {save(rows[200:], 'new.csv')} -t t.json -o out.csv")
    reports = [
        conformal(f"report out.csv -t t.json --json --label {name} --truth {save(labels, 'b.csv')}").overall
        for name in ("outlier", "is_anomaly")
        for labels in [CLAIMS[["id"]].assign(**{name: 1 * YES})]
    ]
    assert reports[0] == reports[1]


def test_a_list_of_relevant_pairs_is_told_its_flags(conformal):
    ranked = pd.DataFrame({"query": ROWS // 2, "doc": ROWS, "score": ROWS % 2 + 1.5})
    line = f"calibrate {save(ranked, 'a.csv')} --truth {save(ranked[1::2][['query', 'doc']], 'b.csv')}"
    line += " --method hit --example query"
    flags = "--id query,doc --missing-label 0"
    conformal(line, 3, flags)
    marked = save(ranked.assign(label=ROWS % 2), "c.csv")
    assert cut(conformal(f"{line} {flags}")) == cut(conformal(f"calibrate {marked} --method hit --example query"))


def test_an_index_that_outlived_its_rows_is_ignored(conformal):
    pq.write_table(pa.Table.from_pandas(SALES[["pred"]]).slice(10), "a.parquet")
    SALES[["y"]][10:].to_parquet("b.parquet")
    assert cut(conformal("calibrate a.parquet --truth b.parquet")) == (1, 30)


@pytest.mark.parametrize(
    "index", [SALES.index, pd.Index([f"k{row}" for row in ROWS]), pd.MultiIndex.from_arrays([ROWS * 0, ROWS])]
)
def test_frames_whose_unnamed_indexes_disagree(index):
    frame = SALES.set_axis(index)
    assert calibrate(frame[["pred"]], truth=frame[["y"]]).thresholds[0].threshold == 1
    shuffled = frame.sort_values("y")
    with pytest.raises(DataError, match="the index"):
        calibrate(frame[["pred"]], truth=shuffled[["y"]])
    renumbered = shuffled[["pred"]].set_axis(index)
    assert calibrate(renumbered, truth=shuffled[["y"]], id="none").thresholds[0].threshold == 1


@pytest.mark.parametrize("name", ["forecast_v2", "pred", "actual"])
def test_the_remembered_label_is_required(conformal, name):
    conformal(f"calibrate {save(SALES, 'all.csv')} -o t.json")
    truth = save(SALES[["id", "y"]].rename(columns={"y": name}), "b.csv")
    line = f"report {save(SALES[['id', 'pred']], 'a.csv')} -t t.json --json"
    conformal(f"{line} --truth {truth}", 3, ["'y'", f"--label '{name}'"])
    assert conformal(f"{line} --truth {truth} --label '{name}'").overall["covered"] == 40
    SALES[["id", "y"]].to_csv("bare.csv", header=False, index=False)
    assert conformal(f"{line} --truth bare.csv --id id=column_1 --label column_2").overall["covered"] == 40


@pytest.mark.parametrize(
    ("pred", "label"), [("pred", "pred"), ("pred", "yhat"), ("forecast", "forecast"), ("target", "target")]
)
def test_the_models_output_is_no_label_without_a_flag(conformal, pred, label):
    save(SALES[["id", "pred"]].rename(columns={"pred": pred}), "a.csv")
    save(SALES[["id", "y"]].rename(columns={"y": label}), "b.csv")
    line = f"calibrate a.csv --pred {pred} --truth"
    conformal(f"{line} a.csv", 3, "model's output")
    conformal(f"{line} b.csv", 3, f"--label '{label}'")
    assert cut(conformal(f"{line} b.csv --label '{label}'")) == (1, 40)
    conformal(f"{line} a.csv --label {pred}", 3, "the input itself")


@pytest.mark.parametrize("missing", ["", "--missing-label 0"])
@pytest.mark.parametrize("key", ["id", "answer,id"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("{:03}".format, int), (int, "{:03}".format), ("{:x}".format, "{:X}".format), ("{:03X}".format, "{:x}".format)],
)
def test_keys_in_another_spelling_stop_the_run(conformal, small_chunks, missing, key, ours, theirs):
    save(CLAIMS.assign(id=CLAIMS.id.map(ours), p=P), "a.csv")
    truth = CLAIMS.assign(id=CLAIMS.id.map(theirs), label=1 * YES)
    save(truth[YES] if missing else truth, "b.parquet")
    small_chunks(rows=100, size=2000)
    conformal(f"calibrate a.csv --truth b.parquet --id {key} {missing}", 3, ["leading zeros or", "--allow near-match"])


def test_ids_that_differ_only_in_spelling_may_all_be_real(conformal):
    frame = SALES.assign(id=["a", "A", "7", "007", *map(str, range(100, 136))])
    line = "calibrate a.csv --truth b.csv"
    save(frame[["id", "pred"]], "a.csv")
    save(frame[["id", "y"]][1:], "b.csv")
    assert cut(conformal(line)) == (1, 39)
    save(frame[["id", "pred"]][1:], "a.csv")
    save(frame[["id", "y"]][:-1], "b.csv")
    assert cut(conformal(line)) == (1, 38)


def test_near_matches_pass_if_allowed_or_as_rare_as_chance_makes_them(conformal):
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.unique(["".join(row) for row in rng.choice(list(ascii_letters), (8000, 4))]))
    rows = pd.DataFrame({"id": ids, "pred": np.arange(len(ids)), "y": np.arange(len(ids)) + 1})
    assert set(rows.id[:2000].str.lower()) & set(rows.id[4000:].str.lower())
    line = f"calibrate {save(rows[:4000][['id', 'pred']], 'a.csv')} --truth {save(rows[2000:][['id', 'y']], 'b.csv')}"
    assert cut(conformal(line)) == (1, 2000)
    save(rows[:4000].assign(id=rows.id.where(rows.index >= 10, rows.id.str.swapcase()))[["id", "y"]], "b.csv")
    conformal(line, 3, "10 such keys")
    assert cut(conformal(f"{line} --allow near-match")) == (1, 3990)


def test_durations_match_by_their_length(conformal):
    def write(column, name, unit, lengths):
        pq.write_table(pa.table({"id": pa.array(lengths, pa.duration(unit)), column: SALES[column]}), name)

    write("pred", "a.parquet", "s", ROWS + 1)
    write("y", "b.parquet", "ms", ROWS + 1)
    conformal("calibrate a.parquet --truth b.parquet", 3, "no 'id'")
    conformal("calibrate a.parquet --truth b.parquet --id none", 3, "by position")
    write("y", "b.parquet", "ms", [timedelta(seconds=int(row) + 1) for row in ROWS])
    assert cut(conformal("calibrate a.parquet --truth b.parquet")) == (1, 40)


def test_a_first_label_that_was_taken_as_a_header(conformal):
    save(pd.DataFrame({"p_cat": P[:40], "p_dog": 1 - P[:40]}), "a.csv")
    Path("b.txt").write_text("cat\n" + "dog\n" * 39)
    conformal("calibrate a.csv --truth b.txt", 3, "The first line of b.txt was taken as a header")
    Path("b.txt").write_text("label\ncat\n" + "dog\n" * 39)
    assert cut(conformal("calibrate a.csv --truth b.txt"))[1] == 40


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.csv", "id,y\n" + "".join(f"{row},1.5\n" for row in ROWS) + "40,1,2\n"),
        ("b.csv", "1.5,2.5\n3.5,4.5\n"),
        ("b.csv", "1,0\n0,1\n"),
        ("b.parquet", "id,label\n589,0\n"),
    ],
)
def test_an_error_in_the_truth_file_says_that_flags_do_not_reach_it(conformal, name, content):
    Path(name).write_text(content)
    conformal(f"calibrate {save(SALES[['id', 'pred']], 'a.csv')} --truth {name}", 3, [name, "do not apply to --truth"])


def test_a_bad_label_is_traced_to_the_truth_file(conformal):
    Path("b.csv").write_text("id;y\n" + "".join(f"{row};1,234\n" for row in ROWS))
    line = f"calibrate {save(SALES[['id']].assign(pred=1.0), 'a.csv')} --truth b.csv"
    conformal(line, 3, "comes from b.csv, which is read without flags such as --decimal")
    Path("b.csv").write_text(Path("b.csv").read_text().replace(",", "."))
    assert cut(conformal(line)) == (pytest.approx(0.234), 40)
