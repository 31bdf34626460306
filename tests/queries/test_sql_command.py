"""`conformal sql`: what it refuses, and that users' text stays text."""

import re
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import get_args

import duckdb
import jinja2
import numpy as np
import pyarrow as pa
import pytest
from sql_cases import (
    CASES,
    arrow,
    forecasts,
    many_classes,
    many_features,
    many_outlier_scores,
    named,
    sets,
    values,
    with_times,
)
from support import calibrate, forecast_panel
from warehouses import DuckDb, Sqlite, assert_same_as_predict

import conformal_cli
from conformal_cli import DataError, UsageError
from conformal_cli.commands.keywords import Dialect
from conformal_cli.core.ties import lowest_passing
from conformal_cli.kinds.table import kind_named, offered_kinds
from conformal_cli.queries import query as queries
from conformal_cli.queries.engines import ENGINES
from conformal_cli.queries.support import sql_of
from conformal_cli.schema.calibration import Entry


def sql(threshold, **options):
    return conformal_cli.sql(threshold, **{"table": "scores", "dialect": "duckdb"} | options)


@pytest.mark.parametrize(
    ("task", "method"), [(kind.name, method) for kind in offered_kinds() for method in kind.methods]
)
def test_every_method_is_compared_with_predict_or_refused_by_name(task, method):
    form = sql_of(kind_named(task))
    if form is not None and method in form.methods:
        assert any((named(name).threshold.task, named(name).threshold.method) == (task, method) for name in CASES)
        return
    with pytest.raises(UsageError, match=f"the method {method.replace('+', '.')} has no SQL form"):
        sql(named("lac").threshold.changed(task=task, method=method))


def test_every_dialect_has_an_engine():
    assert get_args(Dialect) == tuple(ENGINES)


@pytest.mark.parametrize(
    ("rows", "options", "says"),
    [
        (values, {"param": "ties=random"}, "ties=random"),
        (values, {"weight": "sigma"}, "--weight"),
        (lambda: {"nonconformity": np.arange(50) / 50}, {}, "ready-made"),
        (lambda: {"probs": [[0.8, 0.2], [0.3, 0.7]] * 9, "label": [0, 1] * 9}, {}, "a column for each class"),
    ],
)
def test_what_sql_cannot_repeat_is_refused(rows, options, says):
    with pytest.raises(UsageError, match=says):
        sql(calibrate(rows(), **options))


def test_a_key_that_the_form_does_not_know_is_refused():
    threshold = named("absolute").threshold
    drawn = [Entry(alpha=0.1, n=9, rank=9, threshold=1.0, draw=0.5)]
    for key, changes in {
        "priors": {"priors": [1.0]},
        "whole": {"params": {"whole": True}},
        "draw": {"thresholds": drawn},
        "probs": {"columns": named("lac").threshold.columns},
    }.items():
        with pytest.raises(UsageError, match=f"'{key}'.* has no SQL form"):
            sql(threshold.changed(**changes))


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--table 'a; DROP TABLE b'", "is no table's name"),
        ("--table 'a b'", "is no table's name"),
        ("--table 'read_csv(1)'", "is no table's name"),
        ("--table \"{{ ref('a') }}\"", "Add --dbt"),
        ("--table \"{{ env_var('a') }}\" --dbt", "is no table's name"),
        ("--table a --keep 'p_*'", "Name each column"),
        ("--table a --keep Interval_Lower_90", "which the query adds"),
        ("--table a --route", "is for prediction sets"),
        ("--table a --step 1", "made with --series"),
        ("--table a --model m", "records no model"),
        ("--table a --threads 2", "--threads"),
    ],
)
def test_flags_that_cannot_apply_are_refused(conformal, flags, says):
    named("absolute").threshold.save("t.json")
    conformal(f"sql -t t.json --dialect duckdb {flags}", 2, says)


def test_the_command_prints_the_query_under_its_promise(conformal):
    threshold = named("absolute").threshold
    threshold.save("t.json")
    printed = conformal("sql -t t.json --table 'ml.\"my scores\"' --dialect postgres").out
    assert threshold.guarantee in " ".join(line[3:] for line in printed.splitlines() if line.startswith("-- "))
    assert 'FROM ml."my scores" AS scores' in printed
    conformal("sql -t t.json --table 'ml.\"my scores\"' --dialect postgres -o query.sql")
    assert Path("query.sql").read_text() == printed


def test_the_promise_cannot_leave_its_comment():
    case = named("absolute")
    threshold = case.threshold.changed(guarantee="a\nSELECT 1; */ \r b ${env:HOME} \\")
    assert_same_as_predict(DuckDb(), threshold, case.table, rejected=case.rejected)
    assert "${" not in sql(threshold, dialect="spark")


def test_dbt_fills_in_the_table_and_nothing_else():
    threshold = calibrate(values().assign(**{"{% x\r{#": "{{ 1 }}"}), by="{% x\r{#")
    model = sql(threshold, table="{{ ref('scores') }}", dbt=True)
    assert jinja2.Template(model).render(ref=lambda name: f"ml.{name}") == sql(threshold, table="ml.scores").rstrip()


def test_many_cells_are_a_join_and_a_few_are_not():
    assert "LEFT JOIN" in sql(named("awkward names").threshold)
    assert "LEFT JOIN" not in sql(named("signed").threshold)


def test_too_many_values_are_refused(monkeypatch):
    monkeypatch.setattr(queries, "MOST_VALUES", 100)
    with pytest.raises(DataError, match="past the limit of 100"):
        sql(named("outliers").threshold)


@pytest.mark.parametrize(
    ("dialect", "case", "says"),
    [
        ("trino", lambda: many_classes(151), "151 classes, past the limit of 150 for trino"),
        ("trino", lambda: many_outlier_scores(9000), "characters, past the limit of 1,000,000 for trino"),
        ("bigquery", lambda: many_outlier_scores(16_000), "characters, past the limit of 1,048,576 for bigquery"),
        ("duckdb", lambda: many_classes(1001), "1,001 classes, past the limit of 1,000"),
    ],
)
def test_a_query_past_the_engines_limit_is_refused(dialect, case, says):
    with pytest.raises(UsageError, match=says):
        sql(case().threshold, dialect=dialect)


@pytest.mark.parametrize(
    ("dialect", "limit", "name", "options", "says"),
    [
        ("snowflake", "most_listed_rows", "outliers", {}, "rows in one list"),
        ("trino", "most_features", "learned", {}, "2 features"),
        ("sqlite", "most_columns", "lac", {"keep": "id"}, "columns in one step"),
        ("postgres", "most_columns", "lac", {}, "columns in one step"),
    ],
)
def test_the_other_limits_are_held(monkeypatch, dialect, limit, name, options, says):
    monkeypatch.setitem(ENGINES, dialect, replace(ENGINES[dialect], **{limit: 1}))
    with pytest.raises(UsageError, match=f"{says}, past the limit of 1 for {dialect}"):
        sql(named(name).threshold, dialect=dialect, **options)


def test_sqlite_takes_more_features_than_it_can_join():
    assert_same_as_predict(Sqlite(), **vars(many_features(70, {"keep": "id"})))


def test_a_step_hands_on_only_the_columns_that_are_still_needed():
    """So a table may be as wide as SQLite allows."""
    case = named("lac")
    table = case.table[:20]
    padding = {f"x{place}": pa.nulls(len(table)) for place in range(2000 - table.num_columns)}
    wide = pa.table(dict(zip(table.column_names, table.columns, strict=True)) | padding)
    assert_same_as_predict(Sqlite(), case.threshold, wide, {"keep": "id"}, case.rejected)


def test_snowflake_gets_no_decimal_that_could_overflow_beside_another():
    query = sql(named("outliers").threshold, dialect="snowflake")
    assert "CAST('0." in query
    assert not re.search(r"[ (-]\d+\.\d", query[query.index("WITH") :].replace("'-", "'"))


def test_bigquery_gets_no_dot_in_a_name():
    assert "AS `interval_lower_97_5`" in sql(named("absolute").threshold, dialect="bigquery")


def test_sqlite_asks_for_keep_where_steps_cannot_be_written_out():
    rows = sets(classes=[f"c{place}" for place in range(25)], digits=6)
    threshold = calibrate(rows, param="temperature=2")
    with pytest.raises(UsageError, match="with --keep"):
        sql(threshold, dialect="sqlite")
    assert_same_as_predict(Sqlite(), threshold, arrow(rows), {"keep": "id"})


def test_sqlite_takes_neither_a_word_nor_a_missing_column_for_a_number():
    query = sql(named("absolute").threshold, dialect="sqlite")
    rows = Sqlite().run(query, pa.table({"pred": ["12.5", "abc", "", "12x"]}))
    assert [row["interval_upper_90"] is None for row in rows] == [False, True, True, True]
    with closing(sqlite3.connect(":memory:")) as database, pytest.raises(sqlite3.OperationalError, match="no such col"):
        database.executescript(f"CREATE TABLE scores (other); {query}")


def test_another_model_column_or_none():
    case = named("model")
    assert_same_as_predict(DuckDb(), case.threshold, case.table, {"model": "none"})
    renamed = case.table.rename_columns({"model_version": "made_by"})
    assert_same_as_predict(DuckDb(), case.threshold, renamed, {"model": "made_by"}, rejected=3)


def test_a_limit_of_minus_infinity_gives_an_empty_interval():
    case = named("cqr")
    threshold = case.threshold.changed(thresholds=[case.threshold.thresholds[0].changed(threshold=-np.inf)])
    assert_same_as_predict(DuckDb(), threshold, case.table)


def test_steps_that_sql_cannot_count_must_be_named():
    business = forecasts(forecast_panel(freq="BME"))
    spelt = forecasts(with_times(lambda times: times.dt.strftime("%d/%m/%Y")), time_format="%d/%m/%Y")
    for case in (business, spelt):
        with pytest.raises(UsageError, match="--step COL"):
            sql(case.threshold)
        table = case.table.append_column("h", pa.array(np.arange(len(case.table)) % 3 + 1))
        assert_same_as_predict(DuckDb(), case.threshold, table, {"step": "h"})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_lowest_passing_value_is_exact(dtype):
    cuts = np.array([-3.3, -1e-30, 1e-30, 0.1, 9.0, -20, 20], dtype)
    found = lowest_passing(lambda numbers: numbers >= cuts, np.full(7, -9, dtype), np.full(7, 9, dtype))
    assert found.tolist() == [*cuts[:5].tolist(), -np.inf, np.inf]


@pytest.mark.parametrize("dialect", ["duckdb", "sqlite"])
def test_old_results_in_the_table_stop_the_query_unless_left_out(dialect):
    threshold = calibrate({"pred": [10.5, 20.5] * 10, "label": [12.5, 19.5] * 10})
    with closing({"duckdb": duckdb, "sqlite": sqlite3}[dialect].connect(":memory:")) as database:
        database.execute("CREATE TABLE scores AS SELECT 30 AS pred, -1 AS interval_upper")
        with pytest.raises((duckdb.Error, sqlite3.Error), match=r"(?i)ambiguous.*interval_upper"):
            database.execute(sql(threshold, dialect=dialect))
        assert database.execute(sql(threshold, dialect=dialect, keep="pred")).fetchone() == pytest.approx(
            (30, 28, 32, 0)
        )


@pytest.mark.parametrize("dialect", ["duckdb", "sqlite"])
def test_true_and_false_are_known_as_the_engine_stores_them(dialect):
    rows = {"pred": [10.5, 20.5] * 10, "label": [12.5, 19.5] * 10, "is_new": [True, False] * 10}
    with closing({"duckdb": duckdb, "sqlite": sqlite3}[dialect].connect(":memory:")) as database:
        database.execute("CREATE TABLE scores AS SELECT 30 AS pred, TRUE AS is_new UNION ALL SELECT 30, FALSE")
        results = database.execute(sql(calibrate(rows, by="is_new"), dialect=dialect)).fetchall()
    assert [row[-2] for row in results] == pytest.approx([32, 31])
