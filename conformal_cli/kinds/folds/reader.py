"""Reading a calibration row's fold, or a new row's prediction from each fold's model."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from conformal_cli.columns.numbers import finite_numbers
from conformal_cli.core import Array
from conformal_cli.core.rows import NOT_READ, NumberRows
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.folds.spec import Folds
from conformal_cli.kinds.intervals.reader import NumberSettings, is_float32, number_request, read_numbers
from conformal_cli.kinds.reader import shared_request
from conformal_cli.roles import PRED
from conformal_cli.values.arrays import texts
from conformal_cli.values.keys import Categories

FOLD = "fold"


@dataclass(kw_only=True)
class FoldRows(NumberRows):
    # A calibration row's fold, as a place in the layout's `folds`.
    fold: Array = NOT_READ
    # A new row's prediction from each fold's model.
    fold_preds: list[Array] = NOT_READ


@dataclass(frozen=True)
class FoldReader(NumberSettings[Folds]):
    @property
    def _fold_column(self) -> str | None:
        """Only an out-of-fold prediction has a fold."""
        return None if self.layout.pred is None else self.layout.fold

    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        own = number_request(self)
        own = replace(own, numeric=[*own.numeric, *self.layout.fold_preds])
        return shared_request(self, own, (*others, self._fold_column), passed)

    def extract(self, chunk: Chunk) -> FoldRows:
        rows = FoldRows(len(chunk))
        if names := self.layout.fold_preds:
            rows.fold_preds = preds = [finite_numbers(chunk, name) for name in names]
            rows.was_float32 = any(is_float32(chunk, name) for name in names)
            if not chunk.faulty:
                rows.numbers[PRED.name] = sum(preds[1:], preds[0]) / len(preds)
        read_numbers(self, chunk, rows)
        if (column := self._fold_column) is not None:
            rows.fold = Categories.of(chunk.batch.column(column)).places_in(texts(self.layout.folds))
            chunk.fault(rows.fold < 0, column, "stands where the row's fold is needed. Fill it in, or remove the row")
        return rows
