"""Ready-made scores. With no method, a later file decides whether they give sets or intervals."""

import math
from functools import partial
from typing import Any

from conformal_cli import names as known
from conformal_cli.columns.find_classes import given_classes, match_classes, matched_to_classes, name_classes
from conformal_cli.columns.find_probs import Found, check_class_names, find_probabilities
from conformal_cli.columns.finder import Finder
from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.rows import ClassRows
from conformal_cli.core.ties import SLACK
from conformal_cli.errors import DataError, listed, pasted
from conformal_cli.io.scan import Run
from conformal_cli.kinds.cells import Cells
from conformal_cli.kinds.intervals.columns import interval_columns
from conformal_cli.kinds.intervals.kind import INTERVALS
from conformal_cli.kinds.intervals.scoring import INTERVAL_METHODS
from conformal_cli.kinds.kind import Discovery, Kind, Plan, locate_class_scores
from conformal_cli.kinds.level_columns import INTERVAL_LOWER, SET, LevelColumns, calibrated_levels, find_levels
from conformal_cli.kinds.method import AUTO_METHOD, Method, by_name
from conformal_cli.kinds.options import Accepted, adapting, taking, weighting
from conformal_cli.kinds.predictor import PlainForm, SplitPredictor
from conformal_cli.kinds.promise import EACH_GROUP, Description, promised_share, units_of, usual_guarantee
from conformal_cli.kinds.sets.calibrating import review_sets, scored_classes, with_covered
from conformal_cli.kinds.sets.columns import ClassReader
from conformal_cli.kinds.sets.kind import SETS
from conformal_cli.kinds.sets.methods import SET_METHODS
from conformal_cli.kinds.steps.fitting import by_rank, finish, split_conformal
from conformal_cli.kinds.steps.scoring import Scored, score_rows
from conformal_cli.kinds.steps.tuning import set_aside
from conformal_cli.kinds.table import method_of
from conformal_cli.layout import PRED, SCORE, ClassScores, GivenScores, Layout, Predictions, converted
from conformal_cli.options import CalibrateOptions, require
from conformal_cli.schema.calibration import Calibrated, Calibration, Entry, Recipe, ScoreList
from conformal_cli.schema.strict import must
from conformal_cli.values.keys import keys_of, natural_order

# The threshold file's `task` and `method`, while they wait for that file.
_UNDECIDED_TASK = "scores"
_GIVEN = "given"


class UndecidedScoring:
    sides: tuple[Side | None, ...] = (None,)
    unseen_limit = math.inf
    slack_unit = 0.0
    form = PlainForm()
    tracks_logarithm = False

    def __init__(self, recipe: Recipe, method: Method) -> None:
        self.recipe, self.method = recipe, method

    def scores(self, rows: ClassRows, stage: Purpose) -> Scores:
        return {None: rows.output}

    def regions(self, rows: ClassRows, levels: Levels) -> list[None]:
        raise NotImplementedError("a file of the model's output must first decide between sets and intervals")

    def watched(self, scores: Scores) -> Array:
        return scores[None]


def _undecided_options(recipe: Recipe) -> Accepted:
    accepted = taking("--delta", "--per-class", "--keep-scores") | weighting(recipe) | adapting(recipe)
    accepted["--example"] = (
        "--example needs to know the --method of ready-made scores. If they are a retriever's, pass --method hit, "
        "and the relevant items with --label COL or --truth FILE"
    )
    return accepted


def as_sets(threshold: Calibrated) -> Calibrated:
    if threshold.task != _UNDECIDED_TASK:
        return threshold

    def shifted(lists: list[ScoreList]) -> list[ScoreList]:
        # The default method holds 1 - p as -p.
        return [stored.changed(values=[value - 1 for value in stored.values]) for stored in lists]

    decided = threshold.changed(task=SETS.name, method=SETS.default_method, score_range=None)
    return decided.changed(scores=shifted(threshold.scores), windows=shifted(threshold.windows))


def as_sets_of_probabilities(threshold: Calibrated, name: str) -> Calibrated:
    if threshold.score_range and threshold.score_range[1] > 1 + SLACK:
        raise DataError(
            f"{name} holds probabilities, but the calibration scores reach {threshold.score_range[1]:g}, so they are "
            "not 1 - p. Calibrate again with the right --method"
        )
    return as_sets(threshold)


def as_intervals(threshold: Calibrated) -> Calibrated:
    if threshold.task != _UNDECIDED_TASK:
        return threshold
    return threshold.changed(task=INTERVALS.name, method=INTERVALS.default_method, score_range=None)


def bind_ready_made(threshold: Calibrated, finder: Finder, layout: Layout) -> tuple[Calibrated, Layout]:
    require(not finder.flags.partial, "--partial needs a threshold that was calibrated with it, not ready-made scores")
    labels = keys_of(threshold.classes or []) or finder.distinct(layout.label)
    if threshold.task != INTERVALS.name and not finder.flags.pred:
        found = find_probabilities(finder, labels, layout.taken)
        if found is not None:
            return _bind_sets(threshold, finder, *name_classes(finder, converted(layout, ClassScores), found, labels))
    if threshold.task == SETS.name or threshold.per_class:
        raise finder.missing({"the class probabilities": ["--probs COLS"]})
    return _bind_intervals(as_intervals(threshold), finder, converted(layout, Predictions))


def _bind_intervals(threshold: Calibrated, finder: Finder, layout: Predictions) -> tuple[Calibrated, Layout]:
    layout = interval_columns(finder, layout, threshold.method)
    # Nothing could be learned from ready-made scores, so the column that spares the learning is needed.
    if (role := INTERVAL_METHODS[threshold.method].learns_unless) is not None:
        layout = layout.with_roles({role: finder.needed(role.name, role.meaning)})
    return threshold, layout


def _bind_sets(
    threshold: Calibrated, finder: Finder, layout: ClassScores, classes: list[str]
) -> tuple[Calibrated, Layout]:
    threshold = as_sets_of_probabilities(threshold, finder.source.name)
    if not threshold.per_class:
        return threshold.changed(classes=list(classes)), layout
    match = match_classes(classes, threshold.classes or [])
    if match.missing:
        raise finder.error(f"there is no probability for the class {listed(match.missing)}. Correct --probs")
    uncalibrated = [name for name, key in zip(classes, match.keys, strict=True) if key in match.new]
    names = [*(threshold.classes or []), *uncalibrated]
    entries = threshold.thresholds + _unbounded_entries(threshold, uncalibrated)
    return threshold.changed(classes=names, thresholds=entries), matched_to_classes(finder, layout, names)


def _unbounded_entries(threshold: Calibration, classes: list[str]) -> list[Entry]:
    cells = Cells.of(threshold)
    return [
        Entry(alpha=alpha, n=0, rank=1, threshold=math.inf, group=cells.naming(first)["group"], class_=name)
        for alpha in threshold.alphas
        for first in range(0, cells.known, cells.width)
        for name in classes
    ]


def ready_made_column(finder: Finder, layout: Layout, found: Found | None) -> str | None:
    """The ready-made scores, if there are any. A plain `score` counts only where no label could be scored anew."""
    if finder.flags.probs or finder.flags.pred or finder.flags.quantile_columns:
        return None
    column = finder.role(SCORE.name)
    plainly_named = column is None and layout.label is None
    if plainly_named:
        column = next(iter(finder.named(["score"])), None)
    if column is None or finder.flags.score_column is not None:
        return column
    pred = finder.role(PRED.name)
    if (plainly_named or layout.label is not None) and (found or pred):
        other = f"--probs {pasted(found.choice)}" if found else f"--pred {pasted(pred)}"
        problem = f"it can be read in two ways. Choose with --score-column {pasted(column)} or {other}"
        raise finder.not_found(problem, ["--score-column COL", "--probs COLS" if found else "--pred COL"])
    # Beside a predicted class, or a mark on the rows that are right, a plain `score` may be the model's own.
    if plainly_named and finder.named(known.TOP_CLASS + known.TRUTH_MARKS + known.RELEVANCE):
        return None
    return column


def find_ready_made(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery[ClassScores]:
    """--score-column names them."""
    method = options.method
    learns = method in SET_METHODS and (SET_METHODS[method].learn is not None or SET_METHODS[method].ordered)
    learns = learns or (method in INTERVAL_METHODS and INTERVAL_METHODS[method].has_features)
    require(
        method != AUTO_METHOD and not learns, f"--method {method} needs the model's own output, not ready-made scores"
    )
    require(not finder.flags.partial, "--partial describes probabilities, not ready-made scores. Leave it out")
    layout = converted(shared, GivenScores, example=finder.role("example"), score_column=finder.role(SCORE.name))
    if not options.per_class:
        return Discovery(method or _GIVEN, layout)
    label = finder.needed("label", "the true class")
    classes = given_classes(finder) or sorted(finder.survey.distinct(label), key=natural_order)
    check_class_names(finder, classes)
    return Discovery(method or _GIVEN, layout.with_label(label), classes)


def _check_ready_made(file: Calibration) -> None:
    must(file.score_range, "ready-made scores need their score_range")


def _calibrate_ready_made(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    tuned = set_aside(plan, run)
    scoring = UndecidedScoring(tuned.recipe, method_of(tuned.recipe))
    scored = score_rows(tuned, partial(_take_scores, scoring), options, run)
    calibrator = by_rank(scoring.recipe, scored, scoring.sides, options.keep_scores)
    fit = split_conformal(scoring.recipe, scored, scoring.sides, calibrator, options.alpha, tuned.rows).with_windows()
    if options.keep_scores:
        fit = fit.with_stored_scores()
    covered = review_sets(fit, SplitPredictor[Any](fit.threshold, scoring), run)
    scores = scored.scores[None]
    threshold = with_covered(finish(tuned, fit, scores, run), tuned, covered)
    return threshold.changed(score_range=(float(scores.min()), float(scores.max())))


def _take_scores(scoring: UndecidedScoring, rows: ClassRows) -> Scored:
    rows = rows.with_labels()
    return scored_classes(scoring.recipe, rows, scoring.scores(rows, Purpose.CALIBRATION))


def _written_sets_or_intervals(finder: Finder, threshold: Calibration) -> list[LevelColumns]:
    return calibrated_levels(finder, threshold, find_levels(finder, (SET, INTERVAL_LOWER)))


def _undecided_guarantee(threshold: Calibration, adapting: bool) -> str:
    claim = f"The set or interval holds the truth for {promised_share(threshold, adapting)} of new rows"
    return usual_guarantee(threshold, adapting, claim, EACH_GROUP)


def _describe(threshold: Calibration) -> Description:
    return Description("every class", units_of(threshold))


READY_MADE = Kind(
    name=_UNDECIDED_TASK,
    title="Ready-made scores",
    methods=by_name(
        Method(
            _GIVEN,
            "scores as they are",
            paper="Vovk (2012), Conditional Validity of Inductive Conformal Predictors",
        )
    ),
    options=_undecided_options,
    scoring=UndecidedScoring,
    spec=ClassScores,
    find=find_ready_made,
    locate=locate_class_scores,
    check_file=_check_ready_made,
    reader=ClassReader.of,
    outputs=SETS.outputs,
    calibrate=_calibrate_ready_made,
    guarantee=_undecided_guarantee,
    describe=_describe,
    written=_written_sets_or_intervals,
    measure=SETS.measure,
)
