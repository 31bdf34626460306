"""A chunk as rows of items, each with a score and a mark if it is positive."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from conformal_cli.columns.labels import LabelReader
from conformal_cli.columns.probabilities import ProbabilityReader, probability_request
from conformal_cli.core.rows import ItemRows
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.reader import ReaderSettings, check_labels, read_shared, shared_request
from conformal_cli.kinds.risk.spec import Items


@dataclass(frozen=True)
class ItemReader(ReaderSettings[Items]):
    @cached_property
    def probabilities(self) -> ProbabilityReader:
        return ProbabilityReader(self.layout, self.classes, independent=True)

    @cached_property
    def label_reader(self) -> LabelReader:
        return LabelReader(self.layout, self.classes)

    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        return shared_request(self, probability_request(self.layout), others, passed)

    def extract(self, chunk: Chunk) -> ItemRows:
        layout = self.layout
        rows = self.rows_of(self.probabilities.stored(chunk), len(chunk)) if layout.probs else ItemRows(len(chunk))
        read_shared(self, chunk, rows)
        if self.label_columns:
            rows.marks, rows.labelled, rows.unlisted = self.label_reader.marks(chunk)
            check_labels(self, chunk, rows)
        return rows

    def rows_of(self, stored: Any, count: int) -> ItemRows:
        """From the model's numbers as the input has them, once they are checked."""
        return ItemRows(count, probs=self.probabilities.converted(stored))
