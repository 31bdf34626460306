"""Which options each command takes: as keywords in Python, and as flags on the command line."""

from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, fields
from typing import Any, Literal

from conformal_cli.errors import UsageError, listed
from conformal_cli.layout import REGRESSION_ROLES, SCORE
from conformal_cli.options import (
    ACTING,
    ONLINE,
    PROBABILITY_FLAGS,
    AdaptOptions,
    CalibrateOptions,
    ColumnOptions,
    CompareOptions,
    DriftOptions,
    PredictOptions,
    ReadOptions,
    ReportOptions,
    RunOptions,
    SplitOptions,
    flag,
)

RowFormat = Literal["csv", "tsv", "parquet", "jsonl", "arrow"]
ReportFormat = Literal["table", "json", "csv", "markdown", "html", "prometheus"]
CompareFormat = Literal["table", "json", "html"]
Dialect = Literal["duckdb", "postgres", "sqlite", "spark", "bigquery", "snowflake", "trino"]
DriftFormat = Literal["table", "json", "html", "prometheus"]

_MODEL_OUTPUT = (*PROBABILITY_FLAGS, "positive", *(role.name for role in REGRESSION_ROLES))
_ANY_SCORES = (*_MODEL_OUTPUT, SCORE.name, "quantile_columns")
_LABELS = ("label", "id", "truth", "missing_label")
# Which rows of the input count.
_SELECTION = ("time", "time_format", "since", "until", "model")
_FORECASTS = ("series", "origin", "step", "origin_at")


class Keywords:
    def __init__(self, *parts: type | tuple[type, Collection[str]], reads_rows: bool = True) -> None:
        """Each part is a class of options, or one with the names of those to offer."""
        self.fields: list[Field[Any]] = []
        for part in (*parts, ReadOptions, RunOptions) if reads_rows else parts:
            options, offered = part if isinstance(part, tuple) else (part, None)
            self.fields += [spec for spec in fields(options) if offered is None or spec.name in offered]
        self.names = {spec.name for spec in self.fields}

    def checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := [name for name in given if name not in self.names]:
            raise UsageError(f"{listed(unknown)} is not an option here. They are {', '.join(sorted(self.names))}")
        return dict(given)


def _threshold_flag(help: str = "The file that calibrate wrote.", required: bool = True) -> Any:
    return flag(None, help, "FILE", required=required)


def _output_flag(what: str) -> Any:
    return flag(None, f"Where to write {what}. Default: standard output.", "FILE")


# These are never compared or shown, and each method that a dataclass makes adds to every start-up.


@dataclass(eq=False, repr=False)
class CalibrateFiles:
    output: str | None = _output_flag("the threshold JSON")


@dataclass(eq=False, repr=False)
class PredictFiles:
    threshold: str | None = _threshold_flag()
    output: str | None = _output_flag("the rows; FOLDER/ gets a part for each input part")
    to: RowFormat | None = flag(None, "Output format. Default: by extension, else csv.")
    review: str | None = flag(None, "Write the rows for review here instead; implies --route.", "FILE", ACTING)
    save: str | None = flag(None, "Write the threshold as it stands at the end.", "FILE", ONLINE)


@dataclass(eq=False, repr=False)
class ReportFiles:
    threshold: str | None = _threshold_flag("Adds the target, and lets the input be raw scores.", required=False)
    output: str | None = _output_flag("the report")
    to: ReportFormat | None = flag(None, "Output format. Default: by extension, else table.")
    json: bool = flag(False, "Short for --to json.")


@dataclass(eq=False, repr=False)
class InspectFiles:
    threshold: str | None = _threshold_flag(
        "Show how predict would read the scores with this threshold.", required=False
    )
    output: str | None = _output_flag("the result")
    json: bool = flag(False, "Write JSON instead of a table.")


@dataclass(eq=False, repr=False)
class SplitFiles:
    calibration: str | None = flag(None, "Where to write the calibration rows.", "FILE", required=True)
    test: str | None = flag(None, "Where to write the test rows.", "FILE", required=True)
    to: RowFormat | None = flag(None, "Output format. Default: by extension, else csv.")


@dataclass(eq=False, repr=False)
class CompareFiles:
    against: str | None = flag(None, "Another model's scores for the same rows, paired by id.", "FILE")
    output: str | None = _output_flag("the comparison")
    to: CompareFormat | None = flag(None, "Output format. Default: by extension, else table.")
    json: bool = flag(False, "Short for --to json.")


@dataclass(eq=False, repr=False)
class DriftFiles:
    threshold: str | None = _threshold_flag()
    state: str | None = flag(None, "Carry the evidence from run to run in this file.", "FILE")
    output: str | None = _output_flag("the result")
    to: DriftFormat | None = flag(None, "Output format. Default: by extension, else table.")
    json: bool = flag(False, "Short for --to json.")


@dataclass(eq=False, repr=False)
class AdaptFiles:
    threshold: str | None = _threshold_flag("The threshold to move on from.")
    output: str | None = flag(None, "Where to write the next one; it may be the same file.", "FILE")


@dataclass(eq=False, repr=False)
class SqlOptions:
    threshold: str | None = _threshold_flag()
    table: str | None = flag(None, "The table or view of scores; may be dotted.", "NAME", required=True)
    dialect: Dialect | None = flag(None, "The engine that will run the query.", required=True)
    dbt: bool = flag(False, "Write a dbt model; --table may then be {{ ref('NAME') }}.")
    output: str | None = _output_flag("the query")


@dataclass(frozen=True, eq=False, repr=False)
class JobOptions:
    now: str | None = flag(None, "Stands in for the clock, as in a test.", "WHEN")


CALIBRATE = Keywords(
    CalibrateFiles,
    CalibrateOptions,
    (ColumnOptions, (*_ANY_SCORES, *_LABELS, *_SELECTION, *_FORECASTS, "weight", "example", "features", "fold")),
)
PREDICT = Keywords(
    (PredictFiles, ("threshold", "output", "to")),
    PredictOptions,
    (PredictFiles, ("review", "save")),
    (ColumnOptions, (*_ANY_SCORES, *_LABELS, *_SELECTION, *_FORECASTS, "weight")),
)
REPORT = Keywords(
    ReportFiles,
    ReportOptions,
    (ColumnOptions, (*_ANY_SCORES, *_LABELS, *_SELECTION, *_FORECASTS, "weight", "example")),
)
INSPECT = Keywords(
    InspectFiles,
    (CalibrateOptions, ("method", "param", "per_class", "by")),
    (ColumnOptions, (*_ANY_SCORES, *_LABELS, *_SELECTION, *_FORECASTS, "weight", "example", "features", "fold")),
)
SPLIT = Keywords(
    SplitFiles, SplitOptions, (ColumnOptions, ("label", "id", "example", "time", "time_format", "since", "until"))
)
COMPARE = Keywords(
    CompareFiles,
    (
        CalibrateOptions,
        (
            "alpha",
            "per_class",
            "by",
            "clustered",
            "pool_rare",
            "delta",
            "seed",
            "side",
            "min",
            "max",
            "whole",
            "cumulative",
        ),
    ),
    CompareOptions,
    (ColumnOptions, (*_MODEL_OUTPUT, *_LABELS, *_SELECTION, "series", "origin", "step", "features")),
)
DRIFT = Keywords(DriftFiles, DriftOptions, (ColumnOptions, (*_ANY_SCORES, *_LABELS, *_SELECTION)))
ADAPT = Keywords(AdaptFiles, AdaptOptions, (ColumnOptions, (*_LABELS, *_SELECTION)))
RUN = Keywords(JobOptions, reads_rows=False)
SQL = Keywords(
    SqlOptions,
    (PredictOptions, ("keep", "route")),
    (ColumnOptions, ("model", "origin", "step", "origin_at")),
    reads_rows=False,
)
