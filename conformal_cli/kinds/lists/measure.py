"""The figures of sets from lists: those of any sets, and how many truths were not listed."""

from dataclasses import replace
from typing import Any

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.vectors import packed_shape
from conformal_cli.core.rows import NOT_READ
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.lists.reader import ListRows, read_candidates, truth_places
from conformal_cli.kinds.lists.spec import Candidates
from conformal_cli.kinds.measure import Check, Findings, Measured, Slices, Slicing, Totals
from conformal_cli.kinds.sets.measure import SetMeasure, TrueClasses
from conformal_cli.kinds.sums import by_number, whole
from conformal_cli.layout import converted


class ListMeasure:
    def __init__(self, finder: Finder, measured: Measured[Any]) -> None:
        self._sets = SetMeasure(finder, measured)
        self.measured, self.reader = self._sets.measured, self._sets.reader
        threshold = measured.threshold
        self._passed = (
            _passed_lists(finder, converted(threshold.columns, Candidates)) if threshold and measured.written else None
        )

    def request(self) -> Request:
        request = self._sets.request()
        names = [*(request.columns or ())]
        if self._passed is not None:
            names.append(self._passed.candidates or self._passed.probs[0])
        # A dictionary of the sets' members would grow with the vocabulary.
        sets = {level.columns[0] for level in self.measured.written}
        return Request(names, request.numeric, set(request.repetitive) - sets)

    def add(self, chunk: Chunk, rows: ListRows, slices: Slices) -> Totals:
        truth = self._truth(chunk, rows)
        if truth.codes is not None:
            rows.listed_at = truth.codes
        slices |= self.measured.gate_cells(rows)
        # Only --classes bounds how many lines a table by class would have.
        if self.reader.layout.label is not None and self.reader.layout.order:
            slices["classes"] = truth.names
        outcomes = self._sets.outcomes(chunk, rows, truth, self._sets.read(chunk), self.measured.predicted(rows))
        totals = Totals()
        for level, (sets, outcome) in enumerate(outcomes):
            totals.add(level, outcome, slices | {"sizes": by_number(sets.sizes)}, rows.example)
        return totals

    def _truth(self, chunk: Chunk, rows: ListRows) -> TrueClasses:
        if self.reader.layout.label is None:
            return TrueClasses(whole(rows.count))
        labels = self.reader.label_names(chunk)
        lists = rows.lists if self._passed is None else read_candidates(chunk, self._passed)
        if lists is NOT_READ:
            return TrueClasses(labels)
        places = truth_places(chunk, self.reader.layout, lists, labels)
        return TrueClasses(labels, places, places >= 0)

    def finish(self, totals: Totals, slicing: Slicing, source: Source, run: Run) -> Findings:
        findings = self._sets.findings(totals, slicing)
        overall = findings.content["levels"][-1]["overall"]
        labelled = overall["rows"] - overall["unlabelled"]
        if labelled and overall.get("unlisted") == labelled:
            run.warn(
                f"no label of {source.name} is in its row's list. Check that labels and candidates are spelt alike"
            )
        return findings

    def check(self, check: Check) -> dict[str, Any]:
        return self._sets.check(check)


def _passed_lists(finder: Finder, calibrated: Candidates) -> Candidates | None:
    """Where predictions still show each row's candidates, unless --keep left them out."""
    if candidates := finder.present([calibrated.candidates]):
        return replace(calibrated, candidates=candidates[0])
    probs = finder.present(calibrated.probs)
    if calibrated.candidates is not None or not probs:
        return None
    is_named = packed_shape(finder.sample(probs[0])) == "pairs"
    return replace(calibrated, probs=tuple(probs)) if is_named == (calibrated.shape == "pairs") else None
