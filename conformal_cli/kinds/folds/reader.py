"""Reading a calibration row's fold, or a new row's prediction from each fold's model."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from conformal_cli.columns.numbers import finite_numbers
from conformal_cli.columns.rows import RowReader
from conformal_cli.core import Array
from conformal_cli.core.rows import NOT_READ, NumberRows, Rows
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.roles import PRED
from conformal_cli.values.arrays import texts
from conformal_cli.values.keys import Categories

# Among a calibration row's numbers: its fold, as a place in the layout's `folds`.
FOLD = "fold"


def _prediction_of(place: int) -> str:
    return f"prediction of fold {place}"


def fold_predictions(rows: Rows, folds: int) -> Array:
    """Of shape (rows, folds)."""
    return np.stack([rows.numbers[_prediction_of(place)] for place in range(folds)], axis=1)


@dataclass(kw_only=True)
class FoldRows(NumberRows):
    # A calibration row's fold, as a place in the layout's `folds`.
    fold: Array = NOT_READ
    # A new row's prediction from each fold's model.
    fold_preds: list[Array] = NOT_READ


@dataclass(frozen=True)
class FoldReader(RowReader):
    @property
    def _fold_column(self) -> str | None:
        """Only an out-of-fold prediction has a fold."""
        return None if self.layout.pred is None else self.layout.fold

    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        request = super().request(*others, self._fold_column, passed=passed)
        preds = set(self.layout.fold_preds)
        numeric = preds - {*others, *passed, *self.layout.by, *self.layout.key}
        return Request({*(request.columns or ()), *preds}, {*request.numeric, *numeric}, request.repetitive)

    def _new_rows(self, count: int) -> Rows:
        return FoldRows(count)

    def _numbers(self, chunk: Chunk, rows: Rows) -> None:
        assert isinstance(rows, FoldRows)
        super()._numbers(chunk, rows)
        if (column := self._fold_column) is not None:
            places = Categories.of(chunk.batch.column(column)).places_in(texts(self.layout.folds))
            chunk.fault(places < 0, column, "stands where the row's fold is needed. Fill it in, or remove the row")
            rows.fold = places
            rows.numbers[FOLD] = places.astype(np.float64)
        if names := self.layout.fold_preds:
            rows.fold_preds = preds = [finite_numbers(chunk, name) for name in names]
            rows.numbers |= {_prediction_of(place): values for place, values in enumerate(preds)}
            if not chunk.faulty:
                rows.numbers[PRED.name] = sum(preds[1:], preds[0]) / len(preds)
            rows.was_float32 = any(chunk.batch.schema.field(name).type == pa.float32() for name in names)
