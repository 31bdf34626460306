"""The columns of anomaly detection."""

from dataclasses import dataclass

from conformal_cli.layout import GivenScores


@dataclass(frozen=True, kw_only=True)
class AnomalyScores(GivenScores):
    # The label that marks an anomaly, if it is not 1 or true, and the other labels that calibration saw.
    positive: str | None = None
    negatives: tuple[str, ...] = ()
