"""`adapt`: judge earlier predictions by their labels, and move each cell's threshold.

A replay takes one step for each period. Otherwise each file is a step, and a ledger keeps rows from counting twice.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.times import period_name
from conformal_cli.core import Array
from conformal_cli.core.ranks import runs_by_value, subset
from conformal_cli.core.tracking import Batch, LogTracker, Step, Tracker
from conformal_cli.errors import DataError
from conformal_cli.monitoring.history import History, read_history
from conformal_cli.monitoring.ledger import Ledger
from conformal_cli.monitoring.outcomes import OutcomeReader
from conformal_cli.monitoring.trackers import Trackers, refuse_replayed, require_adaptable
from conformal_cli.options import AdaptOptions, ColumnOptions, require
from conformal_cli.sources.scan import Run
from conformal_cli.sources.source import Source
from conformal_cli.tasks.table import columns_of
from conformal_cli.threshold import Threshold


@dataclass(frozen=True)
class Adapted:
    threshold: Threshold
    counted: int
    counted_before: int
    unlabelled: int


def adapt_to(source: Source, threshold: Threshold, flags: ColumnOptions, options: AdaptOptions, run: Run) -> Adapted:
    require_adaptable(threshold)
    replaying = options.every is not None
    if replaying:
        require(flags.time, "--every needs --time COL")
        require(not threshold.adapted, "a replay starts from a threshold that has not adapted. Pass the calibrated one")
    else:
        refuse_replayed(threshold)
    finder = Finder(source, flags, threshold.columns)
    if not replaying and not columns_of(threshold).levels(finder, threshold):
        raise finder.error(
            "there are no predictions to judge. Give adapt what `conformal predict` wrote, or replay raw scores with "
            "--time COL --every PERIOD"
        )
    reader = OutcomeReader.find(finder, threshold, calendar=replaying)
    threshold = reader.threshold
    trackers = Trackers(threshold)
    if replaying and trackers.task.tracks_logarithm and not reader.scored:
        raise _needs_output(source.name, "a replay")
    ledger = None if replaying else Ledger(threshold.remembered)
    history = read_history(source, reader, options.every, ledger, run)
    new_labels = int(np.count_nonzero(history.fresh))
    if new_labels:
        _Stepper(trackers, history, options, source.name).run()
        if ledger is not None:
            threshold = trackers.stepped_threshold(ledger)
        else:
            threshold = trackers.next_threshold(replayed=period_name(int(history.steps.max()), options.every or ""))
    if ledger is not None:
        ledger.warn(run)
    unlabelled = sum(count for _, _, count in history.awaiting)
    return Adapted(threshold, new_labels, history.count - new_labels + history.repeats, unlabelled)


def _needs_output(name: str, needed_by: str) -> DataError:
    return DataError(f"{name} lacks the model's output, which {needed_by} needs. Let it pass through predict's --keep")


class _Stepper:
    def __init__(self, trackers: Trackers, history: History, options: AdaptOptions, name: str) -> None:
        self._trackers, self._history, self._name = trackers, history, name
        self._fewest_rows = (options.delay or 0) + 1
        first_cells = trackers.first_cells(history.groups)
        self._cells = trackers.cells.of_truth(first_cells, history.labels, history.count)
        self._judged = {side: trackers.task.as_compared(scores) for side, scores in history.scores.items()}
        self._awaiting: dict[int, Counter[int]] = defaultdict(Counter)
        if options.every is None:
            self._count_awaiting()

    def _count_awaiting(self) -> None:
        """For each file, the rows of each group that have no label yet."""
        cells = self._trackers.cells
        for file, groups, count in self._history.awaiting:
            first_cells = cells.first_cells(groups) if count else None
            if first_cells is None:
                self._awaiting[file][0] += count
            else:
                self._awaiting[file].update((first_cells // cells.width).tolist())

    def run(self) -> None:
        known_cells = self._trackers.cells.known
        for step, rows in runs_by_value(self._history.steps):
            by_cell = {cell: subset(rows, places) for cell, places in runs_by_value(self._cells[rows])}
            # A label that has no column has no cell either, where each class has its own.
            by_cell = {cell: places for cell, places in by_cell.items() if cell < known_cells}
            can_shrink = self._history.can_shrink is None or bool(self._history.can_shrink[rows].any())
            to_come = self._shared_out(step, by_cell)
            moved = [cell for cell, places in by_cell.items() if self._step(cell, places, to_come[cell], can_shrink)]
            self._trackers.nest(moved)

    def _shared_out(self, file: int, by_cell: Mapping[int, Array | slice]) -> Counter[int]:
        """How many labels each cell still awaits. A group's are taken to fall to its classes as the others did."""
        awaiting = self._awaiting.get(file)
        if not awaiting:
            return Counter()
        width = self._trackers.cells.width
        arrived = {cell: len(self._history.fresh[places]) for cell, places in by_cell.items()}
        in_group: Counter[int] = Counter()
        for cell, count in arrived.items():
            in_group[cell // width] += count
        return Counter(
            {cell: round(awaiting[cell // width] * count / in_group[cell // width]) for cell, count in arrived.items()}
        )

    def _step(self, cell: int, places: Array | slice, to_come: int, can_shrink: bool) -> bool:
        """Whether the cell had any new label."""
        history = self._history
        fresh = history.fresh[places]
        labels = int(np.count_nonzero(fresh))
        if not labels:
            return False
        if labels < len(fresh):
            places = subset(places, np.flatnonzero(fresh))
        for alpha, side in self._trackers.tracks:
            tracker = self._trackers.of((alpha, side), [cell])[cell]
            misses = int(np.count_nonzero(history.misses[alpha, side][places])) if history.misses else None
            if history.scores:
                batch = Batch(labels, misses, history.scores[side][places], self._judged[side][places], can_shrink)
            elif isinstance(tracker, LogTracker) and tracker.needs_scores:
                raise _needs_output(self._name, "a new group or a threshold of 0")
            else:
                batch = Batch(labels, misses, None, None, can_shrink)
            tracker.take(batch, self._step_of(tracker, labels, to_come, len(fresh) + to_come))
        return True

    def _step_of(self, tracker: Tracker, labels: int, to_come: int, rows_in_file: int) -> Step:
        """Later labels of a step that is under way count as they would have with the first."""
        step = tracker.step
        if step is not None and labels <= step.awaited and step.rows <= max(rows_in_file, self._fewest_rows):
            return step
        return Step(tracker.position, max(tracker.sizes.add(labels + to_come), self._fewest_rows), labels + to_come)
