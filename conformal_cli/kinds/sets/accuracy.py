"""A report on raw probabilities with no threshold: there are no sets, so it judges the probabilities alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from conformal_cli import checks
from conformal_cli.columns.find_classes import name_classes
from conformal_cli.columns.find_probs import find_probabilities
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.rows import RowReader
from conformal_cli.core.rows import Rows
from conformal_cli.errors import counted, listed
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.figures import Figures, share
from conformal_cli.kinds.measure import Measure, Measured, Shown, Slice, Slices, Totals, add_sums, coverage_columns
from conformal_cli.kinds.sets.probability_figures import RAW, probability_report, probability_sums, table_name
from conformal_cli.kinds.sums import Outcome, Sums, whole
from conformal_cli.layout import Layout
from conformal_cli.options import require

RAW_PROBABILITIES = "raw_probabilities"


@dataclass(frozen=True)
class _NoLevels(Measured):
    @property
    def alphas(self) -> list[float | None]:
        return [None]


class AccuracyMeasure(Measure):
    kind = RAW_PROBABILITIES
    controlled = "accuracy"
    has_each = True
    _by: Sequence[str] = ()

    def add(self, chunk: Chunk, rows: Rows, regions: Sequence[Any] | None, slices: Slices, totals: Totals) -> None:
        assert rows.probs is not None and rows.label is not None and rows.labelled is not None
        totals.unknown_labels.update(rows.unknown_labels)
        outcome = Outcome({"labelled": rows.labelled, "covered": rows.top_class == rows.label}, {})
        add_sums(totals, 0, outcome, slices | {"classes": self.reader.label_names(chunk), "overall": whole(rows.count)})
        sums = probability_sums(rows.probs, rows.label, rows.labelled, slices.get("groups"))
        totals.tables[table_name(RAW)] = sums

    def finish(self, source: Source, by: Mapping[str, Sequence[float] | None], totals: Totals) -> dict[str, int]:
        self._by = list(by)
        return {}

    def own_figures(self, sums: Sums) -> Figures:
        return share(self.controlled, *self.covered(sums))

    def figures(self, sums: Sums) -> Figures:
        """With no coverage, which would be taken for that of sets."""
        rows = sums.count()
        return {"rows": rows, "unlabelled": rows - sums.count("labelled")} | self.own_figures(sums)

    def review(self, content: dict[str, Any], totals: Totals, name: str, run: Run) -> None:
        if unknown := totals.unknown_labels:
            overall = content["levels"][0]["overall"]
            problem = f"the label {listed(unknown)} has no probability column, in {counted(unknown.total(), 'row')}"
            # A lone probability took its two classes from the first rows, and these labels refute that reading.
            if self.reader.layout.shape == "single" or 2 * unknown.total() > overall["rows"] - overall["unlabelled"]:
                checks.refuse(checks.WORSE_THAN_NOTHING, f"{name}: {problem}. Check --label and --probs", run.allowed)
            run.warn(f"{problem}, which count as having probability 0")
        content |= probability_report(totals, self.reader.classes, self._by)

    @staticmethod
    def table(report: dict[str, Any], overall: Slice) -> list[Shown]:
        return [Shown("rows", "rows", "count"), *coverage_columns(report, overall, "top class right")]


def accuracy_measure(finder: Finder) -> Measure | None:
    """None unless the file has a label and a probability for every class."""
    layout = Layout(label=finder.role("label")).with_key(finder.key())
    if layout.label is None or finder.flags.partial:
        return None
    labels = finder.distinct(layout.label)
    found = find_probabilities(finder, labels, layout.taken)
    if found is None:
        return None
    require(
        finder.flags.example is None and finder.flags.weight is None,
        "raw probabilities are judged row by row, and all alike. Leave --example and --weight out, or pass -t FILE",
    )
    layout, classes = name_classes(finder, layout, found, labels)
    return AccuracyMeasure(finder, _NoLevels(RowReader(layout, "class", classes, "optional"), [], None))
