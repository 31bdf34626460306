"""The faster searches, against NumPy's and a dictionary."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformal_cli.core.codes import KeyIndex
from conformal_cli.core.ranks import Search, numbered, places_among

FLOATS = st.lists(st.floats(allow_nan=False) | st.sampled_from([0.0, -0.0, 0.5, 1.0]), min_size=1)
KEYS = st.lists(st.integers(0, 2**64 - 1) | st.integers(0, 9) | st.integers(2**63 - 4, 2**63 + 4), min_size=1)


@given(entries=FLOATS, others=FLOATS, buckets=st.sampled_from([1, 3, 1000]), strict=st.booleans())
def test_places_equal_numpys(entries, others, buckets, strict):
    ordered, values = np.sort(entries), np.array(entries + others)
    expected = np.searchsorted(ordered, values, side="right" if strict else "left")
    assert Search(ordered, buckets).places(values, strict).tolist() == expected.tolist()


@pytest.mark.parametrize("strict", [False, True])
def test_many_values_among_skewed_and_tied_entries(strict):
    rng = np.random.default_rng(0)
    ordered, values = np.sort((rng.random(500) ** 9).round(4)), (rng.random((3, 9000)) ** 9).round(4)
    expected = np.searchsorted(ordered, values, side="right" if strict else "left")
    assert (places_among(ordered, values, strict) == expected).all()


@given(keys=KEYS, others=KEYS)
def test_an_index_finds_the_first_row_of_each_key(keys, others):
    index = KeyIndex(np.array(keys, np.uint64))
    expected = [keys.index(key) if key in keys else -1 for key in keys + others]
    assert index.find(np.array(keys + others, np.uint64)).tolist() == expected
    assert index.distinct == len(set(keys))


@given(keys=KEYS)
def test_numbering_keeps_the_keys(keys):
    codes, distinct = numbered(np.array(keys, np.uint64))
    assert distinct.tolist() == sorted(set(keys))
    assert distinct[codes].tolist() == keys
