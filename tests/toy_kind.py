"""An upper bound on a count. Not part of the product: test_structure.py adds it to a copy, as a new kind would be."""

import math

import numpy as np

from conformal_cli.columns.probabilities import raw_numbers
from conformal_cli.core.draws import Purpose
from conformal_cli.kinds.intervals.columns import NumberReader
from conformal_cli.kinds.kind import Discovery, Kind
from conformal_cli.kinds.level_columns import calibrated_levels, find_levels, suffixes_for
from conformal_cli.kinds.measure import Findings, Totals, coverage_figures, coverage_tests, level_figures
from conformal_cli.kinds.method import Method, by_name
from conformal_cli.kinds.options import NO_SIZE, output_columns
from conformal_cli.kinds.predictor import cells_of_rows
from conformal_cli.kinds.promise import EACH_GROUP, Description, promised_levels, units_of, usual_guarantee
from conformal_cli.kinds.steps.fitting import by_rank, finish, require_enough_rows, split_conformal
from conformal_cli.kinds.steps.scoring import score_rows, with_scores
from conformal_cli.kinds.steps.tuning import set_aside
from conformal_cli.kinds.sums import Outcome, gate, whole
from conformal_cli.kinds.table import scoring_of
from conformal_cli.layout import PRED, Predictions, converted
from conformal_cli.schema.strict import must
from conformal_cli.values.arrays import to_arrow

AT_MOST = "at_most"


class CountScoring:
    sides = (None,)
    unseen_limit = math.inf
    slack_unit = 0.0

    def scores(self, rows, stage):
        return {None: rows.label - np.round(rows.output)}

    def regions(self, rows, levels):
        return [np.round(rows.output) + limits[None].loosest[cells_of_rows(rows)] for limits in levels.values()]

    def watched(self, scores):
        return scores[None]


def find(finder, shared, options):
    label, pred = finder.needed("label", "the count"), finder.needed(PRED.name, PRED.meaning)
    return Discovery("count", converted(shared, Predictions, label=label, pred=pred))


def calibrate(plan, options, run):
    tuned = set_aside(plan, run)
    recipe, scoring = tuned.recipe, scoring_of(tuned.recipe)

    def score(rows):
        rows = rows.with_labels()
        return with_scores(recipe, rows, scoring.scores(rows, Purpose.CALIBRATION))

    scored = score_rows(tuned, score, options, run)
    calibrator = by_rank(recipe, scored, scoring.sides)
    fit = split_conformal(recipe, scored, scoring.sides, calibrator, options.alpha, tuned.rows)
    require_enough_rows(fit, "rows", "Their counts have no bound", run)
    return finish(tuned, fit, scoring.watched(scored.scores), run)


def guarantee(threshold, adapting):
    claim = f"At least {promised_levels(threshold)} of new counts are within their bound"
    return usual_guarantee(threshold, adapting, claim, EACH_GROUP)


class CountOutputs:
    def __init__(self, predictor, job):
        self._suffixes = suffixes_for(predictor.alphas)

    def columns(self, rows, regions, tally):
        for suffix, bounds in zip(self._suffixes, regions, strict=True):
            yield AT_MOST + suffix, to_arrow(bounds)

    def warn(self, tally, run):
        """No bound is suspect."""


class CountMeasure:
    def __init__(self, finder, measured):
        self.measured = measured

    def request(self):
        return self.measured.request()

    def add(self, chunk, rows, slices):
        slices |= self.measured.gate_cells(rows) | {"overall": whole(rows.count)}
        counts = rows.label if rows.has_labels else np.full(rows.count, np.nan)
        written = [raw_numbers(chunk, level.columns[0]) for level in self.measured.written]
        totals = Totals()
        for level, bounds in enumerate(written or self.measured.predicted(rows)):
            totals.add(level, Outcome({"labelled": ~np.isnan(counts), "covered": counts <= bounds}, {}), slices)
        return totals

    def finish(self, totals, slicing, source, run):
        sums = totals.by_level(self.measured.alphas)
        levels = [level_figures(level, coverage_figures, slicing) for level in sums]
        return Findings({"kind": "counts", "controlled": "coverage", "levels": levels}, sums)

    def check(self, check):
        return gate(coverage_tests(check), check.false_alarm_rate)


COUNTS = Kind(
    name="count_bound",
    title="The method for counts",
    methods=by_name(Method("count", "an upper bound on a count", paper="Lei and others (2018)")),
    options=lambda recipe: output_columns(recipe) | NO_SIZE,
    scoring=lambda recipe, method: CountScoring(),
    spec=Predictions,
    find=find,
    locate=lambda finder, threshold, layout: layout.with_roles({PRED: finder.needed(PRED.name, PRED.meaning)}),
    check_file=lambda file: must(file.columns.pred, "the column of predictions is missing"),
    reader=NumberReader.of,
    outputs=CountOutputs,
    calibrate=calibrate,
    guarantee=guarantee,
    describe=lambda threshold: Description("no bound", units_of(threshold)),
    written=lambda finder, threshold: calibrated_levels(finder, threshold, find_levels(finder, (AT_MOST,))),
    measure=CountMeasure,
)
