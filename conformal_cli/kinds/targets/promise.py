"""What intervals for several targets promise."""

from typing import Any

from conformal_cli.columns.target_lists import target_names
from conformal_cli.errors import abridged
from conformal_cli.kinds.intervals.promise import IntervalPromise
from conformal_cli.kinds.promise import Promise
from conformal_cli.kinds.targets.task import TargetsTask

_PLACES = {None: "in their intervals", "upper": "at most their upper bounds", "lower": "at least their lower bounds"}


class TargetsPromise(Promise):
    task: TargetsTask
    unseen_effect = IntervalPromise.unseen_effect
    starved_effect = IntervalPromise.starved_effect

    def claim(self, levels: str, bound: str) -> str:
        subject = f"The true values of {abridged(target_names(self.recipe.columns))}"
        return f"{subject} are all {_PLACES[self.recipe.side]} at once for {bound} {levels} of new rows"

    def widening(self) -> list[dict[str, Any]]:
        return [
            effect | {"feature": f"{effect['feature']} (for {name})"}
            for name, task in zip(target_names(self.recipe.columns), self.task.targets, strict=True)
            for effect in IntervalPromise(task).widening()
        ]
