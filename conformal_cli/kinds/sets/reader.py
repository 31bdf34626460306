"""A chunk as rows with a probability for each class."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from conformal_cli.columns.labels import MISSING, UNKNOWN, LabelReader
from conformal_cli.columns.probabilities import ProbabilityReader, probability_request
from conformal_cli.core.rows import ClassRows
from conformal_cli.errors import listed
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.reader import ReaderSettings, check_labels, read_role, read_shared, shared_request
from conformal_cli.layout import ClassScores
from conformal_cli.roles import SCORE
from conformal_cli.values.keys import Categories


@dataclass(frozen=True)
class ClassReader(ReaderSettings[ClassScores]):
    @cached_property
    def probabilities(self) -> ProbabilityReader:
        return ProbabilityReader(self.layout, self.classes, independent=False)

    @cached_property
    def label_reader(self) -> LabelReader:
        return LabelReader(self.layout, self.classes)

    def label_names(self, chunk: Chunk) -> Categories:
        return self.label_reader.names(chunk)

    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        own = replace(probability_request(self.layout), repetitive=self.layout.truth_columns)
        return shared_request(self, own, others, passed)

    def extract(self, chunk: Chunk) -> ClassRows:
        layout = self.layout
        rows = self.rows_of(self.probabilities.stored(chunk), len(chunk)) if layout.probs else ClassRows(len(chunk))
        if (name := layout.roles.get(SCORE)) is not None:
            rows.given_scores = read_role(self, chunk, SCORE, name)
        read_shared(self, chunk, rows)
        if self.label_columns:
            self._read_labels(chunk, rows)
        return rows

    def rows_of(self, stored: Any, count: int) -> ClassRows:
        """From the model's numbers as the input has them, once they are checked."""
        rows = ClassRows(count, probs=self.probabilities.converted(stored))
        if self.draws == "output":
            rows.draw_keys = self.probabilities.output_keys(stored, rows.probs)
        return rows

    def _read_labels(self, chunk: Chunk, rows: ClassRows) -> None:
        rows.label, rows.unknown_labels = self.label_reader.codes(chunk, self.label_names(chunk))
        rows.labelled = rows.label != MISSING
        if self.strict_labels and self.layout.shape == "single":
            reason = (
                f"is a third class beside {listed(self.classes)}, and one probability speaks of two. Correct it, "
                "or export a probability for every class"
            )
            chunk.fault(rows.label == UNKNOWN, self.layout.label, reason)
        check_labels(self, chunk, rows)
