"""The columns that `predict` adds for intervals, and the kind as the table lists it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from conformal_cli.columns.finder import Finder
from conformal_cli.core import Array
from conformal_cli.core.calibrators import RESIDUALS
from conformal_cli.core.ranks import exact
from conformal_cli.core.rows import NumberRows, weights_of
from conformal_cli.core.ties import Reach
from conformal_cli.errors import counted, listed
from conformal_cli.io.scan import Run
from conformal_cli.kinds.intervals.bands import Band, Intervals
from conformal_cli.kinds.intervals.columns import (
    NumberReader,
    check_intervals,
    find_intervals,
    interval_options,
    locate_intervals,
)
from conformal_cli.kinds.intervals.learned import known_values
from conformal_cli.kinds.intervals.scoring import (
    INTERVAL_METHODS,
    UNBOUNDED,
    CorrectedQuantiles,
    IntervalScoring,
    intervals_guarantee,
    intervals_widening,
)
from conformal_cli.kinds.kind import Comparable, Kind, Plan, Sample
from conformal_cli.kinds.level_columns import INTERVAL_LOWER, INTERVAL_UPPER, QUANTILE, suffixes_for, written_intervals
from conformal_cli.kinds.method import TIES, TUNING
from conformal_cli.kinds.predictor import Column, EmptyResults, Job, SplitPredictor, as_calibrated, cells_of_rows
from conformal_cli.kinds.promise import Description, units_of
from conformal_cli.layout import LOWER, UPPER, Predictions
from conformal_cli.options import CalibrateOptions, PredictOptions, require
from conformal_cli.schema.calibration import Calibration
from conformal_cli.values.arrays import to_arrow

if TYPE_CHECKING:
    from conformal_cli.kinds.measure import Measure, Measured

# Fewer rows may all lack a feature's known values by chance.
_FEWEST_TO_JUDGE_FEATURES = 100


class IntervalOutputs:
    def __init__(self, predictor: SplitPredictor[IntervalScoring], job: Job) -> None:
        threshold, options = predictor.threshold, job.options
        self._predictor, self._options = predictor, options
        self._suffixes = suffixes_for(predictor.alphas)
        self._empties = EmptyResults(predictor, options, "intervals")
        self._corrected = None
        if threshold.columns.quantiles and options.quantiles:
            method = predictor.scoring.method
            self._corrected = CorrectedQuantiles(
                threshold, options.quantiles, lambda bounds: SplitPredictor(bounds, IntervalScoring(bounds, method))
            )
        require(
            threshold.residuals or self._corrected or not (options.quantiles or options.above),
            "--quantiles and --above need a threshold made with --keep-scores from labels and predictions",
        )
        self._least = -np.inf if threshold.min is None else threshold.min
        self._most = np.inf if threshold.max is None else threshold.max

    def columns(self, rows: NumberRows, regions: Sequence[Intervals], tally: Counter[str]) -> Iterator[Column]:
        options = self._options
        self._empties.count(rows, (intervals.empty for intervals in regions), tally)
        count_intervals(self._predictor.threshold, options, rows, regions, tally)
        yield from end_columns(self._suffixes, regions)
        if self._corrected is not None:
            yield from quantile_columns(options.quantiles, self._corrected(rows))
        elif options.quantiles or options.above:
            band = self._predictor.scoring.band(rows)
            quantiles = (self._quantile(rows, band, level) for level in options.quantiles)
            yield from quantile_columns(options.quantiles, quantiles)
            for value in options.above:
                yield f"prob_above_{value:.15g}", self._share_above(rows, band, value)

    def _quantile(self, rows: NumberRows, band: Band, quantile: float) -> Array:
        """Each errs outwards: at most this share lies below a low quantile, at least this share below a high one."""
        low = quantile < 0.5
        errors = self._predictor.scores(RESIDUALS, mirrored=low)
        miss = exact(quantile) if low else 1 - exact(quantile)
        cells = cells_of_rows(rows)
        if errors.weighted:
            limit = errors.quantile(np.broadcast_to(cells, rows.count), float(miss), weights_of(rows))
        else:
            limit = errors.cell_quantiles(miss)[cells]
        end = np.clip(band.end(Reach(limit), "lower" if low else "upper"), self._least, self._most)
        if self._predictor.threshold.whole:
            return (np.ceil(end) if low else np.floor(end)) + 0.0
        return end

    def _share_above(self, rows: NumberRows, band: Band, value: float) -> pa.Array:
        errors = self._predictor.scores(RESIDUALS)
        cells = np.broadcast_to(cells_of_rows(rows), rows.count)
        if self._predictor.threshold.whole:
            # Above 2 and above 2.9 are then one event, which starts halfway to 3.
            value = np.floor(value) + 0.5
        if self._least <= value < self._most:
            scores = band.scores(np.full(1, value), "upper")
            shares = errors.share_above(cells, scores, weights_of(rows))
        else:
            shares = np.full(rows.count, float(value < self._least))
        # Nothing is known of a group that had no calibration rows.
        return to_arrow(shares, errors.totals[cells] == 0)

    def warn(self, tally: Counter[str], run: Run) -> None:
        self._empties.warn(tally, run)
        warn_of_intervals(self._predictor.threshold, self._options, tally, run)

    def ease(self, rows: NumberRows, strictest: Intervals) -> Array:
        return ease_of_intervals(self._predictor.threshold, rows, strictest)


def end_columns(suffixes: Sequence[str], regions: Sequence[Intervals]) -> Iterator[Column]:
    for suffix, intervals in zip(suffixes, regions, strict=True):
        yield INTERVAL_LOWER + suffix, to_arrow(intervals.lower, intervals.empty)
        yield INTERVAL_UPPER + suffix, to_arrow(intervals.upper, intervals.empty)


def quantile_columns(levels: Sequence[float], quantiles: Iterable[Array]) -> Iterator[Column]:
    for level, values in zip(levels, quantiles, strict=True):
        yield f"{QUANTILE}{level:.15g}", to_arrow(values)


def ease_of_intervals(threshold: Calibration, rows: NumberRows, strictest: Intervals) -> Array:
    """Lowest for empty intervals, then for the widest."""
    widths = strictest.widths
    if threshold.side is not None:
        # With one end unbounded, the other's distance from the prediction tells the rows apart.
        widths = np.abs(getattr(strictest, threshold.side) - rows.output)
    # In float32, so that rounding in the ends does not decide among equal widths.
    return np.where(strictest.empty, -np.inf, -np.minimum(widths, 1e38).astype(np.float32))


# Warnings


def count_intervals(
    threshold: Calibration, options: PredictOptions, rows: NumberRows, regions: Sequence[Intervals], tally: Counter[str]
) -> None:
    count_faults(threshold, rows, regions[0], tally)
    # One fixed threshold for all rows is finite, or calibrate would have refused it.
    if rows.first_cells is not None or rows.weights is not None or not as_calibrated(threshold, options):
        count_unbounded(threshold, regions[-1], tally)


def warn_of_intervals(threshold: Calibration, options: PredictOptions, tally: Counter[str], run: Run) -> None:
    warn_of_faults(threshold, tally, run)
    if threshold.columns.weight is not None:
        why = (
            "the calibration rows weigh too little beside such a row. Give the weights the scale that they had "
            "then, or calibrate on more rows like it"
        )
    elif as_calibrated(threshold, options):
        why = "its cell had too few calibration rows. Calibrate on more"
    else:
        why = "its cell has too few labels or too many recent misses"
    warn_of_unbounded(why, tally, run)


def count_faults(threshold: Calibration, rows: NumberRows, narrowest: Intervals, tally: Counter[str]) -> None:
    tally["empty intervals"] += int(np.count_nonzero(narrowest.empty))
    if LOWER.name in rows.numbers and UPPER.name in rows.numbers:
        tally["crossed quantiles"] += int(np.count_nonzero(rows.numbers[LOWER.name] > rows.numbers[UPPER.name]))
    for name, known in known_values(threshold, rows).items():
        tally[f"known {name}"] += known
    tally["with features"] += rows.count if rows.features else 0


def warn_of_faults(threshold: Calibration, tally: Counter[str], run: Run) -> None:
    if empty := tally["empty intervals"]:
        run.warn(f"{counted(empty, 'row')} got an empty interval, which has both ends missing and is a miss")
    if crossed := tally["crossed quantiles"]:
        run.warn(f"{counted(crossed, 'row')} had crossed quantiles, the low one above the high one. Check the model")
    unknown = [name for name in threshold.columns.features if not tally[f"known {name}"]]
    if unknown and tally["with features"] >= _FEWEST_TO_JUDGE_FEATURES:
        run.warn(
            f"no row has a value of the feature {listed(unknown)} that calibration knew, so it did not shape the "
            "intervals. Write its values as they were then"
        )


def count_unbounded(threshold: Calibration, widest: Intervals, tally: Counter[str]) -> None:
    if threshold.side is not None:
        unbounded = np.isinf(getattr(widest, threshold.side))
    else:
        unbounded = np.isinf(widest.lower) | np.isinf(widest.upper)
    tally["unbounded intervals"] += int(np.count_nonzero(unbounded))


def warn_of_unbounded(why: str, tally: Counter[str], run: Run) -> None:
    # Rows of unseen groups have a warning of their own.
    if (unbounded := tally["unbounded intervals"]) > tally["unseen"]:
        run.warn(f"{counted(unbounded, 'row')} got an unbounded interval, since {why}")


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.intervals.calibrating import calibrate_intervals

    return calibrate_intervals(plan, options, run)


def _comparable(plan: Plan, sample: Sample[NumberRows], options: CalibrateOptions) -> Comparable[NumberRows]:
    from conformal_cli.kinds.intervals.calibrating import IntervalComparison

    return IntervalComparison(plan.recipe, options)


def _measure(finder: Finder, measured: "Measured[Any]") -> "Measure[Any]":
    from conformal_cli.kinds.intervals.report import IntervalMeasure

    return IntervalMeasure(finder, measured)


def _describe(threshold: Calibration) -> Description:
    return Description(UNBOUNDED, units_of(threshold), widening=intervals_widening(threshold))


INTERVALS = Kind(
    name="regression",
    title="Methods for intervals",
    methods=INTERVAL_METHODS,
    options=interval_options,
    scoring=IntervalScoring,
    spec=Predictions,
    find=find_intervals,
    locate=locate_intervals,
    check_file=check_intervals,
    reader=NumberReader.of,
    outputs=IntervalOutputs,
    calibrate=_calibrate,
    guarantee=intervals_guarantee,
    describe=_describe,
    comparable=_comparable,
    written=written_intervals,
    measure=_measure,
    params=(TUNING, TIES),
)
