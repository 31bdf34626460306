"""From 64-bit keys to the first row that has each."""

import numpy as np

from conformal_cli.maths import Array
from conformal_cli.maths.search import Search


class KeyIndex:
    def __init__(self, keys: Array) -> None:
        self._lowest = keys.min() if len(keys) else np.uint64(0)
        span = int(keys.max() - self._lowest) + 1 if len(keys) else 0
        self._table: Array | None = None
        rows = np.arange(len(keys), dtype=np.int32 if len(keys) < 2**31 else np.int64)
        if span <= 4 * len(keys):
            # Ids that are row numbers, or nearly, need no search.
            self._table = np.full(span + 1, -1, rows.dtype)
            self._table[(keys - self._lowest).view(np.int64)[::-1]] = rows[::-1]
            self.distinct = int(np.count_nonzero(self._table != -1))
            return
        order = np.argsort(keys)
        ordered = keys[order]
        starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
        self.distinct = len(starts)
        unique = self.distinct == len(keys)
        self._search = Search(ordered if unique else ordered[starts], self.distinct)
        self._rows = (order if unique else np.minimum.reduceat(order, starts)).astype(rows.dtype)

    def find(self, keys: Array) -> Array:
        """The row of each key, or -1."""
        if self._table is not None:
            return self._table[np.minimum(keys - self._lowest, len(self._table) - 1).view(np.int64)]
        places = self._search.places(keys)
        found = self._search.ordered.take(places, mode="clip") == keys
        return np.where(found, self._rows.take(places, mode="clip"), -1)
