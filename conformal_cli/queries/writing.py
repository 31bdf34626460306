"""A query as text, for an engine or for dbt."""

import re

from sqlglot import ErrorLevel, exp
from sqlglot.errors import SqlglotError

from conformal_cli.errors import UsageError, quoted
from conformal_cli.options import require
from conformal_cli.queries.engines import Engine

_ARGUMENT = r"""\s*(\w+\s*=\s*)?('[^'\\\n]*'|"[^"\\\n]*"|\d+)\s*"""
_DBT_RELATION = re.compile(rf"\{{\{{\s*(ref|source)\({_ARGUMENT}(,{_ARGUMENT})*\)\s*\}}\}}")
# No name or text of a query can hold this.
_RELATION_MARK = "\0"
# Jinja would act on a brace, and change a carriage return.
_JINJA_ESCAPES = str.maketrans({"{": "{{ '{' }}", "\r": "{{ '\\r' }}"})


def source_table(name: str, engine: Engine, dbt: bool) -> exp.Expr:
    if _DBT_RELATION.fullmatch(name):
        require(dbt, f"--table {quoted(name)} is for dbt to fill in. Add --dbt")
        return exp.Table(this=exp.Var(this=_RELATION_MARK))
    problem = UsageError(
        f"--table {quoted(name)} is no table's name. Write it as {engine.name} does, with quotes around any odd part"
        + (", or as {{ ref('NAME') }}" if dbt else "")
    )
    try:
        table = exp.maybe_parse(name, into=exp.Table, dialect=engine.name)
    except SqlglotError:
        raise problem from None
    nodes = list(table.walk())
    only_names = all(isinstance(node, exp.Table | exp.Dot | exp.Identifier) and not node.comments for node in nodes)
    if not only_names or not table.name or _RELATION_MARK in name:
        raise problem
    return table


def query_text(select: exp.Select, heading: list[str], engine: Engine, table: str, dbt: bool) -> str:
    """The lines of `heading` must be printable. There is no semicolon, so that the query can stand inside another."""
    # Spark fills in ${name} even in a comment, and lets a backslash carry one on to the next line.
    lines = [line.replace("${", "$ {").rstrip("\\") for line in heading]
    body = select.sql(engine.name, pretty=True, max_text_width=100, unsupported_level=ErrorLevel.RAISE)
    text = "".join(f"-- {line}\n" for line in lines) + body + "\n"
    engine.refuse_past(engine.most_characters, len(text), "characters")
    return text.translate(_JINJA_ESCAPES).replace(_RELATION_MARK, table) if dbt else text
