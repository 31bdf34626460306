"""Sets for an array of class probabilities."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from conformal_cli import limits
from conformal_cli.columns.find_probs import positions
from conformal_cli.columns.probabilities import sums_to_one
from conformal_cli.core import Array
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError, counted, listed, quoted
from conformal_cli.options import require
from conformal_cli.roles import SCORE
from conformal_cli.schema.calibration import Calibration
from conformal_cli.sources.frames import refuse_unlike_indexes
from conformal_cli.tasks.ready_made.binding import as_sets_of_probabilities
from conformal_cli.tasks.table import task_of
from conformal_cli.threshold.arrays.applying import INPUT, Applier, Columns, as_numbers, with_rows
from conformal_cli.values.keys import keys_of

_PROBS = "probs"


class SetArrays:
    def __init__(self, threshold: Calibration) -> None:
        self._threshold = threshold = as_sets_of_probabilities(threshold, INPUT)
        require(
            not threshold.columns.has_lists and not task_of(threshold).needs_first_pass,
            "sets() has a column for each class, but this threshold is for each row's or example's own candidates. "
            "Use conformal_cli.predict, which also takes a mapping of arrays",
        )
        require(
            task_of(threshold).gives_sets,
            f"a {threshold.method} threshold gives no sets. Use intervals() or conformal_cli.predict",
        )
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
        marks = applier.fitted.task.as_marks(region)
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
        by_key = dict(zip(keys_of([str(name) for name in names]), names, strict=True))
        layout = self._threshold.columns
        spellings = [self._classes, layout.probs if layout.shape in ("wide", "single") else ()]
        for spelling in map(keys_of, filter(None, spellings)):
            if len(by_key) == len(names) and by_key.keys() == set(spelling):
                return [by_key[key] for key in spelling]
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
        layout = replace(calibrated, probs=(_PROBS,), example=None, candidates=None).with_roles({SCORE: None})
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
    rows = Rows(len(values), probs=reader.converted(stored))
    if applier.reader.draws == "output":
        assert rows.probs is not None
        rows.draw_keys = reader.output_keys(stored, rows.probs)
    return rows


def _indexed(probs: Any, one_row: bool, ids: Any, columns: Columns) -> dict[str, Any]:
    """The arguments that may have a pandas index of rows."""
    return {} if one_row else {_PROBS: probs, **with_rows(ids, columns)}
