"""Counting by keys that come in parts, against NumPy on all of them at once."""

import numpy as np
import pytest

from conformal_cli.core import codes


@pytest.mark.parametrize("spacing", [1, 10**9])
def test_parts_add_up_in_a_table_and_when_merged_along_the_way(monkeypatch, spacing):
    monkeypatch.setattr(codes, "_SMALL_TABLE", 64)
    keys = np.random.default_rng(0).integers(0, 50, (40, 30))
    tallier = codes.Tallier(50 * spacing, keys.size, lines=2)
    for part in keys:
        tallier.add(part * spacing, [part / 2, part * 3.0])
    result = tallier.tally()
    distinct, counts = np.unique(keys, return_counts=True)
    assert result.keys.tolist() == (distinct * spacing).tolist()
    assert result.counts.tolist() == counts.tolist()
    assert np.array_equal(result.sums, np.outer([0.5, 3], distinct * counts))
