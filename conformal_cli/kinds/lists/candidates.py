"""Each row's own candidates, with their probabilities. Nothing here grows with the vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.core.draws import key_terms, text_keys
from conformal_cli.core.lazy import lazy
from conformal_cli.core.membership import Ragged
from conformal_cli.core.ranks import positions_within_runs
from conformal_cli.values.arrays import text_parts, to_arrow, to_numpy
from conformal_cli.values.keys import Categories, integer_keys, places_in
from conformal_cli.values.text import as_text


@dataclass(frozen=True)
class Lists(Ragged):
    """`names` are match keys or, as token ids are, 32-bit integers from 0 up. `classes` are those of --classes."""

    probs: Array
    names: pa.Array
    classes: pa.Array | None = None

    def __getitem__(self, rows: Array) -> "Lists":
        return self._of_entries(self.sizes[rows], self.entries_of(rows))

    def _of_entries(self, sizes: Array, entries: Array) -> "Lists":
        return Lists(sizes, self.probs[entries], pc.take(self.names, to_arrow(entries)), self.classes)

    @classmethod
    def concat(cls, parts: Sequence["Lists"]) -> "Lists":
        sizes = np.concatenate([part.sizes for part in parts])
        probs = np.concatenate([part.probs for part in parts])
        all_numbered = all(part.numbered for part in parts)
        names = [part.names if all_numbered else as_text(part.names) for part in parts]
        return cls(sizes, probs, pa.concat_arrays(names), parts[0].classes)

    @property
    def numbered(self) -> bool:
        return bool(pa.types.is_integer(self.names.type))

    def where(self, kept: Array) -> "Lists":
        """With only these entries."""
        if kept.all():
            return self
        return self._of_entries(np.bincount(self.rows[kept], minlength=len(self.sizes)), np.flatnonzero(kept))

    def added_up(self) -> "Lists":
        """The entries of a row that name one class become one, at the place of the first."""
        suspects = self._rows_that_may_repeat()
        if not len(suspects):
            return self
        entries = self.entries_of(suspects)
        codes = to_numpy(pc.dictionary_encode(pc.take(self.names, to_arrow(entries))).indices)
        keys = _by_row(self.rows[entries], codes)
        order = np.argsort(keys, kind="stable")
        entries = entries[order]
        is_first = positions_within_runs(keys[order]) == 0
        probs = self.probs.copy()
        probs[entries[is_first]] = np.add.reduceat(self.probs[entries], np.flatnonzero(is_first))
        kept = np.ones(len(probs), bool)
        kept[entries[~is_first]] = False
        return replace(self, probs=probs).where(kept)

    def _rows_that_may_repeat(self) -> Array:
        longest = int(self.sizes.max(initial=0))
        if longest < 2:
            return np.empty(0, int)
        digests = to_numpy(self.names) if self.numbered else text_keys(*text_parts(self.names)).astype(np.uint32)
        if self.sizes.min() == longest:
            # Many short sorts are several times faster than one long one.
            ordered = np.sort(digests.reshape(-1, longest), axis=1).reshape(-1)
        else:
            ordered = np.sort(_by_row(self.rows, digests))
        equals_next = np.flatnonzero(ordered[1:] == ordered[:-1])
        return np.unique(np.searchsorted(self.ends, equals_next, side="right"))

    def names_at(self, entries: Array) -> pa.Array:
        """As text. A negative entry gives a null."""
        return as_text(pc.take(self.names, to_arrow(entries, entries < 0)))

    def places_of(self, labels: Categories) -> Array:
        """Where each row's label stands in its list, or -1."""
        if self.numbered:
            is_label = to_numpy(self.names) == np.repeat(integer_keys(labels.keys).take(labels.codes), self.sizes)
        else:
            beside = pc.take(labels.keys, to_arrow(np.repeat(labels.codes, self.sizes)))
            is_label = to_numpy(pc.equal(self.names, beside))
        entries = np.flatnonzero(is_label)
        rows = np.searchsorted(self.ends, entries, side="right")
        places = np.full(len(self.sizes), -1, np.int32)
        places[rows] = entries - self.starts[rows]
        return places

    @lazy
    def top(self) -> Array:
        """Each row's highest probability; 0 for an empty list."""
        return self.reduced(np.maximum, self.probs)

    @lazy
    def top_places(self) -> Array:
        """Where that stands, or -1. Ties go by class order, in float32, as in a table of every class."""
        is_top = self.probs.astype(np.float32) == np.repeat(self.top.astype(np.float32), self.sizes)
        tops = self.where(is_top)
        rows, places = self.located(np.flatnonzero(is_top)[tops.class_places == 0])
        top_places = np.full(len(self.sizes), -1, np.int32)
        top_places[rows] = places
        return top_places

    @lazy
    def class_places(self) -> Array:
        """Each entry's place, were its list in class order: as given, or else whole numbers and then text, rising.

        Ties and draws follow this order, so that the order in which a list was written cannot matter.
        """
        places = np.empty(len(self.probs), np.int64)
        places[np.argsort(_by_row(self.rows, self._class_codes()), kind="stable")] = self.places
        return places

    def _class_codes(self) -> Array:
        """Numbers that rise in class order."""
        if self.classes is not None:
            return places_in(self.names, self.classes)
        if self.numbered:
            return to_numpy(self.names)
        names = pc.dictionary_encode(self.names)
        integers = integer_keys(names.dictionary)
        order = np.lexsort((to_numpy(pc.rank(names.dictionary)), integers, integers < 0))
        return np.argsort(order).take(to_numpy(names.indices))

    def output_keys(self) -> Array:
        """A key for each row's probabilities: the one that a table of these classes would give it."""
        return self.reduced(np.add, key_terms(self.probs, self.class_places)).astype(np.uint64)


def _by_row(rows: Array, codes: Array) -> Array:
    """Keys that sort by row, and then by a code of 32 bits."""
    return rows << 32 | codes
