"""The labels beside the positive one, which all count as negative."""

from dataclasses import replace
from functools import partial

import pyarrow as pa

from conformal_cli.columns.find_classes import NEGATIVES
from conformal_cli.columns.finder import Finder, choices
from conformal_cli.core import Array
from conformal_cli.errors import listed, quoted
from conformal_cli.layout import Layout
from conformal_cli.values.arrays import texts
from conformal_cli.values.keys import Categories

_MOST_NEGATIVES = 100


def with_negatives(finder: Finder, layout: Layout, may_lack_positives: bool) -> Layout:
    """Anything but the positive label counts as negative, so a misspelt --positive would make every row one."""
    assert layout.label is not None and layout.positive is not None
    if layout.label_is_position or (layout.positive in NEGATIVES and layout.shape != "wide" and not layout.order):
        return layout
    labels = finder.survey.distinct(layout.label, enough=_MOST_NEGATIVES + 1)
    if len(labels) > _MOST_NEGATIVES:
        negatives = []
        absent = finder.survey.always([layout.label], partial(_differ_from, layout.positive))
    else:
        negatives = sorted(set(labels) - {layout.positive})
        absent = layout.positive not in labels
    only_normal_rows = may_lack_positives and len(labels) == 1
    if absent and labels and not only_normal_rows:
        raise finder.error(
            f"no row has the label {quoted(layout.positive)}; {quoted(layout.label)} holds {listed(sorted(labels))}. "
            f"Pass {choices('--positive', sorted(labels)[:3])}"
        )
    return replace(layout, negatives=tuple(negatives))


def _differ_from(key: str, labels: pa.Array) -> Array:
    return Categories.of(labels).places_in(texts([key])) < 0
