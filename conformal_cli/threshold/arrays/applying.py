"""What sets and intervals share when a threshold is applied to arrays.

Numbers that are plainly valid go straight to the core. Groups, weights, ids and anything doubtful go through the
reader that `predict` uses, which names the row of a bad value.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from conformal_cli.columns.finder import NO_KEY
from conformal_cli.core import Array
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError, UsageError, quoted
from conformal_cli.layout import Layout
from conformal_cli.listener import LISTENER
from conformal_cli.options import CalibrateOptions, require, take
from conformal_cli.schema.calibration import Calibration
from conformal_cli.sources.chunk import Chunk
from conformal_cli.sources.frames import batch_of
from conformal_cli.tasks.table import columns_of, fitted_from
from conformal_cli.threshold.guarantee import unseen_groups_warning

INPUT = "the input"
Columns: TypeAlias = Mapping[str, Any] | None


def as_numbers(values: Any, name: str) -> Array:
    """As float32 or float64. What is masked or missing becomes NaN, which the reader refuses."""
    if isinstance(values, list | tuple) and values and (hasattr(values[0], "iloc") or hasattr(values[0], "_asdict")):
        raise DataError(f"{name} is a list of rows whose names would be lost. Make a DataFrame of them")
    try:
        numbers = np.asarray(values)
        if numbers.dtype.kind == "O":
            numbers = numbers.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} is not an array of numbers: {error}") from None
    if numbers.dtype.kind not in "fiu":
        raise DataError(f"{name} holds values of type {numbers.dtype}. Give it numbers")
    is_narrow = numbers.dtype.char in "ef"
    numbers = numbers.astype(np.float32 if is_narrow else np.float64, copy=False)
    if hasattr(values, "filled"):
        return np.where(np.ma.getmaskarray(values), np.nan, numbers)
    return numbers


class Applier:
    """A threshold with one layout of its input. It stores nothing of a call, so threads can share it."""

    def __init__(self, threshold: Calibration, layout: Layout) -> None:
        self.fitted = fitted_from(threshold)
        self._columns = columns_of(threshold)
        if not self.fitted.task.rows_are_items:
            layout = replace(layout, example=None)
        self.reader = self._columns.reader(layout.with_key(()), "unused")
        self.needs_only_outputs = not _other_columns(layout) and not self.reader.follows_ids

    def level(self, alpha: float | None) -> float:
        alphas = self.fitted.alphas
        if alpha is None and len(alphas) == 1:
            return alphas[0]
        if isinstance(alpha, float) and alpha in alphas:
            return alpha
        levels = ", ".join(map(str, alphas))
        require(alpha is not None, f"this threshold has several levels. Pass alpha= with one of {levels}")
        asked = take(CalibrateOptions, {"alpha": alpha}).alpha
        require(len(asked) == 1, f"alpha= takes one level at a time. Make a call for each; this threshold has {levels}")
        require(asked[0] in alphas, f"this threshold has no level {alpha}; it has alpha {levels}")
        return asked[0]

    def read(self, outputs: dict[str, Array], ids: Any, columns: Columns) -> Rows:
        """`outputs` are the model's, under the layout's names."""
        threshold = self.fitted.threshold
        count = len(next(iter(outputs.values())))
        key = self._key(ids)
        layout = self._columns.layout_for_columns(self.reader.layout, _names(columns)).with_key(tuple(key))
        others = key | {name: _given(columns, name) for name in _other_columns(layout) if name not in outputs}
        chunk = Chunk(
            batch_of({name: _for_each_row(name, values, count) for name, values in others.items()} | outputs), INPUT
        )
        chunk.offers_rejects = False
        rows = replace(self.reader, layout=layout).read(chunk)
        if unseen := self.fitted.cells.unseen_rows(self.fitted.cells.placed(rows).first_cells):
            LISTENER.get().warn(unseen_groups_warning(threshold, unseen))
        return rows

    def _key(self, ids: Any) -> dict[str, Any]:
        if not self.reader.follows_ids or (isinstance(ids, str) and ids == NO_KEY):
            return {}
        require(
            ids is not None,
            "this threshold's random draws follow each row's id. Pass ids=, or ids='none' for larger sets",
        )
        if not isinstance(ids, Mapping) and not hasattr(ids, "columns"):
            return {"ids": ids}
        # The draw depends on the order of a key's columns.
        return {f"ids[{name}]": _given(ids, name) for name in self.fitted.threshold.columns.key or ids}


def _other_columns(layout: Layout) -> list[str]:
    return [
        name for name in (*layout.by, *layout.features, layout.weight, *layout.forecast_columns) if name is not None
    ]


def _names(columns: Any) -> Collection[str]:
    return () if columns is None else getattr(columns, "column_names", columns)


def _given(columns: Any, name: str) -> Any:
    if name not in _names(columns):
        raise UsageError(f"this threshold needs the column {quoted(name)}. Pass columns={{{quoted(name)}: ...}}")
    return columns[name]


def _for_each_row(name: str, values: Any, count: int) -> Any:
    """One value stands for every row."""
    if isinstance(values, str) or not hasattr(values, "__len__"):
        return batch_of({name: [values]}).column(0).take(np.zeros(count, np.int8))
    return values


def with_rows(ids: Any, columns: Columns) -> dict[str, Any]:
    """By name, the other arguments that have a value for each row."""
    by_name = columns if isinstance(columns, Mapping) else {"columns": columns}
    return {"ids": ids, **by_name}
