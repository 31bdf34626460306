"""Features as the numbers that the method `learned` takes, and the refusal of those that give the label away."""

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.martingale import to_float32
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError, quoted
from conformal_cli.roles import PRED
from conformal_cli.schema.recipe import Recipe
from conformal_cli.tasks.intervals.additive import feature_key
from conformal_cli.tasks.intervals.boosting import MOST_BINS
from conformal_cli.values.buffers import texts
from conformal_cli.values.keys import Categories, places_in

# With fewer different values, a feature could be in the label's order by honest means.
_TELLING_VALUES = 20


def with_categories(recipe: Recipe, tuning: Rows) -> Recipe:
    """The commonest values of each feature of categories get a place."""
    categories = {}
    for name, column in zip(recipe.columns.features, tuning.features, strict=False):
        if isinstance(column, Categories):
            counts = column.counts()
            categories[name] = sorted(sorted(counts), key=counts.__getitem__, reverse=True)[: MOST_BINS - 1]
    return recipe.changed(categories=recipe.categories | categories)


def feature_numbers(recipe: Recipe, rows: Rows) -> dict[str, Array]:
    numbers = {}
    # While methods are compared, the rows hold features that this one may not have.
    for name, column in zip(recipe.columns.features, rows.features, strict=False):
        if isinstance(column, Categories):
            listed_values = recipe.categories[name]
            places = places_in(column.keys, texts(listed_values))
            column = np.where(places < 0, len(listed_values), places).take(column.codes)
        numbers[feature_key(name)] = column
    return numbers


def known_values(recipe: Recipe, rows: Rows) -> dict[str, bool]:
    """For each feature, whether any row has a number, or a category that has a place."""
    known = {}
    for name, column in zip(recipe.columns.features, rows.features, strict=False):
        if isinstance(column, Categories):
            known[name] = bool((column.places_in(texts(recipe.categories[name])) >= 0).any())
        else:
            known[name] = not np.isnan(column).all()
    return known


def refuse_copies_of_label(recipe: Recipe, tuning: Rows) -> None:
    """Such a feature would give tiny intervals, and not be there when it is needed."""
    assert tuning.label is not None
    pred = tuning.numbers[PRED.name]
    errors = tuning.label - pred
    secrets = {"label": tuning.label, "error": errors, "size of the error": np.abs(errors)}
    for base_name, base in (("prediction", pred), ("label", tuning.label)):
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = errors / base
        secrets[f"error as a share of the {base_name}"] = shares
        secrets[f"size of the error as a share of the {base_name}"] = np.abs(shares)
    for name, column in zip(recipe.columns.features, tuning.features, strict=True):
        if isinstance(column, Categories):
            continue
        for what, secret in secrets.items():
            is_equal = np.array_equal(column, to_float32(secret)) and len(np.unique(column)) > 1
            if is_equal or (_rises_or_falls_with(column, secret) and not _rises_or_falls_with(pred, secret)):
                raise DataError(
                    f"the feature {quoted(name)} follows the {what} exactly, which is unknown when predicting. Leave "
                    "it out of --features"
                )


def _rises_or_falls_with(values: Array, secret: Array) -> bool:
    known = np.isfinite(values) & np.isfinite(secret)
    values, secret = values[known], to_float32(secret[known])
    # Most features fail on a few rows, which spares sorting them all.
    for count in (10 * _TELLING_VALUES, len(values)):
        orders = (sign * values[:count][np.lexsort((sign * values[:count], secret[:count]))] for sign in (1, -1))
        if not any((np.diff(ordered) >= 0).all() for ordered in orders):
            return False
    return min(len(np.unique(values)), len(np.unique(secret))) >= _TELLING_VALUES
