"""Intervals: each method gives a band, a row scores by its distance from it, and the limit widens it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import LevelLimits, Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.limits import Limits
from conformal_cli.core.ranks import exact
from conformal_cli.core.rows import NumberRows, summary
from conformal_cli.core.ties import Reach
from conformal_cli.errors import has_extra
from conformal_cli.kinds.intervals.bands import Band, Intervals
from conformal_cli.kinds.intervals.learned import FEWEST_ROWS, additive, feature_numbers, widening
from conformal_cli.kinds.kind import Sample
from conformal_cli.kinds.method import ANY_SCORE, TUNING, Method, Param, by_name, learned_arrays
from conformal_cli.kinds.predictor import PlainForm, Predictor, bounds_on
from conformal_cli.kinds.promise import EACH_GROUP, each_example_counts_once, promised_share, usual_guarantee
from conformal_cli.layout import LOWER, PRED, SCORE, SIGMA, UPPER, Check, Role
from conformal_cli.options import require
from conformal_cli.schema.calibration import Calibration, Learned, ParamValue, Recipe

_SCALE_BINS = 20
_SCALE_BIN_ROWS = 50
# A prediction this far below the usual one would stop a nightly run, or get an interval of no width.
_NEAR_ZERO = 50
_UNBOUNDED = Reach(np.array(np.inf))
UNBOUNDED = "unbounded intervals"
SUBJECTS = {
    None: "The interval holds the true value",
    "upper": "The true value is at most the upper bound",
    "lower": "The true value is at least the lower bound",
}


def _fit_scale(pred: Array, errors: Array) -> tuple[Array, Array]:
    """Knots of the mean absolute error as a function of the prediction."""
    order = np.lexsort((errors, pred))
    parts = np.array_split(order, int(np.clip(len(pred) // _SCALE_BIN_ROWS, 1, _SCALE_BINS)))
    knots, merged = np.unique([np.median(pred[part]) for part in parts], return_inverse=True)
    sums = np.bincount(merged, [errors[part].sum() for part in parts])
    means = sums / np.bincount(merged, [len(part) for part in parts])
    return knots, np.maximum(means, errors.mean() / 100 or 1.0)


# By the name of their role, or as a method learned them.
Numbers: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class IntervalMethod(Method):
    formula: Callable[[Numbers, Numbers], Band]
    needs: tuple[Role, ...]
    # Roles that it uses if a column has their common name, and those that it uses only if a flag names one.
    finds: tuple[Role, ...] = ()
    takes: tuple[Role, ...] = ()
    # With a column in this role, there is nothing to learn.
    learns_unless: Role | None = None
    # Whether, under these parameters, each end has a limit of its own.
    sides_apart: Callable[[Mapping[str, ParamValue]], bool] = lambda params: False
    # Whether the band has one centre. Its scores are then never negative, and its errors give a distribution.
    centred: bool = True
    # Whether its tables follow --features, and so are fitted by `boosting.py`.
    has_features: bool = False
    # Whether `auto` and `compare` may try it on these rows.
    suits: Callable[[Sample[NumberRows]], bool] = lambda sample: True


def absolute(rows: Numbers, learned: Numbers) -> Band:
    return Band(rows["pred"], rows["pred"])


def normalized(rows: Numbers, learned: Numbers) -> Band:
    scale = rows.get("sigma")
    if scale is None:
        scale = np.interp(rows["pred"], learned["scale_pred"], learned["scale_error"])
    return Band(rows["pred"], rows["pred"], scale)


def relative(rows: Numbers, learned: Numbers) -> Band:
    return Band(rows["pred"], rows["pred"], scale=rows["pred"])


def signed(rows: Numbers, learned: Numbers) -> Band:
    return Band(rows["pred"], rows["pred"], rows.get("sigma"))


def cqr(rows: Numbers, learned: Numbers) -> Band:
    return Band(rows["lower"], rows["upper"], rows.get("sigma"))


def _learn_scale(tuning: NumberRows) -> Learned:
    if not tuning.count:
        return {"scale_pred": [1.0], "scale_error": [1.0]}
    pred = tuning.numbers["pred"]
    knots, errors = _fit_scale(pred, np.abs(tuning.label - pred))
    return {"scale_pred": knots.tolist(), "scale_error": errors.tolist()}


def _safely_positive(sample: Sample[NumberRows]) -> bool:
    if not sample.rows.count:
        return False
    return sample.least_predictions[0] > float(np.median(sample.rows.numbers["pred"])) / _NEAR_ZERO > 0


INTERVAL_METHODS = by_name(
    IntervalMethod(
        "absolute",
        "prediction +- one width",
        paper="Lei and others (2018), Distribution-Free Predictive Inference for Regression",
        formula=absolute,
        needs=(PRED,),
    ),
    IntervalMethod(
        "normalized",
        "width follows --sigma, or a scale learned from the prediction",
        paper="Angelopoulos and Bates (2021), A Gentle Introduction to Conformal Prediction and Distribution-Free "
        "Uncertainty Quantification, section 2.3",
        formula=normalized,
        needs=(PRED,),
        finds=(SIGMA,),
        learn=_learn_scale,
        learns_unless=SIGMA,
    ),
    IntervalMethod(
        "relative",
        "width in proportion to the prediction",
        paper="Gibbs and Candès (2021), Adaptive Conformal Inference Under Distribution Shift, section 2.2",
        formula=relative,
        needs=(PRED,),
        checks={PRED: Check(lambda pred: pred > 0, "is not above 0, as the method relative needs. Use normalized")},
        suits=_safely_positive,
    ),
    IntervalMethod(
        "signed",
        "each side on its own, for skewed errors",
        paper="Barber, Candès, Ramdas and Tibshirani (2021), Predictive Inference with the Jackknife+, appendix A",
        formula=signed,
        needs=(PRED,),
        takes=(SIGMA,),
        sides_apart=lambda params: True,
        score_range=ANY_SCORE,
    ),
    IntervalMethod(
        "cqr",
        "corrects the quantile predictions --lower and --upper",
        paper="Romano, Patterson and Candès (2019), Conformalized Quantile Regression",
        params=(Param("symmetric", True),),
        variants=({"symmetric": False},),
        formula=cqr,
        needs=(LOWER, UPPER),
        takes=(SIGMA,),
        sides_apart=lambda params: params.get("symmetric") is False,
        centred=False,
        score_range=ANY_SCORE,
    ),
    IntervalMethod(
        "learned",
        "each end follows the prediction and any --features",
        paper="Romano, Patterson and Candès (2019), Conformalized Quantile Regression",
        params=(replace(TUNING, default=0.5),),
        formula=additive,
        needs=(PRED,),
        has_features=True,
        centred=False,
        suits=lambda sample: sample.rows.count >= 2 * FEWEST_ROWS and has_extra("learned"),
    ),
)


def _with_pair(rows: NumberRows, levels: Sequence[float], tail: float) -> NumberRows:
    """The columns nearest to `tail` and 1 - `tail` become the low and high prediction. Of two as near, the outer."""
    low = int(np.argmin(np.abs(np.array(levels) - tail).round(9)))
    from_top = int(np.argmin(np.abs(np.array(levels[::-1]) - (1 - tail)).round(9)))
    pair = {LOWER.name: rows.quantiles[low], UPPER.name: rows.quantiles[-1 - from_top]}
    return replace(rows, numbers=rows.numbers | pair)


def _as_bound(level: float) -> tuple[Side, float]:
    """A low quantile has at most its share below it, and a high one at least its share. This is the side and alpha."""
    return ("lower", level) if level < 0.5 else ("upper", float(1 - exact(level)))


def bounds_by_side(levels: Sequence[float]) -> dict[Side, list[float]]:
    alphas: dict[Side, list[float]] = {}
    for side, alpha in map(_as_bound, levels):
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
        self._by_side = {side: load(bounds_on(threshold, side)) for side in bounds_by_side(levels)}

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
        bounds = map(_as_bound, self._wanted)
        return [np.minimum(ends[key], ends[median]) if median and key[0] == "lower" else ends[key] for key in bounds]


class IntervalScoring:
    sides: tuple[Side | None, ...] = (None,)
    unseen_limit = math.inf
    slack_unit = 0.0
    form = PlainForm()
    output_name = "the prediction"

    def __init__(self, recipe: Recipe, method: IntervalMethod) -> None:
        self.recipe, self.method, self.learned = recipe, method, learned_arrays(recipe)
        self.ready_made = recipe.columns.score_column is not None
        self._roles = {role.name for role in recipe.columns.roles}
        if recipe.side is not None:
            self.sides = (recipe.side,)
        elif method.sides_apart(recipe.params):
            self.sides = ("lower", "upper")
        self.tracks_logarithm = method.centred and self.sides == (None,)
        # With a grid of quantiles, each level has a score of its own.
        self.by_level = bool(recipe.columns.quantiles)
        # Ready-made scores have a sign only for a method that keeps the sides apart.
        self.has_residuals = method.centred and (not self.ready_made or method.sides_apart(recipe.params))

    def _own_numbers(self, rows: NumberRows) -> Numbers:
        """While methods are compared, the rows hold the columns of them all."""
        if rows.numbers.keys() <= self._roles or self.ready_made or self.by_level:
            return rows.numbers
        return {name: values for name, values in rows.numbers.items() if name in self._roles}

    def _with_features(self, rows: NumberRows) -> Numbers:
        numbers = self._own_numbers(rows)
        return {**numbers, **feature_numbers(self.recipe, rows)} if self.recipe.columns.features else numbers

    def tail(self, alpha: float) -> float:
        return alpha if self.recipe.side else alpha / 2

    def at_level(self, rows: NumberRows, alpha: float) -> NumberRows:
        return _with_pair(rows, self.recipe.columns.quantile_levels, self.tail(alpha)) if self.by_level else rows

    def score_name(self, alpha: float, side: Side | None) -> str | None:
        return f"{side or 'both'} at {self.tail(alpha):.10g}" if self.by_level else side

    def level_scores(self, rows: NumberRows, alphas: Sequence[float]) -> Scores:
        """By `score_name`, for these levels and those of the `quantile_tasks`."""
        scores: Scores = {}
        for scoring, own_alphas in [(self, alphas), *self.quantile_tasks()]:
            for alpha in own_alphas if self.by_level else own_alphas[:1]:
                by_side = scoring.scores(scoring.at_level(rows, alpha), Purpose.CALIBRATION)
                scores |= {scoring.score_name(alpha, side): by_side[side] for side in scoring.sides}
        return scores

    def quantile_tasks(self) -> list[tuple["IntervalScoring", list[float]]]:
        """A corrected quantile is a bound on one side. These are the tasks for them, with their alphas."""
        # Each level of --each takes many linear programs.
        levels = () if self.recipe.each else self.recipe.columns.quantile_levels
        return [
            (IntervalScoring(self.recipe.changed(side=side), self.method), alphas)
            for side, alphas in bounds_by_side(levels).items()
        ]

    def band(self, rows: NumberRows) -> Band:
        if self.by_level and LOWER.name not in rows.numbers:
            # What `drift` watches.
            rows = self.at_level(rows, 0)
        band = self.method.formula(self._with_features(rows), self.learned)
        band.was_float32 = rows.was_float32
        return band

    def scores(self, rows: NumberRows, stage: Purpose) -> Scores:
        if (given := rows.numbers.get(SCORE.name)) is not None:
            return {side: -given if side == "lower" else given for side in self.sides}
        band = self.band(rows)
        return {side: band.scores(rows.label, side) for side in self.sides}

    def regions(self, rows: NumberRows, levels: Levels) -> list[Intervals]:
        return self.nested([self.region(self.at_level(rows, alpha), limits) for alpha, limits in levels.items()])

    def nested(self, regions: list[Intervals]) -> list[Intervals]:
        return list(accumulate(regions, Intervals.with_all_of)) if self.by_level else regions

    def region(self, rows: NumberRows, limits: LevelLimits) -> Intervals:
        if None in limits:
            below = above = _reach(limits[None], rows)
        else:
            below = _reach(limits["lower"], rows) if "lower" in limits else _UNBOUNDED
            above = _reach(limits["upper"], rows) if "upper" in limits else _UNBOUNDED
        intervals = self.ends(self.band(rows), below, above)
        return intervals.in_whole_numbers() if self.recipe.whole else intervals

    def ends(self, band: Band, below: Reach, above: Reach) -> Intervals:
        return band.intervals(below, above, self.recipe.min, self.recipe.max)

    @property
    def method_learns(self) -> bool:
        given = self.ready_made or self.method.learns_unless in self.recipe.columns.roles
        return self.method.has_features or (self.method.learn is not None and not given)

    def centres(self, rows: NumberRows, alpha: float) -> Array:
        """The middle of the model's own two ends, or else its prediction."""
        return self.output(self.at_level(rows, alpha))

    def output(self, rows: NumberRows) -> Array:
        return summary(self._own_numbers(rows), rows.count)

    def watched(self, scores: Scores) -> Array:
        return scores[self.sides[-1]]


def _reach(limits: Limits, rows: NumberRows) -> Reach:
    if not limits.fixed:
        return Reach(limits.at(0 if rows.first_cells is None else rows.first_cells, np.arange(rows.count)))
    if rows.first_cells is not None:
        return Reach(limits.loosest.take(rows.first_cells))
    return limits.derived(_reach_of_only_cell)


def _reach_of_only_cell(table: Array) -> Reach:
    return Reach(np.array(table[0]))


def intervals_guarantee(threshold: Calibration, adapting: bool) -> str:
    claim = f"{SUBJECTS[threshold.side]} for {promised_share(threshold, adapting)} of new rows"
    return usual_guarantee(threshold, adapting, claim, EACH_GROUP, each_example_counts_once(threshold))


def intervals_widening(recipe: Recipe) -> list[dict[str, Any]]:
    return widening(recipe.learned, recipe.categories) if INTERVAL_METHODS[recipe.method].has_features else []
