"""A key or a type that shows late is read as if it had been there from the first line, or refused."""

import gzip
import json
from pathlib import Path

import pytest
from support import classified, regressed, save, shell, write

from conformal_cli import DataError
from conformal_cli.io.formats import json as jsonl_reader
from conformal_cli.io.formats.incoming import TextStream
from conformal_cli.io.formats.pieces import Request
from conformal_cli.options import ReadOptions


@pytest.fixture(autouse=True)
def threshold(conformal, small_chunks, monkeypatch):
    conformal(f"calibrate {save(regressed(200), 'cal.csv')} -o t.json")
    small_chunks(size=600)
    monkeypatch.setattr(jsonl_reader, "TAIL_BYTES", 600)


def lines(rows, name="a.jsonl"):
    text = "".join(json.dumps(row) + "\n" for row in rows).encode()
    return write(name, gzip.compress(text) if name.endswith(".gz") else text)


def labelled(rows, kept, label="y"):
    return [{key: value for key, value in row.items() if key != label or row["id"] in kept} for row in rows]


LATE = [
    ({}, 12.5),
    ({"x": None}, 12.5),
    ({"x": None}, False),
    ({"x": None}, {"a": 1}),
    ({"x": []}, [1, 2]),
    ({"x": {}}, {"a": 1}),
    ({"x": {"a": None}}, {"a": 1}),
    ({"x": [{"a": 1}]}, [{"a": 1, "b": 2}]),
    ({"x": 1}, 1.5),
    ({"x": 1}, "2"),
    ({"x": 0.5}, 2**53 + 1),
    ({"x": [0.5]}, [-(2**53) - 1]),
    ({"x": {"a": 0.5}}, {"a": 10**20 + 1}),
]


@pytest.mark.parametrize("keep", ["", "--keep x"])
@pytest.mark.parametrize(("early", "late"), LATE, ids=str)
def test_a_late_value_is_read_as_an_early_one_or_refused(conformal, early, late, keep):
    usual, odd = [{"pred": 1.5, "site": "a"} | early] * 100, [{"pred": 1.5, "site": "a", "x": late}]

    def predict(rows, name="a.jsonl", *refusal):
        return sorted(conformal(f"predict {lines(rows, name)} -t t.json --to jsonl {keep}", *refusal).out.splitlines())

    assert predict(usual + odd) == predict(odd + usual)
    predict(usual + odd, "a.jsonl.gz", 3, "'x'" if keep and not early else "line 101")


@pytest.mark.parametrize("command", ["report", "drift"])
def test_labels_that_start_late_are_read(conformal, command):
    rows = regressed(400, noise=5).to_dict("records")
    lines(labelled(rows, range(200, 400)))
    lines([row | ({"y": None} if row["id"] < 200 else {}) for row in rows], "nulls.jsonl.gz")
    code = 4 if command == "drift" else 0
    results = [conformal(f"{command} {name} -t t.json", code).out for name in ("a.jsonl", "nulls.jsonl.gz")]
    assert results[0].splitlines()[0] == results[1].splitlines()[0]


@pytest.mark.parametrize("others", [{}, {"vector": [0.5]}, {"mixed": 10**30}], ids=str)
@pytest.mark.parametrize("flags", ["", "--rejects bad.csv"])
def test_labels_in_the_middle_alone_are_refused_with_a_remedy_that_works(conformal, others, flags):
    rows = labelled([row | others for row in regressed(300).to_dict("records")], range(100, 200))
    conformal(f"report {lines(rows)} -t t.json {flags}", 3, ["line 101", "'y'", "Move this line to the top"])
    lines([rows.pop(100), *rows])
    assert conformal("report a.jsonl -t t.json --json").overall["unlabelled"] == 200


def test_labels_that_start_late_in_a_pipe_or_a_later_part_are_refused(conformal):
    rows = labelled(regressed(1000).to_dict("records"), range(990, 1000))
    piped = shell(f"cat {lines(rows)} | conformal report -t t.json")
    assert (piped.returncode, "line 991" in piped.stderr) == (3, True)
    lines(rows[:500], "job/0.jsonl"), lines(rows[500:], "job/1.jsonl")
    conformal("report job -t t.json", 3, "'y'")


def test_a_key_that_is_null_in_the_first_part_does_not_turn_later_values_into_text(conformal):
    lines([{"pred": 1, "y": None}], "job/0.jsonl"), lines([{"pred": 1, "y": 1.5}], "job/1.jsonl")
    out = conformal("predict job -t t.json --to jsonl").out
    assert [json.loads(line)["y"] for line in out.splitlines()] == [None, 1.5]
    assert conformal("report job -t t.json --json").overall["covered"] == 1


def test_numbered_classes_may_begin_as_nulls(conformal):
    frame = classified(200, classes=[0, 1, 2])
    conformal(f"calibrate {save(frame, 'cal.csv')} -o t.json")
    lines([row | ({"label": None} if row["id"] < 100 else {}) for row in frame.to_dict("records")], "a.jsonl.gz")
    expected = conformal(f"report {save(frame[100:], 'b.csv')} -t t.json --json").overall["covered"]
    assert conformal("report a.jsonl.gz -t t.json --json").overall["covered"] == expected


def test_a_late_key_that_no_step_could_want_is_left_out(conformal):
    rows = regressed(300).to_dict("records")
    rows[150] |= {"error": {"label": "timeout"}, "target": None}
    assert conformal(f"report {lines(rows)} -t t.json --json").overall["rows"] == 300


@pytest.mark.parametrize("spelling", ['"Größe" :', '"Gr\\u00f6\\u00dfe":'])
def test_a_late_key_that_a_flag_or_the_threshold_names_is_refused(spelling):
    usual = '{"pred":1,"vector":[1]}\n' * 100
    write("a.jsonl", usual + f'{{"pred":1,{spelling}2}}\n' + usual)
    with Path("a.jsonl").open("rb") as raw:
        stream = TextStream(raw, "a.jsonl", None, ReadOptions().encoding, False)
        stream.read_head(False)
        pieces = jsonl_reader.JsonLinesReader(stream, ["größe"]).pieces(Request(["pred"]))
        with pytest.raises(DataError, match="line 101: the key 'Größe'"):
            [piece.decode() for piece in pieces]


def test_keys_that_are_data_do_not_become_columns(conformal):
    rows = [{"pred": 1, "by_user": {f"user {place}": 1}} for place in range(1500)]
    with Path(lines(rows)).open("rb") as raw:
        stream = TextStream(raw, "a.jsonl", None, ReadOptions().encoding, False)
        stream.read_head(False)
        assert jsonl_reader.JsonLinesReader(stream).schema.field("by_user").type.num_fields < 100
    assert conformal("predict a.jsonl -t t.json --keep pred").out.count("\n") == 1501


def test_a_label_that_takes_the_place_of_another_key_is_seen(conformal):
    waiting, done = [{"pred": 1, "x": 0, "site": "a"}] * 100, [{"pred": 1, "y": 0, "site": "a"}]
    conformal(f"report {lines(waiting + done + waiting)} -t t.json", 3, ["line 101", "'y'"])


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_record_of_more_than_a_megabyte_is_read(conformal, small_chunks, name):
    small_chunks(size=2**20)
    rows = [
        {"pred": 1.5, "note": note, "more": {"tags": [1, None]}} for note in ("x" * 1_100_000, "y", "z" * 2_200_000)
    ]
    out = conformal(f"predict {lines(rows, name)} -t t.json --to jsonl").out
    assert [{key: json.loads(line)[key] for key in rows[0]} for line in out.splitlines()] == rows


@pytest.mark.parametrize("depth", [51, 200, 900, 5000])
def test_nesting_past_the_limit_is_named(conformal, depth):
    deep = '{"pred":2.5,"x":' + "[" * depth + "]" * depth + "}\n"
    conformal(f"predict {write('a.jsonl', deep)} -t t.json", 3, "more than 50 levels")
    write("a.jsonl", '{"pred":2.5,"x":[]}\n' + deep)
    conformal("predict a.jsonl -t t.json", 3, ["line 2", "more than 50 levels"])
