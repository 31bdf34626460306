"""Each row's own candidates with their probabilities, and how they are read. Nothing grows with the vocabulary."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli import checks, limits
from conformal_cli.columns.evidence import agreement_of
from conformal_cli.columns.labels import MISSING, LabelReader
from conformal_cli.columns.probabilities import HIGHEST, NO_LOG_PROBABILITY, probability_request
from conformal_cli.columns.vectors import UNPAIRED, Packed, from_logs, split_names, unpack, unpack_with_names
from conformal_cli.core import Array
from conformal_cli.core.draws import key_terms, text_keys
from conformal_cli.core.lazy import lazy
from conformal_cli.core.membership import Ragged
from conformal_cli.core.ranks import positions_within_runs
from conformal_cli.core.rows import NOT_READ, Rows
from conformal_cli.errors import quoted
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.reader import ReaderSettings, check_labels, read_shared, shared_request
from conformal_cli.kinds.steps.checking import Failures, backwards, findings_of
from conformal_cli.layout import ClassScores, converted
from conformal_cli.schema.calibration import Recipe
from conformal_cli.values.arrays import blank, matches, text_parts, texts, to_arrow, to_numpy
from conformal_cli.values.keys import Categories, category_keys, integer_keys, match_keys, places_in
from conformal_cli.values.text import as_text, decoded

_HIGHEST_CODE = 2**31 - 1
# Leaves room for probabilities that were rounded.
_HIGHEST_SUM = 1.02
_SAMPLED_NAMES = 4096
_NO_LIST = "stands where a list is needed. Write [] if there are no candidates, or remove the row"
_NO_ID = "is not a plain whole number, as the candidates are. Give the label as their id"
_ONLY_SPACE = (
    "is only white space, which no name can be. Give labels and candidates as token ids; leaving such rows out would "
    "overstate coverage"
)
_NO_POSITION = (
    "is not a position from 0 up, and the lists have no names. Give the label as its position, or name a column that "
    "lists each row's candidates with --candidates COL"
)


@dataclass(frozen=True, kw_only=True)
class CandidateLists(ClassScores):
    """Each row has classes of its own, with their scores in the one column of `probs`."""

    partial: bool = True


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


@dataclass(kw_only=True)
class ListRows(Rows):
    """With no list of classes to count in, a `label` is a digest of its name."""

    lists: Lists = NOT_READ
    # The place of each row's truth in its list, or -1.
    listed_at: Array = NOT_READ

    @lazy
    def output(self) -> Array:
        return np.zeros(self.count) if self.lists is NOT_READ else self.lists.top

    @property
    def top_class(self) -> Array:
        """Its place in the row's list, or -1 if that is empty."""
        return self.lists.top_places

    @property
    def output_size(self) -> int:
        return len(self.lists.probs)


@dataclass(frozen=True)
class ListReader(ReaderSettings[CandidateLists]):
    def request(self, *others: str | None, passed: Collection[str] = ()) -> Request:
        own = replace(probability_request(self.layout), repetitive=self.layout.truth_columns)
        return shared_request(self, own, others, passed)

    def extract(self, chunk: Chunk) -> ListRows:
        rows = ListRows(len(chunk))
        if self.layout.probs:
            rows.lists = _read_lists(chunk, self.layout)
            if self.draws == "output":
                rows.draw_keys = rows.lists.output_keys()
        read_shared(self, chunk, rows)
        if self.label_columns:
            self._read_labels(chunk, rows)
        return rows

    def _read_labels(self, chunk: Chunk, rows: ListRows) -> None:
        labels = self.label_names(chunk)
        rows.labelled = ~blank(labels.keys).take(labels.codes)
        # 24 bits, which the float32 of a row's fingerprint still tells apart.
        digests = (category_keys(labels) >> np.uint64(40)).astype(np.int32)
        rows.label = np.where(rows.labelled, digests, np.int32(MISSING))
        if self.layout.probs:
            rows.listed_at = truth_places(chunk, self.layout, rows.lists, labels)
        check_labels(self, chunk, rows)

    def label_names(self, chunk: Chunk) -> Categories:
        layout = self.layout
        reader = LabelReader(layout, layout.order)
        labels = reader.names(chunk)
        if not layout.order and blank(labels.keys).any():
            chunk.fault(matches(as_text(chunk.batch.column(layout.label)), r"^\s+$"), layout.label, _ONLY_SPACE)
        if layout.order:
            # Only for its faults, which are the near misses.
            reader.codes(chunk, labels)
        if layout.shape == "vector":
            stray = (integer_keys(labels.keys) < 0) & ~blank(labels.keys)
            chunk.fault(stray.take(labels.codes), layout.label, _NO_POSITION)
        return labels


def _read_lists(chunk: Chunk, layout: CandidateLists) -> Lists:
    name = layout.probs[0]
    column = decoded(chunk.batch.column(name))
    chunk.fault(blank(column), name, _NO_LIST)
    if layout.candidates is None:
        packed = unpack(column, layout.shape)
    else:
        packed = unpack_with_names(column, chunk.batch.column(layout.candidates))
        reason = f"is not as long as the list in {quoted(layout.candidates)}. Give each candidate one score"
        chunk.fault(packed.lengths == UNPAIRED, name, reason)
    if packed.places is not None:
        reason = "is a sparse vector whose indices do not fit it. Correct it, or remove the row"
        rows = packed.value_rows()
        chunk.fault(rows[(packed.places < 0) | (packed.places >= packed.lengths[rows])], name, reason)
    too_long = packed.counts > limits.CLASSES
    chunk.fault(too_long, name, f"has more than {limits.CLASSES:,} candidates, which is the limit. Keep the likeliest")
    probs = _checked_probabilities(chunk, name, packed, layout.logits and not packed.were_logs)
    as_written = _named(packed, probs, layout)
    lists = as_written.added_up()
    if lists is not as_written:
        reason = "names one class several times, with probabilities that add up to more than 1. Give it once"
        chunk.fault(lists.rows[lists.probs > _HIGHEST_SUM], name, reason)
    return lists


def read_candidates(chunk: Chunk, layout: CandidateLists) -> Lists:
    """Only to tell what was listed, so a column of names is enough."""
    if layout.candidates is None:
        return _read_lists(chunk, layout)
    sizes, spellings = split_names(chunk.batch.column(layout.candidates))
    unknown = np.zeros(len(spellings), np.float32)
    return _named(Packed(sizes, unknown, sizes, spellings=spellings), unknown, layout)


def truth_places(chunk: Chunk, layout: ClassScores, lists: Lists, labels: Categories) -> Array:
    """Among ids, a label such as 1,092 or n/a is a mistake, which must not pass for a truth that was not listed."""
    if lists.numbered and len(lists.names):
        stray = ~matches(labels.keys, r"^(0|-?[1-9][0-9]*|)$")
        chunk.fault(stray.take(labels.codes), layout.label, _NO_ID)
    return lists.places_of(labels)


def _checked_probabilities(chunk: Chunk, name: str, packed: Packed, logs: bool) -> Array:
    probs = from_logs(packed.values) if logs else packed.values
    # A NaN fails this comparison too.
    if not len(probs) or 0 <= float(probs.min()) <= float(probs.max()) <= HIGHEST:
        return probs
    rows = packed.value_rows()
    missing = np.isnan(probs)
    wrong = (probs < 0) | (probs > np.float64(HIGHEST))
    reason = (
        "is not a list of probabilities from 0 to 1. Correct it or, if these are their logarithms, pass --logits. A "
        "retriever's scores need a row for each item, and --method hit"
    )
    if logs:
        reason = NO_LOG_PROBABILITY
    elif packed.were_logs:
        reason = "has a log-probability above 0. Correct it, or remove the row"
    chunk.fault(rows[missing], name, "lacks a number. Fill it in, or remove the row")
    chunk.fault(rows[wrong], name, reason)
    return np.where(missing | wrong, 0, probs)


def _named(packed: Packed, probs: Array, layout: CandidateLists) -> Lists:
    """Without the candidates that no label could be: those with a blank name, and those outside --classes."""
    sizes = packed.counts
    if packed.spellings is None:
        places = Ragged(sizes).places if packed.places is None else packed.places
        return Lists(sizes, probs, to_arrow(places.clip(0, _HIGHEST_CODE).astype(np.int32)))
    if not layout.order and (numbers := _plain_numbers(packed.spellings)) is not None:
        return Lists(sizes, probs, to_arrow(numbers))
    names = _as_keys(packed.spellings)
    if not layout.order:
        return Lists(sizes, probs, names).where(~blank(names))
    classes = match_keys(texts(layout.order))
    return Lists(sizes, probs, names, classes).where(places_in(names, classes) >= 0)


def _as_keys(spellings: pa.Array) -> pa.Array:
    """Both ways give the same keys. Respelling each distinct name once pays only if names repeat."""
    sample = as_text(spellings.slice(0, _SAMPLED_NAMES))
    if len(sample.unique()) > 0.9 * len(sample):
        return match_keys(spellings)
    names = Categories.of(spellings)
    return names.keys.take(to_arrow(names.codes))


def _plain_numbers(spellings: pa.Array) -> Array | None:
    """Names such as token ids, which need not become text until they are written."""
    if not pa.types.is_integer(spellings.type) or spellings.null_count:
        return None
    numbers = to_numpy(spellings)
    if numbers.min(initial=0) < 0 or int(numbers.max(initial=0)) > _HIGHEST_CODE:
        return None
    return numbers.astype(np.int32, copy=False)


# For the named checks


@agreement_of.register
def _list_agreement(rows: ListRows) -> checks.Agreement | None:
    if rows.lists is NOT_READ:
        return None
    lists = rows.lists
    label_is_top = (rows.listed_at >= 0) & (rows.listed_at == lists.top_places)
    return checks.list_agreement(lists.top, lists.reduced(np.add, lists.probs), label_is_top)


@findings_of.register
def _list_findings(rows: ListRows, recipe: Recipe) -> Failures:
    layout, lists = converted(recipe.columns, CandidateLists), rows.lists
    if checks.runs_backwards_within(lists.rows, lists.probs, lists.places == rows.listed_at[lists.rows]):
        yield backwards(layout.probs, layout.truth_columns, "Check that they are in the order of the candidates")
