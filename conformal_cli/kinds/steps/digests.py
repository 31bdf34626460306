"""Sums over a table's rows that no order of rows, and no file format, changes."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from conformal_cli.columns.ids import unchecked_keys
from conformal_cli.core import Array
from conformal_cli.core.draws import combine, mix, value_keys
from conformal_cli.io.source import Chunk
from conformal_cli.layout import ClassScores, Layout, converted
from conformal_cli.values.keys import Categories, category_keys
from conformal_cli.values.text import parse_numbers

_LABEL_COLUMNS = 8
# The two sums travel as one number, so far apart that adding up the chunks never carries from one to the other.
_GAP_BITS = 128


def output_columns(layout: Layout) -> list[str | None]:
    """For each kind of model output, one column of plain numbers that stands for it."""
    scores = converted(layout, ClassScores)
    first_class = scores.probs[0] if scores.probs and scores.shape in ("wide", "single") else None
    lowest = _of_first_target(layout, "lower") or next(iter(layout.parts.get("quantile_columns", ())), None)
    return [layout.column("score_column"), _of_first_target(layout, "pred"), lowest, first_class]


def _of_first_target(layout: Layout, part: str) -> str | None:
    columns = layout.parts.get(part, ())
    return columns[0] if columns and len(columns) == len(layout.truth_columns) else layout.column(part)


@dataclass(frozen=True)
class Digester:
    """One sum pairs each row's label with its id, the other with the model's output, which `predict` may drop."""

    ids: tuple[str, ...]
    output: str | None
    labels: tuple[str, ...]
    numeric_labels: bool

    @classmethod
    def of(cls, layout: Layout) -> "Digester":
        numeric_labels = any(layout.parts.get(part) for part in ("pred", "lower", "quantile_columns"))
        several_classes = "probs" in layout.parts
        return cls(
            ids=layout.key if layout.example is None else (*layout.key, layout.example),
            output=next((name for name in output_columns(layout) if name is not None), None),
            labels=layout.truth_columns[: _LABEL_COLUMNS if several_classes else 1],
            numeric_labels=numeric_labels,
        )

    @property
    def columns(self) -> list[str]:
        return [name for name in (*self.ids, self.output, *self.labels) if name is not None]

    def __call__(self, chunk: Chunk) -> int:
        labels = self._label_keys(chunk) | np.uint64(1)
        with_ids = with_outputs = 0
        if self.ids:
            ids = unchecked_keys(chunk, self.ids)
            with_ids = int(np.dot(mix(ids), labels))
        if self.output is not None:
            with_outputs = int(np.dot(_number_keys(chunk, self.output) + np.uint64(1), labels))
        return with_ids + (with_outputs << _GAP_BITS)

    def _label_keys(self, chunk: Chunk) -> Array:
        if not self.labels:
            return np.zeros(len(chunk), np.uint64)
        if self.numeric_labels:
            return _number_keys(chunk, self.labels[0])
        return reduce(combine, (category_keys(Categories.of(chunk.batch.column(name))) for name in self.labels))

    def named(self, total: int) -> dict[str, str]:
        """The sums in the chunks' total, of those columns that there are."""
        digests = {}
        if self.ids:
            digests["ids"] = f"{total % 2**64:016x}"
        if self.output is not None:
            digests["outputs"] = f"{(total >> _GAP_BITS) % 2**64:016x}"
        return digests


def _number_keys(chunk: Chunk, name: str) -> Array:
    return value_keys(parse_numbers(chunk.batch.column(name), chunk.decimal)[0])
