"""The parts that a column of numbers can play. Each has the name of its flag, and of its field in a spec."""

from collections.abc import Callable

from msgspec import Struct

from conformal_cli.core import Array


class Check(Struct, frozen=True):
    """`passes` gives a boolean for each number. `reason` follows a failing value, and ends with the remedy."""

    passes: Callable[[Array], Array]
    reason: str


class Role(Struct, frozen=True):
    name: str
    # What the column holds, as in "no column holds ...".
    meaning: str
    common_names: tuple[str, ...] = ()
    check: Check | None = None


PRED = Role("pred", "the prediction", ("pred", "prediction", "y_pred", "yhat", ".pred"))
SIGMA = Role(
    "sigma",
    "sigma",
    ("sigma",),
    Check(lambda values: values > 0, "is not above 0, as a sigma must be. Give it a small floor"),
)
LOWER = Role("lower", "the low quantile prediction", ("pred_lo", ".pred_lower"))
UPPER = Role("upper", "the high quantile prediction", ("pred_hi", ".pred_upper"))
SCORE = Role(
    "score_column",
    "the scores",
    ("nonconformity", "nonconformity_score"),
)
WEIGHT = Role(
    "weight",
    "the weights",
    check=Check(lambda values: values >= 0, "is a negative weight. Correct it"),
)

# What a regression model can give.
REGRESSION_ROLES = (PRED, SIGMA, LOWER, UPPER)
NUMBER_ROLES = (*REGRESSION_ROLES, SCORE, WEIGHT)
