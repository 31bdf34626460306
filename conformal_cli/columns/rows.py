"""A chunk as `Rows`, with a fault for every value that a task cannot take."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa

from conformal_cli.columns.evidence import note_agreement
from conformal_cli.columns.ids import keys_in
from conformal_cli.columns.labels import MISSING, MISSING_REASON, UNKNOWN, LabelReader
from conformal_cli.columns.numbers import finite_numbers, raw_numbers
from conformal_cli.columns.probabilities import ProbabilityReader
from conformal_cli.core import Array
from conformal_cli.core.bets import to_float32
from conformal_cli.core.draws import combine, value_keys
from conformal_cli.core.rows import ClassRows, ItemRows, NumberRows, Rows, ScoreRows
from conformal_cli.errors import DataError, counted, listed
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.layout import Layout
from conformal_cli.roles import LOWER, PRED, SCORE, Check, Role
from conformal_cli.values.keys import Categories

Labels = Literal["required", "optional", "unused"]
# A label is a class, a number, or a mark on each positive item.
Truth = Literal["class", "number", "marks"]
_CHECKED_KEYS = 1024
_FEWEST_DRAWS = 50


@dataclass(frozen=True)
class RowReader:
    layout: Layout
    truth: Truth
    classes: Sequence[str] = ()
    labels: Labels = "unused"
    keyed: bool = False
    draws: Literal["id", "output"] | None = None
    breaks_ties: bool = False
    binned: Collection[str] = ()
    # The features that are not numbers.
    categorical: Collection[str] = ()
    # What the method asks of a role's numbers, beyond the role's own check.
    checks: Mapping[Role, Check] = field(default_factory=dict)
    target_range: tuple[float | None, float | None] = (None, None)
    whole_target: bool = False
    # Whether a label that is none of the classes is a fault, rather than a miss.
    only_known_labels: bool = False

    @cached_property
    def probabilities(self) -> ProbabilityReader:
        return ProbabilityReader(self.layout, self.classes, independent=self.truth == "marks")

    @cached_property
    def label_reader(self) -> LabelReader:
        return LabelReader(self.layout, self.classes)

    def label_names(self, chunk: Chunk) -> Categories:
        return self.label_reader.names(chunk)

    @property
    def follows_ids(self) -> bool:
        return self.draws == "id" or (self.breaks_ties and self.layout.example is None)

    def checks_of(self, role: Role) -> list[Check]:
        return [check for check in (role.check, self.checks.get(role)) if check is not None]

    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        """What to read for these rows and `others`. Columns `passed` to the output must stay as they are written."""
        layout = self.layout
        truth = layout.truth_columns if self.labels != "unused" else ()
        numeric = [*layout.roles.values(), *layout.quantiles, *self.binned]
        numeric += [name for name in layout.features if name not in self.categorical]
        if layout.shape in ("wide", "single"):
            numeric += layout.probs
        if self.truth == "number":
            numeric += truth
        grouping = [name for name in layout.by if name not in self.binned]
        grouping += [name for name in layout.features if name in self.categorical]
        as_written = {*passed, *others, *grouping, *layout.key, layout.example}
        needed = {*numeric, *layout.probs, *truth, *layout.by, *layout.features, *others, *passed, layout.example}
        if layout.probs:
            needed.add(layout.candidates)
        if self.keyed or self.follows_ids:
            needed.update(layout.key)
        repetitive = {*grouping, *layout.truth_columns} if self.truth == "class" else set(grouping)
        return Request({name for name in needed if name is not None}, set(numeric) - as_written, repetitive)

    def read(self, chunk: Chunk) -> Rows:
        return chunk.checked(self.extract)

    def extract(self, chunk: Chunk) -> Rows:
        """Notes faults on the chunk, for a caller that has more to check before they are acted on."""
        layout = self.layout
        rows = self._new_rows(len(chunk))
        if layout.probs:
            self._probabilities(chunk, rows)
        if self.follows_ids and layout.key:
            ids = keys_in(chunk, layout.key)
            _refuse_shared_draws(chunk, layout.key, ids)
            rows.draw_keys = ids if self.draws == "id" else rows.draw_keys
            rows.tie_keys = ids if self.breaks_ties else None
        self._numbers(chunk, rows)
        if layout.quantiles:
            self._quantiles(chunk, rows)
        rows.by = [group_column(chunk, name, name in self.binned) for name in layout.by]
        rows.features = [_feature_column(chunk, name, name in self.categorical) for name in layout.features]
        if layout.example is not None:
            rows.example = keys_in(chunk, [layout.example])
            rows.tie_keys = rows.example if self.breaks_ties else None
        if self.labels != "unused" and layout.truth_columns:
            self._truth(chunk, rows)
            if not chunk.faulty:
                note_agreement(chunk, layout.truth_columns[0], rows)
        if self.keyed:
            rows.keys = self._keys(chunk, rows)
        return rows

    def _new_rows(self, count: int) -> Rows:
        if self.truth == "marks":
            return ItemRows(count) if self.layout.score_column is None else ScoreRows(count)
        return ClassRows(count) if self.truth == "class" else NumberRows(count)

    def _keys(self, chunk: Chunk, rows: Rows) -> Array:
        if rows.example is not None:
            return rows.example
        if self.layout.key:
            return keys_in(chunk, self.layout.key)
        return combine(chunk.selected_numbers.astype(np.uint64), value_keys(rows.output))

    def _probabilities(self, chunk: Chunk, rows: Rows) -> None:
        stored = self.probabilities.stored(chunk)
        rows.probs = self.probabilities.converted(stored)
        if self.draws == "output":
            rows.draw_keys = self.probabilities.output_keys(stored, rows.probs)

    def _numbers(self, chunk: Chunk, rows: Rows) -> None:
        for role, name in self.layout.roles.items():
            rows.numbers[role.name] = values = finite_numbers(chunk, name)
            for check in self.checks_of(role):
                chunk.fault(~check.passes(values), name, check.reason)
            if role == SCORE and isinstance(rows, ScoreRows):
                rows.score = values
            if role == SCORE and isinstance(rows, ClassRows):
                rows.given_scores = values
            if role in (PRED, LOWER) and chunk.batch.schema.field(name).type == pa.float32():
                rows.was_float32 = True

    def _quantiles(self, chunk: Chunk, rows: Rows) -> None:
        names = self.layout.quantiles
        rows.quantiles = grid = np.stack([finite_numbers(chunk, name) for name in names])
        crossed = np.flatnonzero((grid[1:] < grid[:-1]).any(axis=0))
        grid[:, crossed] = np.sort(grid[:, crossed], axis=0)
        rows.numbers[PRED.name] = (grid[len(grid) // 2] + grid[(len(grid) - 1) // 2]) / 2
        rows.was_float32 = chunk.batch.schema.field(names[0]).type == pa.float32()

    def _truth(self, chunk: Chunk, rows: Rows) -> None:
        name = self.layout.truth_columns[0]
        if self.truth == "marks":
            rows.marks, rows.labelled, rows.unlisted = self.label_reader.marks(chunk)
        elif self.truth == "number":
            rows.label = finite_numbers(chunk, name, optional=True)
            rows.labelled = ~np.isnan(rows.label)
            least, most = self.target_range
            if least is not None:
                chunk.fault(rows.label < least, name, f"is below --min {least:g}. Correct it, or the limit")
            if most is not None:
                chunk.fault(rows.label > most, name, f"is above --max {most:g}. Correct it, or the limit")
            if self.whole_target:
                chunk.fault(rows.label % 1 > 0, name, "is not a whole number. Correct it, or leave --whole out")
        else:
            rows.label, rows.unknown_labels = self.label_reader.codes(chunk, self.label_reader.names(chunk))
            rows.labelled = rows.label != MISSING
            if self.only_known_labels:
                reason = (
                    f"is a third class beside {listed(self.classes)}, and one probability speaks of two. Correct it, "
                    "or export a probability for every class"
                )
                chunk.fault(rows.label == UNKNOWN, name, reason)
        if self.labels == "required":
            chunk.fault(~rows.labelled, name, MISSING_REASON)


def group_column(chunk: Chunk, name: str, binned: bool) -> Categories | Array:
    if binned:
        return finite_numbers(chunk, name, optional=True)
    return Categories.of(chunk.batch.column(name))


def _feature_column(chunk: Chunk, name: str, categorical: bool) -> Categories | Array:
    """Numbers are float32, in which a value is the same from every format. Any may be missing or infinite."""
    if categorical:
        return Categories.of(chunk.batch.column(name))
    return to_float32(raw_numbers(chunk, name))


def _refuse_shared_draws(chunk: Chunk, key: Sequence[str], keys: Array) -> None:
    """Coverage would rest on a few random numbers, and could be anything."""
    some = keys[:: max(len(keys) // _CHECKED_KEYS, 1)]
    distinct = len(np.unique(some))
    if not chunk.faulty and distinct < _FEWEST_DRAWS and len(some) >= max(4 * distinct, 20):
        raise DataError(
            f"{chunk.file}: {listed(key)} takes only {counted(distinct, 'value')}, but each row needs a random draw of "
            "its own. Name a key that tells rows apart with --id, or pass --id none for larger sets with no draws"
        )
