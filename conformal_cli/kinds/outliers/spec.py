"""The columns of anomaly detection."""

from dataclasses import dataclass, replace
from typing import Self

from conformal_cli.layout import Layout, Parts, as_parts


@dataclass(frozen=True, kw_only=True)
class AnomalyScores(Layout):
    # None where predictions are read back.
    score_column: str | None = None
    # The label that marks an anomaly, if it is not 1 or true, and the other labels that calibration saw.
    positive: str | None = None
    negatives: tuple[str, ...] = ()

    @property
    def parts(self) -> Parts:
        return super().parts | as_parts({"score_column": self.score_column})

    def without_model_output(self) -> Self:
        return replace(self, weight=None, score_column=None)
