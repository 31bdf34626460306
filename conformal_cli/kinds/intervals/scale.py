"""A scale for `normalized`, learned from the prediction alone."""

import numpy as np

from conformal_cli.core import Array

_SCALE_BINS = 20
_SCALE_BIN_ROWS = 50


def fit_scale(pred: Array, errors: Array) -> tuple[Array, Array]:
    """Knots of the mean absolute error as a function of the prediction."""
    order = np.lexsort((errors, pred))
    parts = np.array_split(order, int(np.clip(len(pred) // _SCALE_BIN_ROWS, 1, _SCALE_BINS)))
    knots, merged = np.unique([np.median(pred[part]) for part in parts], return_inverse=True)
    sums = np.bincount(merged, [errors[part].sum() for part in parts])
    means = sums / np.bincount(merged, [len(part) for part in parts])
    return knots, np.maximum(means, errors.mean() / 100 or 1.0)
