"""--pool-rare: which cells keep a threshold of their own. Only the tuning rows decide, so each promise stays exact."""

from dataclasses import replace

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.rows import NOT_READ, ClassRows, Rows
from conformal_cli.kinds.cells import Cells

# A cell is common if it can expect this many times the rows that a finite threshold needs.
_MARGIN = 3
# A pool that is too small takes in common cells, if they are no more than this many times the least common one.
_SMALL_ENOUGH_TO_JOIN = 10


def common_cells(cells: Cells, tuning: Rows, calibration_rows: int, rows_needed: int) -> Array:
    """A boolean for each known cell."""
    if not tuning.count:
        return np.zeros(cells.known, bool)
    rows_for_one = calibration_rows / tuning.count
    tuning = cells.placed(replace(tuning))
    row_cells = cells.of_truth(tuning.first_cells, tuning.label, tuning.count)
    counts = np.bincount(row_cells, minlength=cells.known)[: cells.known]
    expected = rows_for_one * _expected_counts(cells, tuning, counts)
    enough = _MARGIN * (rows_needed + 1)
    # The labels themselves must not speak against it.
    is_common = (expected >= enough) & (rows_for_one * counts >= rows_needed)

    if is_common.all():
        return is_common
    pooled_rows = rows_for_one * counts[~is_common].sum()
    for cell in np.flatnonzero(is_common)[np.argsort(expected[is_common], kind="stable")]:
        if pooled_rows >= enough or expected[cell] > _SMALL_ENOUGH_TO_JOIN * enough:
            break
        is_common[cell] = False
        pooled_rows += rows_for_one * counts[cell]
    return is_common


def _expected_counts(cells: Cells, tuning: Rows, counts: Array) -> Array:
    if cells.slots is None or not isinstance(tuning, ClassRows) or tuning.probs is NOT_READ:
        # A small count may be luck.
        return counts - np.sqrt(counts)
    # Mean probabilities tell a rare class's share better than its few labels do.
    rows_of_group = counts.reshape(-1, cells.width).sum(axis=1)
    return np.outer(rows_of_group, tuning.probs.mean(axis=1, dtype=np.float64)).ravel()
