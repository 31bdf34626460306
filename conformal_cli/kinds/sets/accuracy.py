"""A report on raw probabilities with no threshold: there are no sets, so it judges the probabilities alone."""

from collections import Counter
from typing import Any

from conformal_cli import checks
from conformal_cli.columns.find_classes import name_classes
from conformal_cli.columns.find_probs import find_probabilities
from conformal_cli.columns.finder import Finder
from conformal_cli.core.rows import ClassRows
from conformal_cli.errors import counted, listed
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.figures import Figures, share
from conformal_cli.kinds.gate import not_applied
from conformal_cli.kinds.measure import (
    Check,
    Findings,
    Measured,
    Slices,
    Slicing,
    Totals,
    covered_counts,
    level_figures,
)
from conformal_cli.kinds.sets.measure import ClassTotals
from conformal_cli.kinds.sets.probability_figures import RAW, probability_report, probability_sums, table_name
from conformal_cli.kinds.sets.reader import ClassReader
from conformal_cli.kinds.sums import Outcome, Sums, whole
from conformal_cli.layout import ClassScores
from conformal_cli.options import require


class AccuracyMeasure:
    def __init__(self, measured: Measured[ClassReader]) -> None:
        self.measured, self.reader = measured, measured.reader

    def request(self) -> Request:
        return self.measured.request()

    def add(self, chunk: Chunk, rows: ClassRows, slices: Slices) -> ClassTotals:
        outcome = Outcome({"labelled": rows.labelled, "covered": rows.top_class == rows.label}, {})
        totals = Totals()
        totals.add(0, outcome, slices | {"classes": self.reader.label_names(chunk), "overall": whole(rows.count)})
        totals.tables[0, table_name(RAW)] = probability_sums(
            rows.probs, rows.label, rows.labelled, slices.get("groups")
        )
        return ClassTotals(totals, Counter(rows.unknown_labels))

    def finish(self, totals: ClassTotals, slicing: Slicing, source: Source, run: Run) -> Findings:
        sums = totals.totals.by_level([None])
        level = level_figures(sums[0], _accuracy_figures, slicing, self.reader.classes)
        if unknown := totals.unknown_labels:
            labelled = level["overall"]["rows"] - level["overall"]["unlabelled"]
            problem = f"the label {listed(unknown)} has no probability column, in {counted(unknown.total(), 'row')}"
            # A lone probability took its two classes from the first rows, and these labels refute that reading.
            if self.reader.layout.shape == "single" or 2 * unknown.total() > labelled:
                refusal = f"{source.name}: {problem}. Check --label and --probs"
                checks.refuse(checks.WORSE_THAN_NOTHING, refusal, run.allowed)
            run.warn(f"{problem}, which count as having probability 0")
        content = {"kind": "raw_probabilities", "controlled": "accuracy", "levels": [level]}
        return Findings(content | probability_report(sums[0].sums, self.reader.classes, list(slicing.by)), sums)

    def check(self, check: Check) -> dict[str, Any]:
        return not_applied("raw probabilities promise nothing")


def _accuracy_figures(sums: Sums) -> Figures:
    """With no coverage, which would be taken for that of sets."""
    rows = sums.count()
    return {"rows": rows, "unlabelled": rows - sums.count("labelled")} | share("accuracy", *covered_counts(sums))


def raw_probabilities(finder: Finder) -> Measured[ClassReader] | None:
    """None unless the file has a label and a probability for every class."""
    layout = ClassScores(label=finder.role("label")).with_key(finder.key())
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
    return Measured(ClassReader(layout, classes, "optional"), [])
