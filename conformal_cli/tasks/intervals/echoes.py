"""Refusing a label that only echoes the prediction. Some libraries name their prediction as the target."""

from collections.abc import Sequence

import numpy as np

from conformal_cli.columns.finder import Finder, joined_list
from conformal_cli.core import Array
from conformal_cli.errors import pasted, quoted
from conformal_cli.names import ROLES
from conformal_cli.tasks.level_columns import INTERVAL_LOWER, LevelColumns

_TELLING_ROWS = 10
_TOLERANCE = 1e-5


def refuse_echoed_labels(finder: Finder, labels: Sequence[str], levels: Sequence[LevelColumns]) -> None:
    """Such a label is covered every time. There is one for each target, or none."""
    if finder.flags.label is not None or not labels or not levels or levels[0].kind != INTERVAL_LOWER:
        return
    ends = levels[0].columns
    # So that the first rows are read once, not once for each column.
    finder.samples([*labels, *ends])
    for columns in zip(labels, ends[::2], ends[1::2], strict=False):
        values, lower, upper = map(finder.numbers, columns)
        if values is None or lower is None or upper is None or not _echoes(values, lower, upper):
            continue
        if _differs_from_the_prediction(finder, columns[0]):
            continue
        raise finder.error(
            f"{quoted(columns[0])} keeps the same place in its intervals, as a prediction would. Join the true values "
            f"with --truth FILE or, if these are true, pass --label {pasted(joined_list(labels))}"
        )


def _differs_from_the_prediction(finder: Finder, label: str) -> bool:
    """False unless the prediction is here too, under a name of its own."""
    preds = finder.present(own.pred for own in finder.remembered.per_target) or finder.named(ROLES["pred"])
    return bool(preds) and not any(finder.sample(name).equals(finder.sample(label)) for name in preds)


def _echoes(values: Array, lower: Array, upper: Array) -> bool:
    usable = np.isfinite(values) & (lower < upper)
    values = values[usable]
    below, above = values - lower[usable], upper[usable] - values
    if (below < 0).any() or (above < 0).any():
        return False
    in_the_middle = np.isclose(below, above, rtol=_TOLERANCE, atol=0) & _has_fraction(below + above)
    places = (in_the_middle, _at_the_usual_distance(below), _at_the_usual_distance(above))
    # Not every row, since --min and --max move some ends.
    return any(len(np.unique(values[rows])) >= _TELLING_ROWS and rows.mean() >= 0.5 for rows in places)


def _at_the_usual_distance(distances: Array) -> Array:
    telling = _has_fraction(distances)
    if not telling.any():
        return telling
    return telling & np.isclose(distances, np.median(distances[telling]), rtol=_TOLERANCE, atol=0)


def _has_fraction(distances: Array) -> Array:
    """Whole numbers can agree by chance."""
    finite = np.where(np.isfinite(distances), distances, 0)
    return finite.round(6) % 1 != 0
