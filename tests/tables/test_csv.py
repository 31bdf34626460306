"""CSV as people save it."""

import csv
import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import classified, regressed, save, text_table, write

from conformal_cli import DataError, limits
from conformal_cli.options import Reading
from conformal_cli.tables import text_stream
from conformal_cli.tables.chunk import Request
from conformal_cli.tables.files import FileSource
from conformal_cli.tables.scan import Run, scan


def read_rows(name, **reading):
    source = FileSource([name], Reading(**reading))
    batches = scan(source, Request(), lambda chunk: chunk.batch.to_pylist(), Run(print))
    return [list(row.values()) for batch in batches for row in batch]


cells = st.text('ab1 ,;"\r\n\té', max_size=6)


@settings(max_examples=200)
@given(
    rows=st.lists(st.tuples(cells, cells), max_size=30),
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    block=st.integers(1, 60),
)
def test_the_reader_equals_pythons_across_chunk_edges(small_chunks, rows, delimiter, ending, quoting, block):
    small_chunks(size=block)
    expected = [["x", "y", str(number)] for number in range(20)] + [[*row, "9"] for row in rows]
    lines = []
    for row in [["label", "note", "id"], *expected]:
        csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(row)
        lines.append(line.getvalue().removesuffix("\r\n"))
    text = ending.join(lines) + ending * (block % 2)
    assert list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True))[1:] == expected
    assert read_rows(write("rows.csv", text)) == expected


@settings(max_examples=400)
@given(
    tail=st.lists(st.sampled_from(['"', '""', ",", "a", "\n", "\r\n", "a,b\n", '"a",']), max_size=12),
    block=st.integers(1, 30),
)
def test_loose_quoting_is_read_or_refused_as_python_does(small_chunks, tail, block):
    small_chunks(size=block)
    text = "label,note\n" + "x,y\n" * 40 + "".join(tail)
    try:
        rows = [row for row in csv.reader(io.StringIO(text, newline=""), strict=True) if "".join(row).strip()][1:]
    except csv.Error:
        rows = None
    write("rows.csv", text)
    if rows is None or any(len(row) < 2 or "".join(row[2:]).strip() for row in rows):
        with pytest.raises(DataError, match=r"rows\.csv, line \d+"):
            read_rows("rows.csv")
    else:
        assert read_rows("rows.csv") == [row[:2] for row in rows]


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def below_header(change):
    return lambda text: text.split("\n", 1)[0] + "\n" + change(text.split("\n", 1)[1])


SPELLINGS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "pipes": lambda text: text.replace(",", "|"),
    "spaces": lambda text: text.replace(",", " "),
    "aligned": each_line(lambda line: " " + "".join(cell.ljust(25) for cell in line.split(","))),
    "decimal comma": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal comma": each_line(lambda line: ",".join(f'"{c.replace(".", ",")}"' for c in line.split(","))),
    "byte-order mark": lambda text: "\ufeff" + text,
    "windows": lambda text: text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "all quoted": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "padded": lambda text: text.replace(",", " , "),
    "padded quotes": each_line(lambda line: '"' + line.replace(",", '", "') + '"'),
    "capitals": lambda text: text.split("\n", 1)[0].upper() + "\n" + text.split("\n", 1)[1],
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n  \n", 9) + "\n\n",
    "separator rows": lambda text: text.replace("\n", "\n" + "," * text.split("\n")[0].count(",") + "\n", 50) + ",,\n",
    "title": lambda text: "Scores, March 2026\nExported by,me\n\n" + text,
    "padded title": lambda text: "Scores" + "," * text.split("\n")[0].count(",") + "\n" + text,
    "comment": lambda text: "# model 7\n" + text,
    "excel hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "trailing separator": each_line(lambda line: line + ","),
    "trailing on rows only": below_header(each_line(lambda line: line + ",")),
    "pandas index": lambda text: "".join(
        f"{at - 1 if at else ''},{line}\n" for at, line in enumerate(text.splitlines())
    ),
    "R row names": below_header(lambda text: "".join(f'"{at}",{line}\n' for at, line in enumerate(text.splitlines()))),
}


@pytest.mark.parametrize("frame", [classified, regressed])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_clean_result(conformal, small_chunks, frame, spelling):
    clean = frame(80).to_csv(index=False)
    if spelling == "R row names":
        clean = '"id"' + clean[2:]
    results = []
    for text in (clean, SPELLINGS[spelling](clean)):
        write("rows.csv", text)
        thresholds = conformal("calibrate rows.csv --by site").json["thresholds"]
        conformal("calibrate rows.csv --by site -o t.json")
        conformal("predict rows.csv -t t.json -o out.csv")
        report = conformal("report out.csv -t t.json --json").json["levels"]
        results.append(str((thresholds, report)).lower())
        small_chunks(size=700)
    assert results[0] == results[1]


@pytest.fixture
def threshold(conformal):
    conformal(f"calibrate {save(regressed(50), 'cal.csv')} -o t.json")


@pytest.mark.parametrize("output", ["csv", "jsonl"])
def test_values_pass_through_as_written(conformal, threshold, small_chunks, output):
    small_chunks()
    notes = [
        "007",
        "1234567890123456789012",
        "0x1F",
        "NA",
        "2026-01-01T10:00+03:00",
        "1e5",
        "true",
        " a ",
        "",
        '5" nail',
        "a\r\nb",
    ]
    rows = [["0", "1.50"]] * 100 + [[note, "0.5000"] for note in notes]
    with open("new.csv", "w", newline="") as file:
        csv.writer(file).writerows([["note", "pred"], *rows])
    conformal(f"predict new.csv -t t.json -o out.{output}")
    assert [row[:2] for row in read_rows(f"out.{output}")] == rows


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('pred,note\n1,"open\n2,b\n3,c\n', ["line 2", "never closed"]),
        ('note,pred\n"a,1\nb,2\n"c,3\nd,4\n', ["line 2", "middle of a field"]),
        ("id,pred,y\n1,2,3\n4,5\n6,7,8\n", ["line 3", "2 fields"]),
        ("id,pred\n1,2\n2,3\n4,5,6\n", ["line 4", "3 fields"]),
        ('note,pred\n"a\nb",1\n\nc,2\nd,oops\n', ["row 3 (line 6)", "'oops' is not a number"]),
        ("id;pred\n1;1,5\n2;2,25\n3;1.234,5\n", ["row 3", "thousands"]),
        ("id;pred\n1;1,234\n2;5,678\n", ["row 1", "--decimal ','"]),
        ('id,pred\n1,"1,234.5"\n2,2 345.5\n', ["row 1", "thousands"]),
        ("id,pred\n1,1e400\n", ["row 1", "'1e400'"]),
        ("id,pred\n1,1e200\n", ["too large"]),
        ("id,pred\n1,5\n2,6\nTotal,11\n", ["line 4", "totals"]),
        ("pred,pred\n1,2\n", ["more than one column is named 'pred'"]),
        ("id,guess\n1,2\n", ["--pred", "'guess'"]),
        ("", ["is empty"]),
        ("pred,note\n1,caf\xe9\n".encode("cp1252"), ["line 2", "--encoding"]),
        (b"pred,note\n" + b"1,a\n" * 30_000 + b"1,\xe9\n", ["line 30002", "--encoding"]),
        ("pred,note\n1,a\n".encode("utf-16"), ["--encoding"]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_faulty_file_names_the_cause(conformal, threshold, text, says):
    conformal(f"predict {write('new.csv', text)} -t t.json", 3, ["new.csv", *says])


@pytest.mark.parametrize("encoding", ["cp1254", "utf-16"])
def test_a_named_encoding_is_used(conformal, threshold, small_chunks, encoding):
    small_chunks(size=33)
    write("new.csv", ("şehir,pred\n" + "Muğla,1\n" * 50).encode(encoding))
    assert set(text_table(conformal(f"predict new.csv -t t.json --encoding {encoding}").out)["şehir"]) == {"Muğla"}
    conformal("predict new.csv -t t.json --encoding klingon", 2, "--encoding")


def test_flags_overrule_the_dialect(conformal, threshold):
    write("new.txt", "7:1,234\n8:5,678\n")
    out = conformal("predict new.txt -t t.json --delimiter : --decimal , --no-header --pred column_2").out
    assert re.fullmatch(r"7;1,234;-\d+,\d+;\d+,\d+", out.splitlines()[1])


def test_one_column_files(conformal):
    write("commas.csv", "score\n" + "".join(f"0,{digit}\n" for digit in range(1, 10)))
    assert conformal("calibrate commas.csv").json["thresholds"][0]["threshold"] == 0.9
    write("gaps.csv", "score\n" + ("0.5\n" * 9 + "\n") * 2)
    conformal("calibrate gaps.csv", says="1 blank line")


def test_a_record_past_the_limit_is_refused_and_one_below_it_is_read(conformal, threshold, monkeypatch):
    write("new.csv", "pred,note\n" + "1,a\n" * 50 + "1," + "x" * 3 * text_stream.BLOCK_BYTES + "\n1,b\n")
    conformal("predict new.csv -t t.json --keep pred")
    monkeypatch.setattr(limits, "RECORD_BYTES", 2**20)
    conformal("predict new.csv -t t.json", 3, ["line 52", "limit"])
