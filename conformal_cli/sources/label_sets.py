"""Prediction sets as Python lists, for a DataFrame."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.core.draws import mix
from conformal_cli.core.ragged import Ragged
from conformal_cli.values.buffers import texts, to_arrow, to_numpy
from conformal_cli.values.keys import match_keys
from conformal_cli.values.kinds import is_text

_LABEL_TYPES: dict[str | None, pa.DataType] = {"integer": pa.int64(), "float": pa.float64(), "boolean": pa.bool_()}


class LabelSet(list[Any]):
    """A list that cannot be changed, since all the rows with this set share it."""

    def _refuse(self, *arguments: object) -> NoReturn:
        raise TypeError("this set is shared between rows. Change a copy: list(the_set)")

    append = extend = insert = remove = pop = clear = reverse = __setitem__ = __delitem__ = __iadd__ = __imul__ = (
        _refuse
    )

    def sort(self, **keywords: object) -> NoReturn:
        self._refuse()

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return LabelSet, (list(self),)


def as_classes(names: pa.Array, label_type: pa.DataType) -> pa.Array:
    """Class names as values of the labels' type. Match keys spell 1.0 as 1, and True as true."""
    if is_text(label_type):
        return names
    return pc.if_else(names.is_valid(), match_keys(names), names).cast(label_type)


def class_type(classes: Sequence[str] | None, label_type: str | None) -> pa.DataType:
    """Text where the classes are not known or are no values of the labels' type, as when the labels were positions."""
    if not classes or label_type not in _LABEL_TYPES:
        return pa.string()
    try:
        as_classes(texts(classes), _LABEL_TYPES[label_type])
    except pa.ArrowInvalid:
        return pa.string()
    return _LABEL_TYPES[label_type]


def as_lists(sets: pa.Array, member_type: pa.DataType) -> Array:
    """Python lists, built once for each distinct set. pandas cannot read back the Arrow lists that it saves."""
    if pa.types.is_dictionary(sets.type):
        distinct = sets.dictionary
        codes = to_numpy(sets.indices)
    else:
        distinct, codes = _distinct_lists(sets)
    distinct = distinct.cast(pa.list_(pa.string()))
    members = pa.ListArray.from_arrays(distinct.offsets, as_classes(distinct.values, member_type)).to_pylist()
    return np.fromiter(map(LabelSet, members), object, len(members)).take(codes)


def _distinct_lists(sets: pa.Array) -> tuple[pa.Array, Array]:
    """Arrow cannot hash lists, so each is known by a sum of random tokens, one for each member."""
    members = sets.values
    if pa.types.is_dictionary(members.type):
        tokens = mix(np.arange(len(members.dictionary), dtype=np.uint64)).take(to_numpy(members.indices))
    else:
        # Candidates stand in their own row's order rather than in class order, so their places count too.
        places = Ragged(np.diff(to_numpy(sets.offsets))).places
        tokens = mix((places << 32 | to_numpy(pc.dictionary_encode(members).indices)).view(np.uint64))
    running_sum = np.zeros(len(tokens) + 1, np.uint64)
    np.cumsum(tokens, out=running_sum[1:])
    sums = np.diff(running_sum.take(to_numpy(sets.offsets)))
    encoded = pc.dictionary_encode(to_arrow(sums))
    codes = to_numpy(encoded.indices)
    row_with_code = np.empty(len(encoded.dictionary), np.intp)
    row_with_code[codes] = np.arange(len(codes))
    return pc.take(sets, to_arrow(row_with_code)), codes
