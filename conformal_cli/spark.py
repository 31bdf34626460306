"""`calibrate`, `predict` and `report` on Spark DataFrames: the same steps, with each chunk's work on an executor."""

import pickle
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import reduce
from itertools import chain
from typing import Any, TypeAlias

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructType

from conformal_cli.commands import calibrate as calibrate_command
from conformal_cli.commands import report as report_command
from conformal_cli.commands.keywords import PREDICT, PredictFiles
from conformal_cli.commands.predict import PredictRun
from conformal_cli.commands.session import Path, Session
from conformal_cli.errors import ConformalError
from conformal_cli.io.formats.pieces import SAMPLE_ROWS, Request
from conformal_cli.io.nested import Paths
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, MemorySource, RemoteSource, Selection
from conformal_cli.listener import Listener
from conformal_cli.options import (
    ReadOptions,
    require,
    take,
)
from conformal_cli.reporting.run import Report
from conformal_cli.threshold import Threshold
from conformal_cli.values.arrays import as_batch, conformed
from conformal_cli.values.stored_types import SPARK_SCHEMA_KEY

Batches: TypeAlias = Iterator[pa.RecordBatch]

_WHOLE_INPUT = {
    "fdr": "false discoveries are controlled over all rows at once",
    "hardest": "the hardest rows are chosen among all rows at once",
    "online": "each row's threshold depends on the rows before it",
}
_LOCAL_ONLY = {
    "truth": "Join the labels in Spark first",
    "missing_label": "Join the labels in Spark first",
    "rejects": "Filter out the bad rows in Spark first",
    "save": "Use conformal_cli.predict",
}


class _Partition(MemorySource):
    """One task's batches. Without an id, rows are numbered apart from those of every other partition."""

    def __init__(self, first: pa.RecordBatch, rest: Batches, selection: Selection | None) -> None:
        self.selection = selection
        context = TaskContext.get()
        self._number = context.partitionId() if context else 0
        self.name = f"partition {self._number}"
        super().__init__(first.schema, chain([first], rest))

    def complete(self, chunk: Chunk) -> None:
        chunk.start += self._number << 40


def _scanned(
    batches: Batches, request: Request, work: Callable[[Chunk], Any], run: Run, selection: Selection | None
) -> Iterator[Any]:
    first = next(batches, None)
    return iter(()) if first is None else scan(_Partition(first, batches, selection), request, work, run)


def _as_on_driver(batch: pa.RecordBatch, fields: list[pa.Field]) -> pa.RecordBatch:
    """With their own names, and times in UTC: in the session's zone, one moment would make another group or id."""
    columns = [
        column.cast(field.type) if pa.types.is_timestamp(field.type) else column
        for column, field in zip(batch.columns, fields, strict=True)
    ]
    return pa.RecordBatch.from_arrays(columns, names=[field.name for field in fields])


class _SparkSource(RemoteSource):
    name = "the Spark DataFrame"

    def __init__(self, frame: DataFrame) -> None:
        require(
            hasattr(frame, "mapInArrow"), "conformal_cli.spark takes a Spark DataFrame; for others use conformal_cli"
        )
        self._frame = frame
        require(len(set(frame.columns)) == len(frame.columns), "two columns have one name. Rename or drop one")
        # Spark's own conversion of a schema takes other arguments in each release.
        self._head = as_batch(frame.limit(SAMPLE_ROWS).toArrow())
        self.schema = self._head.schema.with_metadata({SPARK_SCHEMA_KEY: frame.schema.json()})
        self._paths = Paths({})

    def follow(self, paths: Paths) -> None:
        self._paths = paths
        self.schema = paths.widened(self.schema)

    def mapped(self, request: Request, work: Callable[[Batches], Batches], schema: StructType | str) -> DataFrame:
        # Under plain names, because Spark reads a dot in a name as a path into a struct.
        plain = [f"c{place}" for place in range(self._head.num_columns)]
        paths = self._paths
        names = request.among(self.schema)
        fields = [self.schema.field(name) for name in paths.stored(names)]
        chosen = self._frame.toDF(*plain).select(*(plain[self.schema.get_field_index(field.name)] for field in fields))

        def on_partition(batches: Batches) -> Batches:
            return work(paths.picked(_as_on_driver(batch, fields), names) for batch in batches)

        return chosen.mapInArrow(on_partition, schema)

    def first_rows(self, columns: Collection[str]) -> Chunk:
        return Chunk(self._paths.picked(self._head, Request(columns).among(self.schema)), self.name)

    def run(
        self, request: Request, work: Callable[[Chunk], Any], merge: Callable[[Any, Any], Any] | None
    ) -> tuple[list[Any], Counter[str]]:
        selection = self.selection

        def on_partition(batches: Batches) -> Batches:
            run = Run(Listener().warn, threads=1)
            outcome: object
            try:
                results = _scanned(batches, request, work, run, selection)
                if merge is None:
                    outcome = list(results), run.tally
                else:
                    outcome = [reduce(merge, results, first) for first in results], run.tally
            except ConformalError as error:
                # Sent back as a value, so that the caller gets this error rather than a Java stack.
                outcome = error
            yield pa.record_batch({"outcome": pa.array([pickle.dumps(outcome)], pa.binary())})

        results, tally = [], Counter[str]()
        for row in self.mapped(request, on_partition, "outcome binary").collect():
            outcome = pickle.loads(row.outcome)
            if isinstance(outcome, ConformalError):
                raise outcome
            results += outcome[0]
            tally += outcome[1]
        return results, tally


def _source(data: DataFrame, options: Mapping[str, Any]) -> _SparkSource:
    """Refuses the options that have no meaning for a distributed table."""
    for name, reason in _WHOLE_INPUT.items():
        require(not options.get(name), f"{name} cannot be split across partitions: {reason}. Use conformal_cli.predict")
    for name, remedy in _LOCAL_ONLY.items():
        require(options.get(name) is None, f"{name} is not for Spark DataFrames. {remedy}")
    require(take(ReadOptions, dict(options)) == ReadOptions(), "options for reading files are not for Spark DataFrames")
    return _SparkSource(data)


def calibrate(data: DataFrame, **options: Any) -> Threshold:
    """Rows are scored on the executors; the driver gets their scores and cells, and takes the exact rank."""
    return calibrate_command.calibrate(_source(data, options), **options)


def predict(data: DataFrame, threshold: Threshold | Path, **options: Any) -> DataFrame:
    """Lazy, like any transformation: a bad row fails the job that reads it, and warnings go to the executors' logs.

    Only where items are judged beside the others of their example is the input read at once, for each one's best.
    """
    require(options.get("output") is None, "output is not for Spark DataFrames. Write the result with Spark")
    source = _source(data, options)
    with Session(PREDICT, source, options) as session:
        prediction = PredictRun(session, threshold, session.take(PredictFiles)).prediction
    # Named here, so that the executors are sent nothing that holds the source.
    predictor, request, warn = prediction.predictor, prediction.request, session.run.warn
    selection = source.selection
    if selection is not None:
        request = selection.widened(request)
    # Spark matches output columns by position, so both schemas come from the one plan.
    added = pa.schema(list(prediction.schema)[len(prediction.passed) :])
    by_path = pa.schema([field for field in source.schema if field.name not in data.columns])
    passable = StructType(data.schema.fields + from_arrow_schema(by_path).fields)
    schema = StructType([passable[name] for name in prediction.passed] + from_arrow_schema(added).fields)

    def predicted(chunk: Chunk) -> pa.RecordBatch:
        batch = predictor(chunk)
        return conformed(batch, pa.schema([*list(batch.schema)[: len(predictor.passed)], *added]))

    def on_partition(batches: Batches) -> Batches:
        run = Run(warn, threads=1)
        yield from _scanned(batches, request, predicted, run, selection)
        predictor.warn(run.tally, run)

    return source.mapped(request, on_partition, schema)


def report(data: DataFrame, threshold: Threshold | Path | None = None, **options: Any) -> Report:
    """Each partition sends back only its sums."""
    return report_command.report(_source(data, options), threshold, **options)
