"""Rows drawn to learn from or choose by, and the recipes to choose among."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from conformal_cli.kinds.method import Method
from conformal_cli.schema.calibration import ParamValue, Recipe


class Sample(Struct, frozen=True):
    """The labelled rows whose draw is below `cut`. The draw follows the row's key, so file order does not matter."""

    # Of the type that the kind reads.
    rows: Any
    cut: float
    # Of all the rows that these were drawn from: the least prediction of each target, and how many have a label.
    least_predictions: Sequence[float]
    labelled_in_all: int


class Candidate(Struct, frozen=True):
    """`name` is the method, followed by the flags that its parameters need."""

    name: str
    recipe: Recipe
    # Whether what it learns would flatter it on the rows that it was learned from.
    overfits: bool = False

    @classmethod
    def of(
        cls, recipe: Recipe, method: Method, params: Mapping[str, ParamValue], overfits: bool = False
    ) -> "Candidate":
        flags = "".join(f" --param {name}={str(value).lower()}" for name, value in params.items())
        recipe = recipe.changed(method=method.name, params={**method.defaults, **params, **recipe.params})
        if recipe.randomised:
            recipe = recipe.changed(draws="output")
        return cls(method.name + flags, recipe, overfits)
