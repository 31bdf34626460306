"""`report --check`: is a promise missed by more than calibration noise and test noise together explain?"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal_cli.core.evidence import coverage_p_value, holm, mean_coverage_p_value, mean_loss_p_values
from conformal_cli.errors import UsageError
from conformal_cli.kinds.accepted import untestable

# A cell is too small to judge if even this much below its target would pass.
_DETECTABLE_DROP = 0.2


@dataclass(frozen=True)
class Test:
    """`naming` has the keys that tell the reader which promise this is. `rank` is its rank among `n` scores, if any."""

    naming: dict[str, Any]
    target: float
    # Or examples, which count in part where only some of their rows are in the cell.
    rows: float
    covered: float
    rank: int | None = None
    n: int = 0
    # Whether `covered` is a count of rows rather than a sum of shares, which allows an exact test.
    counts_rows: bool = False
    # With no rank: whether the promise is an average over calibrations on `n` examples, and for how many sides.
    on_average: bool = False
    sides: int = 1

    def p_value(self, covered: float) -> float:
        if self.rank is not None:
            return coverage_p_value(round(covered), round(self.rows), self.rank, self.n)
        if self.on_average:
            return mean_coverage_p_value(covered, self.rows, 1 - self.target, self.n, self.sides)
        # A promise made with a delta is about this very threshold, so only the test rows are uncertain.
        return float(mean_loss_p_values(np.array(covered), np.array(self.rows), self.target, self.counts_rows))

    def to_dict(self) -> dict[str, Any]:
        return self.naming | {"rows": math.ceil(round(self.rows, 6)), "coverage": round(self.covered / self.rows, 10)}


def no_test(reason: str) -> UsageError:
    return UsageError(untestable(reason)["--check"])


def not_applied(reason: str) -> dict[str, Any]:
    """For rows that could test nothing. Such a check fails."""
    return {"applies": False, "reason": reason}


def gate(tests: list[Test], level: float) -> dict[str, Any]:
    if not tests:
        return not_applied("no labelled row counts towards a cell with a finite threshold")
    p_values = np.array([test.p_value(test.covered) for test in tests])
    failed = holm(p_values, level)
    small = [
        test
        for test, failing in zip(tests, failed, strict=True)
        if not failing
        and test.p_value(math.floor(test.rows * max(test.target - _DETECTABLE_DROP, 0))) > level / len(tests)
    ]
    return {
        "applies": True,
        "level": level,
        "passed": not failed.any(),
        "tested": len(tests),
        "failed": [
            tests[at].to_dict() | {"p_value": float(f"{p_values[at]:.4g}")}
            for at in np.argsort(p_values, kind="stable")
            if failed[at]
        ],
        "too_small": [test.to_dict() for test in small],
    }
