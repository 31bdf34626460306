"""Counting by keys that come in parts, against NumPy on all of them at once."""

import numpy as np
import pytest

from conformal_cli.core import codes


@pytest.mark.parametrize("spacing", [1, 10**9])
def test_parts_add_up_in_a_table_and_when_merged_along_the_way(monkeypatch, spacing):
    monkeypatch.setattr(codes, "_SMALL_TABLE", 64)
    keys = np.random.default_rng(0).integers(0, 50, (40, 30))
    tallier = codes.Tallier(50 * spacing, keys.size)
    for part in keys:
        tallier.add(part * spacing, part / 2)
    result = tallier.tally()
    distinct, counts = np.unique(keys, return_counts=True)
    assert result.keys.tolist() == (distinct * spacing).tolist()
    assert result.counts.tolist() == counts.tolist()
    assert result.sums.tolist() == (distinct * counts / 2).tolist()


@pytest.mark.parametrize("spacing", [1, 10**6, 10**9])
def test_keys_with_no_amounts_are_counted(monkeypatch, spacing):
    monkeypatch.setattr(codes, "_SMALL_TABLE", 64)
    keys = np.random.default_rng(0).integers(0, 50, (41, 30)) * spacing
    tallier = codes.Tallier(50 * spacing, keys.size)
    for part in keys:
        tallier.add(part)
    result = tallier.tally()
    distinct, counts = np.unique(keys, return_counts=True)
    assert (result.keys.tolist(), result.counts.tolist()) == (distinct.tolist(), counts.tolist())
