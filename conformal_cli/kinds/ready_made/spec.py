"""The columns of ready-made scores."""

from dataclasses import dataclass

from conformal_cli.layout import ClassScores, Parts, Predictions


@dataclass(frozen=True, kw_only=True)
class GivenScores(ClassScores, Predictions):
    """In the place of a classifier's or a regression's output, of which it names no column."""

    score_column: str
    shape: None = None  # type: ignore[assignment]

    @property
    def parts(self) -> Parts:
        return super().parts | {"score_column": (self.score_column,)}
