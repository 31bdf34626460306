"""Figures from sums, as arrays with a value for each slice."""

import math
from typing import Any, TypeAlias

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.evidence import bounded_mean_interval, clopper_pearson

Figures: TypeAlias = dict[str, Array]


def ratio(part: Array, whole: Array) -> Array:
    return np.divide(part, whole, out=np.full(len(whole), np.nan), where=whole > 0)


def share(name: str, hits: Array, trials: Array, squares: Array | None = None) -> Figures:
    """With its 95% interval. If the hits are sums of shares rather than counts, `squares` sums their squares."""
    low, high = clopper_pearson(hits, trials) if squares is None else bounded_mean_interval(hits, squares, trials)
    return {
        name: ratio(hits, trials),
        f"{name}_low": np.where(trials > 0, low, np.nan),
        f"{name}_high": np.where(trials > 0, high, np.nan),
    }


def records(figures: Figures) -> list[dict[str, Any]]:
    """One JSON object for each slice."""
    columns = [_json_values(values) for values in figures.values()]
    return [dict(zip(figures, row, strict=True)) for row in zip(*columns, strict=True)]


def _json_values(values: Array) -> list[Any]:
    if values.dtype.kind == "i":
        return values.tolist()
    # Ten digits hide the order in which partial sums were added.
    return [None if math.isnan(value) else float(f"{value:.10g}") for value in values.tolist()]
