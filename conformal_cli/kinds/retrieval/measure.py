"""The figures of retrieval. An example is covered if a positive item is kept, so one with none is a miss."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from conformal_cli.columns.finder import Finder
from conformal_cli.core import Array, Side
from conformal_cli.core.rows import Rows
from conformal_cli.io.scan import Run, fold
from conformal_cli.io.source import Source
from conformal_cli.kinds.figures import Figures, ratio
from conformal_cli.kinds.measure import Measured, Shown, Slice, coverage_columns
from conformal_cli.kinds.retrieval.task import HitTask
from conformal_cli.kinds.risk.measure import RiskMeasure
from conformal_cli.kinds.sums import Sums

REPORT_KIND = "hits"


class HitMeasure(RiskMeasure):
    def __init__(self, finder: Finder, measured: Measured) -> None:
        super().__init__(finder, measured)
        self.kind = REPORT_KIND

    def take_first_pass(self, source: Source, run: Run) -> None:
        if self.written or self.fitted is None:
            return
        reader = self.reader

        def first_pass(work: Callable[[Rows], Any], merge: Callable[[Any, Any], Any]) -> Any:
            return fold(source, reader.request(), lambda chunk: work(reader.read(chunk)), merge, run)

        assert isinstance(self.fitted.task, HitTask)
        self.fitted.task.take_first_pass(first_pass, self.fitted.tables)

    def covered(self, sums: Sums) -> tuple[Array, Array]:
        return sums.count("labelled", "found"), sums.count("labelled")

    def own_figures(self, sums: Sums) -> Figures:
        figures = super().own_figures(sums)
        unlisted = figures["no_positive"]
        # Recall would leave out the positives that only --truth has, and so flatter.
        figures = {name: values for name, values in figures.items() if not name.startswith("recall")}
        return figures | {"unlisted": unlisted, "unlisted_rate": ratio(unlisted, sums.count("labelled"))}

    def heading(self, tally: Counter[str]) -> dict[str, Any]:
        return {}

    def gate_counts(self, sums: Sums, side: Side | None) -> tuple[Array, Array]:
        return self.covered(sums)

    @staticmethod
    def table(report: dict[str, Any], overall: Slice) -> list[Shown]:
        coverage = coverage_columns(report, overall, "hit")
        if coverage:
            coverage += [Shown("unlisted", "unlisted", "count"), Shown("precision", "precision", "share")]
        sizes = [Shown("kept", "kept_share", "share"), Shown("mean size", "mean_set_size", "number")]
        return [Shown("examples", "rows", "count"), *coverage, *sizes]
