"""Late labels: a source with its label columns taken from another table."""

from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.trec import is_qrels, with_qrels_defaults
from conformal_cli.core import Array
from conformal_cli.errors import DataError, counted, listed, quoted
from conformal_cli.formats.pieces import Piece, Request
from conformal_cli.formats.sizes import SAMPLE_ROWS
from conformal_cli.joins.advice import without_input_flags
from conformal_cli.joins.by_key import UNMATCHED, repetitive_columns
from conformal_cli.joins.by_position import ByPosition
from conformal_cli.joins.plan import plan_join
from conformal_cli.joins.truth_labels import only_class
from conformal_cli.joins.truth_table import TruthTable
from conformal_cli.layout import Layout
from conformal_cli.options import ColumnOptions
from conformal_cli.sources.chunk import Chunk
from conformal_cli.sources.scan import Run
from conformal_cli.sources.source import Source
from conformal_cli.values.buffers import to_arrow
from conformal_cli.values.formatting import decoded
from conformal_cli.values.kinds import value_type
from conformal_cli.values.stored_types import SPARK_SCHEMA_KEY

# A truth file looks like a list of positives from this many labels of one class, and this share of unmatched rows.
_PLAINLY_ONE_CLASS = 10
_MANY_UNMATCHED = 0.1


class JoinedSource(Source):
    def __init__(self, inner: Source, truth: Source, flags: ColumnOptions, remembered: Layout | None, run: Run) -> None:
        if truth.name == Source.name:
            truth.name = "the --truth table"
        self._inner = inner
        self._truth = truth
        self._remembered = remembered
        self._run = run
        self._warnings: set[str] = set()
        self._plan = plan_join(inner, truth, with_qrels_defaults(inner, truth, flags), remembered, run)
        self._key = [name for name, _ in self._plan.key]
        self._table = TruthTable(inner, truth, self._plan, run)
        self._labels = self._table.labels
        # The truth file of a long table is meant to have the positives that the input lacks.
        self._lists_more_items = is_qrels(truth) or flags.example is not None

        self.label = self._plan.label_flag
        self.join = self._plan.layout
        self.schema = self._joined_schema()
        self.joined_columns = len(self.schema) - len(inner.schema)
        self.files = [*inner.files, *truth.files]
        self._describe_as(inner)

    def _joined_schema(self) -> pa.Schema:
        fields = [self._inner.schema.field(name) for name in self._plan.kept]
        fields += [pa.field(name, value_type(labels.type)) for name, labels in self._labels.items()]
        spark_schema = (self._inner.schema.metadata or {}).get(SPARK_SCHEMA_KEY)
        return pa.schema(fields, {SPARK_SCHEMA_KEY: spark_schema} if spark_schema else None)

    def _inner_columns(self, columns: Collection[str] | None) -> list[str]:
        """The input's columns among these (None for all), and those that the join itself needs."""
        if columns is None:
            return self._plan.kept
        wanted = {*columns, *self._key, *(name for name, _ in self._plan.shared)}
        return [name for name in self._plan.kept if name in wanted]

    def _inner_sample(self, columns: Collection[str] = ()) -> Chunk:
        return self._inner.sample(self._inner_columns(columns))

    def pieces(self, request: Request) -> Iterator[Piece | None]:
        # Parsed as a float, a long id would lose its last digits.
        numeric = [name for name in request.numeric if name not in self._key]
        repetitive = {*request.repetitive, *repetitive_columns(self._key)}
        return self._inner.pieces(Request(self._inner_columns(request.columns), numeric, repetitive))

    @property
    def rereadable(self) -> bool:
        return self._inner.rereadable

    def calibration(self, part: int) -> str | None:
        return self._inner.calibration(part)

    def first_rows(self, columns: Collection[str]) -> Chunk:
        """Each row has its own label, or none. `examples` shows labels even where these rows have none."""
        if self._labels.keys().isdisjoint(columns):
            return self._inner.sample(columns)
        chunk = self._inner_sample(columns)
        self._attach_labels(chunk, self._table.matcher.find(chunk))
        return chunk

    def examples(self, name: str) -> pa.Array | None:
        if name not in self._labels:
            return None
        sample = self.sample(self._key) if self._key else self._inner_sample()
        sample_rows = self._table.matcher.find(sample)
        if (sample_rows >= 0).all():
            return None
        labels = self._labels[name]
        # The last row is among them, since it may hold the --missing-label.
        rows = np.linspace(0, len(labels) - 1, min(len(labels), SAMPLE_ROWS)).astype(np.int64)
        return pc.take(labels, to_arrow(rows))

    def complete(self, chunk: Chunk) -> None:
        truth_rows = self._table.match(chunk)
        chunk.count_rows("unmatched", truth_rows < 0)
        self._attach_labels(chunk, truth_rows)

    def _attach_labels(self, chunk: Chunk, truth_rows: Array) -> None:
        if self.join.missing_label is not None:
            truth_rows = np.where(truth_rows == UNMATCHED, self._table.rows, truth_rows)
        places = to_arrow(truth_rows, truth_rows < 0)
        batch = chunk.batch.select([name for name in chunk.batch.schema.names if name not in self._labels])
        for name, labels in self._labels.items():
            batch = batch.append_column(name, pc.take(labels, places))
            chunk.rewording[name] = self._as_fault_of_truth
        chunk.batch = batch

    def _as_fault_of_truth(self, reason: str) -> str:
        return f"{without_input_flags(reason)}. This label comes from {self._truth.name}"

    def finish(self, tally: Counter[str]) -> None:
        rows = tally["rows"]
        unmatched = tally["unmatched"]
        matcher = self._table.matcher
        rows_read = rows + tally["skipped"]
        if self._run.labels_gated and not (rows_read and self._table.rows):
            tally["unused_labels"] = self._table.rows
            return
        if isinstance(matcher, ByPosition) and rows_read != self._table.rows:
            raise matcher.lengths_differ(rows_read, self._inner_sample())
        if unmatched:
            self._table.refuse_near_misses(self.name)
        # A match among the skipped rows also shows that the files belong together.
        if rows and not self._table.any_used() and not self._run.labels_gated:
            raise DataError(
                f"no {listed(self._key)} in {self.name} is also in {self._truth.name}. Check that they belong "
                "together and spell their ids alike"
            )
        if self.join.missing_label is None and _MANY_UNMATCHED * rows < unmatched < rows:
            self._refuse_positives_only(unmatched)
        unused = tally["unused_labels"] = int(np.count_nonzero(self._table.unused()))
        # Without --missing-label, a key that fails to match shows as a row with no label.
        if unused and self.join.missing_label is not None and self._remembered is None and not self._lists_more_items:
            self._warn_once(
                f"{counted(unused, 'key')} in {self._truth.name} matched no row of {self.name}. If those rows are "
                f"there under another spelling, they were wrongly given the label {quoted(self.join.missing_label)}"
            )

    def _warn_once(self, message: str) -> None:
        """A command may make several passes."""
        if message not in self._warnings:
            self._warnings.add(message)
            self._run.warn(message)

    def _refuse_positives_only(self, unmatched: int) -> None:
        if len(self._labels) > 1:
            return
        (labels,) = self._labels.values()
        label = only_class(labels)
        if label is None:
            return
        message = (
            f"every label in {self._truth.name} is {quoted(label)}, and it lacks {counted(unmatched, 'row')} of "
            f"{self.name}. If it lists only that class, give the label of the others with --missing-label VALUE; if "
            "they have no label yet, leave them out of the input"
        )
        # An outlier detector is calibrated on normal rows alone, and a night's labels may all be of the common class.
        if self._remembered is None:
            may_be_positive = label not in ("0", "false")
        else:
            may_be_positive = label in ("1", "true", self._remembered.positive)
        if may_be_positive and self._table.rows >= _PLAINLY_ONE_CLASS:
            raise DataError(message)
        if self._remembered is None:
            self._warn_once(message)

    def unmatched_truth(self, columns: Collection[str]) -> pa.RecordBatch:
        """After a whole pass, a row for each key that only the truth file has: its labels and those of `columns`.

        Key columns go by the input's names, and labels by their names in `schema`.
        """
        rows = np.flatnonzero(self._table.unused())
        truth_names = self._truth_names([name for name in columns if name not in self._labels])
        values = self._table.read_rows(list(truth_names.values()), rows) if truth_names else []
        labels = [decoded(pc.take(labels, to_arrow(rows))) for labels in self._labels.values()]
        return pa.RecordBatch.from_arrays([*values, *labels], names=[*truth_names, *self._labels])

    def _truth_names(self, columns: Collection[str]) -> dict[str, str]:
        """The truth file's name for each of the input's `columns` that it has."""
        truth = Finder(self._truth, ColumnOptions())
        key = dict(self._plan.key)
        used_by_join = {*key.values(), *self._plan.truth_labels}
        truth_names = {}
        for name in columns:
            if name in key:
                truth_names[name] = key[name]
            elif (namesake := truth.lookup(name)) is not None and namesake not in used_by_join:
                truth_names[name] = namesake
        return truth_names
