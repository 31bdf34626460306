"""`predict --online`: each row is predicted first, and its label moves the threshold only afterwards."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from conformal_cli import limits
from conformal_cli.columns.ids import keys_in
from conformal_cli.core import Array
from conformal_cli.core.conformal import LevelLimits
from conformal_cli.core.draws import Purpose, value_keys
from conformal_cli.core.limits import Widest
from conformal_cli.core.rows import Rows
from conformal_cli.errors import counted
from conformal_cli.monitoring.first_ledger import FirstPrints, not_yet_counted
from conformal_cli.monitoring.identity import RowPrints, output_keys
from conformal_cli.monitoring.label_stream import NO_LABEL, LabelStream
from conformal_cli.monitoring.labels import note_unknown_labels
from conformal_cli.monitoring.ledger import Ledger
from conformal_cli.monitoring.trackers import Trackers, refuse_replayed
from conformal_cli.options import PredictOptions, require
from conformal_cli.prediction.plan import Encoded, Prediction
from conformal_cli.sources.chunk import Chunk
from conformal_cli.sources.frames import POSITION
from conformal_cli.sources.scan import Run, scan
from conformal_cli.sources.source import Source
from conformal_cli.tasks.cells import recipe_groups
from conformal_cli.threshold import Threshold
from conformal_cli.values.keys import Categories


class Online:
    def __init__(self, source: Source, prediction: Prediction, options: PredictOptions, run: Run, saving: bool) -> None:
        require(not options.hardest, "--online and --hardest cannot be combined: label the hardest rows of a plain run")
        self._source, self._prediction, self._run, self._saving = source, prediction, run, saving
        self._trackers = Trackers(prediction.threshold)
        if prediction.predictor.reader.layout.label is None:
            prediction.finder.needed("label", "the labels that --online learns from")
        self._streams = {track: LabelStream(self._trackers, track, options.delay) for track in self._trackers.tracks}
        if saving:
            refuse_replayed(prediction.threshold)
        self._ledger = Ledger(prediction.threshold.remembered)
        self._file = 0
        self._new_labels = self._earlier_labels = 0
        # The latest rows of this file, which the ledger does not compare with each other.
        self._recent: set[int] = set()
        self._less_recent: set[int] = set()

    def batches(self, encode: Callable[[pa.RecordBatch], Encoded]) -> Iterator[Encoded]:
        predictor = self._prediction.predictor
        reader, threshold = predictor.reader, self._prediction.threshold
        remembering = self._saving or bool(threshold.counted or threshold.remembered)
        key = reader.layout.key if remembering else ()

        def read(chunk: Chunk) -> tuple[Rows, Array | None]:
            rows = reader.extract(chunk)
            note_unknown_labels(chunk, reader, rows)
            return rows, keys_in(chunk, key) if key else None

        tally: Counter[str] = Counter()
        request = reader.request(*key, passed=[name for name in predictor.passed if name != POSITION])
        for chunk, (rows, ids) in scan(self._source, request, lambda chunk: (chunk, chunk.checked(read)), self._run):
            assert rows.labelled is not None
            groups = recipe_groups(threshold, rows.by)
            usable = self._fresh(chunk, rows, ids, groups) if remembering else rows.labelled
            rows.first_cells = self._trackers.first_cells(groups)
            regions = predictor.regions(rows, tally, self._limits(rows, usable))
            yield encode(predictor.batch(chunk, rows, regions))
        self._ledger.end_file()
        self._ledger.warn(self._run)
        if self._earlier_labels:
            self._run.warn(
                f"the threshold had already learned from {counted(self._earlier_labels, 'row')} of "
                f"{self._source.name}, so their results here have seen their own labels. Judge the first ones instead"
            )
        predictor.warn(tally, self._run)

    def _limits(self, rows: Rows, usable: Array) -> list[LevelLimits]:
        """Each row's limits, as they stand after the `usable` labels that arrive before it."""
        grid = self._trackers.cells
        cells = grid.of_truth(rows.first_cells, rows.label, rows.count)
        cells = np.where(usable & (cells < grid.known), cells, np.int64(NO_LABEL))
        scores = self._trackers.task.scores(rows, Purpose.PREDICTION)
        levels: dict[float, LevelLimits] = defaultdict(dict)
        looser: LevelLimits = {}
        for (alpha, side), stream in self._streams.items():
            timeline = stream.advance(cells, scores[side])
            # Each level follows its own misses, so a stricter one could otherwise fall below a looser one.
            levels[alpha][side] = looser[side] = Widest.of(looser[side], timeline) if side in looser else timeline
        return list(levels.values())

    def _fresh(self, chunk: Chunk, rows: Rows, ids: Array | None, groups: Categories | None) -> Array:
        """Rows that were counted before are predicted, but not learned from again."""
        assert rows.labelled is not None and rows.label is not None
        if chunk.part != self._file:
            self._ledger.end_file()
            self._file = chunk.part
            self._recent, self._less_recent = set(), set()
        fresh = rows.labelled.copy()
        if earlier_runs := self._prediction.threshold.counted:
            fresh[fresh] = not_yet_counted(
                earlier_runs, [FirstPrints.of(chunk, rows, ids, None, None)[fresh]], chunk.file
            )
        prints = RowPrints.of(chunk, ids, groups, None, output_keys(rows), None, value_keys(rows.label))
        if prints.stand_alone:
            fresh[fresh] = self._first_in_this_file(prints.whole[fresh])
        fresh[fresh] = self._ledger.sift(prints[fresh], chunk.file)
        self._ledger.refuse_doubt()
        self._new_labels += int(fresh.sum())
        self._earlier_labels += int(rows.labelled.sum() - fresh.sum())
        return fresh

    def _first_in_this_file(self, prints: Array) -> list[bool]:
        if len(self._recent) > limits.REMEMBERED_ROWS:
            self._less_recent, self._recent = self._recent, set()
        firsts = []
        for row in prints.tolist():
            firsts.append(row not in self._recent and row not in self._less_recent)
            self._recent.add(row)
        return firsts

    def next_threshold(self) -> Threshold:
        """The threshold after every label, those still delayed included."""
        if not self._new_labels:
            return self._prediction.threshold
        for stream in self._streams.values():
            stream.drain()
        return self._trackers.stepped_threshold(self._ledger)
