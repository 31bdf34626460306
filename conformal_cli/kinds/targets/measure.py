"""The figures of several targets: coverage is that of all at once, and each target has a slice of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.target_lists import interval_suffixes, target_names
from conformal_cli.core.rows import Rows
from conformal_cli.errors import counted, listed
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.measure import IntervalMeasure, interval_outcome
from conformal_cli.kinds.level_columns import LevelColumns, calibrated_levels, target_levels
from conformal_cli.kinds.measure import Measured, Slices, Totals, add_sums, by_example
from conformal_cli.kinds.sums import Outcome, Sums, whole
from conformal_cli.kinds.targets.rows import of_target
from conformal_cli.kinds.targets.task import Box
from conformal_cli.schema.calibration import Calibration
from conformal_cli.values.arrays import texts
from conformal_cli.values.keys import Categories

_TARGETS = "targets"


class TargetsMeasure(IntervalMeasure):
    sized = False

    def __init__(self, finder: Finder, measured: Measured) -> None:
        super().__init__(finder, measured)
        self._names = target_names(self.reader.layout if self.threshold is None else self.threshold.columns)

    def add(self, chunk: Chunk, rows: Rows, regions: Sequence[Any] | None, slices: Slices, totals: Totals) -> None:
        no_labels = np.full(rows.count, np.nan)
        labels = [of_target(rows, place).label for place in range(len(self._names))]
        slices |= self.gate_cells(rows) | {"overall": whole(rows.count)}
        for level in range(len(self.measured.alphas)):
            box = self._read(chunk, level) if regions is None else regions[level]
            if chunk.faulty:
                continue
            # No miss rate is promised for one target, so it has no Winkler score.
            outcomes = [
                interval_outcome(intervals, no_labels if label is None else label, with_sides=False)
                for intervals, label in zip(box, labels, strict=True)
            ]
            add_sums(totals, level, _joint(outcomes), slices)
            for name, outcome in zip(self._names, outcomes, strict=True):
                own = Totals(row_examples=totals.row_examples)
                add_sums(own, level, outcome, {_TARGETS: Categories(np.zeros(rows.count, np.int8), texts([name]))})
                own.tables.pop((level, by_example("overall")), None)
                totals += own

    def _read(self, chunk: Chunk, level: int) -> Box:
        written = self.written[level]
        pairs = zip(written.columns[::2], written.columns[1::2], strict=True)
        return [Intervals(*replace(written, columns=ends).ends(chunk)) for ends in pairs]

    def complete_level(self, level: dict[str, Any], tables: dict[str, Sums]) -> None:
        level[_TARGETS].sort(key=lambda figures: self._names.index(figures["target"]))

    def review(self, content: dict[str, Any], totals: Totals, name: str, run: Run) -> None:
        level = content["levels"][0]
        if not level[_TARGETS]:
            return
        unlabelled = level["overall"]["unlabelled"]
        if partly := unlabelled - min(figures["unlabelled"] for figures in level[_TARGETS]):
            run.warn(
                f"at least {counted(partly, 'row')} of {name} had only some of their labels. They count for those "
                "targets, but not for the joint coverage"
            )


def _joint(outcomes: Sequence[Outcome]) -> Outcome:
    flags = {name: np.all([own.flags[name] for own in outcomes], axis=0) for name in ("labelled", "covered")}
    flags |= {name: np.any([own.flags[name] for own in outcomes], axis=0) for name in ("empty", "unbounded")}
    # Widths in different units have no mean.
    return Outcome(flags, {"width": np.full(len(flags["covered"]), np.nan)})


def written_boxes(finder: Finder, threshold: Calibration) -> list[LevelColumns]:
    names = target_names(threshold.columns)
    levels = target_levels(finder, names)
    if not levels and (suffixes := interval_suffixes(finder)):
        raise finder.error(
            f"it has intervals for {listed(suffixes)}, but the threshold's targets are "
            f"{listed(names)}. Check -t, and give all the columns that predict wrote"
        )
    return calibrated_levels(finder, threshold, levels)
