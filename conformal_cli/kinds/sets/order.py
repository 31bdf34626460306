"""The order of the classes from lowest to highest, which sets with no gaps need."""

from collections.abc import Sequence

import numpy as np

from conformal_cli.columns.find_classes import match_classes
from conformal_cli.columns.finder import Finder, joined_list, split_list
from conformal_cli.core import Array
from conformal_cli.errors import listed, pasted
from conformal_cli.layout import ClassScores
from conformal_cli.schema.calibration import Recipe
from conformal_cli.schema.strict import must
from conformal_cli.values.arrays import texts
from conformal_cli.values.keys import keys_of
from conformal_cli.values.text import parse_numbers


def places_in_order(recipe: Recipe) -> Array | None:
    if not recipe.order:
        return None
    must(_are_same_classes(recipe.order, recipe.classes or []), "the order does not fit the classes")
    return np.array(match_classes(recipe.classes or [], recipe.order).places)


def _are_same_classes(order: Sequence[str], classes: Sequence[str]) -> bool:
    return sorted(keys_of(order)) == sorted(keys_of(classes))


def check_order(finder: Finder, layout: ClassScores, classes: Sequence[str], order: str | None) -> None:
    """Without --order, the classes rank as they stand, unless a library may have put them so."""
    if order is not None:
        if not _are_same_classes(split_list(order), classes):
            raise finder.error(f"--order must name each class once, and the classes are {listed(classes, 30)}")
        return
    if len(classes) < 3 or _flags_chose_order(finder, layout):
        return
    numbers = parse_numbers(texts(classes), ".")[0]
    if not np.isnan(numbers).any():
        steps = np.diff(numbers)
        if (steps > 0).all() or (steps < 0).all():
            return
        rising = joined_list(classes[place] for place in np.argsort(numbers, kind="stable"))
        raise finder.error(f"the classes are numbers, but not in order. Pass --order {pasted(rising)}")
    # Grades such as A, B and C rank as they sort.
    if all(len(name) == 1 for name in classes) and (np.diff([ord(name) for name in classes]) == 1).all():
        return
    # Libraries sort classes by name, whatever they mean.
    if layout.shape == "pairs" or list(classes) in (sorted(classes), sorted(classes, key=str.casefold)):
        raise finder.error(
            f"the classes may be sorted by name rather than by rank. Put {listed(classes)} in their own order, and "
            "pass them as --order LOWEST,...,HIGHEST"
        )


def _flags_chose_order(finder: Finder, layout: ClassScores) -> bool:
    """Where the input does not name the classes, --classes has to follow the model, and so says nothing of rank."""
    flags = finder.flags
    if layout.shape == "pairs":
        return flags.classes is not None and keys_of(layout.order) == keys_of(split_list(flags.classes))
    if layout.shape != "wide":
        return False
    return len(split_list(flags.probs or "")) > 1 or (flags.classes is not None and not layout.order)
