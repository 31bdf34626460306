"""Trying each method on one model's rows, over repeated random splits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformal_cli.calibration.compared_rows import refuse_starved_groups
from conformal_cli.core import Array
from conformal_cli.core.draws import Purpose, combine, shuffled
from conformal_cli.core.rows import Rows
from conformal_cli.kinds.cells import recipe_groups
from conformal_cli.kinds.plan import Comparable, Plan
from conformal_cli.kinds.sample import Candidate, Sample
from conformal_cli.kinds.steps.tuning import learned_bins
from conformal_cli.kinds.table import kind_of
from conformal_cli.options import CalibrateOptions
from conformal_cli.values.keys import Categories, split_key

_FEWEST_SLICE_ROWS = 10


@dataclass(frozen=True)
class _Slicing:
    """The classes, or the groups: their names, and each row's place among them."""

    names: list[str]
    codes: Array


@dataclass(frozen=True)
class Trial:
    figures: dict[str, float]
    # For each slicing: the test rows of each slice, and how many were covered.
    slices: dict[str, Array]


@dataclass(frozen=True)
class Contest:
    methods: Comparable
    candidates: list[Candidate]
    rows: Rows
    units: Array
    slicings: dict[str, _Slicing]
    bins: dict[str, int]
    options: CalibrateOptions

    @classmethod
    def of(cls, plan: Plan, sample: Sample, units: Array, options: CalibrateOptions) -> "Contest":
        comparable = kind_of(plan.recipe).comparable
        # Only the kinds that have one can be planned with `auto`.
        assert comparable is not None
        methods = comparable(plan, sample, replace(options, keep_scores=False))
        candidates = methods.candidates(plan.recipe, sample)
        return cls(methods, candidates, sample.rows, units, _slicings(plan, sample.rows, options), plan.bins, options)

    def repeat(self, number: int) -> list[list[Trial]]:
        """For each candidate and level. Half the units calibrate, less any that the method tunes on, and half test."""
        methods, options = self.methods, self.options
        trials = []
        for candidate in self.candidates:
            share = methods.tuning_share(candidate.recipe)
            places = halves(self.units, options.seed, number, share)
            tuning, calibration, test = map(self.rows.take, places)
            recipe = candidate.recipe
            if share:
                recipe = methods.learn(learned_bins(recipe, self.bins, tuning), tuning)
            fitted = methods.fit(recipe, calibration, options.alpha, tuning)
            regions = zip(fitted.predict(fitted.cells.placed(test)), fitted.alphas, strict=True)
            trials.append(
                [self._trial(methods.figures(recipe, region, test, alpha), places[-1]) for region, alpha in regions]
            )
        return trials

    def _trial(self, values: dict[str, Array], places: Array) -> Trial:
        figures = {name: array.mean() if len(array) else np.inf for name, array in values.items()}
        slices = {}
        for name, slicing in self.slicings.items():
            codes, size = slicing.codes[places], len(slicing.names)
            slices[name] = np.stack([np.bincount(codes, None, size), np.bincount(codes, values["coverage"], size)])
        return Trial(figures, slices)

    def summary(self, trials: Sequence[Trial]) -> dict[str, Any]:
        summary: dict[str, Any] = {}
        for name in trials[0].figures:
            values = [trial.figures[name] for trial in trials]
            summary[name] = _rounded(np.mean(values))
            if name == "coverage":
                summary["coverage_sd"] = _rounded(np.std(values, ddof=1))

        for name, slicing in self.slicings.items():
            rows, covered = np.sum([trial.slices[name] for trial in trials], axis=0)
            shares = covered / np.maximum(rows, 1)
            # A slice of a few rows would be the worst by luck alone.
            large_enough = rows >= min(_FEWEST_SLICE_ROWS * len(trials) / 2, rows.max())
            worst = int(np.argmin(np.where(large_enough, shares, np.inf)))
            summary[f"worst_{name}"] = slicing.names[worst]
            summary[f"worst_{name}_coverage"] = _rounded(shares[worst])
            if name == "class":
                summary["class_averaged_coverage"] = _rounded(shares[rows > 0].mean())
        return summary


def _rounded(value: Any) -> float | None:
    return float(f"{value:.6g}") if np.isfinite(value) else None


def _slicings(plan: Plan, rows: Rows, options: CalibrateOptions) -> dict[str, _Slicing]:
    recipe = learned_bins(plan.recipe, plan.bins, rows)
    by = recipe.columns.by
    slicings = {}
    if (groups := recipe_groups(recipe, rows.by)) is not None:
        # Gives each key one code.
        groups = Categories.concat([groups])
        refuse_starved_groups(plan.finder.source.name, by, groups, options)
        slicings["group"] = _Slicing([_group_name(key, by) for key in groups.keys.to_pylist()], groups.codes)
    if recipe.classes and rows.has_labels:
        codes = np.where(rows.label < 0, len(recipe.classes), rows.label)
        slicings["class"] = _Slicing([*recipe.classes, "(no column)"], codes)
    return slicings


def _group_name(key: str, by: tuple[str, ...]) -> str:
    return " ".join(f"{name}={value or '(missing)'}" for name, value in zip(by, split_key(key, len(by)), strict=True))


def halves(units: Array, seed: int, repeat: int, tuning: float) -> list[Array]:
    """The rows that tune, the other rows of the first half, and those of the second. No unit is divided."""
    sizes = np.bincount(units)
    keys = combine(np.full(1, repeat, np.uint64), np.arange(len(sizes), dtype=np.uint64))
    draws = shuffled(seed, Purpose.SPLIT, keys)
    rows_before = np.append(0, np.cumsum(sizes[np.argsort(draws)]))
    half = (len(sizes) + 1) // 2
    return np.split(np.argsort(draws[units]), rows_before[[round(half * tuning), half]])
