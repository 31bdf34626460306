"""The series that a threshold has seen, and names that only seem to be new."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.core.codes import KeyIndex
from conformal_cli.core.lazy import lazy
from conformal_cli.kinds.forecasts.series import keys_of_series
from conformal_cli.schema.calibration import ForecastHistory
from conformal_cli.values.arrays import texts, to_arrow
from conformal_cli.values.keys import without_case_and_zeros


class KnownSeries:
    """A series has a place in the threshold's list. A new one has -1."""

    def __init__(self, history: ForecastHistory) -> None:
        self._names = texts(history.series.names)
        self._index = KeyIndex(keys_of_series(self._names))
        self.last_times = last_label_times(history)

    def places(self, keys: Array) -> Array:
        return self._index.find(keys)

    def are_respelt(self, names: pa.Array, places: Array) -> Array:
        """Which names are new, but differ from a known one only in letter case or leading zeros."""
        respelt = np.zeros(len(names), bool)
        if (is_new := places < 0).any():
            respelt[is_new] = self._loose_index.find(_loose_keys(pc.filter(names, to_arrow(is_new)))) >= 0
        return respelt

    @lazy
    def _loose_index(self) -> KeyIndex:
        keys = _loose_keys(self._names)
        # Where the history itself has such pairs, case and zeros do tell series apart.
        has_pairs = len(np.unique(keys)) < len(keys)
        return KeyIndex(keys[:0] if has_pairs else keys)


@dataclass(frozen=True)
class ChunkSeries:
    """The series that a chunk's rows name, each once. Nothing is `known` at calibration."""

    names: pa.Array
    known: KnownSeries | None

    @lazy
    def keys(self) -> Array:
        return keys_of_series(self.names)

    @lazy
    def places(self) -> Array:
        assert self.known is not None
        return self.known.places(self.keys)

    @lazy
    def last_times(self) -> Array:
        assert self.known is not None
        return self.known.last_times.take(self.places)


def last_label_times(history: ForecastHistory) -> Array:
    """Where a forecast with no origin starts: at its series' last label or, for a new series, at the last of all."""
    times = np.array(history.times)[history.series.last_time]
    return np.append(times, times.max())


def _loose_keys(names: pa.Array) -> Array:
    return keys_of_series(without_case_and_zeros(names))
