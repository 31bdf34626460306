"""`compare`: which method, and which of two models, gives the smallest results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from conformal_cli.calibration.compared_rows import compared_rows, paired_rows
from conformal_cli.calibration.contest import Contest, Trial
from conformal_cli.calibration.planning import plan_calibration
from conformal_cli.core import Array
from conformal_cli.core.evidence import clear_winner
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Source
from conformal_cli.kinds.method import AUTO_METHOD
from conformal_cli.kinds.plan import Comparable
from conformal_cli.kinds.sample import Candidate
from conformal_cli.kinds.steps.models import review_models
from conformal_cli.options import CalibrateOptions, ColumnOptions, CompareOptions
from conformal_cli.schema.document import FORMAT_VERSION
from conformal_cli.threads import in_order

Input: TypeAlias = tuple[Source, ColumnOptions]


@dataclass(frozen=True)
class Entrant:
    """One method on one model. `trials` has a list for each level, with a trial for each repeat."""

    model: int
    candidate: Candidate
    contest: Contest
    trials: list[tuple[Trial, ...]]

    def costs(self, figure: str) -> Array:
        """For each repeat, averaged over the levels."""
        return np.mean([[trial.figures[figure] for trial in level] for level in self.trials], axis=0)


@dataclass(frozen=True)
class Comparison:
    content: dict[str, Any]
    best: Entrant


def compare_methods(
    inputs: Sequence[Input], options: CalibrateOptions, comparing: CompareOptions, run: Run
) -> Comparison:
    plans = [plan_calibration(*given, replace(options, method=AUTO_METHOD), run) for given in inputs]
    for plan in plans:
        review_models(plan.finder, plan.recipe.columns.by)
    samples = [compared_rows(plans[0], options, run)] if len(plans) == 1 else paired_rows(plans, options, run)
    contests = [Contest.of(plan, *sample, options) for plan, sample in zip(plans, samples, strict=True)]
    entrants = _entrants(contests, comparing.repeats, run)

    methods = contests[0].methods
    names = [source.name for source, _ in inputs] if len(inputs) > 1 else []
    costs = np.array([entrant.costs(methods.cost_figure) for entrant in entrants])
    best = clear_winner(costs)
    best_first = [entrants[place] for place in np.argsort(costs.mean(axis=1), kind="stable")]
    levels = [
        {"alpha": alpha, "methods": [_result(entrant, level, names) for entrant in best_first]}
        for level, alpha in enumerate(sorted(options.alpha, reverse=True))
    ]
    content = {
        "format_version": FORMAT_VERSION,
        "rows": contests[0].rows.count,
        "repeats": comparing.repeats,
        **levels[0],
        "best": entrants[best].candidate.name,
        "why": " ".join(_reasons(entrants, costs, best, names, methods)),
    }
    if names:
        content["best_model"] = names[entrants[best].model]
    if len(levels) > 1:
        content["levels"] = levels
    return Comparison(content, entrants[best])


def _entrants(contests: Sequence[Contest], repeats: int, run: Run) -> list[Entrant]:
    """The first model's default method comes first."""
    entrants = []
    for model, contest in enumerate(contests):
        by_repeat = []
        for trials in in_order((partial(contest.repeat, number) for number in range(repeats)), run.threads):
            by_repeat.append(trials)
            run.progress((model + len(by_repeat) / repeats) / len(contests))
        for candidate, own in zip(contest.candidates, zip(*by_repeat, strict=True), strict=True):
            entrants.append(Entrant(model, candidate, contest, list(zip(*own, strict=True))))
    return entrants


def _result(entrant: Entrant, level: int, names: Sequence[str]) -> dict[str, Any]:
    model = {"model": names[entrant.model]} if names else {}
    return {"method": entrant.candidate.name, **model, **entrant.contest.summary(entrant.trials[level])}


def _reasons(
    entrants: Sequence[Entrant], costs: Array, best: int, names: Sequence[str], methods: Comparable
) -> Iterator[str]:
    means = costs.mean(axis=1)

    def called(place: int) -> str:
        entrant = entrants[place]
        return entrant.candidate.name + (f" on {names[entrant.model]}" if names else "")

    def margin(better: int, worse: int) -> str:
        wins = int(np.count_nonzero(costs[better] < costs[worse]))
        gain = f"{1 - means[better] / means[worse]:.1%} " if np.isfinite(means[worse]) and means[worse] else ""
        return f"a {methods.cost_name} {gain}lower than {called(worse)}, and wins {wins} of {costs.shape[1]} splits"

    lowest = int(np.argmin(means))
    if best:
        yield f"{called(best)} has {margin(best, 0)}."
    elif lowest:
        yield f"The default stays: {called(lowest)} has {margin(lowest, 0)}, which is no clear gain."
    else:
        yield f"The default, {called(0)}, has the lowest {methods.cost_name}."
    rivals = [place for place, entrant in enumerate(entrants) if entrant.model != entrants[lowest].model]
    if rivals and (rival := min(rivals, key=means.__getitem__)):
        yield f"With each model at its best, {called(lowest)} has {margin(lowest, rival)}."
    if missing := methods.not_tried:
        yield f"The method {missing}."
