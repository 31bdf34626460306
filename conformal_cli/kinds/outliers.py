"""Outliers: calibrate on the normal rows' anomaly scores, and flag the rows that lie past the limit."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, TypeAlias

import numpy as np

from conformal_cli import names as known
from conformal_cli.checks import runs_backwards
from conformal_cli.columns.find_classes import NEGATIVES
from conformal_cli.columns.finder import Finder, other_labels
from conformal_cli.columns.labels import LabelReader
from conformal_cli.columns.probabilities import finite_numbers
from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.certify import discovery_cut
from conformal_cli.core.conformal import Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import ScoreRows
from conformal_cli.core.ties import SLACK, with_tie_slack
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.kind import Discovery, Kind, Plan, locate_label
from conformal_cli.kinds.level_columns import (
    OUTLIER,
    P_VALUE,
    LevelColumns,
    calibrated_levels,
    find_levels,
    suffixes_for,
)
from conformal_cli.kinds.measure import (
    Check,
    Findings,
    Measured,
    Slices,
    Slicing,
    Totals,
    coverage_figures,
    coverage_tests,
    level_figures,
)
from conformal_cli.kinds.method import ANY_SCORE, TUNING, Method, Param, by_name
from conformal_cli.kinds.options import NO_SIZE, NO_TABLE_FOR_EACH, Accepted, output_columns, taking
from conformal_cli.kinds.predictor import Column, FirstPass, Job, Outputs, SplitPredictor, WholeInput, cells_of_rows
from conformal_cli.kinds.promise import (
    EACH_GROUP,
    Description,
    discovery_guarantee,
    each_example_counts_once,
    promised_levels,
    units_of,
    usual_guarantee,
)
from conformal_cli.kinds.reader import ReaderSettings, check_labels, read_role, read_shared, shared_request
from conformal_cli.kinds.steps.checking import Failures, backwards, findings_of
from conformal_cli.kinds.steps.fitting import by_rank, finish, require_enough_rows, split_conformal
from conformal_cli.kinds.steps.scoring import Scored, score_rows, with_scores
from conformal_cli.kinds.steps.tuning import set_aside
from conformal_cli.kinds.sums import Figures, Sums, gate, item_figures, item_outcome, marked_counts, no_test, whole
from conformal_cli.kinds.table import method_of
from conformal_cli.layout import REGRESSION_ROLES, SCORE, ClassScores, Layout, Parts, as_parts, converted
from conformal_cli.options import PROBABILITY_FLAGS, CalibrateOptions, PredictOptions, require
from conformal_cli.schema.calibration import Calibration, Recipe
from conformal_cli.schema.strict import must
from conformal_cli.values.arrays import to_arrow
from conformal_cli.values.keys import keys_of

DIRECTION = Param("direction", "high", words=("high", "low"))
NOT_WITH_OUTLIERS = NO_SIZE | NO_TABLE_FOR_EACH
_LABEL_NAMES = known.ANOMALY_LABELS + known.ROLES["label"]


@dataclass(frozen=True, kw_only=True)
class AnomalyScores(Layout):
    # None where predictions are read back.
    score_column: str | None = None
    # The label that marks an anomaly, if it is not 1 or true, and the other labels that calibration saw.
    positive: str | None = None
    negatives: tuple[str, ...] = ()

    @property
    def parts(self) -> Parts:
        return super().parts | as_parts({"score_column": self.score_column})

    def without_model_output(self) -> Self:
        return replace(self, weight=None, score_column=None)


_OUTLIER_METHODS = by_name(
    Method(
        "outlier",
        "p-values from anomaly scores; --param direction=low if lower is odder",
        paper="Bates, Candès, Lei, Romano and Sesia (2023), Testing for Outliers with Conformal p-values",
        score_range=ANY_SCORE,
    )
)


class OutlierScoring:
    """The region is a flag for each row."""

    sides: tuple[Side | None, ...] = (None,)
    unseen_limit = math.inf
    slack_unit = 0.0

    def __init__(self, recipe: Recipe, method: Method) -> None:
        self.recipe, self.method = recipe, method
        self.low_is_odd = recipe.params.get(DIRECTION.name) == "low"

    def oddness(self, rows: ScoreRows) -> Array:
        return -rows.score if self.low_is_odd else rows.score

    def least_oddness(self, rows: ScoreRows) -> Array:
        """Lowered so that a score equal to a calibration score in another file format still ties with it."""
        return -with_tie_slack(-self.oddness(rows))

    def scores(self, rows: ScoreRows, stage: Purpose) -> Scores:
        return {None: self.oddness(rows)}

    def regions(self, rows: ScoreRows, levels: Levels) -> list[Array]:
        oddness, cells = self.least_oddness(rows), cells_of_rows(rows)
        return [oddness > limits[None].loosest[cells] for limits in levels.values()]

    def watched(self, scores: Scores) -> Array:
        return scores[None]


def _outlier_options(recipe: Recipe) -> Accepted:
    return {
        **taking("--keep-scores", "--fdr", "--p-values"),
        **output_columns(recipe),
        **NOT_WITH_OUTLIERS,
        "--delta": "--delta has no guarantee for outlier p-values, which hold on average over calibration sets",
    }


def _find_outliers(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery[AnomalyScores]:
    other_flags = [*PROBABILITY_FLAGS, *(role.name for role in REGRESSION_ROLES)]
    require(
        not any(getattr(finder.flags, name) for name in other_flags),
        "--method outlier takes its scores from --score-column, and no other model output",
    )
    require(finder.flags.example is None, "--example has no meaning for outliers. Leave it out")
    label, positive = anomaly_labels(finder)
    require(label is not None or positive is None, "--positive names a label, but there is none. Pass --label COL")
    scores = finder.role(SCORE.name, known.ANOMALY_SCORES + SCORE.common_names)
    if scores is None:
        raise finder.missing(finder.wanted(SCORE.name, "the anomaly scores"))
    layout = converted(shared, AnomalyScores, label=label, positive=positive, score_column=scores)
    if label is not None and positive is not None and positive not in NEGATIVES:
        layout = replace(layout, negatives=other_labels(finder, label, positive, may_lack_positives=True))
    return Discovery("outlier", layout)


def anomaly_labels(finder: Finder) -> tuple[str | None, str | None]:
    """The column that marks anomalies, and the value that does if it is not 1 or true."""
    label = finder.role("label", _LABEL_NAMES)
    positive = finder.flags.positive
    return label, keys_of([positive])[0] if positive else None


def _locate_outliers(finder: Finder, threshold: Calibration, layout: AnomalyScores) -> AnomalyScores:
    return replace(layout, score_column=finder.needed(SCORE.name, SCORE.meaning, known.ANOMALY_SCORES))


def _locate_anomaly_labels(finder: Finder, threshold: Calibration, calibrated: AnomalyScores) -> AnomalyScores:
    """The scores do not depend on how the labels are spelt, so a later file may mark anomalies otherwise."""
    layout = locate_label(finder, threshold, calibrated, _LABEL_NAMES)
    if any(layout.label in level.columns for level in _flag_columns(finder)):
        # The label of calibration was named as the column that predict writes.
        require(
            finder.flags.label is None,
            "the label has the name of a column that predict wrote. Join it under another name with --truth FILE",
        )
        layout = replace(layout, label=None)
    if finder.flags.positive is None:
        return layout
    positive = keys_of([finder.flags.positive])[0]
    return layout if positive == layout.positive else replace(layout, positive=positive, negatives=())


def _check_outliers(file: Calibration) -> None:
    must(file.columns.score_column, "the column of anomaly scores is missing")


def _flag_columns(finder: Finder) -> list[LevelColumns]:
    # In a raw file, a column named outlier is the label.
    return find_levels(finder, (OUTLIER,)) if finder.lookup(P_VALUE) else []


@dataclass(frozen=True)
class ScoreReader(ReaderSettings[AnomalyScores]):
    @cached_property
    def _label_reader(self) -> LabelReader:
        return LabelReader(converted(self.layout, ClassScores), self.classes)

    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        return shared_request(self, Request(), others, passed)

    def extract(self, chunk: Chunk) -> ScoreRows:
        rows = ScoreRows(len(chunk))
        if (name := self.layout.score_column) is not None:
            rows.score = read_role(self, chunk, SCORE, name)
        read_shared(self, chunk, rows)
        if self.label_columns:
            rows.marks, rows.labelled, _ = self._label_reader.marks(chunk)
            check_labels(self, chunk, rows)
        return rows


@findings_of.register
def _anomaly_findings(rows: ScoreRows, recipe: Recipe) -> Failures:
    layout = converted(recipe.columns, AnomalyScores)
    oddness = -rows.score if recipe.params.get(DIRECTION.name) == "low" else rows.score
    if runs_backwards(oddness[None], rows.marks):
        remedy = "Check --param direction, and that --positive names the anomalies"
        yield backwards([layout.score_column], layout.truth_columns, remedy)


def _calibrate_outliers(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    tuned = set_aside(plan, run)
    scoring = OutlierScoring(tuned.recipe, method_of(tuned.recipe))
    scored = score_rows(tuned, partial(_score_normal_rows, scoring), options, run)
    calibrator = by_rank(scoring.recipe, scored, scoring.sides, keep_scores=True)
    fit = split_conformal(scoring.recipe, scored, scoring.sides, calibrator, options.alpha, tuned.rows)
    require_enough_rows(fit, units_of(scoring.recipe, "normal rows"), "Nothing is kept or flagged there", run)
    return finish(tuned, fit.with_stored_scores(), scored.scores[None], run)


def _score_normal_rows(scoring: OutlierScoring, rows: ScoreRows) -> Scored:
    rows = rows.with_labels()
    if rows.has_labels:
        rows = rows.take(~rows.marks[0])
    return with_scores(scoring.recipe, rows, scoring.scores(rows, Purpose.CALIBRATION))


def _outliers_guarantee(threshold: Calibration, adapting: bool) -> str:
    claim = f"At least {promised_levels(threshold)} of new normal rows are not flagged"
    return usual_guarantee(threshold, adapting, claim, EACH_GROUP, each_example_counts_once(threshold))


def _describe(threshold: Calibration) -> Description:
    return Description("nothing kept or flagged", units_of(threshold, "normal rows"))


# Distinct p-values, and how many rows have each.
Counted: TypeAlias = tuple[Array, Array]


class OutlierOutputs:
    def __init__(self, predictor: SplitPredictor[OutlierScoring], job: Job) -> None:
        self._predictor = predictor
        self._suffixes = suffixes_for(predictor.alphas)

    def columns(self, rows: ScoreRows, regions: Sequence[Array], tally: Counter[str]) -> Iterator[Column]:
        yield P_VALUE, to_arrow(_p_values(self._predictor, rows))
        for suffix, flags in zip(self._suffixes, regions, strict=True):
            yield OUTLIER + suffix, to_arrow(flags)

    def warn(self, tally: Counter[str], run: Run) -> None:
        """Any share of the rows may be outliers."""


def _p_values(predictor: SplitPredictor[OutlierScoring], rows: ScoreRows) -> Array:
    cells = np.broadcast_to(cells_of_rows(rows), rows.count)
    return predictor.scores(None).p_values(cells, predictor.scoring.least_oddness(rows), 1.0)


class Discoveries:
    """Under --fdr, both the predictor and its outputs: one cut on the p-values, which follows from them all."""

    def __init__(self, predictor: SplitPredictor[OutlierScoring], whole: WholeInput, fdr: float) -> None:
        self.threshold, self.alphas = predictor.threshold, predictor.alphas
        self.cells, self.scoring = predictor.cells, predictor.scoring
        self._predictor = predictor

        def counted(rows: ScoreRows) -> Counted:
            """There are only as many p-values as calibration rows."""
            return np.unique(_p_values(predictor, predictor.cells.placed(rows)), return_counts=True)

        self._cut = discovery_cut(*whole.folded(counted, _merged), fdr)

    def predict(self, rows: ScoreRows) -> list[Array]:
        return [_p_values(self._predictor, rows)]

    def columns(self, rows: ScoreRows, regions: Sequence[Array], tally: Counter[str]) -> Iterator[Column]:
        (p_values,) = regions
        yield P_VALUE, to_arrow(p_values)
        yield OUTLIER, to_arrow(p_values <= self._cut)

    def warn(self, tally: Counter[str], run: Run) -> None:
        """Any share of the rows may be outliers."""


def _merged(first: Counted, second: Counted) -> Counted:
    values, places = np.unique(np.append(first[0], second[0]), return_inverse=True)
    return values, np.bincount(places, np.append(first[1], second[1]), len(values))


def _outlier_first_pass(threshold: Calibration, options: PredictOptions) -> FirstPass | None:
    return partial(Discoveries, fdr=options.fdr) if options.fdr else None


def _outlier_outputs(predictor: SplitPredictor[OutlierScoring] | Discoveries, job: Job) -> Outputs:
    return predictor if isinstance(predictor, Discoveries) else OutlierOutputs(predictor, job)


class OutlierMeasure:
    def __init__(self, finder: Finder, measured: Measured[ScoreReader]) -> None:
        self.measured = measured
        # It tells whether the flags were cut at alpha, or by --fdr.
        self._p_value = finder.lookup(P_VALUE) if measured.fitted and measured.written else None

    def request(self) -> Request:
        p_values = [] if self._p_value is None else [self._p_value]
        return Request(self.measured.request(*p_values).columns, p_values)

    def add(self, chunk: Chunk, rows: ScoreRows, slices: Slices) -> Totals:
        slices |= self.measured.gate_cells(rows) | {"overall": whole(rows.count)}
        written = [self._read_flags(chunk, level) for level in self.measured.written]
        totals = Totals()
        for level, flags in enumerate(written or self.measured.predicted(rows)):
            totals.add(level, item_outcome(marked_counts(rows, flags)), slices)
        return totals

    def _read_flags(self, chunk: Chunk, level: LevelColumns) -> Array:
        flags = level.flags(chunk)
        if self._p_value is not None and level.alpha is not None:
            p_values = finite_numbers(chunk, self._p_value)
            # The slack is for p-values that were saved again as float32.
            misplaced = np.where(flags, p_values > level.alpha * (1 + SLACK), p_values < level.alpha * (1 - SLACK))
            if not chunk.faulty:
                chunk.tally["not_at_alpha"] += int(np.count_nonzero(misplaced))
        return flags

    def finish(self, totals: Totals, slicing: Slicing, source: Source, run: Run) -> Findings:
        content: dict[str, Any] = {"kind": "outlier", "controlled": "coverage"}
        alphas = self.measured.alphas
        if run.tally["not_at_alpha"]:
            content["guarantee"] = discovery_guarantee(None)
            alphas = [None] * len(alphas)
        sums = totals.by_level(alphas)
        content["levels"] = [level_figures(level, _flag_figures, slicing) for level in sums]
        return Findings(content, sums)

    def check(self, check: Check) -> dict[str, Any]:
        if check.sums[0].alpha is None:
            raise no_test(
                "the flags were not cut at alpha. They are of another threshold, or of --fdr, whose promise is an "
                "average over runs that no one run can refute. The p-values can be tested on the raw scores"
            )
        return gate(coverage_tests(check, _normal_passed), check.false_alarm_rate)


def _normal_passed(sums: Sums, side: Side | None) -> tuple[Array, Array]:
    return sums.count("labelled", false=["positive", "kept"]), sums.count("labelled", false=["positive"])


def _flag_figures(sums: Sums) -> Figures:
    figures = coverage_figures(sums, _normal_passed) | item_figures(sums)
    return figures | {
        "flagged": sums.count("kept"),
        "anomalies": sums.count("labelled", "positive"),
        "found": sums.count("labelled", "positive", "kept"),
        "false_discovery_rate": 1 - figures["precision"],
    }


def _written_flags(finder: Finder, threshold: Calibration) -> list[LevelColumns]:
    levels = _flag_columns(finder)
    if len(levels) == 1 and levels[0].alpha is None:
        # --fdr writes one column, however many levels the threshold has.
        return [replace(levels[0], alpha=threshold.alphas[0])]
    return calibrated_levels(finder, threshold, levels) if levels else []


OUTLIERS = Kind(
    name="outlier",
    title="The method for anomalies",
    methods=_OUTLIER_METHODS,
    options=_outlier_options,
    scoring=OutlierScoring,
    spec=AnomalyScores,
    find=_find_outliers,
    locate=_locate_outliers,
    locate_labels=_locate_anomaly_labels,
    check_file=_check_outliers,
    reader=ScoreReader.of,
    first_pass=_outlier_first_pass,
    outputs=_outlier_outputs,
    calibrate=_calibrate_outliers,
    guarantee=_outliers_guarantee,
    describe=_describe,
    written=_written_flags,
    measure=OutlierMeasure,
    params=(DIRECTION, TUNING),
)
