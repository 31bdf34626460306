"""Reading back what `predict` wrote with a threshold, and which labels it missed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from conformal_cli.columns.finder import Finder
from conformal_cli.core import Array, Side
from conformal_cli.core.draws import combine, value_keys
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.level_columns import SET, LevelColumns, labels_held
from conformal_cli.kinds.table import is_offered, kind_of
from conformal_cli.schema.calibration import Calibrated
from conformal_cli.values.keys import category_keys


def read_back(finder: Finder, threshold: Calibrated) -> tuple[Calibrated, list[LevelColumns]]:
    """The threshold as `predict` used it, and the columns of each level; none in a file of raw scores."""
    levels = kind_of(threshold).written(finder, threshold)
    if not levels or is_offered(threshold):
        return threshold, levels
    # Ready-made scores with no method left it to the predicted file whether they make sets or intervals.
    from conformal_cli.kinds.ready_made.binding import as_intervals, as_sets

    return as_sets(threshold) if levels[0].kind == SET else as_intervals(threshold), levels


class Misses(NamedTuple):
    by_side: dict[Side | None, Array]
    # A key for each row's result, which tells rows apart where the model's output does not pass through.
    result_keys: Callable[[], Array]
    set_sizes: Array | None = None


def set_misses(chunk: Chunk, level: LevelColumns, reader: Any) -> Misses:
    sets, members = level.sets(chunk, reader)
    missed = ~labels_held(sets, members, reader.label_names(chunk))

    def result_keys() -> Array:
        keys = np.zeros(len(missed), np.uint64)
        np.add.at(keys, sets.rows, category_keys(members))
        return keys

    return Misses({None: missed}, result_keys, sets.sizes)


def interval_misses(chunk: Chunk, level: LevelColumns, labels: Array, sides: Sequence[Side | None]) -> Misses:
    intervals = Intervals(*level.ends(chunk))

    def result_keys() -> Array:
        return combine(value_keys(np.nan_to_num(intervals.lower)), value_keys(np.nan_to_num(intervals.upper)))

    return Misses({side: ~intervals.hold(labels, side) for side in sides}, result_keys)
