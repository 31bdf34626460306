"""The columns that `predict` adds for intervals."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from conformal_cli.core import Array
from conformal_cli.core.calibrators import RESIDUALS, WEIGHTS
from conformal_cli.core.ranks import exact
from conformal_cli.core.rows import Rows
from conformal_cli.core.ties import Reach
from conformal_cli.errors import counted, listed
from conformal_cli.io.scan import Run
from conformal_cli.kinds.fitted import Fitted, cells_of_rows
from conformal_cli.kinds.intervals.bands import Band, Intervals
from conformal_cli.kinds.intervals.features import known_values
from conformal_cli.kinds.intervals.quantiles import CorrectedQuantiles
from conformal_cli.kinds.intervals.task import IntervalTask
from conformal_cli.kinds.level_columns import INTERVAL_LOWER, INTERVAL_UPPER, QUANTILE
from conformal_cli.kinds.outputs import Column, OutputColumns
from conformal_cli.options import PredictOptions, require
from conformal_cli.roles import LOWER, UPPER
from conformal_cli.values.arrays import to_arrow

_TELLING_ROWS = 100


class IntervalOutputs(OutputColumns):
    results_name = "intervals"

    def __init__(self, fitted: Fitted, options: PredictOptions) -> None:
        super().__init__(fitted, options)
        corrects = self.threshold.columns.quantiles and options.quantiles
        self._corrected = CorrectedQuantiles(fitted, options.quantiles) if corrects else None
        require(
            self.threshold.residuals or self._corrected or not (options.quantiles or options.above),
            "--quantiles and --above need a threshold made with --keep-scores from labels and predictions",
        )
        self._least = -np.inf if self.threshold.min is None else self.threshold.min
        self._most = np.inf if self.threshold.max is None else self.threshold.max

    def columns(self, rows: Rows, regions: Sequence[Intervals]) -> Iterator[Column]:
        for suffix, intervals in zip(self.suffixes, regions, strict=True):
            yield INTERVAL_LOWER + suffix, to_arrow(intervals.lower, intervals.empty)
            yield INTERVAL_UPPER + suffix, to_arrow(intervals.upper, intervals.empty)
        if not self.options.quantiles and not self.options.above:
            return
        if self._corrected is not None:
            for quantile, values in zip(self.options.quantiles, self._corrected(rows), strict=True):
                yield _quantile_name(quantile), to_arrow(values)
            return
        assert isinstance(self.fitted.task, IntervalTask)
        band = self.fitted.task.band(rows)
        for quantile in self.options.quantiles:
            yield _quantile_name(quantile), to_arrow(self._quantile(rows, band, quantile))
        for value in self.options.above:
            yield f"prob_above_{value:.15g}", self._share_above(rows, band, value)

    def _quantile(self, rows: Rows, band: Band, quantile: float) -> Array:
        """Each errs outwards: at most this share lies below a low quantile, at least this share below a high one."""
        low = quantile < 0.5
        errors = self.fitted.scores(RESIDUALS, mirrored=low)
        miss = exact(quantile) if low else 1 - exact(quantile)
        cells = cells_of_rows(rows)
        if errors.weighted:
            limit = errors.quantile(np.broadcast_to(cells, rows.count), float(miss), rows.numbers.get(WEIGHTS, 1.0))
        else:
            limit = errors.cell_quantiles(miss)[cells]
        end = np.clip(band.end(Reach(limit), "lower" if low else "upper"), self._least, self._most)
        if self.threshold.whole:
            return (np.ceil(end) if low else np.floor(end)) + 0.0
        return end

    def _share_above(self, rows: Rows, band: Band, value: float) -> pa.Array:
        errors = self.fitted.scores(RESIDUALS)
        cells = np.broadcast_to(cells_of_rows(rows), rows.count)
        if self.threshold.whole:
            # Above 2 and above 2.9 are then one event, which starts halfway to 3.
            value = np.floor(value) + 0.5
        if self._least <= value < self._most:
            scores = band.scores(np.full(1, value), "upper")
            shares = errors.share_above(cells, scores, rows.numbers.get(WEIGHTS, 1.0))
        else:
            shares = np.full(rows.count, float(value < self._least))
        # Nothing is known of a group that had no calibration rows.
        return to_arrow(shares, errors.totals[cells] == 0)

    def ease(self, rows: Rows, strictest: Intervals) -> Array:
        """Lowest for empty intervals, then for the widest."""
        widths = strictest.widths
        if (side := self.threshold.side) is not None:
            # With one end unbounded, the other's distance from the prediction tells the rows apart.
            widths = np.abs(getattr(strictest, side) - rows.output)
        # In float32, so that rounding in the ends does not decide among equal widths.
        return np.where(strictest.empty, -np.inf, -np.minimum(widths, 1e38).astype(np.float32))

    def empties(self, regions: Sequence[Intervals]) -> list[Array]:
        return [intervals.empty for intervals in regions]

    def count(self, rows: Rows, regions: Sequence[Intervals], tally: Counter[str]) -> None:
        narrowest, widest = regions[0], regions[-1]
        tally["empty intervals"] += int(np.count_nonzero(narrowest.empty))
        if LOWER.name in rows.numbers and UPPER.name in rows.numbers:
            tally["crossed quantiles"] += int(np.count_nonzero(rows.numbers[LOWER.name] > rows.numbers[UPPER.name]))
        for name, known in known_values(self.threshold, rows).items():
            tally[f"known {name}"] += known
        tally["with features"] += rows.count if rows.features else 0
        if not self.may_be_unbounded(rows):
            return
        if (side := self.threshold.side) is not None:
            unbounded = np.isinf(getattr(widest, side))
        else:
            unbounded = np.isinf(widest.lower) | np.isinf(widest.upper)
        tally["unbounded intervals"] += int(np.count_nonzero(unbounded))

    def may_be_unbounded(self, rows: Rows) -> bool:
        # One fixed threshold for all rows is finite, or calibrate would have refused it.
        return rows.first_cells is not None or WEIGHTS in rows.numbers or not self.as_calibrated

    def warn(self, tally: Counter[str], run: Run) -> None:
        if empty := tally["empty intervals"]:
            run.warn(f"{counted(empty, 'row')} got an empty interval, which has both ends missing and is a miss")
        if crossed := tally["crossed quantiles"]:
            run.warn(
                f"{counted(crossed, 'row')} had crossed quantiles, the low one above the high one. Check the model"
            )
        unknown = [name for name in self.threshold.columns.features if not tally[f"known {name}"]]
        if unknown and tally["with features"] >= _TELLING_ROWS:
            run.warn(
                f"no row has a value of the feature {listed(unknown)} that calibration knew, so it did not shape the "
                "intervals. Write its values as they were then"
            )
        # Rows of unseen groups have a warning of their own.
        if (unbounded := tally["unbounded intervals"]) > tally["unseen"]:
            run.warn(f"{counted(unbounded, 'row')} got an unbounded interval, since {self._why_unbounded()}")

    def _why_unbounded(self) -> str:
        if self.threshold.columns.weight is not None:
            return (
                "the calibration rows weigh too little beside such a row. Give the weights the scale that they had "
                "then, or calibrate on more rows like it"
            )
        if not self.as_calibrated:
            return "its cell has too few labels or too many recent misses"
        return "its cell had too few calibration rows. Calibrate on more"


def _quantile_name(level: float) -> str:
    return f"{QUANTILE}{level:.15g}"
