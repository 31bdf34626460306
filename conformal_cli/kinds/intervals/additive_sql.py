"""`additive` in SQL: the same tables, taken in the same order."""

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.ties import to_float32, to_float64
from conformal_cli.kinds.intervals.additive import PREDICTION, TABLES
from conformal_cli.kinds.sql.cuts import Cuts, bin_of, optional_number
from conformal_cli.queries.query import Lookup, Query, lookup_by_key
from conformal_cli.queries.terms import Term, case
from conformal_cli.schema.calibration import Recipe


def additive_terms(query: Query, recipe: Recipe, pred: Term) -> tuple[Term, Term, Term]:
    """The band's low end, high end and scale."""
    learned = recipe.learned
    used = [name for name in recipe.columns.features if f"scale of {name}" in learned]
    query.engine.refuse_past(query.engine.most_features, len(used), "features")
    scale, lower, upper = (query.constant(learned[table][0]).as_double() for table in TABLES)
    numeric = [name for name in recipe.columns.features if name not in recipe.categories]
    numbers = {PREDICTION: pred} | {name: optional_number(query, "feature", name) for name in numeric}
    for name in (PREDICTION, *recipe.columns.features):
        if f"scale of {name}" not in learned:
            continue
        if name in numbers:
            lookup = _by_bin(query, recipe, name, numbers[name])
        else:
            lookup = lookup_by_key(query, "feature", name, recipe.categories[name])
        own = {table: lookup.of(f"{table}_part", np.array(learned[f"{table} of {name}"])) for table in TABLES}
        scale = scale * own["scale"]
        lower = lower + own["lower"]
        upper = upper + own["upper"]
    scale = query.step("scale", scale)
    lower = query.step("lower_offset", lower)
    upper = query.step("upper_offset", upper)
    least = case((lower < upper, lower), otherwise=upper)
    most = case((lower < upper, upper), otherwise=lower)
    return pred + scale * least, pred + scale * most, scale


def _by_bin(query: Query, recipe: Recipe, name: str, number: Term) -> Lookup:
    edges = to_float32(np.array(recipe.learned.get(f"edges of {name}", [])))

    def reaches(values: Array) -> Array:
        return to_float32(to_float64(values)) >= edges

    column = recipe.columns.pred if name == PREDICTION else name
    assert column is not None
    bins = bin_of(query, column, number, Cuts.of(reaches, edges.shape))
    return Lookup(query, "feature", [bins], {(place,): place for place in range(len(edges) + 1)})
