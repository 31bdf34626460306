"""The figures of retrieval. An example is covered if a positive item is kept, so one with none is a miss."""

from typing import Any

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import Keys
from conformal_cli.core import Array, Side
from conformal_cli.core.rows import ItemRows
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.figures import Figures, ratio
from conformal_cli.kinds.gate import gate
from conformal_cli.kinds.measure import (
    Check,
    Findings,
    Keyed,
    Measured,
    Slices,
    Slicing,
    Totals,
    coverage_figures,
    coverage_tests,
)
from conformal_cli.kinds.risk.measure import RiskMeasure, kept_figures
from conformal_cli.kinds.risk.reader import ItemReader
from conformal_cli.kinds.sums import Sums


class HitMeasure:
    def __init__(self, finder: Finder, measured: Measured[ItemReader]) -> None:
        self.measured = measured
        self._items = RiskMeasure(finder, measured)

    def request(self) -> Request:
        return self._items.request()

    def add(self, chunk: Chunk, rows: ItemRows, slices: Slices) -> Keyed[Totals, Keys]:
        return self._items.add(chunk, rows, slices)

    def finish(self, totals: Keyed[Totals, Keys], slicing: Slicing, source: Source, run: Run) -> Findings:
        return self._items.findings(totals, "hits", _hit_figures, slicing, source)

    def check(self, check: Check) -> dict[str, Any]:
        return gate(coverage_tests(check, _hits), check.false_alarm_rate)


def _hits(sums: Sums, side: Side | None) -> tuple[Array, Array]:
    return sums.count("labelled", "found"), sums.count("labelled")


def _hit_figures(sums: Sums) -> Figures:
    # Recall would leave out the positives that only --truth has, and so flatter.
    kept = {name: values for name, values in kept_figures(sums).items() if not name.startswith("recall")}
    unlisted = {"unlisted": kept["no_positive"], "unlisted_rate": ratio(kept["no_positive"], sums.count("labelled"))}
    return coverage_figures(sums, _hits) | kept | unlisted
