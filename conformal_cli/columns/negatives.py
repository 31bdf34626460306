"""The labels beside the positive one, which all count as negative."""

from functools import partial

import pyarrow as pa

from conformal_cli.columns.finder import Finder, choices
from conformal_cli.core import Array
from conformal_cli.errors import listed, quoted
from conformal_cli.values.arrays import texts
from conformal_cli.values.keys import Categories

_MOST_NEGATIVES = 100


def other_labels(finder: Finder, label: str, positive: str, may_lack_positives: bool) -> tuple[str, ...]:
    """Anything but the positive label counts as negative, so a misspelt --positive would make every row one."""
    labels = finder.survey.distinct(label, enough=_MOST_NEGATIVES + 1)
    if len(labels) > _MOST_NEGATIVES:
        negatives = []
        absent = finder.survey.always([label], partial(_differ_from, positive))
    else:
        negatives = sorted(set(labels) - {positive})
        absent = positive not in labels
    only_normal_rows = may_lack_positives and len(labels) == 1
    if absent and labels and not only_normal_rows:
        raise finder.error(
            f"no row has the label {quoted(positive)}; {quoted(label)} holds {listed(sorted(labels))}. "
            f"Pass {choices('--positive', sorted(labels)[:3])}"
        )
    return tuple(negatives)


def _differ_from(key: str, labels: pa.Array) -> Array:
    return Categories.of(labels).places_in(texts([key])) < 0
