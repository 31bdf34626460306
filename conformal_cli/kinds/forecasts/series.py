"""A number for each series, found from a digest of its name."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli import limits
from conformal_cli.core import Array
from conformal_cli.core.codes import KeyIndex
from conformal_cli.core.draws import text_keys
from conformal_cli.errors import DataError
from conformal_cli.values.arrays import text_parts, to_arrow
from conformal_cli.values.keys import with_plain_numbers, with_plain_spaces


def keys_of_series(names: pa.Array) -> Array:
    return text_keys(*text_parts(with_plain_numbers(with_plain_spaces(names))))


class SeriesNumbers:
    """In order of first appearance. New series get theirs only when the series have grown by half, or on `settle`."""

    def __init__(self, names: pa.Array) -> None:
        self.names = names
        self._keys = keys_of_series(names)
        self._index = KeyIndex(self._keys)
        self._waiting: list[tuple[pa.Array, Array]] = []
        self._waiting_count = 0

    def find(self, keys: Array) -> Array:
        """-1 for a series that has no number yet. A number never changes, so other threads may ask at any time."""
        return self._index.find(keys)

    def add(self, names: pa.Array, keys: Array) -> None:
        self._waiting.append((names, keys))
        self._waiting_count += len(keys)
        if self._waiting_count > len(self.names) / 2:
            self.settle()

    def settle(self) -> None:
        if not self._waiting_count:
            return
        names, keys = zip(*self._waiting, strict=True)
        waiting = np.concatenate(keys)
        is_first = KeyIndex(waiting).find(waiting) == np.arange(len(waiting))
        is_new = is_first & (self.find(waiting) < 0)
        self.names = pa.concat_arrays([self.names, pc.filter(pa.concat_arrays(names), to_arrow(is_new))])
        if len(self.names) > limits.SERIES:
            raise DataError(f"there are more than {limits.SERIES:,} series, which is the limit. Check --series")
        self._keys = np.append(self._keys, waiting[is_new])
        self._index = KeyIndex(self._keys)
        self._waiting = []
        self._waiting_count = 0
