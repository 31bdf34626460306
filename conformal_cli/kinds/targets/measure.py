"""The figures of several targets: coverage is that of all at once, and each target has a slice of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.target_lists import interval_suffixes
from conformal_cli.errors import counted, listed
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.gate import gate
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.measure import interval_figures, interval_outcome
from conformal_cli.kinds.level_columns import LevelColumns, calibrated_levels, target_levels
from conformal_cli.kinds.measure import (
    Check,
    Findings,
    LevelSums,
    Measured,
    Slice,
    Slices,
    Slicing,
    Totals,
    coverage_tests,
    level_figures,
)
from conformal_cli.kinds.sums import Outcome, whole
from conformal_cli.kinds.table import spec_of
from conformal_cli.kinds.targets.reader import TargetsReader
from conformal_cli.kinds.targets.rows import TargetRows
from conformal_cli.kinds.targets.spec import target_names
from conformal_cli.kinds.targets.task import Box, all_held
from conformal_cli.schema.calibration import Calibration
from conformal_cli.values.arrays import texts
from conformal_cli.values.keys import Categories

_TARGETS = "targets"


class TargetsMeasure:
    def __init__(self, finder: Finder, measured: Measured[TargetsReader]) -> None:
        self.measured = measured
        threshold = measured.threshold
        self._names = target_names(measured.reader.layout if threshold is None else spec_of(threshold))

    def request(self) -> Request:
        return self.measured.request()

    def add(self, chunk: Chunk, rows: TargetRows, slices: Slices) -> Totals:
        labels = [own.label if rows.has_labels else np.full(rows.count, np.nan) for own in rows.targets]
        slices |= self.measured.gate_cells(rows) | {"overall": whole(rows.count)}
        written = [_read_box(chunk, level) for level in self.measured.written]
        totals = Totals()
        if chunk.faulty:
            return totals
        for level, box in enumerate(written or self.measured.predicted(rows)):
            # No miss rate is promised for one target, so it has no Winkler score.
            outcomes = [interval_outcome(intervals, label) for intervals, label in zip(box, labels, strict=True)]
            totals.add(level, _joint(outcomes), slices, rows.example)
            for name, outcome in zip(self._names, outcomes, strict=True):
                target = Categories(np.zeros(rows.count, np.int8), texts([name]))
                totals.add(level, outcome, {_TARGETS: target}, rows.example)
        return totals

    def finish(self, totals: Totals, slicing: Slicing, source: Source, run: Run) -> Findings:
        sums = totals.by_level(self.measured.alphas)
        levels = [
            level_figures(level, interval_figures, slicing) | {_TARGETS: self._by_target(level)} for level in sums
        ]
        _warn_of_partly_labelled(levels[0], source.name, run)
        return Findings({"kind": "intervals", "controlled": "coverage", "levels": levels}, sums)

    def _by_target(self, level: LevelSums) -> list[Slice]:
        figures = level.slices(_TARGETS, interval_figures)
        return [{"target": name, **figures[name]} for name in self._names if name in figures]

    def check(self, check: Check) -> dict[str, Any]:
        return gate(coverage_tests(check), check.false_alarm_rate)


def _read_box(chunk: Chunk, level: LevelColumns) -> Box:
    pairs = zip(level.columns[::2], level.columns[1::2], strict=True)
    return [Intervals(*replace(level, columns=ends).ends(chunk)) for ends in pairs]


def _warn_of_partly_labelled(level: dict[str, Any], name: str, run: Run) -> None:
    unlabelled = level["overall"]["unlabelled"]
    if partly := unlabelled - min((figures["unlabelled"] for figures in level[_TARGETS]), default=unlabelled):
        run.warn(
            f"at least {counted(partly, 'row')} of {name} had only some of their labels. They count for those "
            "targets, but not for the joint coverage"
        )


def _joint(outcomes: Sequence[Outcome]) -> Outcome:
    flags = {
        "labelled": np.all([own.flags["labelled"] for own in outcomes], axis=0),
        "covered": all_held(own.flags["covered"] for own in outcomes),
    }
    flags |= {name: np.any([own.flags[name] for own in outcomes], axis=0) for name in ("empty", "unbounded")}
    # Widths in different units have no mean.
    return Outcome(flags, {"width": np.full(len(flags["covered"]), np.nan)})


def written_boxes(finder: Finder, threshold: Calibration) -> list[LevelColumns]:
    names = target_names(spec_of(threshold))
    levels = target_levels(finder, names)
    if not levels and (suffixes := interval_suffixes(finder)):
        raise finder.error(
            f"it has intervals for {listed(suffixes)}, but the threshold's targets are "
            f"{listed(names)}. Check -t, and give all the columns that predict wrote"
        )
    return calibrated_levels(finder, threshold, levels)
