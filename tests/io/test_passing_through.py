"""Values that predict only carries come out as they went in, or are refused by name."""

import json
import subprocess
import sys

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import read_json, regressed, save, shell, text_table


@pytest.fixture(autouse=True)
def threshold(conformal):
    conformal(f"calibrate {save(regressed(50), 'cal.csv')} -o t.json")


def from_duckdb(value):
    duckdb.sql(f"copy (select 1.5 pred, {value} as x union all select 2.5, null) to 'a.parquet'")


def as_texts(conformal):
    cells = text_table(conformal("predict a.parquet -t t.json").out).x.tolist()
    lines = conformal("predict a.parquet -t t.json --to jsonl").out.splitlines()
    assert [json.loads(line)["x"] or "" for line in lines] == cells
    return cells


@pytest.mark.parametrize(
    ("value", "text", "kept"),
    [
        ("'infinity'::timestamp", "infinity", True),
        ("'-infinity'::timestamptz", "-infinity", True),
        ("'infinity'::date", "infinity", True),
        ("'9999-12-31'::date", "9999-12-31", True),
        ("'12:00:01'::time", "12:00:01.000000", True),
        ("'12:00:01+02'::timetz", "10:00:01.000000Z", False),
        ("interval 3 day", "P3D", False),
        ("interval 0 day", "P0D", False),
        ("interval '14 months 2 days 90 minutes 50 milliseconds'", "P14M2DT1H30M0.05S", False),
    ],
)
def test_duckdbs_times(conformal, value, text, kept):
    from_duckdb(value)
    assert as_texts(conformal) == [text, ""]
    conformal("predict a.parquet -t t.json -o b.parquet", 0 if kept else 3, () if kept else ["'x'", "--keep"])
    if kept:
        before, after = (duckdb.sql(f"select typeof(x), x::text from '{name}.parquet'").fetchall() for name in "ab")
        assert before == after


@pytest.mark.parametrize(
    ("value", "outputs"),
    [
        ("'\\xff'::blob", ["b.csv", "b.jsonl"]),
        ("{'at': ['200000-01-01'::timestamp]}", ["b.csv", "b.jsonl"]),
        ("[interval 1 day]", ["b.csv", "b.jsonl", "b.parquet"]),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(conformal, value, outputs):
    from_duckdb(value)
    for output in outputs:
        conformal(f"predict a.parquet -t t.json -o {output}", 3, ["column 'x'", "--keep"])
        conformal(f"predict a.parquet -t t.json -o {output} --keep pred")
    conformal("predict a.parquet -t t.json -o b.arrow")


def test_a_variant_is_not_passed_off_as_a_struct(conformal):
    pq.write_table(pa.table({"pred": [1.5], "x": [{"metadata": b"\1\0\0", "value": b"\x0c\1"}]}), "a.parquet")
    for output in ("b.csv", "b.parquet"):
        conformal(f"predict a.parquet -t t.json -o {output}", 3, ["column 'x'", "VARIANT"])


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_durations_are_spelt_alike_in_any_unit(conformal, unit):
    waits = pd.to_timedelta(["1h", "0s", "-90s", "2 days 10.001s", None]).as_unit(unit)
    save(pd.DataFrame({"pred": 1.5, "x": waits}), "a.parquet")
    assert as_texts(conformal) == ["PT1H", "PT0S", "-PT1M30S", "PT48H10.001S", ""]


@pytest.mark.parametrize(
    ("frequency", "text"), [("M", "2026-01"), ("D", "2026-01-05"), ("Y", "2026"), ("Q", "2026-01-01/2026-03-31")]
)
def test_periods_are_dates(conformal, frequency, text):
    save(pd.DataFrame({"pred": 1.5, "x": pd.PeriodIndex(["2026-01-05", None], freq=frequency)}), "a.parquet")
    assert as_texts(conformal) == [text, ""]


def test_pandas_types_survive_a_process_that_never_loads_pandas():
    months = pd.period_range("2026-01", periods=2, freq="M").repeat(20)
    frame = regressed(40).assign(month=months, band=pd.interval_range(0, 40), wait=pd.Timedelta("1h"))
    table = pa.Table.from_pandas(frame)
    pq.write_table(
        table.append_column("all", pa.ListArray.from_arrays(range(41), table["month"].chunk(0))), "a.parquet"
    )
    result = shell(
        "conformal calibrate a.parquet --by month -o t.json && conformal predict a.parquet -t t.json -o b.parquet"
        " && conformal predict b.parquet -t t.json --keep y,pred,month,all -o b.feather"
        " && conformal predict b.feather -t t.json --keep month,all"
    )
    assert result.stderr == ""
    code = "import conformal_cli as c; print(c.predict('a.parquet', 't.json', keep='month').to_pandas().month[0])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2026-01\n"
    assert text_table(result.stdout).loc[0, ["month", "all"]].tolist() == ["2026-01", '["2026-01"]']
    assert [cell["group"]["month"] for cell in read_json("t.json")["thresholds"]] == ["2026-01", "2026-02"]
    pd.testing.assert_frame_equal(pd.read_parquet("b.parquet")[frame.columns], frame)


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_whole_floats_stay_floats_for_a_reader_that_goes_by_the_first_rows(conformal, name):
    conformal(f"calibrate {save(regressed(50), 'cal.csv')} --min 0 -o t.json")
    save(pd.DataFrame({"pred": [0.0] * 30_000 + [100.4]}), "new.parquet")
    conformal(f"predict new.parquet -t t.json -o {name}")
    conformal("predict new.parquet -t t.json -o out.parquet")
    assert duckdb.sql(f"from '{name}'").fetchall()[-1] == duckdb.sql("from 'out.parquet'").fetchall()[-1]


@pytest.mark.parametrize("kind", [pa.float32(), pa.float64()])
def test_only_plain_whole_floats_gain_a_point(conformal, kind):
    values = pa.array([3.0, -0.0, 0.5, 1e20, float("inf"), float("nan"), None], kind)
    pq.write_table(pa.table({"x": values, "pred": [1.5] * 7}), "new.parquet")
    lines = conformal("predict new.parquet -t t.json --keep x").out.splitlines()[1:]
    assert [line.split(",")[0] for line in lines] == ["3.0", "-0.0", "0.5", "1e+20", "inf", "nan", ""]


@pytest.mark.parametrize("values", [["a", None, "b", "a"], [None, None], [None, 7, 8]])
def test_a_null_among_a_dictionarys_values_reaches_parquet(conformal, values):
    plain = pa.array(values, pa.int64() if 7 in values else pa.string())
    table = pa.table({"note": plain.dictionary_encode(null_encoding="encode"), "pred": [1.5] * len(values)})
    with pa.ipc.new_file("new.arrow", table.schema) as file:
        file.write(table)
    conformal("predict new.arrow -t t.json -o out.parquet")
    assert pq.read_table("out.parquet")["note"].to_pylist() == values


@pytest.mark.parametrize(("to", "ends"), [("csv", "2.0,-inf,3\n"), ("jsonl", '"-inf","interval_upper":3}\n')])
def test_whole_ends_are_written_as_integers(conformal, to, ends):
    save(pd.DataFrame({"y": [3] * 20, "pred": 2.0}), "cal.csv")
    conformal("calibrate cal.csv --pred pred --whole --side upper -o t.json")
    assert conformal(f"predict {save(pd.DataFrame({'pred': [2.0]}), 'new.parquet')} -t t.json --to {to}").out.endswith(
        ends
    )
