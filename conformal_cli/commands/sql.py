import textwrap
from collections.abc import Sequence
from typing import Any

from conformal_cli.columns.finder import split_list
from conformal_cli.commands.keywords import SQL, SqlOptions
from conformal_cli.commands.results import write_text
from conformal_cli.commands.session import Path, Session
from conformal_cli.errors import listed, require_extra
from conformal_cli.kinds.options import given_flags
from conformal_cli.kinds.table import fitted_from, require_taken
from conformal_cli.options import PredictOptions, require
from conformal_cli.render.view import printable
from conformal_cli.threshold import Threshold
from conformal_cli.threshold.guarantee import calibration_digest

_HEADING_WIDTH = 110


def sql(threshold: Threshold | Path, **options: Any) -> str:
    """One SELECT that adds the columns of `predict` to `table`, in the SQL of `dialect`.

    >>> import sqlite3, conformal_cli
    >>> threshold = conformal_cli.calibrate({"pred": [10.5, 20.5] * 10, "label": [12.5, 19.5] * 10})
    >>> database = sqlite3.connect(":memory:")
    >>> _ = database.execute("CREATE TABLE scores AS SELECT 30 AS pred")
    >>> query = sql(threshold, table="scores", dialect="sqlite")
    >>> [round(value, 9) for value in database.execute(query).fetchone()]
    [30, 28.0, 32.0, 0]
    >>> database.close()
    """
    require_extra("sql", "conformal sql")
    from conformal_cli.queries.engines import ENGINES, query_text, source_table
    from conformal_cli.queries.form import Translation
    from conformal_cli.queries.query import Query
    from conformal_cli.queries.support import form_for

    with Session(SQL, None, options) as session:
        chosen, predicting = session.take(SqlOptions), session.take(PredictOptions)
        require(chosen.table, "name the table of scores with --table NAME")
        require(chosen.dialect, f"name the engine with --dialect, one of {', '.join(ENGINES)}")
        assert chosen.table is not None and chosen.dialect is not None
        engine = ENGINES[chosen.dialect]
        source = source_table(chosen.table, engine, chosen.dbt)
        output = session.open(chosen.output)
        threshold = session.threshold(threshold)
        form = form_for(threshold)
        fitted = fitted_from(threshold)
        require_taken(threshold, *given_flags(predicting))

        query = Query(engine, _kept(predicting.keep))
        columns, dropped, rejected = form.added(Translation(query, fitted, session.columns, predicting.route))
        added = query.checked(columns, rejected)
        clashes = [name for name in query.kept or () if name.casefold() in map(str.casefold, added)]
        require(not clashes, f"--keep names {listed(clashes)}, which the query adds. Leave it out")
        select = query.select(source, added, () if predicting.keep else dropped)
        text = query_text(select, _heading(threshold), engine, chosen.table, chosen.dbt)
        if output is not None:
            write_text(output, text)
    return text


def _kept(choices: Sequence[str]) -> list[str] | None:
    """None for every column."""
    names = list(dict.fromkeys(name for choice in choices for name in split_list(choice) if name))
    if not choices or "*" in names:
        return None
    patterns = [name for name in names if "*" in name]
    require(not patterns, f"--keep {listed(patterns)} is a pattern, but sql cannot see the table. Name each column")
    return names


def _heading(threshold: Threshold) -> list[str]:
    return [
        *textwrap.wrap(printable(threshold.guarantee), _HEADING_WIDTH),
        f"Made by conformal sql from calibration {calibration_digest(threshold)}, method {threshold.method}.",
        "A row that predict would reject gets NULL in every predicted column.",
    ]
