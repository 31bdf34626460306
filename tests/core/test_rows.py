"""Every type of rows is cut and joined by the one general rule."""

from dataclasses import fields

import numpy as np
import pyarrow as pa
import pytest

from conformal_cli.core.rows import ClassRows, ItemRows, NumberRows, Rows, ScoreRows
from conformal_cli.kinds.folds import FoldRows
from conformal_cli.kinds.targets.spec import joined
from conformal_cli.values.keys import Categories


def rows_of_each_type(ids):
    """Every value follows from its row's id, so any choice of rows can also be made directly."""
    count, matrix = len(ids), np.stack([ids, 10 * ids])
    shared = {"by": [Categories.of(pa.array([f"g{own % 3}" for own in ids]))], "weights": ids / 2, "labelled": ids > 1}

    def target(scale):
        return NumberRows(count, **shared, label=scale * ids, numbers={"pred": scale + ids}, quantiles=matrix)

    return [
        ClassRows(count, **shared, label=ids, probs=matrix),
        ItemRows(count, **shared, probs=matrix, marks=matrix > 3, unlisted=ids),
        ScoreRows(count, **shared, score=ids, marks=matrix[:1] > 3),
        target(2),
        FoldRows(count, **shared, fold=ids, fold_preds=list(matrix)),
        joined([target(2), target(3)]),
    ]


def contents(value):
    if isinstance(value, Rows):
        return type(value), {spec.name: contents(getattr(value, spec.name)) for spec in fields(value)}
    if isinstance(value, Categories):
        return value.keys.take(value.codes).to_pylist()
    if isinstance(value, dict):
        return {name: contents(own) for name, own in value.items()}
    if isinstance(value, list):
        return [contents(own) for own in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("place", range(6))
def test_taking_and_joining_keep_each_row_whole(place):
    def made(*ids):
        return rows_of_each_type(np.array(ids))[place]

    rows = made(0, 1, 2, 3, 4)
    assert contents(rows.take(np.array([4, 0, 2]))) == contents(made(4, 0, 2))
    assert contents(rows.with_labels()) == contents(made(2, 3, 4))
    assert contents(Rows.concat([made(0, 1), made(2, 3, 4)])) == contents(rows)
