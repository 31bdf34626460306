"""`predict --online`: each row is predicted first, and its label moves the threshold only afterwards."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import pyarrow as pa

from conformal_cli.maths import Array
from conformal_cli.maths.draws import Purpose
from conformal_cli.maths.limits import Timeline
from conformal_cli.maths.set_scores import SET_SCORES
from conformal_cli.maths.ties import loosened
from conformal_cli.options import Predicting, require
from conformal_cli.steps.cells import recipe_groups
from conformal_cli.steps.identity import Sightings, row_contents, row_identities
from conformal_cli.steps.predict import POSITION, Encoded, Prediction
from conformal_cli.steps.rule import LevelLimits
from conformal_cli.steps.trackers import Track, Trackers
from conformal_cli.tables.chunk import Chunk
from conformal_cli.tables.rows import Rows, keys_in
from conformal_cli.tables.scan import Run, scan
from conformal_cli.tables.source import Source
from conformal_cli.threshold import Threshold
from conformal_cli.threshold.ledger import Ledger

_NO_LABEL = -1


class _Stream:
    """One track's labels that are on their way, each with whether the threshold issued for its row missed."""

    def __init__(self, trackers: Trackers, track: Track, delay: int) -> None:
        self._trackers, self._track, self._delay = trackers, track, delay
        self._cells, self._scores, self._misses = np.empty(0, np.int64), np.empty(0), list[bool]()
        self._method = SET_SCORES.get(trackers.threshold.method)

    def advance(self, cells: Array, scores: Array) -> Timeline:
        """Take these rows in turn, and return the limits that each was issued."""
        first, misses = self._trackers.table(self._track), self._misses
        trackers = self._trackers.of(self._track, np.unique(cells[cells != _NO_LABEL]).tolist())
        queue, queued_scores = np.append(self._cells, cells), np.append(self._scores, scores)
        due = max(len(queue) - self._delay, 0)
        # The label of queue[j] arrives just after row early + j of this chunk was predicted.
        early = len(cells) - due
        # NaN for a label that has no column, which not even the full set covers.
        judged = np.where(
            scores == np.inf, np.nan, -loosened(-scores, self._method.slack_unit) if self._method else scores
        )
        limits, updates = [*first.tolist(), np.inf], {cell: tracker.update for cell, tracker in trackers.items()}
        rows = zip(cells.tolist(), judged.tolist(), strict=True)
        misses += [not score <= limits[cell] for cell, score in islice(rows, early)]
        values = []
        arrivals = (
            range(due),
            queue[:due].tolist(),
            self._awaiting(queue, due).tolist(),
            zip(queued_scores[:due].tolist()),
        )
        # Each limit depends on the one before, so this cannot be done an array at a time.
        for (cell, score), place, arrived, others, own in zip(rows, *arrivals, strict=True):
            misses.append(not score <= limits[cell])
            if arrived != _NO_LABEL:
                limits[arrived] = limit = updates[arrived](misses[place], 1, others, own)
                values.append(limit)
        changes = np.flatnonzero(queue[:due] != _NO_LABEL)
        self._cells, self._scores, self._misses = queue[due:], queued_scores[due:], misses[due:]
        return Timeline.of(first, len(cells) + 1, queue[changes], changes + early + 1, np.array(values))

    def _awaiting(self, queue: Array, due: int) -> Array:
        """For each label that is due, how many later rows of its cell are predicted by the time it arrives."""
        keys = queue * (2 * len(queue)) + np.arange(len(queue))
        order = np.argsort(keys, kind="stable")
        counts = np.empty(len(queue), np.int64)
        counts[order] = (
            np.searchsorted(keys[order], keys[order] + min(self._delay, len(queue)), side="right")
            - 1
            - np.arange(len(queue))
        )
        return counts[:due]

    def drain(self) -> None:
        trackers, awaiting = self._trackers.of(self._track), self._awaiting(self._cells, len(self._cells)).tolist()
        for cell, missed, others, score in zip(
            self._cells.tolist(), self._misses, awaiting, self._scores.tolist(), strict=True
        ):
            if cell != _NO_LABEL:
                trackers[cell].update(missed, 1, others, (score,))


class Online:
    def __init__(self, source: Source, prediction: Prediction, options: Predicting, run: Run, saving: bool) -> None:
        require(not options.hardest, "--online and --hardest cannot be combined: label the hardest rows of a plain run")
        self._source, self._prediction, self._run, self._saving = source, prediction, run, saving
        self._trackers = Trackers(prediction.threshold)
        if prediction.predictor.reader.layout.label is None:
            prediction.finder.needed("label", "the labels that --online learns from")
        self._streams = {track: _Stream(self._trackers, track, options.delay) for track in self._trackers.tracks}
        self._ledger = Ledger(prediction.threshold.counted)
        self._seen: list[Sightings] = []

    def batches(self, encode: Callable[[pa.RecordBatch], Encoded]) -> Iterator[Encoded]:
        predictor = self._prediction.predictor
        reader, threshold = predictor.reader, self._prediction.threshold
        remembering = self._saving or bool(threshold.counted)
        id_column = reader.layout.id if remembering else None

        def read(chunk: Chunk) -> tuple[Rows, Array | None]:
            return reader.extract(chunk), keys_in(chunk, id_column) if id_column is not None else None

        request = reader.request(id_column, passed=[name for name in predictor.passed if name != POSITION])
        for chunk, (rows, ids) in scan(self._source, request, lambda chunk: (chunk, chunk.checked(read)), self._run):
            assert rows.labelled is not None
            usable = rows.labelled & self._fresh(chunk, rows, ids) if remembering else rows.labelled
            first_cells = self._trackers.first_cells(recipe_groups(threshold, rows.by))
            cells = self._trackers.cells.of_truth(first_cells, rows.label if threshold.classes else None, rows.count)
            cells = np.where(usable & (cells < self._trackers.cells.known), cells, np.int64(_NO_LABEL))
            scores = predictor.additions.rule.scorer.true_scores(rows, Purpose.PREDICTION)
            levels: dict[float, LevelLimits] = {}
            for (alpha, side), stream in self._streams.items():
                levels.setdefault(alpha, {})[side] = stream.advance(cells, scores[side])
            issue = predictor.additions.issue(rows, first_cells, list(levels.values()))
            yield encode(predictor.output(chunk, rows, first_cells, issue))

    def _fresh(self, chunk: Chunk, rows: Rows, ids: Array | None) -> Array:
        """Rows that an earlier run has counted are predicted, but not learned from again."""
        assert rows.labelled is not None
        seen = Sightings(
            row_identities(chunk, ids, None, None), row_contents(rows, None), np.full(rows.count, chunk.part)
        )
        fresh = rows.labelled.copy()
        fresh[fresh] = seen[fresh].unseen(self._ledger)
        if self._saving:
            self._seen.append(seen[fresh])
        return fresh

    def next_threshold(self) -> Threshold:
        """The threshold after every label, those still delayed included."""
        if not sum(len(seen.identities) for seen in self._seen):
            return self._prediction.threshold
        for stream in self._streams.values():
            stream.drain()
        Sightings.concat(self._seen).count(self._ledger)
        return self._trackers.next_threshold(self._ledger.runs())
