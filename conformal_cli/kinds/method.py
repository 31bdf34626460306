"""What every method has. Each kind adds the fields that its formulas need."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

import numpy as np

from conformal_cli.core import Array
from conformal_cli.layout import Check, Role
from conformal_cli.schema.calibration import Learned, ParamValue, Recipe

# Not a method of its own: it stands for whichever does best on the tuning rows.
AUTO_METHOD = "auto"
ANY_SCORE = (-math.inf, math.inf)


@dataclass(frozen=True)
class Param:
    """A value of --param. It has the type of `default`, or is one of `words`."""

    name: str
    default: ParamValue
    least: float = 0
    most: float = 1e9
    words: tuple[str, ...] = ()

    def check(self, value: ParamValue) -> None:
        if value in self.words:
            return
        if isinstance(self.default, str):
            raise ValueError(f"the parameter {self.name} is {' or '.join(self.words)}")
        if isinstance(self.default, bool):
            if not isinstance(value, bool):
                raise ValueError(f"the parameter {self.name} is true or false")
            return
        whole = isinstance(self.default, int)
        allowed = (int,) if whole else (int, float)
        if type(value) not in allowed or not self.least <= float(value) <= self.most:
            kind = "a whole number" if whole else "a number"
            raise ValueError(f"the parameter {self.name} is {kind} from {self.least:g} to {self.most:g}")


TUNING = Param("tuning", 0.2, least=0.01, most=0.9)
TIES = Param("ties", "inside", words=("inside", "random"))


@dataclass(frozen=True, eq=False, repr=False)
class Method:
    name: str
    summary: str
    _: KW_ONLY
    paper: str
    # Their values are always written to the threshold file, so that a later default cannot change its meaning.
    params: tuple[Param, ...] = ()
    # Values of them that `compare` and `auto` also try.
    variants: tuple[Mapping[str, ParamValue], ...] = ()
    # What ready-made scores of this method can be.
    score_range: tuple[float, float] = (0.0, math.inf)
    # What the method asks of a role's numbers, beyond the role's own check.
    checks: Mapping[Role, Check] = field(default_factory=dict)
    # What the method learns from the tuning rows, of which there may be none.
    learn: Callable[[Any], Learned] | None = None
    # Set for a method whose promise always holds with a stated probability.
    default_delta: float | None = None

    @property
    def defaults(self) -> dict[str, ParamValue]:
        return {param.name: param.default for param in self.params}


Listed = TypeVar("Listed", bound=Method)


def by_name(*methods: Listed) -> dict[str, Listed]:
    """The first is the default."""
    return {method.name: method for method in methods}


def learned_arrays(recipe: Recipe) -> dict[str, Array]:
    return {name: np.array(values) for name, values in recipe.all_learned.items()}
