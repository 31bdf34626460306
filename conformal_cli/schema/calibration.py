"""What a threshold file holds. docs/formats.md describes each key."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, field

from conformal_cli.core import Side
from conformal_cli.schema.counted import CountedFile, CountedRows
from conformal_cli.schema.forecast import ShortHistory, Step
from conformal_cli.schema.probability_steps import ProbabilitySteps
from conformal_cli.schema.recipe import Recipe
from conformal_cli.schema.strict import Count, Finite, Number, Share, Strict

LabelType = Literal["integer", "float", "boolean"]
NAMING_KEYS = ("alpha", "class", "cluster", "group", "pooled", "step", "history", "side")


class Cell(Strict, frozen=True, kw_only=True):
    group: dict[str, str | None] | None = None
    class_: str | None = field(default=None, name="class")
    cluster: Count | None = None
    pooled: bool = False
    step: Step | None = None
    history: ShortHistory | None = None
    side: Side | None = None


class OpenStep(Strict, frozen=True, kw_only=True):
    """A step of `adapt` of size `rows`, which began at `position`, and of whose labels `awaited` are to come."""

    position: Finite
    rows: Count
    awaited: Count
    fingerprint: str | None = None


class Tracking(Strict, frozen=True, kw_only=True):
    """Where an adapted threshold stands: its logarithm if it has a `floor`, otherwise its working miss rate."""

    position: Finite
    floor: Finite | None = None
    delay: Count
    labels: Count
    misses: Count
    step: OpenStep | None = None
    # How many steps `adapt` has taken, and the rows of the two largest in this era and in the one before.
    steps: Count = 0
    largest: Count = 0
    second: Count = 0
    earlier_largest: Count = 0
    earlier_second: Count = 0


class Entry(Cell, frozen=True, kw_only=True):
    alpha: Share
    n: Count
    rank: Count | None
    threshold: Number
    # For lac: 1 - threshold, without the rounding that would lose a tiny probability.
    probability: Finite | None = None
    # With ties=random, a score that ties with the threshold is inside if its row's draw is at most this.
    draw: Annotated[float, Meta(ge=0, le=1)] | None = None
    tracking: Tracking | None = None

    def naming(self) -> dict[str, Any]:
        """The keys that tell this entry from the others."""
        content = self.to_dict()
        return {key: content[key] for key in NAMING_KEYS if key in content}


class ScoreList(Cell, frozen=True, kw_only=True):
    fold: str | None = None
    values: list[Number]
    weights: list[Finite] | None = None


class AutoLane(Strict, frozen=True, kw_only=True):
    max_error: Share
    delta: Share
    cut: Finite
    # Under --per-class, the cut for deciding on each class. `cut` is then the lowest of them.
    class_cuts: list[Finite] = []
    n: Count
    passed: Count
    # The calibration rows that passed, and those of them that were wrong, by true class.
    passed_by_class: list[Count] = []
    wrong_by_class: list[Count] = []


class Edges(Strict, frozen=True, kw_only=True):
    n: Count
    values: list[Number]
    draws: list[Finite]


class Reference(Strict, frozen=True, kw_only=True):
    """What `drift` compares new rows with."""

    scores: Edges | None = None
    outputs: Edges | None = None


class Provenance(Strict, forbid_unknown_fields=False, frozen=True, kw_only=True):
    """Nothing here changes a set or an interval, so later versions may add to it."""

    version: str | None = None
    time: str | None = None
    adapted: str | None = None
    inputs: list[str] = []
    rows: Count | None = None
    tuning_rows: Count = 0
    unlabelled_rows: Count = 0
    rejected_rows: Count = 0
    # The share of the input that was neither of those two, unless it is all.
    usable_share: Finite | None = None
    # What the classes become in a DataFrame, if not text.
    label_type: LabelType | None = None
    # The class columns as they stood in the input, if that is not the order of the classes.
    column_order: list[str] = []
    effective_rows: Finite | None = None
    choice: str | None = None
    # By these three, `report` knows the calibration file when it meets it again.
    first_rows: str | None = None
    covered: Count | None = None
    digests: dict[str, str] = {}
    # How many rows had the id of an earlier row.
    repeated_ids: Count = 0
    # Options that the calibration rows suggest.
    hints: list[str] = []
    # The checks that --allow let pass, in later runs too.
    allowed: list[str] = []
    # Of so many sampled rows, how many had another label than the model's own decision.
    sampled_rows: Count = 0
    sampled_errors: Count = 0


class Calibration(Recipe, frozen=True, kw_only=True):
    format_version: int
    guarantee: str
    provenance: Provenance = Provenance()
    thresholds: Annotated[list[Entry], Meta(min_length=1)]
    # For a grid of quantiles: the correction of each, as a bound on one side.
    quantile_bounds: list[Entry] = []
    auto_lane: AutoLane | None = None
    # The lowest and highest ready-made score, where the method waits for the file that `predict` is given.
    score_range: tuple[Finite, Finite] | None = None
    reference: Reference = Reference()
    scores: list[ScoreList] = []
    residuals: list[ScoreList] = []
    windows: list[ScoreList] = []
    probability_steps: list[ProbabilitySteps] = []
    counted: list[CountedRows] = []
    remembered: list[CountedFile] = []
    # The last period of the history, if this threshold was made by replaying one.
    replayed: str | None = None

    @property
    def alphas(self) -> list[float]:
        """From the loosest level to the strictest."""
        return sorted({entry.alpha for entry in self.thresholds}, reverse=True)

    @property
    def adapted(self) -> bool:
        return any(entry.tracking for entry in self.thresholds)


Calibrated = TypeVar("Calibrated", bound=Calibration)
