"""For each new row, the error that ranks k-th once each fold's errors are added to that fold's prediction."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from conformal_cli.core import Array

# So many predictions at a time stay near the processor's cache. With fewer, threads keep waiting for the interpreter.
_BLOCK_VALUES = 2**18
# `argmax` is slow on short rows, so up to this many folds are compared a whole column at a time.
_FEW_FOLDS = 64


class FoldErrors:
    """One cell's errors, fold after fold, each from the largest down."""

    def __init__(self, by_fold: Sequence[Array]) -> None:
        """Each fold's errors are sorted. A fold may have none."""
        self.count = sum(map(len, by_fold))
        # No stride is longer than this, so none reaches into the next fold.
        padding = np.full(self.count // len(by_fold) + 1, -np.inf)
        padded = [np.concatenate([errors[::-1], padding]) for errors in by_fold]
        self._errors = np.concatenate(padded)
        self._starts = np.cumsum([0, *map(len, padded[:-1])])

    def at_rank(self, preds: Array, rank: int) -> tuple[Array, Array]:
        """The prediction and the error whose sum has this rank, from 1 to `count`. `preds` is (rows, folds)."""
        centres = np.empty(len(preds))
        errors = np.empty(len(preds))
        block_rows = max(_BLOCK_VALUES // len(self._starts), 1)
        for start in range(0, len(preds), block_rows):
            block = slice(start, start + block_rows)
            centres[block], errors[block] = self._after_largest(preds[block], self.count - rank)
        return centres, errors

    def _after_largest(self, preds: Array, to_drop: int) -> tuple[Array, Array]:
        """Drops each row's largest sums, in strides that halve, and gives the terms of the next.

        Look one stride down every fold. Only folds * (stride - 1) sums can exceed the largest that is seen, so while
        more than that are still to be dropped, its whole stride can go.
        """
        folds = preds.shape[1]
        order: Literal["C", "F"] = "C" if folds > _FEW_FOLDS else "F"
        places = np.broadcast_to(self._starts, preds.shape).flatten(order)
        flat_preds = preds.flatten(order)
        stride = max((to_drop - 1) // (2 * folds) + 1, 1)
        while True:
            ahead = self._errors[stride - 1 :]
            seen = flat_preds + ahead.take(places)
            by_row = seen.reshape(preds.shape, order=order)
            while to_drop > folds * (stride - 1):
                best = _places_of_largest(by_row)
                moved = places.take(best) + stride
                places[best] = moved
                seen[best] = flat_preds.take(best) + ahead.take(moved)
                to_drop -= stride
            if stride == 1:
                best = _places_of_largest(by_row)
                return flat_preds.take(best), self._errors.take(places.take(best))
            stride = (stride + 1) // 2


def _places_of_largest(values: Array) -> Array:
    """Where each row's largest value lies in memory."""
    rows, folds = values.shape
    if folds > _FEW_FOLDS:
        return np.arange(rows) * folds + values.argmax(axis=1)
    is_largest = values.max(axis=1) == values.T
    largest_fold = (is_largest * np.arange(folds, dtype=np.uint8)[:, None]).max(axis=0)
    places = np.multiply(largest_fold, rows, dtype=np.intp)
    places += np.arange(rows)
    return places
