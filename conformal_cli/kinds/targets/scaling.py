"""Putting the targets' scores into one unit, and turning a limit in that unit back into each target's own."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.limits import Limits

# How much the way there and back can lose, as a share of the terms.
_ROUNDING = 2.0**-50
_PLACES = 6


@dataclass(frozen=True)
class Scaling:
    """The joint score is the largest (score - offset) / unit. Any offset, and any unit above 0, keeps the promise."""

    offset: float
    unit: float

    @classmethod
    def learned(cls, scores: Array, miss_rate: float, never_negative: bool) -> "Scaling":
        """Takes the tuning quantile at 1 - `miss_rate` to 1, so that the targets miss about equally often."""
        scores = scores[np.isfinite(scores)]
        if not len(scores):
            return cls(0.0, 1.0)
        # A quantile of signed scores may be 0 or below, but its distance from their median cannot be negative.
        offset = 0.0 if never_negative else float(np.median(scores))
        excess = scores - offset
        unit = float(np.quantile(excess, 1 - miss_rate))
        if unit > 0:
            return cls(offset, unit)
        # The target is nearly always hit exactly, so only its few errors tell its size.
        errors = excess[excess > 0]
        return cls(offset, float(errors.mean()) if len(errors) else 1.0)

    def joint(self, scores: Array) -> Array:
        with np.errstate(over="ignore"):
            return (scores - self.offset) / self.unit

    def own(self, joint: Array) -> Array:
        """The inverse of `joint`, such that rounding leaves no label on an end outside."""
        with np.errstate(over="ignore", invalid="ignore"):
            reach = joint * self.unit
            limits = self.offset + reach
            noise = np.where(np.isfinite(limits), (abs(self.offset) + np.abs(reach)) * _ROUNDING, 0)
            # Only a limit that is a short decimal is added to the prediction as decimals are.
            short = np.round(limits, _PLACES)
            return np.where(np.abs(short - limits) <= noise, short, limits + noise)

    def limits(self, joint: Limits) -> Limits:
        if joint.fixed:
            return joint.derived(_fixed_limits, self)
        return _VaryingLimits(self.own(joint.loosest), joint, self)


def _fixed_limits(table: Array, scaling: Scaling) -> Limits:
    return Limits(scaling.own(table))


class _VaryingLimits(Limits, frozen=True):
    fixed: ClassVar[bool] = False
    joint: Limits
    scaling: Scaling

    def at(self, cells: Array | int, rows: Array) -> Array:
        return self.scaling.own(self.joint.at(cells, rows))
