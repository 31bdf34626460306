"""The parts that a column of numbers can play. Each gives a flag, a keyword, a key of the layout, and a check."""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from conformal_cli.core import Array

Record = TypeVar("Record")


class Check(Struct, frozen=True):
    """`passes` gives a boolean for each number. `reason` follows a failing value, and ends with the remedy."""

    passes: Callable[[Array], Array]
    reason: str


class Role(Struct, frozen=True):
    name: str
    help: str
    # What the column holds, as in "no column holds ...".
    meaning: str
    common_names: tuple[str, ...] = ()
    check: Check | None = None


PRED = Role("pred", "Point prediction.", "the prediction", ("pred", "prediction", "y_pred", "yhat", ".pred"))
SIGMA = Role(
    "sigma",
    "Difficulty of each row, above 0.",
    "sigma",
    ("sigma",),
    Check(lambda values: values > 0, "is not above 0, as a sigma must be. Give it a small floor"),
)
LOWER = Role("lower", "Low quantile prediction.", "the low quantile prediction", ("pred_lo", ".pred_lower"))
UPPER = Role("upper", "High quantile prediction.", "the high quantile prediction", ("pred_hi", ".pred_upper"))
SCORE = Role(
    "score_column",
    "Ready-made nonconformity or anomaly scores.",
    "the scores",
    ("nonconformity", "nonconformity_score"),
)
WEIGHT = Role(
    "weight",
    "Covariate-shift weights.",
    "the weights",
    check=Check(lambda values: values >= 0, "is a negative weight. Correct it"),
)

# What a regression model can give.
REGRESSION_ROLES = (PRED, SIGMA, LOWER, UPPER)
NUMBER_ROLES = (*REGRESSION_ROLES, SCORE, WEIGHT)


def with_role_fields(after: str, default: Callable[[Role], Any]) -> Callable[[type[Record]], type[Record]]:
    """Gives a class that is about to become a dataclass a field for each role, placed after the field `after`."""

    def decorate(record: type[Record]) -> type[Record]:
        annotations = {}
        for name, annotation in record.__annotations__.items():
            annotations[name] = annotation
            if name == after:
                annotations |= {role.name: str | None for role in NUMBER_ROLES}
        record.__annotations__ = annotations
        for role in NUMBER_ROLES:
            setattr(record, role.name, default(role))
        return record

    return decorate
