"""Risk control as a table: a binary file, a multi-label file, or a long table of items."""

from dataclasses import replace

from conformal_cli.columns.find_classes import locate_classes
from conformal_cli.columns.finder import Finder
from conformal_cli.kinds.columns import Discovery, TaskColumns
from conformal_cli.kinds.risk.finding import find_items, indicator_columns, refuse_one_label_for_each_example
from conformal_cli.kinds.risk.methods import RISK_METHODS
from conformal_cli.kinds.risk.positives import refuse_another_positive, refuse_score_of_another_class
from conformal_cli.kinds.risk.task import RiskTask
from conformal_cli.layout import Layout


class RiskColumns(TaskColumns):
    truth = "marks"
    task: RiskTask

    @classmethod
    def find(cls, finder: Finder, layout: Layout, method: str) -> Discovery:
        return Discovery("risk", method, *find_items(finder, layout, RISK_METHODS[method]))

    def locate(self, finder: Finder, layout: Layout) -> Layout:
        located = locate_classes(finder, layout, self.recipe.classes or [], layout.taken)
        refuse_score_of_another_class(finder, self.recipe.columns, located)
        return located

    def with_truth(self, finder: Finder) -> Layout:
        before = self.recipe.columns
        refuse_another_positive(finder, before)
        refuse_one_label_for_each_example(finder, before.example and finder.role("example"))
        chosen = finder.flags.label
        if chosen is not None and "*" in chosen and finder.lookup(chosen) is None:
            indicators = indicator_columns(finder, chosen, self.recipe.classes or [])
        elif chosen is None and finder.present(before.indicators):
            indicators = tuple(finder.column(name, "one of the threshold's labels") for name in before.indicators)
        else:
            return super().with_truth(finder)
        return replace(before, label=None, indicators=indicators).with_key(finder.key())
