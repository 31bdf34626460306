"""NumPy, Arrow and JSON array files, and true words for what is not read or written."""

import gzip
import io
import json
import pickle
import sqlite3
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path
from typing import get_args, get_type_hints

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import COMMAND, calibrate, classified, probabilities, regressed, save, shell, text_table, write

import conformal_cli
from conformal_cli import limits
from conformal_cli.commands.keywords import RowFormat
from conformal_cli.io.files import FileSource
from conformal_cli.io.formats import incoming
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.formats.table import FORMATS
from conformal_cli.options import ReadOptions

FRAME = classified(60)
ROWS = FRAME.to_dict("records")
PAIRS = [[{"label": pet, "score": row[f"p_{pet}"]} for pet in ("cat", "dog", "fox")] for row in ROWS]


def read(*names, **reading):
    source = FileSource(names, ReadOptions(**reading))
    try:
        batches = [piece.decode().batch for piece in source.pieces(Request()) if piece]
        return pa.Table.from_batches(batches).to_pydict(), source.headerless
    finally:
        source.close()


@pytest.fixture
def expected(conformal):
    conformal(f"calibrate {save(FRAME, 'a.csv')} -o t.json")
    return conformal("predict a.csv -t t.json").out


def test_the_flags_offer_what_the_table_has():
    assert set(get_args(get_args(get_type_hints(ReadOptions)["from_"])[0])) == set(FORMATS)
    assert all(FORMATS[name].writer for name in get_args(RowFormat))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f8", ">f8", ">f4", "f2", "g", ">i2", "u1", "?", "<U3", ">U3"])
def test_an_array_is_a_table_with_no_header(small_chunks, dtype, order):
    values = np.arange(60).reshape(20, 3).astype(dtype, order=order)
    np.save("a.npy", values), np.save("b.npy", values[:, 1]), np.savez_compressed("c.npz", v=values, w=values[:, :1])
    small_chunks()
    assert read("a.npy") == ({f"column_{at + 1}": values[:, at].tolist() for at in range(3)}, True)
    assert read("b.npy") == ({"column_1": values[:, 1].tolist()}, True)
    assert read("c.npz") == ({"v": values.tolist(), "w": values[:, 0].tolist()}, False)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_records_bytes_and_times_in_arrays():
    fields = [("ığ", "S4"), ("month", ">M8[M]"), ("at", "M8[us]"), ("wait", "m8[h]")]
    records = np.array([("é".encode(), "2026-02", "2026-02-03T04", 2), (b"", "NaT", "NaT", "NaT")], fields)
    np.save("a.npy", records)
    columns = {name: records[name].tolist() for name in ("month", "at", "wait")}
    assert read("a.npy") == ({"ığ": ["é", ""]} | columns, False)


def test_arrays_calibrate_as_their_text_does(conformal):
    frame = classified(80, classes=(0, 1, 2))
    probs, labels = probabilities(frame), frame.label.to_numpy()
    np.save("probs.npy", probs), np.save("labels.npy", labels), np.savez("late.npz", label=labels)
    np.savez("both.npz", probs=np.asfortranarray(probs), label=labels)
    frame[["label"]].to_feather("late.feather"), write("labels.json", json.dumps(labels.tolist()))
    write("probs.npy.gz", gzip.compress(Path("probs.npy").read_bytes()))
    expected = conformal(f"calibrate {save(frame, 'a.csv')}").json["thresholds"]
    truths = [f"probs.npy --truth {name}" for name in ("labels.npy", "late.npz", "late.feather", "labels.json")]
    for inputs in ("both.npz", "probs.npy.gz --truth labels.npy", *truths):
        assert conformal(f"calibrate {inputs} --classes 0,1,2").json["thresholds"] == expected


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_array_is_never_held_whole(small_chunks, order):
    values = np.zeros((200_000, 5), order=order)
    np.save("a.npy", values), np.savez_compressed("a.npz", probs=values)
    small_chunks(rows=2000)
    tracemalloc.start()
    for name in ("a.npy", "a.npz"):
        source = FileSource([name], ReadOptions())
        assert sum(piece.decode().batch.num_rows for piece in source.pieces(Request())) == len(values)
        source.close()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes * 0.75


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("values", "says"),
    [
        (np.array([Trap()]), "pickled"),
        (np.zeros((2, 2, 2)), "(2, 2, 2)"),
        (np.float64(1), "shape ()"),
        (np.zeros((2, 0)), "(2, 0)"),
        (np.zeros(2, complex), "complex128"),
        (np.zeros((1, limits.CLASSES + 1), bool), "array.T"),
    ],
)
def test_arrays_that_are_no_table(conformal, values, says):
    np.save("a.npy", values), np.savez("a.npz", probs=values)
    conformal("calibrate a.npy", 3, ["a.npy", says])
    conformal("calibrate a.npz", 3, ["a.npz", "'probs'", says])
    assert not Path("unpickled").exists()


def test_damaged_and_unequal_arrays(conformal):
    np.savez("a.npz", pred=np.ones(30), y=np.ones(29))
    conformal("calibrate a.npz", 3, ["'pred' has 30", "'y' has 29"])
    np.save("a.npy", np.ones(3000)), np.savez("a.npz", pred=np.ones(3000), y=np.ones(3000))
    array, archive = Path("a.npy").read_bytes(), Path("a.npz").read_bytes()
    for length in (0, 30, len(array) - 8):
        conformal(f"calibrate {write('b.npy', array[:length])}", 3, "cut short")
    conformal(f"calibrate {write('b.npy', array * 2)}", 3, "goes on after")
    conformal(f"calibrate {write('b.npz', archive[:-30])}", 3, "cut short")
    conformal(f"calibrate {write('b.npz', archive[:20_000] + b'1' + archive[20_001:])}", 3, "CRC")


@pytest.mark.parametrize(("dtype", "plain"), [("M8[10s]", "M8[s]"), ("M8[15m]", "M8[s]"), (">m8[5ms]", "m8[ms]")])
def test_times_that_count_in_steps_of_several_units(dtype, plain):
    times = np.array([1_767_225_600, "NaT"], f"{plain[:2]}[s]")
    np.save("a.npy", times.astype(dtype))
    assert read("a.npy")[0]["column_1"] == times.astype(plain).tolist()


def header_of(shape, descr="<f8"):
    np.lib.format.write_array_header_2_0(
        header := io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": shape}
    )
    return header.getvalue()


def test_array_headers_that_numpy_would_not_write(conformal):
    conformal(f"calibrate {write('a.npy', header_of((-2, -3)) + bytes(48))}", 3, "(-2, -3)")
    conformal(f"calibrate {write('a.npy', header_of((10**12,), [('y', '<U0'), ('pred', '<U0')]))}", 3, "of 0 bytes")
    conformal(f"calibrate {write('a.npy', header_of((4,), f'<U{2**26}'))}", 3, "limit of 16 MiB")
    np.save("a.npy", np.array([2**40], "M8[D]"))
    conformal("calibrate a.npy", 3, "datetime64[D]")
    np.savez("a.npz", y=np.ones(9), pred=np.ones(9))
    archive = bytearray(Path("a.npz").read_bytes())
    archive[archive.index(b"PK\1\2") + 8] |= 1
    conformal(f"calibrate {write('a.npz', bytes(archive))}", 3, "encrypted")


def test_a_json_array_that_cannot_be_copied_names_the_temporary_folder(expected):
    write("a.json", json.dumps(ROWS * 20))
    result = shell("ulimit -f 1; conformal predict a.json -t t.json")
    assert (result.returncode, "error: cannot keep a temporary copy (see TMPDIR)" in result.stderr) == (1, True)


@pytest.mark.parametrize("rows", [0, 2])
def test_lists_that_have_no_type_because_none_is_there(conformal, rows):
    frame = FRAME[["id", "label"]].assign(labels=[["cat", "dog", "fox"]] * 60, scores=probabilities(FRAME).tolist())
    conformal(f"calibrate {save(frame, 'a.parquet')} --partial -o t.json")
    save(frame[:rows].assign(labels=None, scores=None), "b.parquet")
    if rows:
        conformal("predict b.parquet -t t.json", 3, "row 1")
    else:
        assert len(text_table(conformal("predict b.parquet -t t.json").out)) == 0
        assert conformal("report b.parquet -t t.json --json").overall["rows"] == 0


@pytest.mark.parametrize(
    "column",
    [
        pa.nulls(2),
        pa.array([True, False]),
        pa.array([{}, {}]),
        pa.array([[[0.5]], []]),
        pa.array([[0.5], []], pa.list_view(pa.float64())),
        pa.RunEndEncodedArray.from_arrays([2], [0.5]),
        pa.UnionArray.from_sparse(pa.array([0, 0], pa.int8()), [pa.array([1, 2])]),
    ],
    ids=lambda column: str(column.type),
)
@pytest.mark.parametrize("scores", [PAIRS, probabilities(FRAME).tolist()], ids=["pairs", "vectors"])
def test_a_column_of_an_odd_type_is_no_internal_error(scores, column):
    threshold = calibrate(pa.table({"label": FRAME.label, "scores": scores}), classes="cat,dog,fox")
    with pytest.raises(conformal_cli.DataError):
        conformal_cli.predict(pa.table({"scores": column}), threshold)
    table = pa.table({"scores": scores[:2], "odd": column})
    for output in ("a.csv", "a.jsonl", "a.parquet"):
        try:
            conformal_cli.predict(table, threshold, output=output)
        except conformal_cli.DataError as error:
            assert "'odd'" in str(error)


def test_damaged_notes_and_text_are_called_damaged(conformal):
    FRAME.set_index(pd.RangeIndex(60, name="key")).to_feather("a.arrow")
    whole = Path("a.arrow").read_bytes()
    for old, new in ((b'"step"', b'"stem"'), (b'"step":', b'"step";'), (b'"step": 1', b'"step": 0')):
        conformal(f"calibrate {write('b.arrow', whole.replace(old, new))}", 3, "pandas metadata is damaged")
    no_text = pa.array([b"\xff"] * 60).view(pa.string())
    pq.write_table(pa.table(FRAME.drop(columns="site")).append_column("site", no_text), "a.parquet")
    conformal("calibrate a.parquet --by site", 3, ["a.parquet", "damaged"])
    np.save("a.npy", np.array([2**30], "u4").view("U1"))
    conformal("calibrate a.npy", 3, "UTF-8 text")


def test_arrow_as_other_tools_write_and_read_it(conformal, expected, small_chunks):
    FRAME.set_index(pd.RangeIndex(60, name="id")).drop(columns="id").to_feather("a.feather", chunksize=7)
    polars = pl.DataFrame(ROWS).with_columns(pl.col("label").cast(pl.Categorical))
    polars.write_ipc("b.arrow", compression="zstd"), polars.write_ipc_stream("c.arrow"), polars.write_ipc("nameless")
    small_chunks()
    for name in ("a.feather", "b.arrow", "c.arrow", "nameless"):
        assert conformal(f"predict {name} -t t.json").out == expected
        conformal(f"predict {name} -t t.json --review review.feather -o auto.bin --to arrow")
        result = pl.concat([pl.read_ipc("review.feather"), pl.read_ipc_stream("auto.bin")]).sort("id")
        assert result["prediction_set"].list.join("|").to_list() == text_table(expected).prediction_set.tolist()
    conformal("predict a.csv -t t.json -o a.arrow.gz", 2, "End the name in .arrow")


def test_an_arrow_stream_must_end_where_it_says(conformal, expected):
    conformal("predict a.csv -t t.json --keep 'p_*' -o a.arrows")
    whole = Path("a.arrows").read_bytes()
    conformal(f"report {write('b.arrows', whole[:-8])}", 3, "no end mark")
    conformal(f"report {write('b.arrows', whole * 2)}", 3, "goes on after")
    conformal(f"predict {save(FRAME[:0], 'none.csv')} -t t.json -o none.arrow")
    assert conformal("report none.arrow -t t.json --json").overall["rows"] == 0


def test_a_live_arrow_stream_is_answered_batch_by_batch():
    calibrate(regressed(50)).save("t.json")
    line = [*COMMAND, "predict", "-t", "t.json", "--online", "--to", "arrow"]
    batch = pa.record_batch({"y": [1.0], "pred": [2.0]})
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        with pa.ipc.new_stream(process.stdin, batch.schema) as writer:
            writer.write_batch(batch), process.stdin.flush()
            answers = pa.ipc.open_stream(process.stdout)
            assert answers.read_next_batch()["pred"].to_pylist() == [2.0]
        process.stdin.close()
        assert (list(answers), process.wait(30)) == ([], 0)


@pytest.mark.parametrize("name", ["b.feather", "b.npz", "b.json"])
def test_the_first_bytes_of_a_pipe_tell_its_format(expected, name):
    FRAME.to_feather("b.feather"), write("b.json", json.dumps(ROWS))
    np.savez("b.npz", **{column: np.array(FRAME[column].tolist()) for column in FRAME})
    result = shell(f"cat {name} | conformal predict -t t.json")
    assert (result.stderr, result.stdout) == ("", expected)


@pytest.mark.parametrize("rows", [ROWS, PAIRS, probabilities(FRAME).tolist(), [{"n": 10**22, "s": '],"\n é'}] * 9])
def test_a_json_array_is_read_as_its_lines_are(monkeypatch, rows):
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    expected = read(write("a.jsonl", lines))
    monkeypatch.setattr(incoming, "HEAD_BYTES", 7)
    pretty = json.dumps(rows, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    for text in (json.dumps(rows), "\ufeff\n" + pretty + "\n", lines):
        assert read(write("a.json", text)) == expected
    assert read(write("a.json.gz", gzip.compress(pretty.encode()))) == expected
    assert read(write("a.txt", pretty.encode("utf-16")), from_="json", encoding="utf-16") == expected


def test_only_a_row_of_a_json_array_has_a_limit(conformal, monkeypatch):
    monkeypatch.setattr(limits, "RECORD_BYTES", 1000)
    monkeypatch.setattr(incoming, "HEAD_BYTES", 100)
    assert read(write("a.json", json.dumps(ROWS)))[0] == FRAME.to_dict("list")
    conformal(f"calibrate {write('a.json', json.dumps([*ROWS, {'site': 'x' * 3000}]))}", 3, ["row 61", "limit"])


def test_one_line_of_pairs_is_one_row_unless_it_is_called_json():
    line = json.dumps(PAIRS[0])
    assert read(write("a.jsonl", line))[0] == read(write("nameless", line))[0] == {"scores": PAIRS[:1]}
    assert read(write("a.json", line))[0]["label"] == ["cat", "dog", "fox"]


def test_broken_json_arrays(conformal):
    text = json.dumps(ROWS, indent=1)
    for broken, says in [(text[:-1], "row 60"), (text[:-40], "row 60"), (text * 2, "goes on after"), ("[ ]", "empty")]:
        conformal(f"calibrate {write('a.json', broken)}", 3, ["a.json", says])
    write("job/1.json", "[]"), write("job/2.json", text), save(FRAME, "job/3.jsonl")
    assert len(read("job")[0]["id"]) == 120


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (json.dumps({"KEY": ROWS}, indent=1), "jq -c '.KEY[]'"),
        ('{"KEY": [\n' + ",\n".join(map(json.dumps, ROWS)) + "\n]}", "jq -c '.KEY[]'"),
        ("\n".join(json.dumps(row, indent=1) for row in ROWS), "jq -c '.'"),
    ],
    ids=["many lines", "a row to a line", "many objects"],
)
def test_the_advice_for_a_json_object_works(conformal, expected, text, advice):
    conformal(f"calibrate {write('b.json', text)}", 3, advice)
    if shell("command -v jq").returncode:
        pytest.skip("needs jq")
    shell(f"cat b.json | {advice} > rows.jsonl")
    assert conformal("predict rows.jsonl -t t.json").out == expected


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_pandas_other_json_layouts_give_no_result(conformal, expected, orient):
    FRAME.to_json("a.json", orient=orient)
    conformal("calibrate a.json", 3, "a.json")
    conformal("predict a.json -t t.json", 3, "a.json")


def test_a_night_of_one_json_line_is_a_row_whatever_it_holds(conformal, expected):
    write("a.json", json.dumps(ROWS[0] | {"results": [{"rank": 1}]}))
    assert len(text_table(conformal("predict a.json -t t.json").out)) == 1


def zipped(member):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(member, "x")
    return buffer.getvalue()


def test_other_kinds_of_file_are_called_what_they_are(conformal):
    sqlite3.connect("a.db").execute("create table t(y, pred)").connection.close()
    duckdb.connect("a.duckdb").close()
    write("a.pt", zipped("a/data.pkl")), write("a.xlsx", zipped("xl/workbook.xml")), write("a.zip", zipped("a.csv"))
    write("a.pkl", pickle.dumps(Trap())), FRAME.to_csv("a.xz"), FRAME.to_csv("a.bz2")
    kinds = {"db": "SQLite", "duckdb": "DuckDB", "pt": "PyTorch", "xlsx": "spreadsheet", "pkl": "pickle"}
    for extension, says in (kinds | dict.fromkeys(("zip", "xz", "bz2"), "Unpack")).items():
        conformal(f"calibrate a.{extension}", 3, says)
        conformal(f"calibrate {write('nameless', Path(f'a.{extension}').read_bytes())}", 3, says)
    assert not Path("unpickled").exists()
    conformal(f"calibrate {save(FRAME, 'text.db')}", 3, "--from")
    conformal("calibrate text.db --from csv")


@pytest.mark.parametrize("extension", [".sql", ".db", ".npy", ".pkl", ".xml", ".csv.xz"])
def test_no_output_takes_the_name_of_another_format(conformal, expected, extension):
    for line in ("predict a.csv -t t.json -o", "calibrate a.csv --rejects", "report a.csv -t t.json -o"):
        conformal(f"{line} out{extension}", 2, extension.removeprefix(".csv"))
        assert not Path(f"out{extension}").exists()
    conformal("predict a.csv -t t.json -o out.sql --to csv"), conformal("predict a.csv -t t.json -o out.tmp")
    assert Path("out.sql").read_text() == Path("out.tmp").read_text() == expected


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_batch_transform_results_are_read_by_their_content(conformal, expected, kind):
    for part in range(2):
        write(f"job/{part}.csv.out", Path(save(FRAME[30 * part : 30 * part + 30], f"b.{kind}")).read_bytes())
    for inputs in ("job", "job/0.csv.out job/1.csv.out"):
        assert conformal(f"predict {inputs} -t t.json").out == expected
    write("job/nohup.out", "started")
    conformal("predict job -t t.json", 3, "nohup.out is not a known kind")


def test_help_needs_no_pyspark():
    code = "import sys; sys.modules['pyspark'] = None; import conformal_cli; help(conformal_cli)"
    assert "predict_batches" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize("options", [{}, {"hardest": 5}])
def test_a_frame_of_the_other_byte_order(options):
    frame = regressed(50).set_index(pd.Index(np.arange(50) ** 2, name="key"))
    swapped = frame.astype({"pred": ">f8", "sigma": ">f8", "id": ">i8"})
    swapped.index = pd.Index(frame.index.to_numpy().astype(">i8"), name="key")
    threshold = calibrate(frame, method="normalized")
    assert calibrate(swapped, method="normalized").thresholds == threshold.thresholds
    result, expected = (conformal_cli.predict(each, threshold, **options) for each in (swapped, frame))
    assert (list(result.index), result.to_dict("list")) == (list(expected.index), expected.to_dict("list"))
