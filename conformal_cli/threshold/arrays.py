"""A threshold applied to arrays of a model's output: sets and intervals with no table between."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from conformal_cli import limits
from conformal_cli.columns.find_classes import match_classes
from conformal_cli.columns.find_probs import positions
from conformal_cli.columns.finder import NO_KEY
from conformal_cli.columns.probabilities import LARGEST, sums_to_one
from conformal_cli.core import Array
from conformal_cli.core.rows import NumberRows, Rows
from conformal_cli.core.ties import to_float64
from conformal_cli.errors import DataError, UsageError, counted, listed, quoted
from conformal_cli.io.frames import batch_of, refuse_unlike_indexes
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.columns import layout_for_arrays
from conformal_cli.kinds.reader import checks_of
from conformal_cli.kinds.ready_made import as_intervals, as_sets_of_probabilities
from conformal_cli.kinds.table import fitted_from, reader_of, require_taken, spec_of
from conformal_cli.layout import LOWER, PRED, REGRESSION_ROLES, ClassScores, Layout, converted
from conformal_cli.listener import LISTENER
from conformal_cli.options import CalibrateOptions, require, take
from conformal_cli.schema.calibration import Calibration
from conformal_cli.threshold.guarantee import unseen_groups_warning

# What sets and intervals share when a threshold is applied to arrays.
#
# Numbers that are plainly valid go straight to the core. Groups, weights, ids and anything doubtful go through the
# reader that `predict` uses, which names the row of a bad value.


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
        if not spec_of(self.fitted.threshold).rows_are_items:
            layout = replace(layout, example=None)
        self.reader: Any = reader_of(threshold, layout.with_key(()), "unused")
        self._has_times = "time" in layout.parts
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
        layout = self.reader.layout.with_key(tuple(key))
        if self._has_times:
            from conformal_cli.kinds.forecasts.columns import with_given_columns

            layout = with_given_columns(threshold, layout, _names(columns))
        others = key | {name: _given(columns, name) for name in _other_columns(layout) if name not in outputs}
        chunk = Chunk(
            batch_of({name: _for_each_row(name, values, count) for name, values in others.items()} | outputs), INPUT
        )
        chunk.offers_rejects = False
        rows = chunk.checked(replace(self.reader, layout=layout).extract)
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
    parts = layout.parts
    return [name for part in _BESIDE_OUTPUT for name in parts.get(part, ())]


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


_BESIDE_OUTPUT = ("by", "features", "weight", "series", "time", "origin", "step")
_PROBS = "probs"


class SetArrays:
    def __init__(self, threshold: Calibration) -> None:
        self._threshold = threshold = as_sets_of_probabilities(threshold, INPUT)
        require_taken(threshold, "sets()")
        self._classes = threshold.classes or []
        # Calibration had one number for each row: the positive class's.
        self._single = threshold.columns.shape == "single" or len(self._classes) == 1
        self._has_two_orders = bool(threshold.provenance.column_order)
        self._by_width: dict[int, Applier] = {}

    def __call__(self, probs: Any, alpha: float | None, ids: Any, columns: Columns) -> Array:
        is_plain = type(probs) is np.ndarray and probs.dtype.char in "fd"
        values = probs if is_plain and not self._has_two_orders else self._numbers(probs)
        one_row = values.ndim == (0 if self._single else 1)
        values = values.reshape(1, -1) if one_row else self._as_matrix(values)
        width = values.shape[1]
        applier = self._by_width.get(width) or self._applier(width)
        rows = _plain_rows(applier, values) if applier.needs_only_outputs else None
        if rows is None:
            refuse_unlike_indexes(_indexed(probs, one_row, ids, columns))
            rows = applier.read(self._outputs(values), ids, columns)
        region = applier.fitted.region(rows, applier.level(alpha))
        marks = applier.fitted.scoring.as_marks(region)
        return marks[:, 0] if one_row else marks.T

    def _as_matrix(self, values: Array) -> Array:
        if values.ndim == 2:
            return values
        if values.ndim != 1:
            raise DataError(f"probs has the shape {values.shape}. Give a row of probabilities for each row")
        if len(values) == 2 and sums_to_one(values[:, None])[0]:
            raise DataError(
                "probs could be two rows' probabilities of the positive class, or one row's of both classes. Give it "
                "the shape (2, 1) for two rows, or one number for one"
            )
        return values[:, None]

    def _numbers(self, probs: Any) -> Array:
        """Values that have names are put in the order of the classes."""
        if hasattr(probs, "_asdict"):
            probs = probs._asdict()
        if hasattr(probs, "columns"):
            names = list(getattr(probs, "column_names", probs.columns))
        elif isinstance(probs, Mapping) or (hasattr(probs, "iloc") and self._is_one_row(probs)):
            names = list(probs.keys())
        elif self._has_two_orders:
            raise DataError(
                f"probs has no names, and could be in the order of calibration's columns "
                f"({listed(self._threshold.provenance.column_order)}) or of threshold.classes "
                f"({listed(self._classes)}). Pass a DataFrame or a dict that names each class"
            )
        else:
            return as_numbers(probs, _PROBS)
        values = np.stack([as_numbers(probs[name], quoted(name)) for name in self._in_class_order(names)], axis=-1)
        if not self._single:
            return values
        # The names have told which is the positive class's number.
        return values[..., -1] if values.ndim == 1 else values[:, -1:]

    def _is_one_row(self, series: Any) -> bool:
        """With one number for each row, a Series is a column, unless it is indexed by what names a number."""
        names = [*self._classes, *self._threshold.columns.probs]
        return not self._single or (series.index.dtype.kind == "O" and series.index.isin(names).any())

    def _in_class_order(self, names: list[Any]) -> list[Any]:
        layout = self._threshold.columns
        spellings = [self._classes, layout.probs if layout.shape in ("wide", "single") else ()]
        for spelling in filter(None, spellings):
            match = match_classes([str(name) for name in names], spelling)
            if len(names) == len(spelling) and not match.missing:
                return [names[place] for place in match.places]
        if not self._classes:
            return names
        raise DataError(
            f"probs has the names {listed(names)}, but the classes are {listed(self._classes)}. Name each value for "
            "its class"
        )

    def _applier(self, width: int) -> Applier:
        threshold = self._threshold
        if not self._classes and 1 < width <= limits.CLASSES:
            # Ready-made scores never saw the classes.
            threshold = threshold.changed(classes=positions(width))
        classes = tuple(threshold.classes or ())
        calibrated = threshold.columns
        layout = converted(calibrated, ClassScores, probs=(_PROBS,), example=None, candidates=None)
        if self._single and width == 1:
            layout = replace(layout, shape="single", order=classes)
        elif calibrated.shape == "vector" and width == len(calibrated.order):
            layout = replace(layout, shape="vector")
        elif width == len(classes) and not self._single:
            layout = replace(layout, shape="vector", order=classes)
        else:
            expected = f"a number for each of {listed(classes)}"
            if self._single:
                expected = f"one number, that of {quoted(classes[-1])}, as calibration had"
            raise DataError(f"probs has {counted(width, 'value')} in a row. Give {expected}")
        self._by_width[width] = Applier(threshold, layout)
        return self._by_width[width]

    def _outputs(self, values: Array) -> dict[str, Array]:
        """With a class's own column, if the groups are bins of it."""
        calibrated = self._threshold.columns
        outputs = {_PROBS: values}
        for name in set(calibrated.by) & set(calibrated.probs):
            outputs[name] = values[:, -1 if self._single else calibrated.probs.index(name)]
        return outputs


def _plain_rows(applier: Applier, values: Array) -> Rows | None:
    """None if the values need a closer look."""
    reader = applier.reader.probabilities
    stored = values.T
    if not values.size or not reader.plainly_valid(stored):
        return None
    reader.refuse_probabilities_as_logits(INPUT, stored)
    return applier.reader.rows_of(stored, len(values))


def _indexed(probs: Any, one_row: bool, ids: Any, columns: Columns) -> dict[str, Any]:
    """The arguments that may have a pandas index of rows."""
    return {} if one_row else {_PROBS: probs, **with_rows(ids, columns)}


# A long input goes through in parts that stay in the processor's cache.
_PART_ROWS = 10_000
_ROLES = {role.name: role for role in REGRESSION_ROLES}


class IntervalArrays:
    def __init__(self, threshold: Calibration) -> None:
        self._threshold = as_intervals(threshold)
        require_taken(self._threshold, "intervals()")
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
        intervals = applier.fitted.predict(rows)[applier.fitted.alphas.index(applier.level(alpha))]
        return (
            (intervals.lower.item(), intervals.upper.item()) if grid.ndim == 1 else (intervals.lower, intervals.upper)
        )

    @cached_property
    def _grid_applier(self) -> Applier:
        return Applier(self._threshold, spec_of(self._threshold))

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
        self._checks = [(role.name, check) for role in used for check in checks_of(reader, role)]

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
        rows = NumberRows(numbers[self.roles[0]].size)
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
