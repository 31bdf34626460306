"""`adapt`: judge earlier predictions by their labels, and move each cell's threshold.

A replay takes one step for each period. Otherwise each file is a step, and a ledger keeps rows from counting twice.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.times import period_name
from conformal_cli.core import Array
from conformal_cli.core.ranks import runs_by_value, subset
from conformal_cli.core.tracking import Batch, LogTracker, Step
from conformal_cli.errors import DataError
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Source
from conformal_cli.kinds.table import kind_of, require_taken, spec_of
from conformal_cli.monitor.counting import Ledger
from conformal_cli.monitor.outcomes import History, OutcomeReader, read_history
from conformal_cli.monitor.trackers import Trackers, refuse_replayed
from conformal_cli.options import AdaptOptions, ColumnOptions, require
from conformal_cli.threshold import Threshold


@dataclass(frozen=True)
class Adapted:
    threshold: Threshold
    counted: int
    counted_before: int
    unlabelled: int


def adapt_to(source: Source, threshold: Threshold, flags: ColumnOptions, options: AdaptOptions, run: Run) -> Adapted:
    """A replay can go on from an earlier one, if all its rows are of later periods."""
    require_taken(threshold, "adapt")
    replaying = options.every is not None
    if replaying:
        require(flags.time, "--every needs --time COL")
    else:
        refuse_replayed(threshold)
    finder = Finder(source, flags, spec_of(threshold))
    if not replaying and not kind_of(threshold).written(finder, threshold):
        raise finder.error(
            "there are no predictions to judge. Give adapt what `conformal predict` wrote, or replay raw scores with "
            "--time COL --every PERIOD"
        )
    reader = OutcomeReader.find(finder, threshold, calendar=replaying)
    threshold = reader.threshold
    trackers = Trackers(threshold)
    if replaying and trackers.scoring.tracks_logarithm and not reader.scored:
        raise _needs_output(source.name, "a replay")
    ledger = None if replaying else Ledger(threshold.remembered, threshold.counted, threshold.reference.outputs)
    history = read_history(source, reader, options.every, ledger, run)
    new_labels = int(np.count_nonzero(history.fresh))
    if new_labels:
        _Stepper(trackers, history, options, source.name).run()
        if ledger is not None:
            threshold = trackers.stepped_threshold(ledger)
        else:
            last_period = int(history.steps[history.fresh].max())
            threshold = trackers.next_threshold(replayed=period_name(last_period, options.every or ""))
    if ledger is not None:
        ledger.warn(run)
    labels = int(np.count_nonzero(history.outcomes.labelled))
    return Adapted(threshold, new_labels, labels - new_labels + history.copies, len(history.outcomes) - labels)


def _needs_output(name: str, needed_by: str) -> DataError:
    return DataError(f"{name} lacks the model's output, which {needed_by} needs. Let it pass through predict's --keep")


class _Stepper:
    """Periods and files alike are steps, whose size is their new labels plus their rows that await one."""

    def __init__(self, trackers: Trackers, history: History, options: AdaptOptions, name: str) -> None:
        self._trackers, self._name, self._fingerprints = trackers, name, history.fingerprints
        self._fewest_rows = (options.delay or 0) + 1
        self._rows, self._steps = history.outcomes, history.steps
        if not history.fresh.all():
            fresh = np.flatnonzero(history.fresh)
            self._rows, self._steps = self._rows[fresh], self._steps[fresh]
        first_cells = trackers.first_cells(self._rows.groups)
        self._cells = trackers.cells.of_truth(first_cells, self._rows.labels, len(self._rows))
        self._judged = {side: trackers.scoring.form.as_compared(scores) for side, scores in self._rows.scores.items()}
        self._awaiting = self._count_awaiting(history)

    def _count_awaiting(self, history: History) -> dict[int, Counter[int]]:
        """For each step, the rows of each group that have no label yet."""
        cells, groups = self._trackers.cells, history.outcomes.groups
        places = np.flatnonzero(~history.outcomes.labelled)
        first_cells = cells.first_cells(groups and groups[places]) if len(places) else None
        numbers = np.zeros(len(places), int) if first_cells is None else first_cells // cells.width
        return {step: Counter(numbers[rows].tolist()) for step, rows in runs_by_value(history.steps[places])}

    def run(self) -> None:
        known_cells = self._trackers.cells.known
        for step, rows in runs_by_value(self._steps):
            by_cell = {cell: subset(rows, places) for cell, places in runs_by_value(self._cells[rows])}
            # A label that has no column has no cell either, where each class has its own.
            by_cell = {cell: places for cell, places in by_cell.items() if cell < known_cells}
            can_shrink = self._rows.can_shrink is None or bool(self._rows.can_shrink[rows].any())
            to_come = self._shared_out(step, by_cell)
            for cell, places in by_cell.items():
                self._move(cell, places, to_come[cell], can_shrink, self._fingerprints.get(step))
            self._trackers.nest(by_cell)

    def _shared_out(self, step: int, by_cell: Mapping[int, Array | slice]) -> Counter[int]:
        """How many labels each cell still awaits. A group's are taken to fall to its classes as the others did."""
        awaiting = self._awaiting.get(step)
        if not awaiting:
            return Counter()
        width = self._trackers.cells.width
        arrived = {cell: len(self._steps[places]) for cell, places in by_cell.items()}
        in_group: Counter[int] = Counter()
        for cell, count in arrived.items():
            in_group[cell // width] += count
        return Counter(
            {cell: round(awaiting[cell // width] * count / in_group[cell // width]) for cell, count in arrived.items()}
        )

    def _move(self, cell: int, places: Array | slice, to_come: int, can_shrink: bool, fingerprint: str | None) -> None:
        rows = self._rows
        labels = len(self._steps[places])
        for alpha, side in self._trackers.tracks:
            tracker = self._trackers.of((alpha, side), [cell])[cell]
            misses = int(np.count_nonzero(rows.misses[alpha, side][places])) if rows.misses else None
            if rows.scores:
                batch = Batch(labels, misses, rows.scores[side][places], self._judged[side][places], can_shrink)
            elif isinstance(tracker, LogTracker) and tracker.needs_scores:
                raise _needs_output(self._name, "a new group or a threshold of 0")
            else:
                batch = Batch(labels, misses, None, None, can_shrink)
            step = tracker.step
            # Later labels of a step that is under way count as they would have with the first.
            if step is None or fingerprint is None or step.fingerprint != fingerprint:
                size = max(tracker.sizes.add(labels + to_come), self._fewest_rows)
                step = Step(tracker.position, size, labels + to_come, fingerprint)
            tracker.take(batch, step)
