"""`report` on what an engine exports from the query's results."""

import pandas as pd
import pytest
from sql_cases import EXPORTED, named
from warehouses import DuckDb, assert_report_reads_export

import conformal_cli


def overall(path):
    return conformal_cli.report(path).to_dict()["levels"][0]["overall"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("name", EXPORTED)
def test_report_reads_the_export_of_duckdb(name, suffix):
    assert_report_reads_export(DuckDb(), name, f"export.{suffix}")


def test_the_case_of_empty_intervals_has_some_beside_its_rejected_rows():
    case = named("empty intervals")
    rows = DuckDb().run(conformal_cli.sql(case.threshold, table="scores", dialect="duckdb"), case.table)
    assert {row["interval_rejected"] for row in rows if row["interval_lower"] is None} == {True, False}


@pytest.mark.parametrize(
    "cells",
    [
        pytest.param(["[cat, 'a, b']", "[cat]", "[]"], id="duckdb"),
        pytest.param(['{cat,"a, b"}', "{cat}", "{}"], id="postgres"),
        pytest.param(["[cat, big dog]", "[cat]", "[]"], id="trino"),
        pytest.param(['[\n  "cat",\n  "a, b"\n]', '[\n  "cat"\n]', "[]"], id="snowflake"),
    ],
)
def test_arrays_are_read_with_no_threshold(cells):
    pd.DataFrame({"label": "cat", "prediction_set": cells, "set_size": [2, 1, 0]}).to_csv("rows.csv", index=False)
    assert overall("rows.csv")["coverage"] == pytest.approx(2 / 3)


def test_a_class_that_is_named_like_an_array_stays_a_class():
    rows = {"label": ["[a]", "[b]"], "prediction_set": ["[a]", "[a]|[b]"], "set_size": [1, 2]}
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    assert overall("rows.csv")["coverage"] == 1


def test_a_comma_in_an_array_with_no_quotes_stops_the_report():
    pd.DataFrame({"label": ["a, b"], "prediction_set": "[a, b]", "set_size": 1}).to_csv("rows.csv", index=False)
    with pytest.raises(conformal_cli.DataError, match="export the table as Parquet or JSON"):
        overall("rows.csv")


def test_the_names_and_the_null_arrays_of_bigquery():
    rows = {"label": "cat", "prediction_set_97_5": [["cat"], [], []], "set_size_97_5": [1, 0, None]}
    pd.DataFrame(rows).to_json("rows.jsonl", orient="records", lines=True)
    with pytest.raises(conformal_cli.DataError, match=r"row 3.*rejected this row"):
        overall("rows.jsonl")
    with pytest.warns(conformal_cli.ConformalWarning):
        (level,) = conformal_cli.report("rows.jsonl", rejects="rejects.csv").to_dict()["levels"]
    assert (level["alpha"], level["overall"]["coverage"]) == (0.025, 0.5)
