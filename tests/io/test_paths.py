"""Paths into nested values."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import PETS, calibrate, classified, probabilities, save, text_table, write

import conformal_cli
from conformal_cli import Threshold
from conformal_cli.io.nested import Path

FLAGS = "--probs 'reply.0.top.*.p' --classes cat,dog,fox --label doc.gold --id doc.n --by doc.tags.0"


def nested(rows):
    return [
        {
            "doc": {"n": row.id, "gold": row.label, "tags": [row.site, "other"]},
            "reply": [{"top": [{"p": p, "note": "x"} for p in probs]}, {"top": []}],
        }
        for row, probs in zip(rows.itertuples(), probabilities(rows).tolist(), strict=True)
    ]


def saved(records, name):
    if name.endswith(".jsonl"):
        return write(name, "".join(json.dumps(record) + "\n" for record in records))
    pq.write_table(pa.Table.from_pylist(records), name)
    return name


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_any_column_flag_takes_a_path(conformal, small_chunks, name):
    small_chunks(rows=30, size=3000)
    rows = classified(100)
    flat = calibrate(rows, by="site")
    conformal(f"calibrate {saved(nested(rows), name)} {FLAGS} -o t.json")
    limits = [entry.threshold for entry in Threshold.load("t.json").thresholds]
    assert limits == [entry.threshold for entry in flat.thresholds]
    conformal(f"predict {name} -t t.json -o out.csv")
    expected = conformal_cli.predict(rows, flat)
    assert pd.read_csv("out.csv").set_size.tolist() == expected.set_size.tolist()
    report = conformal("report out.csv -t t.json --json").json["levels"][0]
    assert [group["group"] for group in report["groups"]] == [{"doc.tags.0": "north"}, {"doc.tags.0": "south"}]
    kept = text_table(conformal(f"predict {name} -t t.json --keep doc.n,doc.tags.1").out)
    assert list(kept) == ["doc.n", "doc.tags.1", "prediction_set", "set_size"]


def test_a_truth_file_and_a_frame_take_paths_too(conformal):
    rows = classified(50)
    truth = saved(nested(rows)[::-1], "truth.jsonl")
    line = f"calibrate {save(rows.drop(columns='label'), 'rows.csv')} --truth {truth} --id id=doc.n --label doc.gold"
    conformal(f"{line} -o t.json")
    assert Threshold.load("t.json").thresholds == calibrate(rows).thresholds
    frame = pd.DataFrame(nested(rows))
    threshold = calibrate(frame, probs="reply.0.top.*.p", classes=PETS, label="doc.gold")
    assert list(conformal_cli.predict(frame, threshold)) == ["doc", "reply", "prediction_set", "set_size"]


def test_a_column_with_the_very_name_wins():
    table = pa.table({"a": [{"b": 100.0}] * 20, "a.b": [1.0] * 20, "y": [3.0] * 20})
    assert calibrate(table, pred="a.b").thresholds[0].threshold == 2


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("a.b.0.c", [2, None, None, None]),
        ("a.b.1.c", [3, None, None, 4]),
        ("a.b.99999999999999999999.c", [None] * 4),
        ("a.b.*.c", [[2, 3], None, [], [None, 4]]),
        ("m.key", [None, 5, None, None]),
    ],
)
def test_a_place_that_a_row_lacks_is_null(path, expected):
    lists = [[{"c": 1}], [{"c": 2}, {"c": 3}], None, [], [None, {"c": 4}]]
    maps = pa.array([{}, {"other": 1}, {"key": 5}, None, {}], pa.map_(pa.string(), pa.int64()))
    batch = pa.record_batch({"a.b": lists, "m": maps}).slice(1)
    assert Path.parse(path, batch.schema).values(batch).to_pylist() == expected


@pytest.mark.parametrize(
    ("path", "says"),
    [
        ("reply.0.tops", "'reply.0' has no field 'tops', only 'top'"),
        ("reply.top", "'reply' is a list"),
        ("reply.0.top.*.q", "'reply.0.top.*' has no field 'q'"),
        ("doc.n.0", "which have no part '0'"),
    ],
)
def test_a_wrong_path_says_where_it_ends(conformal, path, says):
    conformal(f"calibrate {saved(nested(classified(20)), 'rows.jsonl')} --probs '{path}' --label doc.gold", 3, says)


def test_a_row_that_lacks_the_place_is_a_bad_row(conformal):
    records = nested(classified(60))
    records[7]["reply"] = []
    line = f"calibrate {saved(records, 'rows.jsonl')} {FLAGS}"
    conformal(line, 3, "row 8 (line 8), column 'reply.0.top.*.p'")
    conformal(f"{line} --rejects bad.jsonl", says="1 bad row")
