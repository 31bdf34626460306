"""Fitting the tables of the method `learned`, as boosted trees of one split each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.ranks import bin_edges
from conformal_cli.core.ties import to_float64
from conformal_cli.errors import UsageError, require_extra
from conformal_cli.kinds.intervals.additive import TABLES, bins_of_feature, features_among
from conformal_cli.schema.calibration import Learned
from conformal_cli.threads import in_order

MOST_BINS = 32
FEWEST_ROWS = 100
_MOST_TREES = 400
_PATIENCE = 20
_SETTINGS = {
    "num_leaves": 2,
    "learning_rate": 0.1,
    "min_data_in_leaf": 20,
    "min_data_per_group": 20,
    "feature_pre_filter": False,
    # The same rows give the same tables on any machine.
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}


def fit_tables(
    rows: Mapping[str, Array], labels: Array, sizes: Mapping[str, int], tails: tuple[float, float]
) -> Learned:
    """`sizes` has the number of places of each feature of categories. `tails` are the quantiles to aim the ends at."""
    errors = labels - rows["pred"]
    unit = float(np.abs(errors).mean()) if len(errors) else 0.0
    if len(errors) < FEWEST_ROWS or not unit:
        return {"scale": [1.0], "lower": [0.0], "upper": [0.0]}

    features = features_among(rows)
    edges = {name: _edges(values) for name, values in features.items() if name not in sizes}
    design = _Design(
        np.column_stack([bins_of_feature(values, edges.get(name)) for name, values in features.items()]),
        [sizes[name] if name in sizes else len(edges[name]) + 2 for name in features],
        [name in sizes for name in features],
    )
    # The gamma loss needs values above 0.
    log_scale = design.fitted(np.abs(errors) / unit + 0.01, objective="gamma")
    scaled = errors / unit / np.exp(log_scale.at(design.bins))
    lower, upper = in_order((partial(design.fitted, scaled, objective="quantile", alpha=tail) for tail in tails), 2)

    learned = {
        "scale": _short([unit * np.exp(log_scale.base)]),
        "lower": _short([lower.base]),
        "upper": _short([upper.base]),
    }
    for place, name in enumerate(features):
        tables = [log_scale.tables[place], lower.tables[place], upper.tables[place]]
        if not np.any(tables):
            continue
        # LightGBM sends a bin that it never saw to either side. A failed join must not make intervals narrower.
        unseen = np.bincount(design.bins[:, place], minlength=design.sizes[place]) == 0
        if unseen[-1]:
            for table, widest in zip(tables, (np.max, np.min, np.max), strict=True):
                table[-1] = widest(table[~unseen])
        if name in edges:
            learned[f"edges of {name}"] = edges[name].tolist()
        tables[0] = np.exp(tables[0])
        learned |= {f"{table} of {name}": _short(values) for table, values in zip(TABLES, tables, strict=True)}
    return learned


def _edges(values: Array) -> Array:
    return np.array(bin_edges(to_float64(values[np.isfinite(values)]), MOST_BINS - 1))


def _short(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.4g}") for value in values]


@dataclass(frozen=True)
class _Sum:
    base: float
    tables: list[Array]

    def at(self, bins: Array) -> Array:
        return self.base + np.sum([table[column] for table, column in zip(self.tables, bins.T, strict=True)], axis=0)


@dataclass(frozen=True)
class _Design:
    """A column of bins for each feature, with how many it has."""

    bins: Array
    sizes: list[int]
    categorical: list[bool]

    def fitted(self, target: Array, **loss: Any) -> _Sum:
        """The last quarter of the rows tells how many trees to grow. Then all rows grow them."""
        lightgbm = _library()
        settings = _SETTINGS | loss
        inputs = self._inputs(self.bins)

        def dataset(rows: slice) -> Any:
            categories = np.flatnonzero(self.categorical).tolist()
            return lightgbm.Dataset(inputs[rows], target[rows], categorical_feature=categories, params=settings)

        cut = len(target) * 3 // 4
        first = dataset(slice(cut))
        stop = lightgbm.early_stopping(_PATIENCE, verbose=False)
        trial = lightgbm.train(
            settings, first, _MOST_TREES, [first.create_valid(inputs[cut:], target[cut:])], callbacks=[stop]
        )
        return self._as_tables(lightgbm.train(settings, dataset(slice(None)), trial.best_iteration))

    def _inputs(self, bins: Array) -> Array:
        """A missing number has no place in the order of the others."""
        is_missing = (bins == np.array(self.sizes) - 1) & ~np.array(self.categorical)
        return np.where(is_missing, np.float32(np.nan), bins)

    def _as_tables(self, model: Any) -> _Sum:
        """No tree has two features, so changing one at a time shows its whole effect."""
        usual = np.median(self.bins, axis=0).astype(int)
        probes = [usual[None, :]]
        for place, size in enumerate(self.sizes):
            probes.append(np.tile(usual, (size, 1)))
            probes[-1][:, place] = np.arange(size)
        values = model.predict(self._inputs(np.vstack(probes)), raw_score=True, num_threads=1)
        return _Sum(values[0], np.split(values[1:] - values[0], np.cumsum(self.sizes)[:-1]))


def _library() -> Any:
    require_extra("learned", "--method learned")
    try:
        return import_module("lightgbm")
    except OSError as error:
        raise UsageError(
            f"LightGBM could not be loaded ({error}). Install OpenMP: libgomp1 on Debian, libomp on macOS"
        ) from None
