"""What `drift --state` carries from run to run."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from conformal_cli.core.bets import Direction
from conformal_cli.schema.calibration import CountedFile, CountedRows
from conformal_cli.schema.document import Document
from conformal_cli.schema.strict import Count, Finite, Number, Share, Strict

MonitorName = Literal["scores", "outputs"]


class Moment(Strict, frozen=True, kw_only=True):
    """A row, numbered from 1 across all runs, and its time if there is one."""

    row: Count
    time: str | None = None


class Alarm(Strict, frozen=True, kw_only=True):
    raised: Moment
    began: Moment
    direction: Direction


class Bet(Strict, frozen=True, kw_only=True):
    total: Number
    best: Number
    start: Moment


class Point(Moment, frozen=True, kw_only=True):
    log10_evidence: Finite


class Monitor(Strict, frozen=True, kw_only=True):
    rows: Count
    counts: list[Count]
    # Format 1 began with eight.
    bets: Annotated[list[Bet], Meta(min_length=8, max_length=9)]
    log10_evidence: Finite
    log10_peak: Finite
    alarm: Alarm | None = None
    history: list[Point] = []
    counted: list[CountedRows] = []
    remembered: list[CountedFile] = []


class PeriodCounts(Strict, frozen=True, kw_only=True):
    """`period` counts from 1970. `misses` has a number for each level, the loosest first."""

    period: int
    rows: Count
    misses: list[Count]


class Losses(Strict, frozen=True, kw_only=True):
    """What --tolerance has seen."""

    tolerance: Finite
    every: str
    periods: list[PeriodCounts]
    remembered: list[CountedFile] = []


class DriftState(Document, frozen=True, kw_only=True):
    kind: ClassVar[str] = "drift state file"
    remedy: ClassVar[str] = "Restore it, or delete it to start watching anew"

    format_version: int
    threshold: str
    level: Share
    monitors: dict[MonitorName, Monitor]
    losses: Losses | None = None
