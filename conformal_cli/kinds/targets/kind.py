"""What `predict` and `report` give for several targets, and the kind as the table lists it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from conformal_cli.columns.finder import Finder, interval_suffixes
from conformal_cli.core.rows import NumberRows, as_type
from conformal_cli.errors import counted, listed
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.intervals.kind import count_intervals, warn_of_intervals
from conformal_cli.kinds.intervals.report import interval_figures, interval_outcome
from conformal_cli.kinds.intervals.scoring import INTERVAL_METHODS
from conformal_cli.kinds.kind import Comparable, Kind, Plan, Sample
from conformal_cli.kinds.level_columns import LevelColumns, calibrated_levels, suffixes_for, target_ends, target_levels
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
from conformal_cli.kinds.method import TIES, TUNING
from conformal_cli.kinds.predictor import Column, EmptyResults, Job, Predictor
from conformal_cli.kinds.sums import Outcome, gate, whole
from conformal_cli.kinds.table import spec_of
from conformal_cli.kinds.targets.columns import (
    TASK_NAME,
    TargetsReader,
    check_targets,
    find_targets,
    locate_target_labels,
    locate_targets,
    targets_options,
)
from conformal_cli.kinds.targets.scoring import (
    Box,
    TargetsComparison,
    TargetsScoring,
    all_held,
    any_empty,
    calibrate_targets,
    describe_targets,
    targets_guarantee,
)
from conformal_cli.kinds.targets.spec import TargetRows, Targets, target_names
from conformal_cli.layout import LOWER, UPPER
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Calibration
from conformal_cli.values.arrays import texts, to_arrow
from conformal_cli.values.keys import Categories

_TARGETS = "targets"


class TargetsOutputs:
    def __init__(self, predictor: Predictor, job: Job) -> None:
        self._threshold, self._options = predictor.threshold, job.options
        self._suffixes = suffixes_for(predictor.alphas)
        self._names = target_names(spec_of(self._threshold))
        self._empties = EmptyResults(predictor, job.options, "rows' intervals")

    def columns(self, rows: TargetRows, regions: Sequence[Box], tally: Counter[str]) -> Iterator[Column]:
        self._count(rows, regions, tally)
        for suffix, box in zip(self._suffixes, regions, strict=True):
            for name, intervals in zip(self._names, box, strict=True):
                lower, upper = target_ends(name, suffix)
                yield lower, to_arrow(intervals.lower, intervals.empty)
                yield upper, to_arrow(intervals.upper, intervals.empty)

    def _count(self, rows: TargetRows, regions: Sequence[Box], tally: Counter[str]) -> None:
        """A row counts once, however many of its targets are at fault."""
        self._empties.count(rows, map(any_empty, regions), tally)
        numbers = {}
        targets = [own.numbers for own in rows.targets]
        if LOWER.name in targets[0] and UPPER.name in targets[0]:
            crossing = reduce(np.maximum, (own[LOWER.name] - own[UPPER.name] for own in targets))
            numbers = {LOWER.name: crossing, UPPER.name: np.zeros(1)}
        worst = as_type(rows, NumberRows, numbers=numbers)
        count_intervals(self._threshold, self._options, worst, [_envelope(box) for box in regions], tally)

    def warn(self, tally: Counter[str], run: Run) -> None:
        self._empties.warn(tally, run)
        warn_of_intervals(self._threshold, self._options, tally, run)


def _envelope(box: Box) -> Intervals:
    """Empty where any target's interval is, and otherwise unbounded where any is."""
    lower = reduce(np.minimum, (intervals.lower for intervals in box))
    upper = reduce(np.maximum, (intervals.upper for intervals in box))
    return Intervals(lower, upper)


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


def _written_boxes(finder: Finder, threshold: Calibration) -> list[LevelColumns]:
    names = target_names(spec_of(threshold))
    levels = target_levels(finder, names)
    if not levels and (suffixes := interval_suffixes(finder)):
        raise finder.error(
            f"it has intervals for {listed(suffixes)}, but the threshold's targets are "
            f"{listed(names)}. Check -t, and give all the columns that predict wrote"
        )
    return calibrated_levels(finder, threshold, levels)


def _comparable(plan: Plan, sample: Sample[TargetRows], options: CalibrateOptions) -> Comparable[TargetRows]:
    return TargetsComparison(plan.recipe, options)


TARGETS = Kind(
    name=TASK_NAME,
    title="Methods for several targets, with --label A,B --pred P,Q",
    methods=INTERVAL_METHODS,
    params=(TUNING, TIES),
    options=targets_options,
    scoring=TargetsScoring,
    spec=Targets,
    find=find_targets,
    locate=locate_targets,
    locate_labels=locate_target_labels,
    check_file=check_targets,
    reader=TargetsReader.of,
    outputs=TargetsOutputs,
    calibrate=calibrate_targets,
    guarantee=targets_guarantee,
    describe=describe_targets,
    comparable=_comparable,
    written=_written_boxes,
    measure=TargetsMeasure,
)
