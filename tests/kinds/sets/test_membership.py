"""Sets held as bits and as lists, against Python's."""

import numpy as np
import pytest

from conformal_cli.core.membership import Sets, SmallSets


def as_lists(sets):
    return [own.tolist() for own in np.split(sets.members, np.cumsum(sets.sizes)[:-1])]


@pytest.mark.parametrize("classes", [1, 2, 9, 16, 17, 40])
def test_both_forms_act_as_lists_of_members(classes):
    rng = np.random.default_rng(classes)
    marks, probs = rng.random((classes, 400)) < rng.random(400) ** 4, rng.random((classes, 400))
    marks[:, 0], labels = True, rng.integers(-2, classes, 400)
    expected, sets = [np.flatnonzero(row).tolist() for row in marks.T], Sets.of_marks(marks)
    assert isinstance(sets, SmallSets) == (classes <= 16)
    assert as_lists(sets) == expected
    assert sets.rows.tolist() == [row for row, own in enumerate(expected) for _ in own]
    assert sets.hold(labels).tolist() == [label in own for label, own in zip(labels, expected, strict=True)]
    assert sets.sole_members().tolist() == [own[0] if len(own) == 1 else -1 for own in expected]
    assert as_lists(sets.filled(probs)) == [own or [top] for own, top in zip(expected, probs.argmax(0), strict=True)]
    if classes <= 16:
        distinct, codes = sets.distinct()
        assert [as_lists(distinct)[code] for code in codes] == expected
