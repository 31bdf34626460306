"""A chunk as rows of a regression model's numbers. The readers of folds, forecasts and targets call this too."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from conformal_cli.columns.numbers import finite_numbers, raw_numbers
from conformal_cli.core import Array
from conformal_cli.core.rows import NumberRows
from conformal_cli.core.ties import to_float32
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.reader import ReaderSettings, Spec, check_labels, read_role, read_shared, shared_request
from conformal_cli.layout import Predictions
from conformal_cli.roles import LOWER, PRED, WEIGHT
from conformal_cli.schema.calibration import Recipe
from conformal_cli.values.keys import Categories


@dataclass(frozen=True)
class NumberSettings(ReaderSettings[Spec]):
    # The features that are not numbers.
    categorical: Collection[str] = ()
    # What --min, --max and --whole say of the target.
    least: float | None = None
    most: float | None = None
    whole: bool = False

    @classmethod
    def of(cls, recipe: Recipe, method: Any, layout: Any) -> Self:
        shared = super().of(recipe, method, layout)
        features = zip(layout.features, recipe.columns.features, strict=False)
        return replace(
            shared,
            checks={**shared.checks, **method.checks},
            categorical=tuple(name for name, calibrated_as in features if calibrated_as in recipe.categories),
            least=recipe.min,
            most=recipe.max,
            whole=recipe.whole,
        )


@dataclass(frozen=True)
class NumberReader(NumberSettings[Predictions]):
    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        return shared_request(self, number_request(self), others, passed)

    def extract(self, chunk: Chunk) -> NumberRows:
        rows = NumberRows(len(chunk))
        read_numbers(self, chunk, rows)
        return rows


def number_request(settings: NumberSettings[Predictions]) -> Request:
    layout = settings.layout
    numeric_features = [name for name in layout.features if name not in settings.categorical]
    numeric = [*layout.quantiles, *numeric_features, *settings.label_columns]
    return Request(layout.features, numeric, settings.categorical)


def read_numbers(settings: NumberSettings[Predictions], chunk: Chunk, rows: NumberRows) -> None:
    """Everything that `NumberRows` have."""
    layout = settings.layout
    for role, name in layout.roles.items():
        if role is not WEIGHT:
            rows.numbers[role.name] = read_role(settings, chunk, role, name)
        if role in (PRED, LOWER):
            rows.was_float32 |= is_float32(chunk, name)
    if layout.quantiles:
        _read_quantiles(chunk, layout.quantiles, rows)
    read_shared(settings, chunk, rows)
    rows.features = [_feature_column(chunk, name, name in settings.categorical) for name in layout.features]
    if settings.label_columns:
        _read_target(settings, chunk, rows)


def is_float32(chunk: Chunk, name: str) -> bool:
    return bool(chunk.batch.schema.field(name).type == pa.float32())


def _read_quantiles(chunk: Chunk, names: tuple[str, ...], rows: NumberRows) -> None:
    rows.quantiles = grid = np.stack([finite_numbers(chunk, name) for name in names])
    crossed = np.flatnonzero((grid[1:] < grid[:-1]).any(axis=0))
    grid[:, crossed] = np.sort(grid[:, crossed], axis=0)
    rows.numbers[PRED.name] = (grid[len(grid) // 2] + grid[(len(grid) - 1) // 2]) / 2
    rows.was_float32 = is_float32(chunk, names[0])


def _feature_column(chunk: Chunk, name: str, categorical: bool) -> Categories | Array:
    """Numbers are float32, in which a value is the same from every format. Any may be missing or infinite."""
    if categorical:
        return Categories.of(chunk.batch.column(name))
    return to_float32(raw_numbers(chunk, name))


def _read_target(settings: NumberSettings[Predictions], chunk: Chunk, rows: NumberRows) -> None:
    name = settings.label_columns[0]
    rows.label = finite_numbers(chunk, name, optional=True)
    rows.labelled = ~np.isnan(rows.label)
    if settings.strict_labels:
        if (least := settings.least) is not None:
            chunk.fault(rows.label < least, name, f"is below --min {least:g}. Correct it, or the limit")
        if (most := settings.most) is not None:
            chunk.fault(rows.label > most, name, f"is above --max {most:g}. Correct it, or the limit")
        if settings.whole:
            chunk.fault(rows.label % 1 > 0, name, "is not a whole number. Correct it, or leave --whole out")
    check_labels(settings, chunk, rows)
