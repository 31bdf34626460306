"""What set methods learn from the tuning rows: a temperature, prevalences, and clusters of classes."""

from bisect import bisect_left

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.membership import softmax
from conformal_cli.core.ranks import rows_of_cells

_SMALLEST_PROBABILITY = 1e-12
_CLUSTER_QUANTILES = [0.5, 0.6, 0.7, 0.8, 0.9]


def least_probability(from_logits: bool) -> float:
    return 1e-300 if from_logits else _SMALLEST_PROBABILITY


def _log_probs(probs: Array, from_logits: bool) -> Array:
    return np.log(np.maximum(probs, least_probability(from_logits), dtype=np.float64))


def tempered(probs: Array, temperature: float, from_logits: bool) -> Array:
    logs = _log_probs(probs, from_logits)
    logs /= temperature
    return softmax(logs)


def fit_temperature(probs: Array, labels: Array, from_logits: bool) -> float:
    """The temperature between 0.05 and 50 with the least log-loss, which is convex in its inverse."""
    known = np.flatnonzero(labels >= 0)
    logs = _log_probs(probs[:, known], from_logits)
    true_total = logs[labels[known], np.arange(len(known))].sum()

    def past_the_best(temperature: float) -> bool:
        return bool(np.vdot(softmax(logs / temperature), logs) <= true_total)

    # Steps of 0.1% are fine enough, and bisecting them takes less time than importing SciPy's solvers.
    grid = np.geomspace(0.05, 50, 2**13)
    return round(float(grid[bisect_left(grid, True, hi=len(grid) - 1, key=past_the_best)]), 4)


def prevalences(probs: Array) -> Array:
    """Mean probabilities, which estimate a rare class's share better than its few labels do."""
    return np.maximum(probs.mean(axis=1, dtype=np.float64), _SMALLEST_PROBABILITY)


def cluster_classes(scores: Array, labels: Array, classes: int, least_rows: int, clusters: int | None) -> Array:
    """A cluster for each class, by weighted k-means on score quantiles. Classes with few rows share the last one."""
    members = [scores[rows] for rows in rows_of_cells(np.where(labels < 0, classes, labels), classes)]
    described = [label for label, own in enumerate(members) if len(own) >= max(least_rows, 1)]
    assigned = np.zeros(classes, np.int64)
    if not described:
        return assigned
    points = np.array([np.quantile(members[label], _CLUSTER_QUANTILES) for label in described])
    weights = np.sqrt([len(members[label]) for label in described])
    nearest = _k_means(points, weights, min(clusters or round(len(described) ** 0.5), len(described)))
    used, nearest = np.unique(nearest, return_inverse=True)
    assigned[:] = len(used)
    assigned[described] = nearest
    return assigned


def _k_means(points: Array, weights: Array, count: int) -> Array:
    # Starting from evenly spaced points needs no random draw. SciPy's k-means takes no weights.
    by_level = np.argsort(points.mean(axis=1), kind="stable")
    centres = points[by_level[((np.arange(count) + 0.5) * len(points) / count).astype(int)]]
    nearest = np.full(len(points), -1)
    for _ in range(100):
        previous, nearest = nearest, np.argmin((centres**2).sum(axis=1) - 2 * points @ centres.T, axis=1)
        if (nearest == previous).all():
            break
        for cluster in np.unique(nearest):
            centres[cluster] = np.average(points[nearest == cluster], axis=0, weights=weights[nearest == cluster])
    return nearest
