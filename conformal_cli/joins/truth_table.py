"""The truth file in memory: its labels, and the way from an input row to its row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.errors import DataError, counted, listed, quoted
from conformal_cli.formats.pieces import Request
from conformal_cli.joins import truth_labels
from conformal_cli.joins.advice import truth_file_advice
from conformal_cli.joins.agreement import disagreements
from conformal_cli.joins.by_key import UNMATCHED, ByKey, repetitive_columns, truth_key_in
from conformal_cli.joins.by_position import ByPosition
from conformal_cli.joins.key_columns import Pair, id_flag
from conformal_cli.joins.near_misses import NearMisses
from conformal_cli.joins.plan import JoinPlan
from conformal_cli.sources.chunk import Chunk
from conformal_cli.sources.scan import Run, scan
from conformal_cli.sources.source import Source
from conformal_cli.values.buffers import to_arrow, to_numpy
from conformal_cli.values.formatting import decoded
from conformal_cli.values.key_values import KeyValues
from conformal_cli.values.keys import match_keys


class TruthTable:
    def __init__(self, source: Source, truth: Source, plan: JoinPlan, run: Run) -> None:
        """`source` is the input that the labels are for."""
        self._truth = truth
        self._threads = run.threads
        self._key = [name for _, name in plan.key]
        shared = list(dict.fromkeys(name for _, name in plan.shared if name in truth.schema.names))

        # A bad row of the truth file is never set aside, since its input row would then get the --missing-label.
        strict_run = replace(run, reject=None)
        with truth_file_advice():
            columns = self._read(plan.truth_labels, shared, source.decimal, strict_run)
        self.rows = strict_run.tally["rows"]
        if not self.rows and not run.labels_gated:
            raise DataError(f"{truth.name} has no rows, so there are no labels to join. Wait for them")

        self._used = np.zeros(self.rows, bool)
        self.matcher: ByKey | ByPosition
        if not self.rows:
            self.labels = {name: pa.nulls(1, pa.string()) for name in plan.labels}
            # With no positions, it matches no row.
            self.matcher = ByPosition((), {}, source, truth, self.rows)
            return

        # Popping frees each label's chunks before the index is built.
        labels = [truth_labels.gathered(columns.pop(0)) for _ in plan.truth_labels]
        if plan.listed_label is not None:
            labels = [truth_labels.constant(plan.listed_label, self.rows)]
        if (missing_label := plan.layout.missing_label) is not None:
            labels = [truth_labels.followed_by(column, missing_label, source.decimal) for column in labels]
        # Each column by its name in the joined table. The --missing-label stands in one more row, after the file's.
        self.labels = dict(zip(plan.labels, labels, strict=True))

        self._pairs = plan.key
        self._shared: dict[Pair, pa.Array] = {}
        if plan.key:
            self._shared = {pair: pa.concat_arrays(columns.pop()) for pair in reversed(plan.shared)}
            self.matcher = ByKey(plan.key, columns, truth.name)
            self._near_misses = NearMisses(self.matcher, self.rows, self._read_key_again)
        else:
            self.matcher = ByPosition(plan.shared, dict(zip(shared, columns, strict=True)), source, truth, self.rows)
        if self.matcher.first_rows is not None:
            self._refuse_conflicts(self.matcher.first_rows)

    def _read(self, labels: Sequence[str], shared: Sequence[str], decimal: str, run: Run) -> list[list[Any]]:
        """The chunks of each column: the labels, then the key, then the shared columns."""
        sample = self._truth.sample(labels).batch
        repetitive = {name for name in labels if truth_labels.repeats(sample.column(name))}

        def labels_in(chunk: Chunk, name: str) -> pa.Array:
            # The joined column is parsed with the input's decimal mark.
            column = truth_labels.with_decimal(decoded(chunk.batch.column(name)), self._truth.decimal, decimal)
            return pc.dictionary_encode(column) if name in repetitive else column

        def columns_in(chunk: Chunk) -> list[Any]:
            return [
                *(labels_in(chunk, name) for name in labels),
                *truth_key_in(chunk, self._key),
                *(decoded(chunk.batch.column(name)) for name in shared),
            ]

        request = Request([*labels, *self._key, *shared], repetitive=repetitive_columns(self._key))
        return self._by_column(request, columns_in, run)

    def _by_column(self, request: Request, columns_in: Callable[[Chunk], list[Any]], run: Run) -> list[list[Any]]:
        chunks = scan(self._truth, request, columns_in, run)
        return [list(parts) for parts in zip(*chunks, strict=True)]

    def _quiet_run(self) -> Run:
        """For reading again what has had its warnings."""
        return Run(lambda message: None, threads=self._threads)

    def _read_key_again(self) -> list[list[KeyValues]]:
        request = Request(self._key, repetitive=repetitive_columns(self._key))
        return self._by_column(request, lambda chunk: truth_key_in(chunk, self._key), self._quiet_run())

    def read_rows(self, names: Sequence[str], rows: Array) -> list[pa.Array]:
        """Columns of the truth file as it has them, at these rising rows."""

        def pick(chunk: Chunk) -> list[pa.Array]:
            begin, end = np.searchsorted(rows, [chunk.start, chunk.start + len(chunk)])
            places = to_arrow(rows[begin:end] - chunk.start)
            return [decoded(pc.take(chunk.batch.column(name), places)) for name in names]

        return [pa.concat_arrays(parts) for parts in self._by_column(Request(names), pick, self._quiet_run())]

    def _key_of(self, row: int) -> str:
        """As it stands in a message."""
        return listed(column[0] for column in self.read_rows(self._key, np.array([row])))

    def _refuse_conflicts(self, first_rows: Array) -> None:
        repeats = np.flatnonzero(first_rows != np.arange(self.rows))
        for column in self.labels.values():
            earlier = match_keys(pc.take(column, to_arrow(first_rows[repeats])))
            later = match_keys(pc.take(column, to_arrow(repeats)))
            conflicts = np.flatnonzero(to_numpy(pc.not_equal(earlier, later)))
            if len(conflicts):
                conflict = int(conflicts[0])
                row = int(repeats[conflict])
                raise DataError(
                    f"{self._truth.name}, rows {first_rows[row] + 1} and {row + 1}: the same {listed(self._key)} "
                    f"({self._key_of(row)}) has conflicting labels, {quoted(earlier[conflict])} and "
                    f"{quoted(later[conflict])}. Remove the wrong duplicate, or name all of the key with --id A,B"
                )

    def match(self, chunk: Chunk) -> Array:
        """Like `matcher.find`, but keeps track of the truth rows that are used, or nearly so."""
        if isinstance(self.matcher, ByPosition):
            rows = self.matcher.find(chunk)
        else:
            key = self.matcher.key_in(chunk)
            rows = self.matcher.rows_of(key)
            unmatched = rows == UNMATCHED
            if unmatched.any():
                self._near_misses.note(key, unmatched)
            for pair, values in self._shared.items():
                self._refuse_disagreement(chunk, rows, pair, values)
        all_matched = rows.min(initial=0) >= 0
        self._used[rows if all_matched else rows[rows >= 0]] = True
        return rows

    def _refuse_disagreement(self, chunk: Chunk, rows: Array, pair: Pair, values: pa.Array) -> None:
        matched = np.flatnonzero(rows >= 0)
        ours = pc.take(decoded(chunk.batch.column(pair[0])), to_arrow(matched))
        theirs = pc.take(values, to_arrow(rows[matched]))
        differing = disagreements(ours, theirs, chunk.decimal, self._truth.decimal)
        if len(differing):
            place = int(differing[0])
            raise DataError(
                f"{chunk.place(int(matched[place]))}: {quoted(pair[0])} is {quoted(ours[place])}, but "
                f"{quoted(theirs[place])} for that id in {self._truth.name}. If ids recur, join on both with "
                f"{id_flag([*self._pairs, pair])}. If that column means something else there, rename it"
            )

    def any_used(self) -> bool:
        return bool(self._used.any())

    def unused(self) -> Array:
        """Where a row is the first with its key, and no input row has had that key."""
        unused = ~self._used
        if self.matcher.first_rows is not None:
            unused &= self.matcher.first_rows == np.arange(self.rows)
        return unused

    def refuse_near_misses(self, input_name: str) -> None:
        """After a whole pass of a join by key."""
        rows = self._near_misses.among(self.unused())
        if len(rows):
            row = int(rows[0])
            raise DataError(
                f"{self._truth.name}, row {row + 1}: {listed(self._key)} is {self._key_of(row)}, which {input_name} "
                f"has only with other leading zeros or letter case ({counted(len(rows), 'such key')}). Spell the ids "
                "alike in both (007 is not 7); if they are different ids, take those rows out of the truth file"
            )
