"""Risk control as a table: a binary file, a multi-label file, or a long table of items."""

from dataclasses import replace

import numpy as np

from conformal_cli import checks
from conformal_cli.columns.find_classes import locate_classes
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import repeats_in
from conformal_cli.columns.rows import RowReader
from conformal_cli.core.ranks import numbered
from conformal_cli.errors import DataError, listed
from conformal_cli.io.scan import Run
from conformal_cli.kinds.columns import Discovery, TaskColumns
from conformal_cli.kinds.risk.finding import find_items, indicator_columns, refuse_one_label_for_each_example
from conformal_cli.kinds.risk.methods import RISK_METHODS
from conformal_cli.kinds.risk.positives import refuse_another_positive, refuse_score_of_another_class
from conformal_cli.kinds.risk.repeats import item_key, refuse_repeated_items, repeats_remedy
from conformal_cli.kinds.risk.task import RiskTask
from conformal_cli.kinds.risk.unlisted import unlisted_positives
from conformal_cli.kinds.scored import Scored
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

    def completed(self, scored: Scored, finder: Finder, reader: RowReader, run: Run) -> Scored:
        self._require_negatives(scored, finder.source.name, run)
        if "example" not in scored.scores:
            return scored
        if key := item_key(finder, reader.layout.example, self.task.counts_items):
            repeats = repeats_in(finder.source, key, run)
            refuse_repeated_items(finder.source.name, key, repeats, repeats_remedy(finder))
        scored = _whole_examples(scored, run)
        if self.task.method.controlled == "recall":
            by = {name: self.recipe.bins.get(name) for name in self.recipe.columns.by}
            if unlisted := unlisted_positives(finder.source, reader, list(by), scored.scores["example"]):
                scored = unlisted.added_to(scored, unlisted.groups(by))
        if self.task.method.needs_example and _groups_divide_examples(scored):
            raise DataError(
                f"{finder.source.name}: --by {listed(self.recipe.columns.by)} varies within an answer or query, so "
                "the promise would not cover whole ones. Group by a column that is the same in all rows of an example"
            )
        return scored

    def _require_negatives(self, scored: Scored, name: str, run: Run) -> None:
        """Only negatives make a cut strict, so where they have been lost it keeps everything."""
        controlled = self.task.method.controlled
        # Recall and a hit rest on the positives, though a hit also needs the examples that have none.
        if controlled == "recall" or (self.task.method.name == "hit" and not run.tally["rejected"]):
            return
        marks, labelled = scored.scores["marks"], scored.scores.get("labelled", True)
        if scored.count and not (~marks & labelled).any():
            problem = (
                f"{name}: every labelled item is positive, so nothing shows where to cut. Keep the negative items too; "
                "if an empty label means negative, fill it in"
            )
            checks.refuse(checks.ONE_CLASS_TRUTH, problem, run.allowed)


def _whole_examples(scored: Scored, run: Run) -> Scored:
    """An example with a label missing cannot be judged."""
    examples = scored.scores["example"]
    labelled = scored.scores["labelled"]
    if labelled.all():
        return scored
    whole = ~np.isin(examples, examples[~labelled])
    run.tally["unlabelled"] += int(np.count_nonzero(labelled & ~whole))
    return scored.take(np.flatnonzero(whole))


def _groups_divide_examples(scored: Scored) -> bool:
    if scored.groups is None:
        return False
    examples, distinct = numbered(scored.scores["example"])
    one_group = np.empty(len(distinct), scored.groups.codes.dtype)
    one_group[examples] = scored.groups.codes
    return bool((one_group[examples] != scored.groups.codes).any())
