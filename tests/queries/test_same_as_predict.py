"""The query gives what `predict` gives, on the engines that need no server."""

import pytest
import sqlglot
from sql_cases import CASES, named
from warehouses import DuckDb, Sqlite, assert_same_as_predict

import conformal_cli


@pytest.mark.parametrize("engine", [DuckDb(), Sqlite()], ids=lambda engine: engine.dialect)
@pytest.mark.parametrize("name", CASES)
def test_results_equal_those_of_predict(name, engine):
    assert_same_as_predict(engine, **vars(named(name)))


@pytest.mark.parametrize(
    "name", ["awkward names", "logits", "outliers", "learned", "month ends", "no origin", "double keys"]
)
def test_snowflake_parses_as_one_select(name):
    case = named(name)
    query = conformal_cli.sql(case.threshold, table="a.b.c", dialect="snowflake", **case.options)
    (statement,) = sqlglot.parse(query, dialect="snowflake")
    assert statement.named_selects[-1].lower().startswith(("set_size", "outlier", "interval_rejected"))
