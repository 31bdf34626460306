"""The columns that `predict` adds for sets, and the kind as the table lists it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.core import Array
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import ClassRows, Rows, weights_of
from conformal_cli.io.scan import Run
from conformal_cli.kinds.kind import Comparable, Kind, Plan, Sample, locate_class_scores
from conformal_cli.kinds.level_columns import (
    AUTO,
    DECISION,
    P_VALUE,
    REVIEW,
    ROUTE,
    set_columns,
    suffixes_for,
    written_sets,
)
from conformal_cli.kinds.method import TIES, TUNING
from conformal_cli.kinds.predictor import Column, EmptyResults, Job, Predictor, SplitPredictor, cells_of_rows
from conformal_cli.kinds.promise import Description, units_of
from conformal_cli.kinds.sets.columns import ClassReader, check_sets, find_sets, set_options
from conformal_cli.kinds.sets.methods import BLOCK_ROWS, SET_METHODS
from conformal_cli.kinds.sets.scoring import (
    CLUSTERS,
    EACH_CLASS,
    TEMPERATURE,
    Router,
    SetScoring,
    load_sets,
    sets_guarantee,
)
from conformal_cli.layout import ClassScores
from conformal_cli.options import CalibrateOptions, PredictOptions, require
from conformal_cli.schema.calibration import Calibration
from conformal_cli.values.arrays import coded, texts, to_arrow

if TYPE_CHECKING:
    from conformal_cli.kinds.measure import Measure, Measured

CALIBRATED = "calibrated"


class SetOutputs:
    def __init__(self, predictor: SplitPredictor[SetScoring], job: Job) -> None:
        threshold, options = predictor.threshold, job.options
        require(not options.p_values or threshold.scores, "--p-values needs a threshold made with --keep-scores")
        self._predictor, self._options = predictor, options
        self._suffixes = suffixes_for(predictor.alphas)
        self._classes = texts(threshold.classes or [])
        self._router = router_for(predictor, options)
        self._empties = EmptyResults(predictor, options, "sets")

    def columns(self, rows: ClassRows, regions: Sequence[Sets], tally: Counter[str]) -> Iterator[Column]:
        predictor, options = self._predictor, self._options
        self._empties.count(rows, (sets.sizes == 0 for sets in regions), tally)
        for suffix, sets in zip(self._suffixes, regions, strict=True):
            yield from set_columns(sets.filled(rows.probs) if options.non_empty else sets, self._classes, suffix)
        if self._router is not None:
            auto, decisions = self._router.routes(rows, *regions)
            yield route_column(auto)
            yield DECISION, coded(decisions, self._classes)
        if options.p_values:
            yield from _p_value_columns(predictor, rows)
        if options.probabilities:
            yield from probability_columns(predictor.threshold, predictor.scoring.prepared(rows).probs)

    def warn(self, tally: Counter[str], run: Run) -> None:
        self._empties.warn(tally, run)

    def ease(self, rows: ClassRows, strictest: Sets) -> Array:
        return ease_of_sets(rows, strictest)


def router_for(predictor: Predictor, options: PredictOptions) -> Router | None:
    if not (options.route or predictor.threshold.auto_lane):
        return None
    return Router(predictor)


def route_column(auto: Array) -> Column:
    return ROUTE, coded(auto.view(np.int8), texts([REVIEW, AUTO]))


def probability_columns(threshold: Calibration, probs: Array) -> Iterator[Column]:
    for name, values in zip(threshold.classes or [], probs, strict=True):
        yield f"{CALIBRATED}_{name}", to_arrow(np.ascontiguousarray(values, np.float64))


def ease_of_sets(rows: Rows, strictest: Sets) -> Array:
    """Lowest for empty sets, then for the largest; among equal sizes, for the least confident row."""
    by_size = np.where(strictest.sizes == 0, -1e6, -strictest.sizes)
    return by_size + rows.output.astype(np.float32) / 2


def _p_value_columns(predictor: SplitPredictor[SetScoring], rows: ClassRows) -> Iterator[Column]:
    best = np.zeros(rows.count)
    second = np.zeros(rows.count)
    for name, p_values in zip(predictor.threshold.classes or [], _p_values(predictor, rows), strict=True):
        second = np.maximum(second, np.minimum(best, p_values))
        best = np.maximum(best, p_values)
        yield f"{P_VALUE}_{name}", to_arrow(p_values)
    yield "confidence", to_arrow(1 - second)
    yield "credibility", to_arrow(best)


def _p_values(predictor: SplitPredictor[SetScoring], rows: ClassRows) -> Array:
    """Of shape (classes, rows)."""
    scoring = predictor.scoring
    scores = scoring.every_score(rows)
    cells = cells_of_rows(rows)
    if (slots := predictor.cells.slots) is not None:
        cells = cells + slots[:, None]
    cells = np.broadcast_to(cells, scores.shape)
    p_values = np.empty(scores.shape)
    # A few classes at a time, which keeps to the cache and, under --per-class, to one cell.
    step = max(BLOCK_ROWS // max(rows.count, 1), 1)
    for start in range(0, len(scores), step):
        some = slice(start, start + step)
        lowered = scoring.form.as_compared(scores[some])
        p_values[some] = predictor.scores(None).p_values(cells[some], lowered, weights_of(rows))
    return p_values


def _calibrate(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    from conformal_cli.kinds.sets.calibrating import calibrate_sets

    return calibrate_sets(plan, options, run)


def _comparable(plan: Plan, sample: Sample[ClassRows], options: CalibrateOptions) -> Comparable[ClassRows]:
    from conformal_cli.kinds.sets.calibrating import SetComparison

    return SetComparison(options)


def _measure(finder: Finder, measured: "Measured[Any]") -> "Measure[Any]":
    from conformal_cli.kinds.sets.report import AccuracyMeasure, SetMeasure

    has_sets = measured.written or measured.fitted is not None
    return SetMeasure(finder, measured) if has_sets else AccuracyMeasure(measured)


def _describe(threshold: Calibration) -> Description:
    return Description("every class", units_of(threshold), EACH_CLASS)


SETS = Kind(
    name="classification",
    title="Methods for sets",
    methods=SET_METHODS,
    options=set_options,
    scoring=SetScoring,
    spec=ClassScores,
    find=find_sets,
    locate=locate_class_scores,
    check_file=check_sets,
    reader=ClassReader.of,
    load=load_sets,
    outputs=SetOutputs,
    calibrate=_calibrate,
    guarantee=sets_guarantee,
    describe=_describe,
    comparable=_comparable,
    written=written_sets,
    measure=_measure,
    params=(TEMPERATURE, TUNING, CLUSTERS, TIES),
)
