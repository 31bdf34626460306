"""The figures of sets from lists: those of any sets, and how many truths were not listed."""

from dataclasses import replace
from typing import Any

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.vectors import packed_shape
from conformal_cli.core.rows import Rows
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.lists.reader import read_candidates, truth_places
from conformal_cli.kinds.measure import Measured, Slices, Totals
from conformal_cli.kinds.sets.measure import SetMeasure, TrueClasses
from conformal_cli.kinds.sums import whole
from conformal_cli.layout import Layout
from conformal_cli.values.keys import Categories


class ListMeasure(SetMeasure):
    def __init__(self, finder: Finder, measured: Measured) -> None:
        super().__init__(finder, measured)
        assert self.threshold is not None
        self._passed = _passed_lists(finder, self.threshold.columns) if self.written else None

    def request(self) -> Request:
        request = super().request()
        names = [*(request.columns or ())]
        if self._passed is not None:
            names.append(self._passed.candidates or self._passed.probs[0])
        # A dictionary of the sets' members would grow with the vocabulary.
        sets = {level.columns[0] for level in self.written}
        return Request(names, request.numeric, set(request.repetitive) - sets)

    def _truth(self, chunk: Chunk, rows: Rows, slices: Slices, totals: Totals) -> TrueClasses:
        slices |= self.gate_cells(rows)
        if self.reader.layout.label is None:
            return TrueClasses(whole(rows.count), None, None)
        labels = self.reader.label_names(chunk)
        # Only --classes bounds how many lines a table by class would have.
        if self.reader.layout.order:
            slices["classes"] = labels
        lists = rows.lists if self._passed is None else read_candidates(chunk, self._passed)
        if lists is None:
            return TrueClasses(labels, None, None)
        places = truth_places(chunk, self.reader.layout, lists, labels)
        return TrueClasses(labels, places, places >= 0)

    def _note_members(self, members: Categories, totals: Totals) -> None:
        """Any name may be a member, so there is nothing to check them against."""

    def review(self, content: dict[str, Any], totals: Totals, name: str, run: Run) -> None:
        overall = content["levels"][-1]["overall"]
        labelled = overall["rows"] - overall["unlabelled"]
        if labelled and overall.get("unlisted") == labelled:
            run.warn(f"no label of {name} is in its row's list. Check that labels and candidates are spelt alike")


def _passed_lists(finder: Finder, calibrated: Layout) -> Layout | None:
    """Where predictions still show each row's candidates, unless --keep left them out."""
    if candidates := finder.present([calibrated.candidates]):
        return replace(calibrated, candidates=candidates[0])
    probs = finder.present(calibrated.probs)
    if calibrated.candidates is not None or not probs:
        return None
    is_named = packed_shape(finder.sample(probs[0])) == "pairs"
    return replace(calibrated, probs=tuple(probs)) if is_named == (calibrated.shape == "pairs") else None
