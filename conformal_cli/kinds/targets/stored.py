"""What was learned of each target, as the threshold file keeps it under `learned`."""

from collections.abc import Sequence
from itertools import pairwise

from conformal_cli.kinds.targets.scaling import Scaling
from conformal_cli.kinds.targets.spec import Targets
from conformal_cli.layout import converted
from conformal_cli.schema.calibration import Learned, Recipe, StoredLayout
from conformal_cli.schema.strict import must

# Each has a number for each target and, where a method keeps them apart, for each of its sides.
_OFFSETS, _UNITS = "offsets", "units"


def _prefix(place: int) -> str:
    return f"target {place + 1}: "


def _learned_of(recipe: Recipe, place: int) -> Learned:
    prefix = _prefix(place)
    return {key.removeprefix(prefix): values for key, values in recipe.learned.items() if key.startswith(prefix)}


def target_recipes(recipe: Recipe) -> list[Recipe]:
    """Each target's, as if it were the only one."""
    return [
        recipe.changed(columns=converted(layout, StoredLayout)).with_learned(_learned_of(recipe, place))
        for place, layout in enumerate(converted(recipe.columns, Targets).per_target)
    ]


def scalings_in(recipe: Recipe) -> list[Scaling]:
    return [Scaling(*pair) for pair in zip(recipe.learned[_OFFSETS], recipe.learned[_UNITS], strict=True)]


def with_learned(recipe: Recipe, targets: Sequence[Recipe], scalings: Sequence[Scaling]) -> Recipe:
    learned: dict[str, Sequence[float]] = {
        _OFFSETS: [scaling.offset for scaling in scalings],
        _UNITS: [scaling.unit for scaling in scalings],
    }
    for place, own in enumerate(targets):
        learned |= {_prefix(place) + key: values for key, values in own.all_learned.items()}
    # The targets share their features and tuning rows, and so their categories.
    return recipe.with_learned(learned).changed(categories=targets[0].categories)


def check_keys(file: Recipe) -> None:
    """Raise ValueError unless `target_recipes` can be made of the file."""
    prefixes = tuple(map(_prefix, range(len(file.columns.targets))))
    stray = [key for key in file.all_learned if key not in (_OFFSETS, _UNITS) and not key.startswith(prefixes)]
    must(not stray, "something was learned for a target that is not listed")
    for place in range(len(prefixes)):
        own = _learned_of(file, place)
        if "scale_pred" in own or "scale_error" in own:
            knots, errors = own.get("scale_pred", ()), own.get("scale_error", ())
            must(0 < len(knots) == len(errors), "the scale's knots do not pair up")
            must(all(low < high for low, high in pairwise(knots)), "knots are out of order")
            must(min(errors) > 0, "a scale is not above 0")


def check_scalings(file: Recipe, count: int) -> None:
    offsets, units = file.learned.get(_OFFSETS, ()), file.learned.get(_UNITS, ())
    must(len(offsets) == len(units) == count, "the offsets and units do not fit the targets")
    must(min(units) > 0, "a target's unit is not above 0")
