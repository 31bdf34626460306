"""How a row becomes a score and a cell: the part of a threshold file that is settled before any limit is."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self, TypeAlias

from msgspec import Meta

from conformal_cli.core import Side
from conformal_cli.layout import Layout
from conformal_cli.schema.forecast import ForecastHistory
from conformal_cli.schema.strict import Count, Finite, Positive, Share, Strict

ParamValue: TypeAlias = bool | int | float | str
# What a method learned from the tuning rows: lists of numbers, under names of its own choice.
Learned: TypeAlias = Mapping[str, Sequence[float]]


class Scale(Strict, frozen=True, kw_only=True):
    pred: list[Finite]
    error: list[Positive]


class Recipe(Strict, frozen=True, kw_only=True):
    """How a row becomes a score and a cell."""

    task: str
    method: str
    params: dict[str, ParamValue] = {}
    classes: list[str] | None
    columns: Layout
    # For ordinal sets: the classes from the lowest to the highest, where --order gave that apart from the columns.
    order: list[str] = []
    per_class: bool = False
    # Cells that have no threshold of their own, unseen groups among them, share the one that is `pooled`.
    pool_rare: bool = False
    # The promise is for each value of each of `columns.by`, and not for their combinations.
    each: bool = False
    clusters: list[Count] | None = None
    bins: dict[str, list[Finite]] = {}
    # For each feature that is not a number: the values that have a place in its tables, before the one for all others.
    categories: dict[str, list[str]] = {}
    delta: Share | None = None
    half_life: Positive | None = None
    side: Side | None = None
    min: Finite | None = None
    max: Finite | None = None
    whole: bool = False
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    # What a randomised method's draw follows: the row's id, or the model's output.
    draws: Literal["id", "output"] = "id"
    priors: list[Positive] | None = None
    scale: Scale | None = None
    learned: dict[str, list[Finite]] = {}
    series_history: ForecastHistory | None = None

    @property
    def randomised(self) -> bool:
        return bool(self.params.get("randomized"))

    @property
    def breaks_ties(self) -> bool:
        return self.params.get("ties") == "random"

    @property
    def all_learned(self) -> Learned:
        """`learned`, with what format 1 keeps under keys of its own."""
        values = dict(self.learned)
        if self.priors is not None:
            values["priors"] = self.priors
        if self.scale is not None:
            values |= {"scale_pred": self.scale.pred, "scale_error": self.scale.error}
        return values

    def with_learned(self, learned: Learned) -> Self:
        values = {name: [float(value) for value in numbers] for name, numbers in learned.items()}
        priors = values.pop("priors", None)
        scale = None
        if "scale_pred" in values:
            scale = Scale(pred=values.pop("scale_pred"), error=values.pop("scale_error"))
        return self.changed(priors=priors, scale=scale, learned=values)
