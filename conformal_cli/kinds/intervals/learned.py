"""The method `learned`: a scale and two ends, each made of one lookup table for each feature, fitted by boosting.

The scale is the product of its tables' entries, and each end is their sum. The prediction is the first feature.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.ranks import bin_edges
from conformal_cli.core.rows import NumberRows
from conformal_cli.core.ties import to_float32, to_float64
from conformal_cli.errors import UsageError, require_extra
from conformal_cli.kinds.cells import bin_names
from conformal_cli.kinds.intervals.bands import Band
from conformal_cli.schema.calibration import Learned, Recipe
from conformal_cli.schema.strict import must
from conformal_cli.threads import in_order
from conformal_cli.values.keys import Categories

# What the tables hold, in the order of their columns.
TABLES = ("scale", "lower", "upper")
PREDICTION = "the prediction"
_FEATURE = "feature "
_MOST_BINS = 32
FEWEST_ROWS = 100
_MOST_TREES = 400
_PATIENCE = 20
_BOOSTING_SETTINGS = {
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


def _feature_key(name: str) -> str:
    """Among a row's numbers. A feature of numbers is float32 there; one of categories is their places."""
    return _FEATURE + name


def _features_among(rows: Mapping[str, Array]) -> dict[str, Array]:
    own = {key.removeprefix(_FEATURE): values for key, values in rows.items() if key.startswith(_FEATURE)}
    return {PREDICTION: to_float32(rows["pred"]), **own}


def _bins_of_feature(values: Array, edges: Array | None) -> Array:
    """A value's bin is the number of edges that it reaches. Missing values have the last."""
    if edges is None:
        return values
    # With so few edges, comparing with each is faster than a search.
    bins = (edges.astype(np.float32)[:, None] <= values).view(np.int8).sum(axis=0, dtype=np.int8)
    if np.isnan(values.min(initial=0)):
        bins[np.isnan(values)] = len(edges) + 1
    return bins


def additive(rows: Mapping[str, Array], learned: Mapping[str, Array]) -> Band:
    pred = rows["pred"]
    scale, lower, upper = (np.full(len(pred), learned[table][0]) for table in TABLES)
    for name, values in _features_among(rows).items():
        if f"scale of {name}" not in learned:
            continue
        bins = _bins_of_feature(values, learned.get(f"edges of {name}")).astype(np.intp)
        scale *= learned[f"scale of {name}"].take(bins)
        lower += learned[f"lower of {name}"].take(bins)
        upper += learned[f"upper of {name}"].take(bins)
    return Band(pred + scale * np.minimum(lower, upper), pred + scale * np.maximum(lower, upper), scale)


def check_tables(
    learned: Mapping[str, Sequence[float]], features: Sequence[str], categories: Mapping[str, Sequence[str]]
) -> None:
    """Raise ValueError unless they are whole."""
    must(all(len(learned.get(table, ())) == 1 for table in TABLES), "the scale or an end has no base value")
    expected = set(TABLES)
    for name in (PREDICTION, *features):
        keys = [f"{table} of {name}" for table in TABLES]
        if not any(key in learned for key in keys):
            continue
        edges = learned.get(f"edges of {name}", ())
        size = len(categories[name]) + 1 if name in categories else len(edges) + 2
        must(all(len(learned.get(key, ())) == size for key in keys), f"the tables of {name} do not fit its bins")
        must(size < 2**7 and list(edges) == sorted(edges), f"the edges of {name} are too many, or out of order")
        expected.update(keys if name in categories else [*keys, f"edges of {name}"])
    must(expected == learned.keys(), "the tables do not fit the features")
    must(all(min(table) > 0 for key, table in learned.items() if key.startswith("scale")), "a scale is not above 0")


def widening(learned: Mapping[str, Sequence[float]], categories: Mapping[str, Sequence[str]]) -> list[dict[str, Any]]:
    """For each feature: where the scale is lowest and highest, and their ratio. The strongest comes first."""
    effects: list[dict[str, Any]] = []
    for key, scales in learned.items():
        if not key.startswith("scale of "):
            continue
        name = key.removeprefix("scale of ")
        names = [*categories[name], "(other)"] if name in categories else bin_names(learned[f"edges of {name}"])
        own = np.array(scales[: len(names)])
        if (ratio := round(float(own.max() / own.min()), 2)) > 1:
            narrowest, widest = (names[int(place)] or "(missing)" for place in (own.argmin(), own.argmax()))
            effects.append({"feature": name, "ratio": ratio, "narrowest": narrowest, "widest": widest})
    return sorted(effects, key=lambda effect: -effect["ratio"])


def fit_tables(
    rows: Mapping[str, Array], labels: Array, sizes: Mapping[str, int], tails: tuple[float, float]
) -> Learned:
    """`sizes` has the number of places of each feature of categories. `tails` are the quantiles to aim the ends at."""
    errors = labels - rows["pred"]
    unit = float(np.abs(errors).mean()) if len(errors) else 0.0
    if len(errors) < FEWEST_ROWS or not unit:
        return {"scale": [1.0], "lower": [0.0], "upper": [0.0]}

    features = _features_among(rows)
    edges = {name: _edges(values) for name, values in features.items() if name not in sizes}
    design = _Design(
        np.column_stack([_bins_of_feature(values, edges.get(name)) for name, values in features.items()]),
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
    return np.array(bin_edges(to_float64(values[np.isfinite(values)]), _MOST_BINS - 1))


def _short(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.4g}") for value in values]


@dataclass(frozen=True, eq=False, repr=False)
class _Sum:
    base: float
    tables: list[Array]

    def at(self, bins: Array) -> Array:
        return self.base + np.sum([table[column] for table, column in zip(self.tables, bins.T, strict=True)], axis=0)


@dataclass(frozen=True, eq=False, repr=False)
class _Design:
    """A column of bins for each feature, with how many it has."""

    bins: Array
    sizes: list[int]
    categorical: list[bool]

    def fitted(self, target: Array, **loss: Any) -> _Sum:
        """The last quarter of the rows tells how many trees to grow. Then all rows grow them."""
        lightgbm = _library()
        settings = _BOOSTING_SETTINGS | loss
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


def with_categories(recipe: Recipe, tuning: NumberRows) -> Recipe:
    """The commonest values of each feature of categories get a place."""
    categories = {}
    for name, column in zip(recipe.columns.features, tuning.features, strict=False):
        if isinstance(column, Categories):
            counts = column.counts()
            categories[name] = sorted(sorted(counts), key=counts.__getitem__, reverse=True)[: _MOST_BINS - 1]
    return recipe.changed(categories=recipe.categories | categories)


def feature_numbers(recipe: Recipe, rows: NumberRows) -> dict[str, Array]:
    numbers = {}
    # While methods are compared, the rows hold features that this one may not have.
    for name, column in zip(recipe.columns.features, rows.features, strict=False):
        if isinstance(column, Categories):
            listed_values = recipe.categories[name]
            places = column.places_among(listed_values)
            column = np.where(places < 0, len(listed_values), places)
        numbers[_feature_key(name)] = column
    return numbers


def known_values(recipe: Recipe, rows: NumberRows) -> dict[str, bool]:
    """For each feature, whether any row has a number, or a category that has a place."""
    known = {}
    for name, column in zip(recipe.columns.features, rows.features, strict=False):
        if isinstance(column, Categories):
            known[name] = bool((column.places_among(recipe.categories[name]) >= 0).any())
        else:
            known[name] = not np.isnan(column).all()
    return known
