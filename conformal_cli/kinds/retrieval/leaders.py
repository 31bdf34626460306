"""The best scores of each example, by which an item's score is made relative, or turned into its rank.

Scores are compared in float32, so that every file format gives the same order and the same gaps.
"""

from collections.abc import Sequence

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.codes import KeyIndex
from conformal_cli.core.membership import Ragged
from conformal_cli.core.ranks import numbered

_SIGN = np.uint32(2**31)
_LARGEST = np.finfo(np.float32).max


def _narrowed(scores: Array) -> Array:
    # Adding zero turns -0.0 into 0.0.
    return np.clip(scores, -_LARGEST, _LARGEST).astype(np.float32, copy=False) + np.float32(0)


def _falling(bits: Array) -> Array:
    """From a float32's bits to an integer that falls as the float rises, and back again."""
    return np.where(bits < _SIGN, bits ^ (_SIGN - np.uint32(1)), bits)


def _sort_keys(codes: Array, scores: Array) -> Array:
    """They sort by example, and then best first."""
    return codes.astype(np.int64, copy=False) << 32 | _falling(_narrowed(scores).view(np.uint32))


class Leaders:
    """With a `depth`, only that many of each example's items are held. Any other then ranks just behind them."""

    def __init__(self, examples: Array, scores: Array, depth: int | None = None) -> None:
        codes, self._examples = numbered(examples)
        keys = np.sort(_sort_keys(codes, scores))
        held = Ragged(np.bincount(codes))
        if depth is not None:
            starts = held.starts
            held = Ragged(np.minimum(held.sizes, depth))
            keys = keys[np.repeat(starts, held.sizes) + held.places]
        self._keys = keys
        self._sizes = held.sizes
        self._starts = held.starts

    def __len__(self) -> int:
        return len(self._keys)

    @classmethod
    def joined(cls, parts: Sequence["Leaders"], depth: int) -> "Leaders":
        examples = np.concatenate([np.repeat(part._examples, part._sizes) for part in parts])
        return cls(examples, np.concatenate([_scores_in(part._keys) for part in parts]), depth)

    def index(self) -> KeyIndex:
        """From an example's key to the code that `gaps` and `ranks` take."""
        return KeyIndex(self._examples)

    def gaps(self, codes: Array, scores: Array) -> Array:
        """Each score less its example's best."""
        best = _scores_in(self._keys.take(self._starts.take(codes)))
        return np.subtract(_narrowed(scores), best, dtype=np.float64)

    def ranks(self, codes: Array, scores: Array) -> Array:
        """1 more than the number of the example's items that score higher, so tied items share a rank."""
        return np.searchsorted(self._keys, _sort_keys(codes, scores)) - self._starts.take(codes) + 1.0


def _scores_in(keys: Array) -> Array:
    return _falling(keys.astype(np.uint32)).view(np.float32)
