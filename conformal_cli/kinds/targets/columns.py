"""Several targets as a table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.target_lists import target_names
from conformal_cli.kinds.columns import Discovery, TaskColumns
from conformal_cli.kinds.intervals.columns import IntervalColumns
from conformal_cli.kinds.targets.finding import discover_targets, later_columns
from conformal_cli.kinds.targets.rows import LABEL, ROLE_NAMES
from conformal_cli.kinds.targets.stored import check_keys, check_scalings
from conformal_cli.kinds.targets.task import TargetsTask
from conformal_cli.layout import Layout
from conformal_cli.names import plain
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must


class TargetsColumns(TaskColumns):
    truth = "number"
    task: TargetsTask

    @classmethod
    def find(cls, finder: Finder, layout: Layout, method: Any) -> Discovery:
        return discover_targets(finder, layout, method)

    def locate(self, finder: Finder, layout: Layout) -> Layout:
        calibrated = self.recipe.columns
        roles = [role for role in ROLE_NAMES if role in calibrated.targets[0]]
        layout = _with_lists(layout, {role: later_columns(finder, calibrated, role) for role in roles})
        return replace(layout, label=None)

    def with_truth(self, finder: Finder) -> Layout:
        calibrated = self.recipe.columns
        layout = _with_lists(calibrated, {LABEL: later_columns(finder, calibrated, LABEL)})
        if finder.flags.label is not None and not any(getattr(finder.flags, role) for role in ROLE_NAMES):
            finder.refuse_output_as_label(layout)
        return layout.with_key(finder.key())

    def check_file(self, file: Calibration) -> None:
        layout = file.columns
        must(len(layout.targets) > 1, "fewer than two targets are listed")
        roles = layout.targets[0].keys()
        must(all(target.keys() == roles for target in layout.targets), "the targets do not have the same columns")
        must({LABEL} <= roles <= {LABEL, *ROLE_NAMES}, "a target has no label, or a column of no known role")
        must(len(set(map(plain, target_names(self.recipe.columns)))) == len(layout.targets), "a target is listed twice")
        must(not self.task.ready_made and not file.adapted, "several targets have ready-made scores, or have adapted")
        check_keys(file)
        check_scalings(file, sum(len(task.sides) for task in self.task.targets))
        for task in self.task.targets:
            own = task.recipe
            must(own.all_learned or not task.method_learns, f"the method {file.method} needs what it learned")
            IntervalColumns(task).check_file(file.changed(columns=own.columns, learned=own.learned))


def _with_lists(layout: Layout, lists: Mapping[str, Sequence[str]]) -> Layout:
    """An empty list takes its role from every target."""
    targets = []
    for place, target in enumerate(layout.targets):
        kept = {role: name for role, name in target.items() if role not in lists}
        targets.append(kept | {role: columns[place] for role, columns in lists.items() if columns})
    return replace(layout, targets=tuple(targets))
