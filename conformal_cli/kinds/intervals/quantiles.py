"""A grid of quantile predictions: which pair a level takes, and which bound a corrected quantile is."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.ranks import exact
from conformal_cli.core.rows import NumberRows
from conformal_cli.kinds.fitted import Predictor
from conformal_cli.options import require
from conformal_cli.roles import LOWER, UPPER
from conformal_cli.schema.calibration import Calibration


def with_pair(rows: NumberRows, levels: Sequence[float], tail: float) -> NumberRows:
    """The columns nearest to `tail` and 1 - `tail` become the low and high prediction. Of two as near, the outer."""
    low = int(np.argmin(np.abs(np.array(levels) - tail).round(9)))
    from_top = int(np.argmin(np.abs(np.array(levels[::-1]) - (1 - tail)).round(9)))
    pair = {LOWER.name: rows.quantiles[low], UPPER.name: rows.quantiles[-1 - from_top]}
    return replace(rows, numbers=rows.numbers | pair)


def as_bound(level: float) -> tuple[Side, float]:
    """A low quantile has at most its share below it, and a high one at least its share. This is the side and alpha."""
    return ("lower", level) if level < 0.5 else ("upper", float(1 - exact(level)))


def bounds_by_side(levels: Sequence[float]) -> dict[Side, list[float]]:
    alphas: dict[Side, list[float]] = {}
    for side, alpha in map(as_bound, levels):
        alphas.setdefault(side, []).append(alpha)
    return alphas


class CorrectedQuantiles:
    """Each is a bound on one side, which `load` makes ready as it would any threshold of the kind."""

    def __init__(
        self, threshold: Calibration, wanted: Sequence[float], load: Callable[[Calibration], Predictor]
    ) -> None:
        require(threshold.quantile_bounds, "a threshold made with --each has no corrected quantiles")
        levels = threshold.columns.quantile_levels
        # A level that went through float32 on its way into a column's name is still that level.
        by_short_name = {str(np.float32(level)): level for level in levels}
        require(
            all(str(np.float32(level)) in by_short_name for level in wanted),
            f"--quantiles takes the levels of the model's own columns: {', '.join(by_short_name)}",
        )
        self._wanted = [level if level in levels else by_short_name[str(np.float32(level))] for level in wanted]
        self._by_side = {}
        for side in bounds_by_side(levels):
            bounds = threshold.changed(
                side=side, thresholds=[one for one in threshold.quantile_bounds if one.side == side]
            )
            self._by_side[side] = load(bounds)

    def __call__(self, rows: NumberRows) -> list[Array]:
        ends = {}
        for side, bound in self._by_side.items():
            # Its cells are numbered as its own entries are.
            for alpha, intervals in zip(bound.alphas, bound.predict(bound.cells.placed(replace(rows))), strict=True):
                # Empty only where the bound lies beyond --min or --max.
                edge = bound.threshold.max if side == "lower" else bound.threshold.min
                ends[side, alpha] = np.where(intervals.empty, edge or 0.0, getattr(intervals, side))
        # Lowering a low quantile keeps its promise, and keeps the two halves in order.
        median = max((key for key in ends if key[0] == "upper"), default=None)
        bounds = map(as_bound, self._wanted)
        return [np.minimum(ends[key], ends[median]) if median and key[0] == "lower" else ends[key] for key in bounds]
