"""A chunk as rows with an anomaly score."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from conformal_cli.checks import runs_backwards
from conformal_cli.columns.labels import LabelReader
from conformal_cli.core.rows import ScoreRows
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.outliers.spec import AnomalyScores
from conformal_cli.kinds.outliers.task import DIRECTION
from conformal_cli.kinds.reader import ReaderSettings, check_labels, read_role, read_shared, shared_request
from conformal_cli.kinds.steps.checking import Findings, backwards, findings_of
from conformal_cli.layout import ClassScores, converted
from conformal_cli.roles import SCORE
from conformal_cli.schema.calibration import Recipe


@dataclass(frozen=True)
class ScoreReader(ReaderSettings[AnomalyScores]):
    @cached_property
    def _label_reader(self) -> LabelReader:
        return LabelReader(converted(self.layout, ClassScores), self.classes)

    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        return shared_request(self, Request(), others, passed)

    def extract(self, chunk: Chunk) -> ScoreRows:
        rows = ScoreRows(len(chunk))
        if (name := self.layout.score_column) is not None:
            rows.score = read_role(self, chunk, SCORE, name)
        read_shared(self, chunk, rows)
        if self.label_columns:
            rows.marks, rows.labelled, _ = self._label_reader.marks(chunk)
            check_labels(self, chunk, rows)
        return rows


@findings_of.register
def _anomaly_findings(rows: ScoreRows, recipe: Recipe) -> Findings:
    layout = converted(recipe.columns, AnomalyScores)
    oddness = -rows.score if recipe.params.get(DIRECTION.name) == "low" else rows.score
    if runs_backwards(oddness[None], rows.marks):
        remedy = "Check --param direction, and that --positive names the anomalies"
        yield backwards([layout.score_column], layout.truth_columns, remedy)
