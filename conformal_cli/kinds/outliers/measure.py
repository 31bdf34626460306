"""The figures of outlier flags. A flagged row is a kept item, and an anomaly a positive one."""

from dataclasses import replace
from typing import Any

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.numbers import finite_numbers
from conformal_cli.core import Array, Side
from conformal_cli.core.rows import ScoreRows
from conformal_cli.core.ties import SLACK
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.figures import Figures
from conformal_cli.kinds.gate import gate, no_test
from conformal_cli.kinds.items import item_figures, item_outcome, marked_counts
from conformal_cli.kinds.level_columns import P_VALUE, LevelColumns, calibrated_levels
from conformal_cli.kinds.measure import (
    Check,
    Findings,
    Measured,
    Slices,
    Slicing,
    Totals,
    coverage_figures,
    coverage_tests,
    level_figures,
)
from conformal_cli.kinds.outliers.finding import flag_columns
from conformal_cli.kinds.outliers.promise import discovery_guarantee
from conformal_cli.kinds.outliers.reader import ScoreReader
from conformal_cli.kinds.sums import Sums, whole
from conformal_cli.schema.calibration import Calibration


class OutlierMeasure:
    def __init__(self, finder: Finder, measured: Measured[ScoreReader]) -> None:
        self.measured = measured
        # It tells whether the flags were cut at alpha, or by --fdr.
        self._p_value = finder.lookup(P_VALUE) if measured.fitted and measured.written else None

    def request(self) -> Request:
        p_values = [] if self._p_value is None else [self._p_value]
        return Request(self.measured.request(*p_values).columns, p_values)

    def add(self, chunk: Chunk, rows: ScoreRows, slices: Slices) -> Totals:
        slices |= self.measured.gate_cells(rows) | {"overall": whole(rows.count)}
        written = [self._read_flags(chunk, level) for level in self.measured.written]
        totals = Totals()
        for level, flags in enumerate(written or self.measured.predicted(rows)):
            totals.add(level, item_outcome(marked_counts(rows, flags)), slices)
        return totals

    def _read_flags(self, chunk: Chunk, level: LevelColumns) -> Array:
        flags = level.flags(chunk)
        if self._p_value is not None and level.alpha is not None:
            p_values = finite_numbers(chunk, self._p_value)
            # The slack is for p-values that were saved again as float32.
            misplaced = np.where(flags, p_values > level.alpha * (1 + SLACK), p_values < level.alpha * (1 - SLACK))
            if not chunk.faulty:
                chunk.tally["not_at_alpha"] += int(np.count_nonzero(misplaced))
        return flags

    def finish(self, totals: Totals, slicing: Slicing, source: Source, run: Run) -> Findings:
        content: dict[str, Any] = {"kind": "outlier", "controlled": "coverage"}
        alphas = self.measured.alphas
        if run.tally["not_at_alpha"]:
            content["guarantee"] = discovery_guarantee(None)
            alphas = [None] * len(alphas)
        sums = totals.by_level(alphas)
        content["levels"] = [level_figures(level, _flag_figures, slicing) for level in sums]
        return Findings(content, sums)

    def check(self, check: Check) -> dict[str, Any]:
        if check.sums[0].alpha is None:
            raise no_test(
                "the flags were not cut at alpha. They are of another threshold, or of --fdr, whose promise is an "
                "average over runs that no one run can refute. The p-values can be tested on the raw scores"
            )
        return gate(coverage_tests(check, _normal_passed), check.false_alarm_rate)


def _normal_passed(sums: Sums, side: Side | None) -> tuple[Array, Array]:
    return sums.count("labelled", false=["positive", "kept"]), sums.count("labelled", false=["positive"])


def _flag_figures(sums: Sums) -> Figures:
    figures = coverage_figures(sums, _normal_passed) | item_figures(sums)
    return figures | {
        "flagged": sums.count("kept"),
        "anomalies": sums.count("labelled", "positive"),
        "found": sums.count("labelled", "positive", "kept"),
        "false_discovery_rate": 1 - figures["precision"],
    }


def written_flags(finder: Finder, threshold: Calibration) -> list[LevelColumns]:
    levels = flag_columns(finder)
    if len(levels) == 1 and levels[0].alpha is None:
        # --fdr writes one column, however many levels the threshold has.
        return [replace(levels[0], alpha=threshold.alphas[0])]
    return calibrated_levels(finder, threshold, levels) if levels else []
