"""Intervals for arrays of a regression model's output."""

from functools import cached_property
from typing import Any

import numpy as np

from conformal_cli.columns.numbers import LARGEST
from conformal_cli.core import Array
from conformal_cli.core.rows import Rows
from conformal_cli.core.ties import to_float64
from conformal_cli.errors import DataError, UsageError, listed
from conformal_cli.options import require
from conformal_cli.roles import LOWER, PRED, REGRESSION_ROLES
from conformal_cli.schema.calibration import Calibration
from conformal_cli.sources.frames import refuse_unlike_indexes
from conformal_cli.tasks.intervals.bands import Intervals
from conformal_cli.tasks.intervals.columns import layout_for_arrays
from conformal_cli.tasks.ready_made.binding import as_intervals
from conformal_cli.tasks.table import task_of
from conformal_cli.threshold.arrays.applying import Applier, Columns, as_numbers, with_rows

# A long input goes through in parts that stay in the processor's cache.
_PART_ROWS = 10_000
_ROLES = {role.name: role for role in REGRESSION_ROLES}


class IntervalArrays:
    def __init__(self, threshold: Calibration) -> None:
        require(not threshold.columns.targets, "intervals() is for one target. For several, use conformal_cli.predict")
        self._threshold = as_intervals(threshold)
        if reason := task_of(self._threshold).why_no_arrays:
            raise UsageError(reason)
        require(
            task_of(self._threshold).gives_intervals,
            f"a {threshold.method} threshold gives no intervals. Use sets() or conformal_cli.predict",
        )
        self._readings: dict[tuple[str, ...], _Reading] = {}

    def __call__(self, outputs: dict[str, Any], alpha: float | None, ids: Any, columns: Columns) -> tuple[Any, Any]:
        if self._threshold.columns.quantiles:
            return self._from_grid(outputs, alpha, ids, columns)
        given = tuple(outputs)
        reading = self._readings.get(given) or self._reading(given)
        applier = reading.applier
        numbers = {}
        for name in reading.roles:
            values = outputs[name]
            numbers[name] = (
                values if type(values) is np.ndarray and values.dtype.char in "fd" else reading.as_numbers(values, name)
            )
        one_row = numbers[reading.roles[0]].ndim == 0
        level = applier.level(alpha)
        intervals = reading.plain_intervals(numbers, level) if applier.needs_only_outputs else None
        if intervals is None or len(given) > 1:
            refuse_unlike_indexes(outputs | with_rows(ids, columns))
        if intervals is None:
            intervals = applier.fitted.region(applier.read(reading.named(numbers), ids, columns), level)
        if one_row:
            return intervals.lower.item(), intervals.upper.item()
        return intervals.lower, intervals.upper

    def _from_grid(self, outputs: dict[str, Any], alpha: float | None, ids: Any, columns: Columns) -> tuple[Any, Any]:
        names = self._threshold.columns.quantiles
        require(
            list(outputs) == ["quantiles"],
            f"this threshold takes quantiles=, with a column for each of {listed(names)}",
        )
        given = outputs["quantiles"]
        if hasattr(given, "keys"):
            require(all(name in given for name in names), f"quantiles must have the names {listed(names)}")
            refuse_unlike_indexes(with_rows(ids, columns) | ({"quantiles": given} if hasattr(given, "columns") else {}))
            given = np.transpose([as_numbers(given[name], name) for name in names])
        grid = as_numbers(given, "quantiles")
        if grid.ndim not in (1, 2) or grid.shape[-1] != len(names):
            raise DataError(f"quantiles has the shape {grid.shape}. Give a column for each of {listed(names)}")
        applier = self._grid_applier
        rows = applier.read(dict(zip(names, np.atleast_2d(grid).T, strict=True)), ids, columns)
        intervals = applier.fitted.region(rows, applier.level(alpha))
        return (
            (intervals.lower.item(), intervals.upper.item()) if grid.ndim == 1 else (intervals.lower, intervals.upper)
        )

    @cached_property
    def _grid_applier(self) -> Applier:
        return Applier(self._threshold, self._threshold.columns)

    def _reading(self, given: tuple[str, ...]) -> "_Reading":
        threshold = self._threshold
        if unknown := [name for name in given if name not in _ROLES]:
            raise UsageError(f"{listed(unknown)} is not a model's output. Those are {', '.join(_ROLES)}")
        layout = layout_for_arrays(threshold, [_ROLES[name] for name in given])
        self._readings[given] = _Reading(Applier(threshold, layout))
        return self._readings[given]


class _Reading:
    """For one choice of keywords."""

    def __init__(self, applier: Applier) -> None:
        self.applier = applier
        reader = applier.reader
        used = [role for role in reader.layout.roles if role in REGRESSION_ROLES]
        self.roles = [role.name for role in used]
        self._checks = [(role.name, check) for role in used for check in reader.checks_of(role)]

    def as_numbers(self, values: Any, role: str) -> Array:
        """Refuses a table, or one row of it, whose other values would be taken for the model's."""
        column = getattr(self.applier.reader.layout, role)
        is_row = hasattr(values, "iloc") and values.index.dtype.kind == "O" and column in values.index
        if is_row or hasattr(values, "columns") or hasattr(values, "_asdict"):
            raise DataError(f"{role} has named values. Give only those of the model's {role}, as in rows[{column!r}]")
        return as_numbers(values, role)

    def plain_intervals(self, numbers: dict[str, Array], alpha: float) -> Intervals | None:
        """None if the values need a closer look."""
        shape = numbers[self.roles[0]].shape
        if len(shape) > 1 or any(values.shape != shape for values in numbers.values()):
            return None
        if not shape or shape[0] <= _PART_ROWS:
            return self._plain_part(numbers, alpha)
        whole = Intervals(np.empty(shape), np.empty(shape))
        for start in range(0, shape[0], _PART_ROWS):
            rows = slice(start, start + _PART_ROWS)
            part = self._plain_part({name: values[rows] for name, values in numbers.items()}, alpha)
            if part is None:
                return None
            whole.lower[rows] = part.lower
            whole.upper[rows] = part.upper
        return whole

    def _plain_part(self, numbers: dict[str, Array], alpha: float) -> Intervals | None:
        rows = Rows(numbers[self.roles[0]].size, {})
        for name, values in numbers.items():
            # One pass finds NaN, infinity, and whatever is too large.
            if not float(np.vdot(values, values)) < LARGEST**2:
                return None
            if not values.ndim:
                values = values.reshape(1)
            if values.dtype.char == "f":
                values = to_float64(values)
                rows.was_float32 |= name in (PRED.name, LOWER.name)
            rows.numbers[name] = values
        for name, check in self._checks:
            if not check.passes(rows.numbers[name]).all():
                return None
        return self.applier.fitted.region(rows, alpha)

    def named(self, numbers: dict[str, Array]) -> dict[str, Array]:
        """Under the columns' own names, since the groups may be bins of one of them."""
        for name, values in numbers.items():
            if values.shape[1:] not in ((), (1,)):
                raise DataError(f"{name} has the shape {values.shape}. Give one number for each row")
        return {getattr(self.applier.reader.layout, name): np.atleast_1d(values) for name, values in numbers.items()}
