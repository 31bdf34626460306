"""What `drift --state` carries from run to run."""

from typing import ClassVar, Literal

from pydantic import Field

from conformal_cli.threshold.document import Count, Document, Finite, Number, Share, Strict
from conformal_cli.threshold.ledger import CountedRows

MonitorName = Literal["scores", "outputs"]


class Moment(Strict):
    """A row, numbered from 1 across all runs, and its time if there is one."""

    row: Count
    time: str | None = None


class Alarm(Strict):
    raised: Moment
    began: Moment
    direction: Literal["up", "down"]


class Bet(Strict):
    total: Number
    best: Number
    start: Moment


class Point(Moment):
    log10_evidence: Finite


class Monitor(Strict):
    rows: Count
    counts: list[Count]
    bets: list[Bet] = Field(min_length=8, max_length=8)
    log10_evidence: Finite
    log10_peak: Finite
    alarm: Alarm | None = None
    history: list[Point] = []
    counted: list[CountedRows] = []


class DriftState(Document):
    kind: ClassVar[str] = "drift state file"
    remedy: ClassVar[str] = "Restore it, or delete it to start watching anew"

    threshold: str
    level: Share
    monitors: dict[MonitorName, Monitor]
