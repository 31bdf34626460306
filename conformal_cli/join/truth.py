"""Late labels: a source with its label columns taken from another table, which is held in memory."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli import checks
from conformal_cli.columns.finder import Finder, with_qrels_defaults
from conformal_cli.core import Array
from conformal_cli.errors import DataError, counted, listed, quoted
from conformal_cli.io.formats.pieces import SAMPLE_ROWS, Piece, Request
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.join.matching import (
    UNMATCHED,
    ByKey,
    ByPosition,
    KeyColumns,
    NearMatches,
    repetitive_columns,
    truth_key_in,
)
from conformal_cli.join.plan import MEND_THE_FILE, JoinPlan, plan_join
from conformal_cli.layout import Layout
from conformal_cli.options import ColumnOptions
from conformal_cli.values.arrays import (
    blank,
    coded,
    empty_batch,
    is_list,
    is_text,
    lists,
    nulls,
    texts,
    to_arrow,
    to_numpy,
    value_type,
)
from conformal_cli.values.keys import Categories, match_keys
from conformal_cli.values.stored_types import SPARK_SCHEMA_KEY
from conformal_cli.values.text import as_text, decoded

_MOST_CODES = 4096


@contextmanager
def reading_truth() -> Iterator[None]:
    """For code that opens or reads the truth file, and no other."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{str(error).removesuffix('.')}. {MEND_THE_FILE}") from None


class JoinedSource(Source):
    def __init__(
        self,
        inner: Source,
        truth: Source,
        flags: ColumnOptions,
        remembered: Layout | None,
        run: Run,
        classes: Sequence[str] = (),
        calibrating: bool = False,
    ) -> None:
        """`remembered` and `classes` are the threshold's. Only when `calibrating` can too few matches stop a run."""
        if truth.name == Source.name:
            truth.name = "the --truth table"
        self._inner = inner
        self._truth = truth
        self._allowed = run.allowed
        self._plan = plan_join(inner, truth, with_qrels_defaults(inner, truth, flags), remembered, classes)
        self._key = [name for name, _ in self._plan.key]
        self._table = _TruthTable(inner, truth, self._plan, run)
        self._matcher = self._table.matcher
        self._labels = self._table.labels
        self._used = np.zeros(self._table.rows, bool)
        if calibrating and not self._table.rows and self._plan.layout.missing_label is None:
            raise DataError(f"{truth.name} has no rows, so there are no labels to calibrate on. Wait for them")
        if calibrating and isinstance(self._matcher, ByKey):
            self._matcher.near_matches = NearMatches(self._matcher, self._table.rows, self._table.read_key)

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
        self._attach_labels(chunk, self._matcher.find(chunk))
        return chunk

    def examples(self, name: str) -> pa.Array | None:
        if name not in self._labels:
            return None
        sample = self.sample(self._key) if self._key else self._inner_sample()
        sample_rows = self._matcher.find(sample)
        if (sample_rows >= 0).all():
            return None
        labels = self._labels[name]
        # The last row is among them, since it may hold the --missing-label.
        rows = np.linspace(0, len(labels) - 1, min(len(labels), SAMPLE_ROWS)).astype(np.int64)
        return pc.take(labels, to_arrow(rows))

    def complete(self, chunk: Chunk) -> None:
        truth_rows = self._matcher.find(chunk)
        unmatched = truth_rows < 0
        self._used[truth_rows[~unmatched] if unmatched.any() else truth_rows] = True
        chunk.count_rows("unmatched", unmatched)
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
        return f"{reason}. This label comes from {self._truth.name}, which is read without flags such as --decimal"

    def finish(self, tally: Counter[str]) -> None:
        tally["unused_labels"] = int(np.count_nonzero(self._unused()))
        if isinstance(self._matcher, ByPosition):
            self._matcher.check_length(tally["rows"] + tally["skipped"])
        elif self._matcher.near_matches is not None and tally["unmatched"]:
            self._check_near_matches(self._matcher.near_matches.among(self._unused()), tally["unused_labels"])
            self._check_unmatched(tally["rows"], tally["unmatched"])

    def _unused(self) -> Array:
        """Where a truth row is the first with its key, and no input row has had that key."""
        if self._matcher.first_rows is None:
            return ~self._used
        return ~self._used & (self._matcher.first_rows == np.arange(self._table.rows))

    def _check_near_matches(self, near: Array, unused: int) -> None:
        if checks.NEAR_MATCH in self._allowed or not checks.keys_nearly_match(len(near), int(self._used.sum()), unused):
            return
        place, key = self._table.described(int(near[0]))
        problem = (
            f"{place}: {key} is in {self.name} only with other leading zeros or letter case "
            f"({counted(len(near), 'such key')}). Spell the ids alike in both, since 007 is not 7"
        )
        checks.refuse(checks.NEAR_MATCH, problem, self._allowed)

    def _check_unmatched(self, rows: int, unmatched: int) -> None:
        missing_label = self.join.missing_label
        if unmatched == rows:
            problem = f"no {listed(self._key)} in {self.name} is also in {self._truth.name}"
            remedy = "Check that they belong together and spell their ids alike"
            if missing_label is None:
                raise DataError(f"{problem}. {remedy}")
            problem += f", so every label is {quoted(missing_label)}. {remedy}"
            checks.refuse(checks.ONE_CLASS_TRUTH, problem, self._allowed)
        elif missing_label is None and len(self._labels) == 1:
            label = _only_class(*self._labels.values())
            if checks.lists_one_class(label, self._table.rows, unmatched / rows):
                problem = (
                    f"every label in {self._truth.name} is {quoted(label)}, and it lacks {counted(unmatched, 'row')} "
                    f"of {self.name}. If it lists only that class, give the label of the others with --missing-label "
                    "VALUE"
                )
                checks.refuse(checks.ONE_CLASS_TRUTH, problem, self._allowed)

    def unmatched_truth(self, columns: Collection[str]) -> pa.RecordBatch:
        """After a whole pass, a row for each key that only the truth file has: its labels and those of `columns`.

        Key columns go by the input's names, and labels by their names in `schema`.
        """
        rows = np.flatnonzero(self._unused())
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


class _TruthTable:
    """The labels, by their names in the joined table. The --missing-label stands in one more row, after the file's."""

    def __init__(self, source: Source, truth: Source, plan: JoinPlan, run: Run) -> None:
        self._truth = truth
        self._threads = run.threads
        self._key = [name for _, name in plan.key]
        shared_names = list(dict.fromkeys(name for _, name in plan.shared if name in truth.schema.names))

        # A bad row of the truth file is never set aside, since its input row would then get the --missing-label.
        strict_run = replace(run, reject=None)
        with reading_truth():
            columns = self._read(plan.truth_labels, shared_names, source.decimal, strict_run)
        self.rows = strict_run.tally["rows"]
        # Popping frees each label's chunks before the index is built.
        labels = [_gathered(columns.pop(0)) for _ in plan.truth_labels]
        shared = {name: columns.pop(0) for name in shared_names}
        self.matcher = (
            ByKey(plan, columns, shared, truth) if plan.key else ByPosition(plan, shared, source, truth, self.rows)
        )

        if self.matcher.first_rows is not None:
            labels = [self._one_for_each_key(column, self.matcher.first_rows) for column in labels]
        if plan.listed_label is not None:
            labels = [coded(np.zeros(self.rows, np.int32), texts([plan.listed_label]))]
        if (missing_label := plan.layout.missing_label) is not None:
            labels = [_followed_by(column, missing_label, source.decimal) for column in labels]
        self.labels = dict(zip(plan.labels, labels, strict=True))

    def _read(self, labels: Sequence[str], shared: Sequence[str], decimal: str, run: Run) -> list[list[Any]]:
        """The chunks of each column: the labels, then the shared columns, then the key."""
        sample = self._truth.sample(labels).batch
        repetitive = {name for name in labels if _is_repetitive(sample.column(name))}

        def labels_in(chunk: Chunk, name: str) -> pa.Array:
            # The joined column is parsed with the input's decimal mark.
            column = with_decimal(decoded(chunk.batch.column(name)), self._truth.decimal, decimal)
            return pc.dictionary_encode(column) if name in repetitive else column

        def columns_in(chunk: Chunk) -> list[Any]:
            return [
                *(labels_in(chunk, name) for name in labels),
                *(decoded(chunk.batch.column(name)) for name in shared),
                *truth_key_in(chunk, self._key),
            ]

        request = Request([*labels, *shared, *self._key], repetitive=repetitive_columns(self._key))
        return self._by_column(request, columns_in, run)

    def _by_column(
        self, request: Request, columns_in: Callable[[Chunk], list[Any]], run: Run | None = None
    ) -> list[list[Any]]:
        """Each column has a chunk, even in a file of no rows. With no `run`, the file has had its warnings."""
        chunks = list(scan(self._truth, request, columns_in, run or Run(lambda message: None, threads=self._threads)))
        chunks = chunks or [columns_in(Chunk(empty_batch(self._truth.schema)))]
        return [list(parts) for parts in zip(*chunks, strict=True)]

    def read_key(self) -> KeyColumns:
        request = Request(self._key, repetitive=repetitive_columns(self._key))
        return self._by_column(request, lambda chunk: truth_key_in(chunk, self._key))

    def read_rows(self, names: Sequence[str], rows: Array) -> list[pa.Array]:
        """Columns of the truth file as it has them, at these rising rows."""

        def pick(chunk: Chunk) -> list[pa.Array]:
            begin, end = np.searchsorted(rows, [chunk.start, chunk.start + len(chunk)])
            places = to_arrow(rows[begin:end] - chunk.start)
            return [decoded(pc.take(chunk.batch.column(name), places)) for name in names]

        return [pa.concat_arrays(parts) for parts in self._by_column(Request(names), pick)]

    def described(self, row: int) -> tuple[str, str]:
        """For a message: the row's file and place in it, and its key."""

        def describe(chunk: Chunk) -> list[tuple[str, str] | None]:
            own = row - chunk.start
            if not 0 <= own < len(chunk):
                return [None]
            values = listed(chunk.batch.column(name)[own] for name in self._key)
            return [(chunk.place(own), f"the {listed(self._key)} {values}")]

        return next(filter(None, self._by_column(Request(self._key), describe)[0]))

    def _one_for_each_key(self, labels: pa.Array, first_rows: Array) -> pa.Array:
        """Each key's first row gets the label that any of its rows has. A row listed before its label came has none."""
        repeats = np.flatnonzero(first_rows != np.arange(self.rows))
        rows = np.union1d(repeats, first_rows[repeats])
        values = pc.take(labels, to_arrow(rows))
        keys = match_keys(values)
        labelled = np.flatnonzero(~nulls(values) if is_list(values.type) else ~blank(keys))
        rows, keys = rows[labelled], pc.take(keys, to_arrow(labelled))
        firsts, earliest, codes = np.unique(first_rows[rows], return_index=True, return_inverse=True)
        conflicts = np.flatnonzero(to_numpy(pc.not_equal(pc.take(keys, to_arrow(earliest[codes])), keys)))
        if len(conflicts):
            later = int(conflicts[0])
            earlier = int(earliest[codes[later]])
            (place, key), (earlier_place, _) = (self.described(int(rows[own])) for own in (later, earlier))
            raise DataError(
                f"{place}: {key} has conflicting labels, {quoted(keys[later])} here and {quoted(keys[earlier])} in "
                f"{earlier_place}. Remove the wrong one, or name all of the key with --id A,B"
            )
        if np.array_equal(firsts, rows[earliest]):
            return labels
        sources = np.arange(self.rows)
        sources[firsts] = rows[earliest]
        return pc.take(labels, to_arrow(sources))


def _is_repetitive(sample: pa.Array) -> bool:
    """Whether this is text with each value four times or more, on average. Codes are then far faster to pick out."""
    return is_text(sample.type) and 0 < 4 * len(pc.unique(decoded(sample))) <= len(sample)


def with_decimal(labels: pa.Array, written: str, wanted: str) -> pa.Array:
    """With the `wanted` decimal mark in every label that is a number."""
    if not is_text(labels.type) or written == wanted:
        return labels
    number = rf"^(\s*[+-]?[0-9]*)[{written}]([0-9]+(?:[eE][+-]?[0-9]+)?\s*)$"
    return pc.replace_substring_regex(labels, number, rf"\1{wanted}\2")


def _gathered(parts: Sequence[pa.Array]) -> pa.Array:
    labels = pa.concat_arrays(parts)
    if pa.types.is_null(labels.type):
        return labels.cast(pa.string())
    # Each chunk of the input works through the whole dictionary, so a long one costs more than it saves.
    if pa.types.is_dictionary(labels.type) and len(labels.dictionary) > _MOST_CODES:
        return decoded(labels)
    return labels


def _followed_by(labels: pa.Array, label: str, decimal: str) -> pa.Array:
    """The labels and one more: in their type if it fits, and otherwise all as text."""
    as_written = with_decimal(texts([label]), ".", decimal)
    if pa.types.is_dictionary(labels.type):
        return pa.concat_arrays([labels, pc.dictionary_encode(as_written)])
    if is_list(labels.type):
        members = texts([member for member in label.split("|") if member])
        try:
            return pa.concat_arrays([labels, pc.cast(lists(np.array([len(members)]), members), labels.type)])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise DataError(f"--missing-label {quoted(label)} is no {labels.type}, as the labels are") from None
    if not is_text(labels.type):
        try:
            return pa.concat_arrays([labels, pc.cast(match_keys(texts([label])), labels.type)])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            labels = with_decimal(as_text(labels), ".", decimal)
    return pa.concat_arrays([labels, as_written])


def _only_class(labels: pa.Array) -> str | None:
    """The one label that every labelled row has, if there is just one."""
    # The first rows usually show two classes, which spares counting them all.
    for rows in (labels.slice(0, SAMPLE_ROWS), labels):
        classes = [key for key in Categories.of(rows).counts() if key]
        if len(classes) > 1:
            return None
    return classes[0] if classes else None
