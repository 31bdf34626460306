"""Joining the labels of --truth to the input."""

import re
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_json, save

from conformal_cli import calibrate
from conformal_cli.columns.ids import keys_in
from conformal_cli.core.codes import KeyIndex
from conformal_cli.errors import DataError
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, MemorySource
from conformal_cli.join.truth import JoinedSource
from conformal_cli.options import ColumnOptions
from conformal_cli.values import keys as key_values
from conformal_cli.values.keys import row_keys

ROWS = np.arange(40)
# Every label is its prediction plus 1, so only the right join gives a threshold of 1.
SALES = pd.DataFrame(
    {
        "sku": [f"k{row:02}" for row in ROWS],
        "shop": np.where(ROWS < 20, "a", "b"),
        "ds": pd.to_datetime("2025-01-01") + pd.to_timedelta(ROWS % 20, "D"),
        "pred": ROWS * 10.0,
        "y": ROWS * 10.0 + 1,
    }
)
_RISK = np.random.default_rng(0).random(300).round(4)
FRAUD = pd.DataFrame({"id": np.arange(300), "p": _RISK, "label": 1 * (np.random.default_rng(1).random(300) < _RISK)})


def with_index(frame, name):
    (frame.to_parquet if name.endswith(".parquet") else frame.to_csv)(name, index=True)
    return name


def cut(result):
    entry = result.json["thresholds"][0]
    return entry["threshold"], entry["n"]


def advised(result):
    return re.search(r"--id ('[^']*'|[\w,=]+)", result.err)[0]


def joining(rows, truth, **flags):
    run = Run(pytest.fail, threads=1)
    sources = (MemorySource(table.schema, table.to_batches(2)) for table in map(pa.table, (rows, truth)))
    return JoinedSource(*sources, ColumnOptions(**flags), None, run), run


def labels_of(source, run):
    parts = scan(source, Request(), lambda chunk: chunk.batch.column("label").to_pylist(), run)
    return [label for part in parts for label in part]


def matched_rows(ours, theirs):
    """For each of our keys, its row among theirs. Both are lists of columns."""
    names = tuple(f"k{place}" for place in range(len(ours)))
    truth = dict(zip(names, theirs, strict=True)) | {"label": list(range(len(theirs[0])))}
    source, _ = joining(dict(zip(names, ours, strict=True)), truth, id=names)
    return source.sample(["label"]).batch.column("label").to_pylist()


@pytest.mark.parametrize(("scores", "truth"), [("a.csv", "b.parquet"), ("a.parquet", "b.csv")])
@pytest.mark.parametrize("key", ["--id shop,ds", "--id shop --id ds"])
def test_a_key_of_two_columns(conformal, small_chunks, scores, truth, key):
    save(SALES[["shop", "ds", "pred"]], scores)
    save(SALES[["ds", "shop", "y"]][:0:-1], truth)
    small_chunks()
    assert cut(conformal(f"calibrate {scores} --truth {truth} {key}", says="1 row")) == (1, 39)
    conformal(f"calibrate {scores} --truth {truth} --id shop", 3, ["conflicting labels", "--id A,B"])


def test_other_names_in_the_truth_file_are_asked_for_and_remembered(conformal):
    save(SALES[["shop", "ds", "pred"]], "a.csv")
    save(SALES[["shop", "ds", "y"]][::-1].rename(columns={"ds": "date"}), "b.csv")
    flag = advised(conformal("calibrate a.csv --truth b.csv --id shop,ds", 3))
    assert flag == "--id shop,ds=date"
    conformal(f"calibrate a.csv --truth b.csv {flag} -o t.json")
    conformal("predict a.csv -t t.json -o out.csv")
    assert conformal("report out.csv -t t.json --truth b.csv --json").overall["covered"] == 40
    assert conformal("report out.csv -t t.json --truth b.csv --id shop,ds --json").overall["covered"] == 40


def test_many_rows_share_one_label(conformal):
    scores = pd.concat([SALES.assign(run=run) for run in range(3)]).drop(columns="y")
    line = f"calibrate {save(scores, 'a.csv')} --truth {save(SALES[['shop', 'ds', 'y']], 'b.csv')} --id shop,ds"
    assert cut(conformal(line)) == (1, 120)


def test_a_look_alike_id_is_not_taken_in_silence(conformal):
    save(SALES[["sku", "pred"]], "a.csv")
    save(SALES[["sku", "y"]][::-1].rename(columns={"sku": "id"}), "b.csv")
    flag = advised(conformal("calibrate a.csv --truth b.csv --id sku", 3))
    assert flag == "--id sku=id"
    assert cut(conformal(f"calibrate a.csv --truth b.csv {flag}")) == (1, 40)


def test_a_remembered_key_is_needed(conformal):
    conformal(f"calibrate {save(SALES, 'all.csv')} --id sku -o t.json")
    line = f"report {save(SALES[['pred']], 'a.csv')} --truth {save(SALES[['y']], 'b.csv')} -t t.json --json"
    conformal(line, 3, ["'sku'", "--id none"])
    assert conformal(f"{line} --id none").overall["covered"] == 40


def test_another_target_does_not_stand_in_for_the_remembered_one(conformal):
    conformal(f"calibrate {save(SALES.rename(columns={'y': 'sold'}), 'all.csv')} --id sku --label sold -o t.json")
    save(SALES[["sku", "y"]].rename(columns={"y": "returned"}), "b.csv")
    conformal("report all.csv --truth b.csv -t t.json", 3, "--label 'returned'")
    assert conformal("report all.csv --truth b.csv -t t.json --label 'returned' --json").overall["covered"] == 40


@pytest.mark.parametrize("name", ["Price", "target", "prediction"])
def test_a_label_named_like_the_prediction(conformal, name):
    save(pd.DataFrame({"Id": ROWS, name: SALES.pred}), "a.csv")
    save(pd.DataFrame({"Id": ROWS, "Rooms": 3, name: SALES.pred + 2})[::-1], "b.csv")
    save(pd.DataFrame({"Id": ROWS, "Rooms": 3, name: SALES.pred + 2 + 5 * (ROWS % 2)}), "late.csv")
    flags = f"--label {name}" if name == "prediction" else f"--label {name} --pred {name}"
    assert cut(conformal(f"calibrate a.csv --truth b.csv {flags}")) == (2, 40)
    conformal(f"calibrate a.csv --truth b.csv {flags} -o t.json")
    conformal("predict a.csv -t t.json -o out.csv")
    for scores in ("a.csv", "out.csv"):
        assert conformal(f"report {scores} -t t.json --truth late.csv --json").overall["covered"] == 20
    conformal("drift a.csv -t t.json --truth b.csv")
    conformal("adapt out.csv -t t.json --truth late.csv -o next.json")
    assert read_json("next.json")["thresholds"][0]["threshold"] > 2
    conformal(f"report out.csv -t t.json --label {name}", 3, "is the threshold's prediction")
    if name != "target":
        assert conformal("report out.csv -t t.json --json").overall["unlabelled"] == 40


def test_a_prediction_with_a_labels_name_is_kept(conformal):
    save(SALES[["sku", "pred"]].rename(columns={"pred": "target"}), "a.csv")
    line = f"calibrate a.csv --pred target --id sku --truth {save(SALES[['sku', 'y']], 'b.csv')}"
    assert cut(conformal(line)) == (1, 40)


def test_indicators_named_like_the_probabilities(conformal):
    scores = pd.DataFrame({"id": FRAUD.id, "tag_a": FRAUD.p, "tag_b": 1 - FRAUD.p})
    truth = pd.DataFrame({"id": FRAUD.id, "tag_a": FRAUD.label, "tag_b": 1 - FRAUD.label})
    whole = scores.assign(y_a=truth.tag_a, y_b=truth.tag_b)
    conformal(f"calibrate {save(whole, 'all.csv')} --method recall --probs 'tag_*' -o whole.json")
    files = f"{save(scores, 'a.csv')} --truth {save(truth[::-1], 'b.csv')}"
    conformal(f"calibrate {files} --method recall --probs 'tag_*' --label 'tag_*' -o t.json")
    expected = conformal("report all.csv -t whole.json --json").overall
    assert conformal(f"report {files} -t t.json --json").overall == expected


@pytest.mark.parametrize(
    ("truth", "kind", "missing"),
    [
        ("b.csv", int, "0"),
        ("b.parquet", "int8", "0"),
        ("b.parquet", float, "0"),
        ("b.parquet", bool, "false"),
        ("b.parquet", bool, "0"),
        ("b.parquet", "category", "0"),
        ("b.csv", None, "0"),
        ("b.parquet", None, "false"),
    ],
)
def test_a_truth_file_of_positives(conformal, truth, kind, missing):
    expected = cut(conformal(f"calibrate {save(FRAUD, 'all.csv')}"))
    positives = FRAUD[FRAUD.label == 1]
    save(positives[["id", "label"]].astype({"label": kind}) if kind else positives[["id"]], truth)
    files = f"{save(FRAUD[['id', 'p']], 'a.csv')} --truth {truth}"
    conformal(f"calibrate {files}", 3, "--missing-label")
    assert cut(conformal(f"calibrate {files} --missing-label {missing} --strict")) == expected
    conformal(f"calibrate {files} --missing-label {missing} -o t.json")
    overall = conformal(f"report {files} -t t.json --json").overall
    assert (overall["unlabelled"], overall["covered"]) == (0, 271)


def test_a_list_of_positives_is_suspected_at_calibration_alone(conformal):
    conformal(f"calibrate {save(FRAUD, 'all.csv')} -o t.json")
    files = f"{save(FRAUD[['id', 'p']], 'a.csv')} --truth {save(FRAUD[FRAUD.label == 1][['id', 'label']], 'b.csv')}"
    for command in ("calibrate", "calibrate --method recall", "compare", "inspect"):
        conformal(f"{command} {files}", 3, ["--missing-label VALUE", "--allow one-class-truth"])
    assert cut(conformal(f"calibrate {files} --allow one-class-truth"))[1] == FRAUD.label.sum()
    assert conformal(f"report {files} -t t.json --json").overall["unlabelled"] == (FRAUD.label == 0).sum()


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl"])
@pytest.mark.parametrize("key", ["id", "shop,id"])
def test_no_night_is_refused_for_its_size_or_its_labels(conformal, kind, key):
    rows = FRAUD.assign(shop="a", id="k" + FRAUD.id.astype(str))
    conformal(f"calibrate {save(rows, 'all.csv')} --id {key} -o t.json")
    # Labels of other nights, one of them of an id that tonight has in other letter case.
    others = rows[200:202].assign(id=["K0", "k999"])
    for size, labelled in [(0, 0), (1, 0), (1, 1), (3, 0), (3, 1), (3, 3), (50, 0), (50, 20), (50, 50)]:
        save(rows[:size].drop(columns="label"), "a.csv")
        for truth in (rows[:labelled], pd.concat([rows[:labelled], others])):
            if kind == "jsonl" and truth.empty:
                continue
            line = f"report a.csv -t t.json --json --truth {save(truth.assign(label=1).drop(columns='p'), f'b.{kind}')}"
            overall = conformal(f"{line} --strict").overall
            assert (overall["rows"], overall["unlabelled"]) == (size, size - labelled)
            assert conformal(f"{line} --missing-label 0").overall["unlabelled"] == 0


@pytest.mark.parametrize("frauds", [[], [977]])
def test_a_night_with_no_fraud(conformal, frauds):
    conformal(f"calibrate {save(FRAUD, 'all.csv')} -o t.json")
    night = save(pd.DataFrame({"id": [1001, 1002, 1003], "p": [0.01, 0.02, 0.04]}), "night.csv")
    flags = f"-t t.json --truth {save(pd.DataFrame({'id': frauds}), 'frauds.csv')} --missing-label 0"
    assert conformal(f"report {night} {flags} --min-labels 3 --json").overall["covered"] == 3
    conformal(f"drift {night} {flags}")
    conformal(f"predict {night} -t t.json -o out.csv")
    conformal(f"adapt out.csv {flags} -o next.json")
    conformal("calibrate all.csv --truth frauds.csv --missing-label 0", 3, "--allow one-class-truth")


def test_the_guarantee_gives_the_share_of_rows_that_it_rests_on(conformal):
    save(SALES[["sku", "pred"]], "a.csv")
    save(SALES[["sku", "y"]][:30], "b.csv")
    assert "random sample" not in conformal(f"calibrate {save(SALES, 'all.csv')}").json["guarantee"]
    line = "calibrate a.csv --truth b.csv --id sku"
    assert "the labelled rows, 75% of the input, are a random sample" in conformal(line).json["guarantee"]
    save(SALES.assign(pred=SALES.pred.where(ROWS % 10 > 0)), "a.csv")
    assert "the valid rows, 90% of" in conformal("calibrate a.csv --rejects r.csv").json["guarantee"]
    assert "the labelled and valid rows, 67.5% of" in conformal(f"{line} --rejects r.csv").json["guarantee"]


def test_a_label_may_follow_a_row_that_had_none(conformal):
    save(SALES[["sku", "pred"]], "a.csv")
    save(SALES[["sku", "y"]].assign(y=SALES.y.where(ROWS < 10)), "labels/1.csv")
    save(SALES[["sku", "y"]][5:], "labels/2.csv")
    assert cut(conformal("calibrate a.csv --truth labels --id sku")) == (1, 40)
    save(SALES[["sku", "y"]][20:21].assign(y=0), "labels/3.csv")
    conformal("calibrate a.csv --truth labels --id sku", 3, ["3.csv, row 1", "2.csv, row 16", "'k20' has conflicting"])


@pytest.mark.parametrize("command", ["report --check -t t.json", "drift -t t.json", "calibrate --delta 0.1"])
def test_advice_on_a_repeated_id_does_not_undo_the_join(conformal, command):
    conformal(f"calibrate {save(FRAUD[100:], 'all.csv')} -o t.json")
    night = pd.concat([FRAUD[:99], FRAUD[:1].assign(p=0.5)])
    line = f"{command} {save(night[['id', 'p']], 'a.csv')} --truth {save(FRAUD[['id', 'label']], 'b.csv')}"
    assert "--id none" not in conformal(line, 3, "Keep one row for each id").err
    conformal(f"{command} {save(night.drop(columns='id'), 'joined.csv')}")
    save(night[["id", "p"]].drop_duplicates("id"), "a.csv")
    conformal(line)


def test_a_missing_label_needs_a_truth_file_and_a_key(conformal):
    conformal(f"calibrate {save(FRAUD, 'all.csv')} --missing-label 0", 2, "--truth")
    files = f"{save(FRAUD[['p']], 'a.csv')} --truth {save(FRAUD[['label']], 'b.csv')}"
    conformal(f"calibrate {files} --missing-label 0", 2, "--id")


@pytest.mark.parametrize(
    ("labels", "missing", "expected"),
    [
        ([1, None], "none", ["1", None, "none", None]),
        ([2.5, None], "0", [2.5, None, 0, None]),
        ([["a"], None], "", [["a"], None, [], None]),
    ],
)
def test_the_missing_label_is_only_for_ids_that_the_truth_lacks(labels, missing, expected):
    source, run = joining({"id": [1, 2, 3, None]}, {"id": [1, 2], "label": labels}, missing_label=missing)
    assert labels_of(source, run) == expected


@pytest.mark.parametrize(
    ("shared", "flag"), [(["sku"], "--id sku"), (["shop", "ds"], "--id shop,ds"), (["shop", "sku"], "--id shop,sku")]
)
@pytest.mark.parametrize("order", [ROWS[::-1], [*ROWS[:-2], 39, 38]])
def test_no_join_by_position_where_a_shared_column_disagrees(conformal, small_chunks, shared, flag, order):
    save(SALES[[*shared, "pred"]], "a.csv")
    small_chunks()
    assert cut(conformal(f"calibrate a.csv --truth {save(SALES[[*shared, 'y']], 'b.parquet')}")) == (1, 40)
    save(SALES[[*shared, "y"]].take(order), "b.parquet")
    conformal("calibrate a.csv --truth b.parquet --id none", 3, "by position")
    assert advised(conformal("calibrate a.csv --truth b.parquet", 3, "by position")) == flag
    assert cut(conformal(f"calibrate a.csv --truth b.parquet {flag}")) == (1, 40)


def test_a_shorter_truth_file_gets_the_flag_too(conformal):
    files = f"{save(SALES[['sku', 'pred']], 'a.csv')} --truth {save(SALES[['sku', 'y']][:30], 'b.csv')}"
    assert advised(conformal(f"calibrate {files}", 3, "40 rows")) == "--id sku"


def test_spellings_and_the_models_output_do_not_stop_a_join_by_position(conformal):
    size = np.where(ROWS == 3, np.nan, 1e-5 / (ROWS + 3))
    SALES[["pred"]].assign(size=size).to_csv("a.csv", sep=";", decimal=",", index=False)
    save(SALES[["y"]].assign(size=size.astype("float32"), pred=0.0), "b.parquet")
    assert cut(conformal("calibrate a.csv --truth b.parquet")) == (1, 40)


@pytest.mark.parametrize(("scores", "truth"), [("a.csv", "b.csv"), ("a.csv", "b.parquet"), ("a.parquet", "b.csv")])
def test_pandas_indexes_that_disagree(conformal, scores, truth):
    shuffled = SALES.sample(frac=1, random_state=0)
    line = f"calibrate {with_index(SALES[['pred']], scores)} --truth {with_index(shuffled[['y']], truth)}"
    assert cut(conformal(f"{line} {advised(conformal(line, 3, 'index'))}")) == (1, 40)
    with_index(shuffled[["pred"]].reset_index(drop=True), scores)
    conformal(line, 3, "--id none")
    assert cut(conformal(f"{line} --id none")) == (1, 40)


def test_two_files_with_no_header_share_no_column(conformal):
    SALES[["sku", "pred"]].to_csv("a.csv", header=False, index=False)
    SALES[["sku", "y"]][::-1].to_csv("b.csv", header=False, index=False)
    assert cut(conformal("calibrate a.csv --truth b.csv --id column_1 --pred column_2 --label column_2")) == (1, 40)


@pytest.mark.parametrize("width", [1, 2])
def test_ids_with_one_digest_stay_apart(monkeypatch, width):
    monkeypatch.setattr(key_values, "text_keys", lambda data, offsets: np.diff(offsets).astype(np.uint64))
    ours, theirs = ["c", "b", "a", "x", "bb", "aa", "7"], ["a", "b", "7", "c", "aa"]
    assert matched_rows([ours] * width, [theirs] * width) == [3, 1, 0, None, None, 4, 2]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (("a\x1fb", "c"), ("a", "b\x1fc")),
        (("a,b", "c"), ("a", "b,c")),
        (("1", "23"), ("12", "3")),
        ((1, 2), (2, 1)),
        (("a", None), ("a", "None")),
        ((1, None), (1, 0)),
        ((2**53 + 1, 1), (2**53, 1)),
        ((-1, 1), (np.uint64(2**64 - 1), 1)),
        (("007", 1), (7, 1)),
        ((date(1970, 1, 1), 1), (0, 1)),
    ],
)
def test_different_keys_never_match(ours, theirs):
    assert matched_rows([[part] for part in ours], [[part] for part in theirs]) == [None]


KEYS = st.lists(st.tuples(*[st.sampled_from(["a", "b", "ab", "1", "-1", "2025-02-30"])] * 3), min_size=1, unique=True)


@given(ours=KEYS, theirs=KEYS)
def test_crossed_keys_match_like_tuples(ours, theirs):
    expected = [theirs.index(key) if key in theirs else None for key in ours]
    assert matched_rows(*([list(column) for column in zip(*keys, strict=True)] for keys in (ours, theirs))) == expected


@pytest.mark.parametrize("step", [1, 2**40 + 1])
def test_the_first_of_many_keys_is_found(step):
    keys = np.random.default_rng(0).integers(0, 200_000, 150_000).astype(np.uint64)
    distinct, firsts = np.unique(keys, return_index=True)
    expected = np.full(200_000, -1)
    expected[distinct] = firsts
    index = KeyIndex(keys * np.uint64(step))
    assert index.distinct == len(distinct)
    assert np.array_equal(index.find(np.arange(200_000, dtype=np.uint64) * np.uint64(step)), expected)


@pytest.mark.parametrize("kind", ["int8", "uint64"])
def test_a_key_of_small_integers_with_gaps(kind):
    theirs = pa.table({"a": (ROWS % 2 * 2 + 5).astype(kind), "b": (ROWS // 2).astype(kind), "label": ROWS})
    ours = pa.table({"a": [5, 6, 7, 4, 7], "b": [0, 0, 19, 1, 20]})
    sources = (MemorySource(table.schema, table.to_batches()) for table in (ours, theirs))
    run = Run(pytest.fail)
    assert labels_of(JoinedSource(*sources, ColumnOptions(id=("a,b",)), None, run), run) == [0, None, 39, None, None]


def test_more_combinations_than_an_integer_can_count():
    theirs = [list(range(16))] * 17
    ours = [[3, 1, 5], *[[3, 0, 5]] * 15, [3, 0, 99]]
    assert matched_rows(ours, theirs) == [3, None, None]


_MIDNIGHT = datetime(2024, 2, 29, tzinfo=UTC)
_NANOS = int(_MIDNIGHT.timestamp()) * 10**9
ZONELESS = [
    *(pa.array([_MIDNIGHT.date()], kind) for kind in (pa.date32(), pa.date64())),
    *(pa.array([_MIDNIGHT], pa.timestamp(unit)) for unit in ("s", "ms", "us", "ns")),
    *(pa.array([text]) for text in ("2024-02-29", "2024-02-29T00:00", " 2024-02-29 00:00:00.000000000")),
]
IN_UTC = [
    pa.array([_MIDNIGHT], pa.timestamp("ms", "UTC")),
    *(pa.array([f"2024-02-29 00:00:00{zone}"]) for zone in ("Z", "+00", "+00:00", " UTC")),
]
ELSEWHERE = [pa.array([_MIDNIGHT], pa.timestamp("ns", "Asia/Tokyo")), pa.array(["2024-02-28T19:00:00-05:00"])]
HALF_PAST = [pa.array([_NANOS + 500_000_000], pa.timestamp("ns")), pa.array(["2024-02-29 00:00:00.5"])]
A_NANO_PAST = [pa.array([_NANOS + 1], pa.timestamp("ns")), pa.array(["2024-02-29T00:00:00.000000001Z"])]


@pytest.mark.parametrize(
    "spellings",
    [
        ZONELESS + IN_UTC,
        IN_UTC + ELSEWHERE,
        HALF_PAST,
        A_NANO_PAST,
        [pa.array([value]) for value in (100000, 1e5, "1e+05", "100000.0", " 100000")],
        [pa.array([value]) for value in (-(10**18), str(-(10**18)))],
        [pa.array(["é"]), pa.array(["e\u0301"]).dictionary_encode()],
    ],
)
def test_equal_keys_match_in_any_spelling(spellings):
    for ours in spellings:
        assert [matched_rows([ours], [theirs]) for theirs in spellings] == [[0]] * len(spellings)
    chunks = [Chunk(pa.record_batch({"a": ["x"], "b": spelling})) for spelling in spellings]
    assert len({int(keys_in(chunk, ["a", "b"])[0]) for chunk in chunks}) == 1


def test_times_that_differ_or_may_differ():
    for ours in HALF_PAST + A_NANO_PAST:
        assert matched_rows([ours], [ZONELESS[0]]) == [None]
    for zoned in ELSEWHERE:
        for ours, theirs in ((zoned, ZONELESS[0]), (ZONELESS[-1], zoned)):
            with pytest.raises(DataError, match="Give both a zone"):
                matched_rows([ours], [theirs])


@pytest.mark.parametrize("rounded", [2.0**53, -1e20, np.float32(2**24), "1e+20", "9007199254740992.0"])
def test_a_float_that_other_ids_round_to_is_refused(rounded):
    for ours, theirs in (([rounded], [2**53]), ([2**53], [rounded])):
        with pytest.raises(DataError, match="integers or text"):
            matched_rows([ours], [theirs])
    assert matched_rows([[2.0**53 - 1]], [[2**53 - 1]]) == [0]


def test_the_truth_file_needs_every_part_of_its_keys():
    with pytest.raises(DataError, match="row 2, column 'k1'"):
        matched_rows([["a"], ["b"]], [["a", "a"], ["b", None]])


def test_encoded_ids_have_the_keys_of_plain_ones():
    ids = pa.array(["a", "7", "", "a", "7", "a"])
    assert np.array_equal(row_keys(ids.dictionary_encode()), row_keys(ids))


def test_truth_rows_that_the_input_lacks():
    rows = {"q": [1, 1, 2], "cls": ["a", "b", "a"], "p": [0.5, 0.4, 0.3]}
    truth = {"query": [3, 1, 2, 3, 2], "cls": list("aabaa"), "site": list("xyzxz"), "label": [1, 1, 1, 1, 0]}
    source, run = joining(rows, truth, id=("q=query,cls",), missing_label="0")
    assert labels_of(source, run) == [1, 0, 0]
    assert run.tally["unused_labels"] == 2
    lacking = source.unmatched_truth(["q", "site", "p", "label"])
    assert lacking.to_pydict() == {"q": [3, 2], "site": ["x", "z"], "label": [1, 1]}


def test_a_sample_row_has_its_own_label_or_none():
    source, _ = joining({"id": [1, 2, 3]}, {"id": [9, 2], "label": ["far", "near"]})
    assert source.sample(["label"]).batch.column("label").to_pylist() == [None, "near", None]
    assert source.examples("label").to_pylist() == ["far", "near"]


def test_frames_join_on_their_named_indexes():
    indexed = SALES.set_index(["shop", "ds"])
    with pytest.raises(DataError, match="--id shop,ds"):
        calibrate(indexed[["pred"]], truth=indexed[["y"]][::-1])
    assert calibrate(indexed[["pred"]], truth=indexed[["y"]][::-1], id=["shop", "ds"]).thresholds[0].threshold == 1
