"""A chunk as rows with an anomaly score."""

from collections.abc import Collection
from dataclasses import dataclass

from conformal_cli.columns.labels import LabelReader
from conformal_cli.core.rows import ScoreRows
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.reader import Settings, check_labels, read_role, read_shared, shared_request
from conformal_cli.layout import Layout
from conformal_cli.roles import SCORE


@dataclass(frozen=True)
class ScoreReader(Settings[Layout]):
    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        return shared_request(self, Request(), others, passed)

    def extract(self, chunk: Chunk) -> ScoreRows:
        rows = ScoreRows(len(chunk))
        if (name := self.layout.score_column) is not None:
            rows.score = rows.numbers[SCORE.name] = read_role(self, chunk, SCORE, name)
        read_shared(self, chunk, rows)
        if self.label_columns:
            rows.marks, rows.labelled, _ = LabelReader(self.layout, self.classes).marks(chunk)
            check_labels(self, chunk, rows)
        return rows
