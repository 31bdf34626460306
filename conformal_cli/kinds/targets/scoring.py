"""Several targets: a row scores as its worst target does, and the one limit widens every target's interval."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import Any, ClassVar, TypeAlias

import numpy as np
from msgspec import structs

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import Scores
from conformal_cli.core.conformal import LevelLimits, Levels
from conformal_cli.core.draws import Purpose
from conformal_cli.core.limits import Limits
from conformal_cli.core.rows import NumberRows
from conformal_cli.errors import abridged
from conformal_cli.io.scan import Run
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.calibrating import (
    TOO_FEW_ROWS_EFFECT,
    IntervalComparison,
    figures_of_intervals,
    interval_costs,
    interval_tuning_share,
    learn_intervals,
)
from conformal_cli.kinds.intervals.scoring import UNBOUNDED, IntervalMethod, IntervalScoring, intervals_widening
from conformal_cli.kinds.kind import Candidate, Plan, Sample
from conformal_cli.kinds.predictor import SplitPredictor
from conformal_cli.kinds.promise import (
    EACH_GROUP,
    Description,
    each_example_counts_once,
    promised_share,
    units_of,
    usual_guarantee,
)
from conformal_cli.kinds.steps.fitting import Fit, by_rank, finish, require_enough_rows, split_conformal
from conformal_cli.kinds.steps.scoring import Scored, score_rows, with_scores
from conformal_cli.kinds.steps.tuning import tune
from conformal_cli.kinds.table import method_of, spec_of
from conformal_cli.kinds.targets.spec import TargetRows, Targets, target_names
from conformal_cli.layout import converted
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration, Learned, Recipe, StoredLayout
from conformal_cli.schema.strict import must

# How much the way there and back can lose, as a share of the terms.
_ROUNDING = 2.0**-50
_PLACES = 6

# Each has a number for each target and, where a method keeps them apart, for each of its sides.
_OFFSETS, _UNITS = "offsets", "units"
_WHERE = {None: "in their intervals", "upper": "at most their upper bounds", "lower": "at least their lower bounds"}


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


def _prefix(place: int) -> str:
    return f"target {place + 1}: "


def _learned_of(recipe: Recipe, place: int) -> Learned:
    prefix = _prefix(place)
    return {key.removeprefix(prefix): values for key, values in recipe.learned.items() if key.startswith(prefix)}


def target_recipes(recipe: Recipe) -> list[Recipe]:
    """Each target's, as if it were the only one."""
    return [
        recipe.changed(columns=converted(layout, StoredLayout)).with_learned(_learned_of(recipe, place))
        for place, layout in enumerate(converted(recipe.columns, Targets).per_target)
    ]


def _scalings_in(recipe: Recipe) -> list[Scaling]:
    return [Scaling(*pair) for pair in zip(recipe.learned[_OFFSETS], recipe.learned[_UNITS], strict=True)]


def with_learned(recipe: Recipe, targets: Sequence[Recipe], scalings: Sequence[Scaling]) -> Recipe:
    learned: dict[str, Sequence[float]] = {
        _OFFSETS: [scaling.offset for scaling in scalings],
        _UNITS: [scaling.unit for scaling in scalings],
    }
    for place, own in enumerate(targets):
        learned |= {_prefix(place) + key: values for key, values in own.all_learned.items()}
    # The targets share their features and tuning rows, and so their categories.
    return recipe.with_learned(learned).changed(categories=targets[0].categories)


def check_keys(file: Recipe) -> None:
    """Raise ValueError unless `target_recipes` can be made of the file."""
    prefixes = tuple(map(_prefix, range(len(file.columns.targets))))
    stray = [key for key in file.all_learned if key not in (_OFFSETS, _UNITS) and not key.startswith(prefixes)]
    must(not stray, "something was learned for a target that is not listed")
    for place in range(len(prefixes)):
        own = _learned_of(file, place)
        if "scale_pred" in own or "scale_error" in own:
            knots, errors = own.get("scale_pred", ()), own.get("scale_error", ())
            must(0 < len(knots) == len(errors), "the scale's knots do not pair up")
            must(all(low < high for low, high in pairwise(knots)), "knots are out of order")
            must(min(errors) > 0, "a scale is not above 0")


def check_scalings(file: Recipe, count: int) -> None:
    offsets, units = file.learned.get(_OFFSETS, ()), file.learned.get(_UNITS, ())
    must(len(offsets) == len(units) == count, "the offsets and units do not fit the targets")
    must(min(units) > 0, "a target's unit is not above 0")


# An interval for each target.
Box: TypeAlias = list[Intervals]


class TargetsScoring:
    unseen_limit = math.inf
    output_name = "the first target's prediction"
    slack_unit = 1.0

    def __init__(self, recipe: Recipe, method: IntervalMethod) -> None:
        self.recipe, self.method = recipe, method
        # Sides that a method keeps apart are scaled apart, and then share the one limit as the targets do.
        self.sides: tuple[Side | None, ...] = (recipe.side,)

    @cached_property
    def targets(self) -> list[IntervalScoring]:
        return [IntervalScoring(recipe, self.method) for recipe in target_recipes(self.recipe)]

    @cached_property
    def scalings(self) -> list[dict[Side | None, Scaling]]:
        """For each target, by side."""
        in_turn = iter(_scalings_in(self.recipe))
        return [{side: next(in_turn) for side in scoring.sides} for scoring in self.targets]

    def each_target(self, rows: TargetRows) -> Iterator[tuple[IntervalScoring, NumberRows]]:
        return zip(self.targets, rows.each, strict=True)

    def scores(self, rows: TargetRows, stage: Purpose) -> Scores:
        def scaled() -> Iterator[Array]:
            for (scoring, own), scalings in zip(self.each_target(rows), self.scalings, strict=True):
                scores = scoring.scores(own, stage)
                yield from (scaling.joint(scores[side]) for side, scaling in scalings.items())

        return {self.recipe.side: reduce(np.maximum, scaled())}

    def regions(self, rows: TargetRows, levels: Levels) -> list[Box]:
        return [self._box(rows, limits) for limits in levels.values()]

    def _box(self, rows: TargetRows, limits: LevelLimits) -> Box:
        joint = limits[self.recipe.side]
        return [
            scoring.region(own, {side: scaling.limits(joint) for side, scaling in scalings.items()})
            for (scoring, own), scalings in zip(self.each_target(rows), self.scalings, strict=True)
        ]

    def output(self, rows: TargetRows) -> Array:
        return self.targets[0].output(rows.targets[0])

    def watched(self, scores: Scores) -> Array:
        return scores[self.recipe.side]


def all_held(held: Iterable[Array]) -> Array:
    """A box covers a row if each target's interval holds its label."""
    return reduce(np.logical_and, held)


def any_empty(box: Box) -> Array:
    return reduce(np.logical_or, (intervals.empty for intervals in box))


def calibrate_targets(plan: Plan, options: CalibrateOptions, run: Run) -> Calibration:
    tuned = tune(plan, TargetsComparison(plan.recipe, options), options, run)
    scoring = _targets_scoring(tuned.recipe)
    scored = score_rows(tuned, partial(_score_targets, scoring), options, run)
    fit = _fit_targets(scoring, scored, options.alpha, tuned.rows)
    require_enough_rows(fit, units_of(scoring.recipe), TOO_FEW_ROWS_EFFECT, run)
    return finish(tuned, fit, scored.scores[scoring.recipe.side], run)


def _targets_scoring(recipe: Recipe) -> TargetsScoring:
    return TargetsScoring(recipe, method_of(recipe))


def _score_targets(scoring: TargetsScoring, rows: TargetRows) -> Scored:
    rows = rows.with_labels()
    return with_scores(scoring.recipe, rows, scoring.scores(rows, Purpose.CALIBRATION), scoring.output(rows))


def _fit_targets(scoring: TargetsScoring, scored: Scored, alphas: Sequence[float], tuning: TargetRows | None) -> Fit:
    calibrator = by_rank(scoring.recipe, scored, scoring.sides, slack_unit=scoring.slack_unit)
    return split_conformal(scoring.recipe, scored, scoring.sides, calibrator, alphas, tuning)


class TargetsComparison:
    def __init__(self, recipe: Recipe, options: CalibrateOptions) -> None:
        self._alphas = options.alpha
        self._one_target = IntervalComparison(recipe, options)
        self.cost_name = f"relative {self._one_target.cost_name}"
        self.cost_figure = self._one_target.cost_figure

    @property
    def not_tried(self) -> str | None:
        return self._one_target.not_tried

    def candidates(self, recipe: Recipe, sample: Sample[TargetRows]) -> list[Candidate]:
        """Those that suit every target."""
        by_target = []
        for place, (scoring, own) in enumerate(_targets_scoring(recipe).each_target(sample.rows)):
            alone = Sample(own, sample.cut, sample.least_predictions[place : place + 1], sample.labelled_in_all)
            candidates = self._one_target.candidates(scoring.recipe, alone)
            by_target.append({candidate.name: candidate for candidate in candidates})
        shared = [first for name, first in by_target[0].items() if all(name in own for own in by_target)]
        return [structs.replace(first, recipe=_with_all_targets(recipe, first.recipe)) for first in shared]

    def tuning_share(self, recipe: Recipe) -> float:
        return interval_tuning_share(recipe, learns=True)

    def learn(self, recipe: Recipe, tuning: TargetRows) -> Recipe:
        """One scaling serves every level, so that the levels stay nested."""
        joint = _targets_scoring(recipe)
        shares = [alpha / len(joint.targets) for alpha in self._alphas]
        recipes, scalings = [], []
        for untuned, own in joint.each_target(tuning):
            scoring = IntervalScoring(learn_intervals(untuned, own, shares), joint.method)
            scores = scoring.scores(own, Purpose.CALIBRATION)
            miss_rate = float(np.median(shares)) / len(scoring.sides)
            recipes.append(scoring.recipe)
            scalings += [Scaling.learned(scores[side], miss_rate, scoring.tracks_logarithm) for side in scoring.sides]
        return with_learned(recipe, recipes, scalings)

    def fit(self, recipe: Recipe, rows: TargetRows, alphas: Sequence[float], tuning: TargetRows) -> SplitPredictor[Any]:
        scoring = _targets_scoring(recipe)
        return SplitPredictor(_fit_targets(scoring, _score_targets(scoring, rows), alphas, tuning).threshold, scoring)

    def costs(self, recipe: Recipe, region: Box, rows: TargetRows, alpha: float) -> Array:
        """The mean over the targets, each in units of its mean absolute error, which no method changes."""
        pairs = zip(_targets_scoring(recipe).each_target(rows), region, strict=True)
        share = alpha / len(region)
        return np.mean(
            [interval_costs(scoring, ends, own, share) / _mean_error(own) for (scoring, own), ends in pairs], axis=0
        )

    def figures(self, recipe: Recipe, region: Box, rows: TargetRows, alpha: float) -> dict[str, Array]:
        held, widths = [], []
        for (_, own), intervals in zip(_targets_scoring(recipe).each_target(rows), region, strict=True):
            held.append(intervals.hold(own.label))
            widths.append(intervals.widths / _mean_error(own))
        costs = self.costs(recipe, region, rows, alpha)
        return figures_of_intervals(all_held(held), np.mean(widths, axis=0), any_empty(region), costs)


def _with_all_targets(recipe: Recipe, first: Recipe) -> Recipe:
    """The first target's recipe, with the columns that it uses for every target."""
    used = ["label", *(role.name for role in first.columns.roles)]
    layout = recipe.columns
    targets = tuple({role: name for role, name in target.items() if role in used} for target in layout.targets)
    return first.changed(columns=replace(layout, targets=targets, features=first.columns.features))


def _mean_error(rows: NumberRows) -> float:
    return float(np.abs(rows.label - rows.output).sum()) / max(rows.count, 1) or 1.0


def targets_guarantee(threshold: Calibration, adapting: bool) -> str:
    subject = f"The true values of {abridged(target_names(spec_of(threshold)))}"
    claim = f"{subject} are all {_WHERE[threshold.side]} at once for {promised_share(threshold, adapting)} of new rows"
    return usual_guarantee(threshold, adapting, claim, EACH_GROUP, each_example_counts_once(threshold))


def describe_targets(threshold: Calibration) -> Description:
    widening = [
        effect | {"feature": f"{effect['feature']} (for {name})"}
        for name, recipe in zip(target_names(spec_of(threshold)), target_recipes(threshold), strict=True)
        for effect in intervals_widening(recipe)
    ]
    return Description(UNBOUNDED, units_of(threshold), widening=widening)
