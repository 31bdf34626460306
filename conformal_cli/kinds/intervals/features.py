"""Features as the numbers that the method `learned` takes."""

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.rows import NumberRows
from conformal_cli.kinds.intervals.additive import feature_key
from conformal_cli.kinds.intervals.boosting import MOST_BINS
from conformal_cli.schema.calibration import Recipe
from conformal_cli.values.keys import Categories


def with_categories(recipe: Recipe, tuning: NumberRows) -> Recipe:
    """The commonest values of each feature of categories get a place."""
    categories = {}
    for name, column in zip(recipe.columns.features, tuning.features, strict=False):
        if isinstance(column, Categories):
            counts = column.counts()
            categories[name] = sorted(sorted(counts), key=counts.__getitem__, reverse=True)[: MOST_BINS - 1]
    return recipe.changed(categories=recipe.categories | categories)


def feature_numbers(recipe: Recipe, rows: NumberRows) -> dict[str, Array]:
    numbers = {}
    # While methods are compared, the rows hold features that this one may not have.
    for name, column in zip(recipe.columns.features, rows.features, strict=False):
        if isinstance(column, Categories):
            listed_values = recipe.categories[name]
            places = column.places_among(listed_values)
            column = np.where(places < 0, len(listed_values), places)
        numbers[feature_key(name)] = column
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
