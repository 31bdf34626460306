"""What `drift` found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from conformal_cli.schema.document import FORMAT_VERSION
from conformal_cli.schema.drift_state import Alarm, DriftState, Point

# About how many points of a monitor's evidence are kept to be drawn.
HISTORY_POINTS = 400


@dataclass(frozen=True)
class Finding:
    """One monitor's. `alpha` is the level, for a monitor of coverage."""

    name: str
    watches: str
    rows: int
    new_rows: int
    log10_evidence: float
    log10_peak: float
    leaning: str
    alarm: Alarm | None
    history: Sequence[Point]
    alpha: float | None = None

    def to_dict(self) -> dict[str, Any]:
        level = {} if self.alpha is None else {"alpha": self.alpha}
        figures = ("watches", "rows", "new_rows", "log10_evidence", "log10_peak", "leaning")
        alarm = self.alarm and self.alarm.to_dict()
        return {"monitor": self.name, **level, **{name: getattr(self, name) for name in figures}, "alarm": alarm}


@dataclass(frozen=True)
class Drift:
    """`log10_alarm` is the evidence, as a power of ten, at which a monitor raises the alarm."""

    state: DriftState
    findings: list[Finding]
    log10_alarm: float
    advice: str
    tolerance: float | None = None

    @property
    def alarm(self) -> bool:
        return any(finding.alarm for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """What `conformal drift --json` prints."""
        summary = {"drift": self.alarm, "level": self.state.level, "log10_alarm": self.log10_alarm}
        if self.tolerance is not None:
            summary["tolerance"] = self.tolerance
        monitors = [finding.to_dict() for finding in self.findings]
        return {"format_version": FORMAT_VERSION, **summary, "monitors": monitors, "advice": self.advice}

    def __repr__(self) -> str:
        return f"<Drift alarm={self.alarm}: {self.advice}>"
