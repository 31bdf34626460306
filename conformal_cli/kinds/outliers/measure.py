"""The figures of outlier flags. A flagged row is a kept item, and an anomaly a positive one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.numbers import finite_numbers
from conformal_cli.core import Array
from conformal_cli.core.rows import Rows
from conformal_cli.core.ties import SLACK
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.figures import Figures
from conformal_cli.kinds.gate import Test, gate, no_test
from conformal_cli.kinds.items import item_figures, item_outcome, marked_counts
from conformal_cli.kinds.level_columns import P_VALUE, LevelColumns, calibrated_levels
from conformal_cli.kinds.measure import Measure, Measured, Shown, Slice, Slices, Totals, add_sums, coverage_columns
from conformal_cli.kinds.outliers.columns import flag_columns
from conformal_cli.kinds.outliers.promise import discovery_guarantee
from conformal_cli.kinds.sums import Sums, whole
from conformal_cli.schema.calibration import Calibration


class OutlierMeasure(Measure):
    kind = "outlier"
    sized = False

    def __init__(self, finder: Finder, measured: Measured) -> None:
        super().__init__(finder, measured)
        # It tells whether the flags were cut at alpha, or by --fdr.
        self._p_value = finder.lookup(P_VALUE) if self.threshold and self.written else None

    def request(self) -> Request:
        p_values = [] if self._p_value is None else [self._p_value]
        return Request([*(super().request().columns or ()), *p_values], p_values)

    def add(self, chunk: Chunk, rows: Rows, regions: Sequence[Array] | None, slices: Slices, totals: Totals) -> None:
        slices |= self.gate_cells(rows) | {"overall": whole(rows.count)}
        for level in range(len(self.measured.alphas)):
            flags = self._read_flags(chunk, self.written[level]) if regions is None else regions[level]
            add_sums(totals, level, item_outcome(marked_counts(rows, flags)), slices)

    def _read_flags(self, chunk: Chunk, level: LevelColumns) -> Array:
        flags = level.flags(chunk)
        if self._p_value is not None and level.alpha is not None:
            p_values = finite_numbers(chunk, self._p_value)
            # The slack is for p-values that were saved again as float32.
            misplaced = np.where(flags, p_values > level.alpha * (1 + SLACK), p_values < level.alpha * (1 - SLACK))
            if not chunk.faulty:
                chunk.tally["not_at_alpha"] += int(np.count_nonzero(misplaced))
        return flags

    def covered(self, sums: Sums) -> tuple[Array, Array]:
        return sums.count("labelled", false=["positive", "kept"]), sums.count("labelled", false=["positive"])

    def own_figures(self, sums: Sums) -> Figures:
        figures = item_figures(sums)
        return figures | {
            "flagged": sums.count("kept"),
            "anomalies": sums.count("labelled", "positive"),
            "found": sums.count("labelled", "positive", "kept"),
            "false_discovery_rate": 1 - figures["precision"],
        }

    def has_target(self, tally: Counter[str]) -> bool:
        return not tally["not_at_alpha"]

    def heading(self, tally: Counter[str]) -> dict[str, Any]:
        return {} if self.has_target(tally) else {"guarantee": discovery_guarantee(None)}

    def verdict(self, tests: list[Test], whole: Sums, level: float, name: str, tally: Counter[str]) -> dict[str, Any]:
        if self.has_target(tally):
            return gate(tests, level)
        raise no_test(
            "the flags were not cut at alpha. They are of another threshold, or of --fdr, whose promise is an average "
            "over runs that no one run can refute. The p-values can be tested on the raw scores"
        )

    @staticmethod
    def table(report: dict[str, Any], overall: Slice) -> list[Shown]:
        coverage = coverage_columns(report, overall, "normal passed")
        shown = [Shown("rows", "rows", "count"), *coverage, Shown("flagged", "flagged", "count")]
        if coverage:
            shown.append(Shown("anomalies", "anomalies", "count"))
            shown += [Shown("found", "recall", "share"), Shown("false flags", "false_discovery_rate", "share")]
        return shown


def written_flags(finder: Finder, threshold: Calibration) -> list[LevelColumns]:
    levels = flag_columns(finder)
    if len(levels) == 1 and levels[0].alpha is None:
        # --fdr writes one column, however many levels the threshold has.
        return [replace(levels[0], alpha=threshold.alphas[0])]
    return calibrated_levels(finder, threshold, levels) if levels else []
