"""The method `learned`: a scale and two ends, each made of one lookup table for each feature.

The scale is the product of its tables' entries, and each end is their sum. The prediction is the first feature.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.ties import to_float32
from conformal_cli.kinds.cells import bin_names
from conformal_cli.kinds.intervals.bands import Band
from conformal_cli.schema.strict import must

# What the tables hold, in the order of their columns.
TABLES = ("scale", "lower", "upper")
PREDICTION = "the prediction"
_FEATURE = "feature "


def feature_key(name: str) -> str:
    """Among a row's numbers. A feature of numbers is float32 there; one of categories is their places."""
    return _FEATURE + name


def features_among(rows: Mapping[str, Array]) -> dict[str, Array]:
    own = {key.removeprefix(_FEATURE): values for key, values in rows.items() if key.startswith(_FEATURE)}
    return {PREDICTION: to_float32(rows["pred"]), **own}


def bins_of_feature(values: Array, edges: Array | None) -> Array:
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
    for name, values in features_among(rows).items():
        if f"scale of {name}" not in learned:
            continue
        bins = bins_of_feature(values, learned.get(f"edges of {name}")).astype(np.intp)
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
