"""Finding each input row's row of the truth file: by its key, or by its position. Two different keys never match."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from threading import Lock
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.columns.ids import MISSING_ID
from conformal_cli.core import Array
from conformal_cli.core.codes import KeyIndex
from conformal_cli.errors import DataError, counted, quoted
from conformal_cli.io.source import Chunk, Source
from conformal_cli.join.plan import JoinPlan, Pair, as_array, id_flag
from conformal_cli.names import is_index
from conformal_cli.values.arrays import is_text, to_arrow, to_numpy
from conformal_cli.values.keys import FIRST_DIGEST, KeyValues, key_values, loosely_spelt, places_in
from conformal_cli.values.text import decoded, parse_numbers

# In place of a row: the truth file has none with this key, or the input row has no key.
UNMATCHED = -1
_NO_ID = -2

# The chunks of each column of the truth file's key.
KeyColumns: TypeAlias = Sequence[list[KeyValues]]
# A whole column, or an index that pandas keeps as a range.
_Values: TypeAlias = pa.ChunkedArray | range


# By key


class ByKey:
    def __init__(self, plan: JoinPlan, key: KeyColumns, shared: Mapping[str, list[pa.Array]], truth: Source) -> None:
        """`shared` has the chunks of the truth file's other columns that must agree."""
        self._pairs = plan.key
        self._truth = truth
        self._shared = {pair: pa.concat_arrays(shared[pair[1]]) for pair in plan.shared}
        self._zoneless = [any(part.zoneless for part in parts) for parts in key]
        self._offset = [any(part.offset for part in parts) for parts in key]
        # False if the truth file's keys are all plain integers or times.
        self.has_text = any(part.spellings is not None for parts in key for part in parts)
        self.table = _key_table(key)
        self.first_rows = self.table.first_rows
        self.near_matches: NearMatches | None = None

    def find(self, chunk: Chunk) -> Array:
        key = self._key_in(chunk)
        rows = self.table.find(key)
        if rows.min(initial=0) < 0:
            rows[reduce(np.logical_or, (values.missing for values in key))] = _NO_ID
            if self.near_matches is not None:
                self.near_matches.record(key, rows == UNMATCHED)
        for pair in self._shared:
            self._check_agreement(chunk, rows, pair)
        return rows

    def _key_in(self, chunk: Chunk) -> list[KeyValues]:
        key = []
        for place, (name, truth_name) in enumerate(self._pairs):
            repetitive = len(self._pairs) > 1 and is_text(chunk.batch.schema.field(name).type)
            values = _exact_values(chunk, name, repetitive)
            if (values.zoneless and self._offset[place]) or (values.offset and self._zoneless[place]):
                raise DataError(
                    f"of {quoted(name)} in {chunk.file} and {quoted(truth_name)} in {self._truth.name}, one has a time "
                    "zone other than UTC and one has none, so they can be matched in two ways. Give both a zone, or "
                    "neither"
                )
            key.append(values)
        return key

    def _check_agreement(self, chunk: Chunk, rows: Array, pair: Pair) -> None:
        matched = np.flatnonzero(rows >= 0)
        ours = pc.take(decoded(chunk.batch.column(pair[0])), to_arrow(matched))
        theirs = pc.take(self._shared[pair], to_arrow(rows[matched]))
        differing = _disagreements(ours, theirs, chunk.decimal, self._truth.decimal)
        if len(differing):
            place = int(differing[0])
            raise DataError(
                f"{chunk.place(int(matched[place]))}: {quoted(pair[0])} is {quoted(ours[place])}, but "
                f"{quoted(theirs[place])} for that id in {self._truth.name}. If ids recur, join on both with "
                f"{id_flag([*self._pairs, pair])}. If that column means something else there, rename it"
            )


def repetitive_columns(key: Sequence[str]) -> Sequence[str]:
    """A key needs several columns only because the values of each repeat."""
    return key if len(key) > 1 else ()


def truth_key_in(chunk: Chunk, names: Sequence[str]) -> list[KeyValues]:
    key = [_exact_values(chunk, name, repetitive=len(names) > 1) for name in names]
    for name, values in zip(names, key, strict=True):
        missing = values.missing
        if missing.any():
            place = chunk.place(int(missing.argmax()))
            raise DataError(f"{place}, column {quoted(name)}: the empty value {MISSING_ID}")
    return key


def _exact_values(chunk: Chunk, name: str, repetitive: bool) -> KeyValues:
    column = chunk.batch.column(name)
    values = key_values(column, repetitive)
    if values.rounded is None:
        return values
    rounded = values.by_row(values.rounded)
    if rounded.any():
        row = int(rounded.argmax())
        raise DataError(
            f"{chunk.place(row)}, column {quoted(name)}: {quoted(column[row])} is a floating-point number so large "
            "that other ids round to it too. Export the ids as integers or text"
        )
    return values


class NearMatches:
    """The truth file's keys that an unmatched row has with other leading zeros or letter case."""

    def __init__(self, matcher: ByKey, truth_rows: int, read_truth_key: Callable[[], KeyColumns]) -> None:
        """A join in which every row matches never calls `read_truth_key`."""
        self._matcher = matcher
        self._read_truth_key = read_truth_key
        self._lock = Lock()
        self._table: _KeyTable | None = None
        # True at the first truth row of each loose key that an unmatched input row has.
        self._wanted = np.zeros(truth_rows, bool)

    def record(self, key: Sequence[KeyValues], unmatched: Array) -> None:
        if unmatched.any() and (self._matcher.has_text or any(values.spellings is not None for values in key)):
            rows = self._loose_table().find([loosely_spelt(values) for values in key])
            self._wanted[rows[unmatched & (rows >= 0)]] = True

    def _loose_table(self) -> "_KeyTable":
        if not self._matcher.has_text:
            return self._matcher.table
        with self._lock:
            if self._table is None:
                self._table = _key_table([list(map(loosely_spelt, parts)) for parts in self._read_truth_key()])
            return self._table

    def among(self, unused: Array) -> Array:
        """After a whole pass, their rows among the `unused` ones."""
        wanted = self._wanted
        if self._table is not None and self._table.first_rows is not None:
            wanted = wanted[self._table.first_rows]
        return np.flatnonzero(wanted & unused)


# From a key to the first row that has it


class _ValueIndex:
    """The place where each value first stands."""

    def __init__(self, tokens: Array, spellings: pa.Array | None) -> None:
        self.size = len(tokens)
        self._index = KeyIndex(tokens)
        self._spellings = spellings
        # The values whose digest an earlier, different value has too, and their places.
        self._collisions: tuple[pa.Array, Array] | None = None
        # For each place, the first with the same value; None if no value repeats.
        self.first_places: Array | None = None
        if self._index.distinct < self.size:
            self.first_places = self._index.find(tokens)
            self._separate_collisions(self.first_places, tokens)

    def _separate_collisions(self, first_places: Array, tokens: Array) -> None:
        repeated_digests = (first_places != np.arange(self.size)) & (tokens >= FIRST_DIGEST)
        colliding = self._spelt_differently(first_places, self._spellings, repeated_digests)
        if len(colliding):
            spellings = pc.take(self._spellings, to_arrow(colliding))
            self._collisions = spellings, colliding
            first_places[colliding] = colliding[places_in(spellings, spellings)]

    def _spelt_differently(self, places: Array, spellings: pa.Array | None, checked: Array) -> Array:
        """Those of the `checked` values that are not spelt like the value at their place."""
        if not checked.any():
            return np.empty(0, np.intp)
        expected = pc.take(self._spellings, to_arrow(places, ~checked))
        return np.flatnonzero(to_numpy(pc.not_equal(expected, spellings)))

    def find(self, values: KeyValues) -> Array:
        """A place for each of the values, or -1."""
        places = self._index.find(values.tokens)
        if values.spellings is None:
            return places
        spellings = _spellings_of(values)
        matched_by_digest = (places >= 0) & (values.tokens >= FIRST_DIGEST)
        false_matches = self._spelt_differently(places, spellings, matched_by_digest)
        places[false_matches] = -1
        if self._collisions is not None:
            collision_spellings, collision_places = self._collisions
            collision = places_in(pc.take(spellings, to_arrow(false_matches)), collision_spellings)
            places[false_matches] = np.where(collision >= 0, collision_places[collision], -1)
        return places


class _Numbering:
    """The distinct values of one column as 0, 1, 2, and so on."""

    def __init__(self, parts: Sequence[KeyValues]) -> None:
        self._index = _ValueIndex(*_end_to_end(parts))
        places = np.arange(self._index.size)
        first_places = places if self._index.first_places is None else self._index.first_places
        is_first = first_places == places
        ranks = np.cumsum(is_first) - 1
        self.count = int(is_first.sum())
        # The last entry answers for the place -1.
        self._numbers = np.append(ranks.take(first_places), -1)

    def append_digits(self, crossed: Array, parts: Sequence[KeyValues]) -> None:
        """Extend each row's integer by its number in the parts that this was made from."""
        row = 0
        place = 0
        for part in parts:
            digits = part.by_row(self._numbers[place : place + len(part.tokens)])
            crossed_part = crossed[row : row + len(digits)]
            crossed_part *= self.count
            crossed_part += digits
            row += len(digits)
            place += len(part.tokens)

    def find(self, values: KeyValues) -> Array:
        return values.by_row(self._numbers.take(self._index.find(values)))


def _end_to_end(parts: Sequence[KeyValues]) -> tuple[Array, pa.Array | None]:
    tokens = np.concatenate([part.tokens for part in parts])
    if all(part.spellings is None for part in parts):
        return tokens, None
    return tokens, pa.concat_arrays([_spellings_of(part) for part in parts])


def _spellings_of(values: KeyValues) -> pa.Array:
    """As large strings, since a whole column may pass 2 GB."""
    if values.spellings is None:
        return pa.nulls(len(values.tokens), pa.large_string())
    return pc.cast(values.spellings, pa.large_string())


class _OneColumnTable:
    def __init__(self, parts: list[KeyValues]) -> None:
        """Each row of the parts has a value of its own."""
        tokens, spellings = _end_to_end(parts)
        parts.clear()
        self._index = _ValueIndex(tokens, spellings)
        # The first row with each row's key; None if no key repeats.
        self.first_rows = self._index.first_places

    def find(self, key: Sequence[KeyValues]) -> Array:
        return key[0].by_row(self._index.find(key[0]))


class _CrossedTable:
    """The columns' numbers are the digits of one integer, so no hash or separator can confuse two keys."""

    def __init__(self, columns: KeyColumns) -> None:
        self._numberings = [_Numbering(parts) for parts in columns]
        # Before a digit that would overflow, the number so far is replaced by the first row that has it.
        self._shorteners: dict[int, KeyIndex] = {}
        crossed = np.zeros(sum(part.rows for part in columns[0]), np.int64)
        combinations = 1
        for place, numbering in enumerate(self._numberings):
            if combinations * numbering.count >= 2**63:
                self._shorteners[place] = KeyIndex(crossed.view(np.uint64))
                crossed = self._shortened(crossed, place)
                combinations = len(crossed)
            numbering.append_digits(crossed, columns[place])
            columns[place].clear()
            combinations *= numbering.count
        keys = crossed.view(np.uint64)
        self._index = KeyIndex(keys)
        self.first_rows = self._index.find(keys) if self._index.distinct < len(keys) else None

    def _shortened(self, crossed: Array, place: int) -> Array:
        return self._shorteners[place].find(crossed.view(np.uint64)).astype(np.int64)

    def find(self, key: Sequence[KeyValues]) -> Array:
        crossed = self._numberings[0].find(key[0])
        for place, numbering in enumerate(self._numberings[1:], 1):
            if place in self._shorteners:
                crossed = self._shortened(crossed, place)
            digits = numbering.find(key[place])
            unknown = (crossed < 0) | (digits < 0)
            crossed *= numbering.count
            crossed += digits
            crossed[unknown] = -1
        # As unsigned, -1 lies beyond every key.
        return self._index.find(crossed.view(np.uint64))


_KeyTable = _OneColumnTable | _CrossedTable


def _key_table(columns: KeyColumns) -> _KeyTable:
    """The columns are emptied, to free their memory for the index."""
    return _OneColumnTable(columns[0]) if len(columns) == 1 else _CrossedTable(columns)


# By position


class ByPosition:
    # No two rows have the same position.
    first_rows = None

    def __init__(
        self, plan: JoinPlan, shared: Mapping[str, list[pa.Array]], source: Source, truth: Source, truth_rows: int
    ) -> None:
        """`shared` has the chunks of the truth file's columns that must agree. Any other name is a hidden index."""
        self._source = source
        self._truth = truth
        self._truth_rows = truth_rows
        self._advised_key = plan.advised_key
        needs_hidden_index = any(name not in source.schema.names for name, _ in plan.shared)
        self._hidden_index = source.hidden_index() if needs_hidden_index else {}
        self._truth_values: dict[Pair, _Values] = {
            (name, other): pa.chunked_array(shared[other]) if other in shared else truth.hidden_index()[other]
            for name, other in plan.shared
        }

    def find(self, chunk: Chunk) -> Array:
        for pair in self._truth_values:
            self._check_agreement(chunk, pair)
        rows = chunk.start + np.arange(len(chunk))
        return np.where(rows < self._truth_rows, rows, UNMATCHED)

    def _check_agreement(self, chunk: Chunk, pair: Pair) -> None:
        name = pair[0]
        truth_values = self._truth_values[pair]
        if self._is_outdated(truth_values):
            return
        if name in chunk.batch.schema.names:
            ours = decoded(chunk.batch.column(name))
        elif self._is_outdated(self._hidden_index[name]):
            return
        else:
            ours = _rows_beside(chunk, self._hidden_index[name])
        theirs = _rows_beside(chunk, truth_values)
        count = min(len(ours), len(theirs))
        rows = _disagreements(ours.slice(0, count), theirs.slice(0, count), chunk.decimal, self._truth.decimal)
        if len(rows):
            row = int(rows[0])
            column = "the index" if is_index(name) else quoted(name)
            raise DataError(
                f"{chunk.place(row)}: {column} is {quoted(ours[row])}, but {quoted(theirs[row])} in that row of "
                f"{self._truth.name}, so they cannot be joined by position. {self._remedy(name)}"
            )

    def _is_outdated(self, values: _Values) -> bool:
        """Arrow keeps pandas' range in the metadata even after rows have been filtered out."""
        return isinstance(values, range) and len(values) > self._truth_rows

    def check_length(self, rows: int) -> None:
        """`rows` are the input's. Where either file is empty, nothing is paired, so nothing can be paired wrongly."""
        if rows == self._truth_rows or not rows or not self._truth_rows:
            return
        sentences = [
            f"{self._source.name} has {counted(rows, 'row')} and {self._truth.name} has {self._truth_rows:,}, so they "
            "cannot be joined by position"
        ]
        if abs(rows - self._truth_rows) == 1:
            sentences += [
                f"The first line of {source.name} was taken as a {'row' if source.headerless else 'header'}"
                for source in (self._source, self._truth)
                if source.title == "CSV"
            ]
        raise DataError(". ".join([*sentences, f"To join them by key, {self._advice_on_key()}"]))

    def _advice_on_key(self) -> str:
        if not self._advised_key:
            return "name a key that both have with --id COL"
        ours, theirs = map(set, zip(*self._advised_key, strict=True))
        if ours <= set(self._source.schema.names) and theirs <= set(self._truth.schema.names):
            return f"pass {id_flag(self._advised_key)}"
        if len(self._advised_key) > 1:
            return "call reset_index() on both and name the new columns with --id COL,COL"
        return "call reset_index() on both and pass --id index"

    def _remedy(self, name: str) -> str:
        otherwise = f"If {quoted(name)} means something else there, rename it"
        if is_index(name):
            otherwise = "If one index was made afresh and the rows are in the same order, pass --id none"
        return f"To join them by key, {self._advice_on_key()}. {otherwise}"


def _rows_beside(chunk: Chunk, values: _Values) -> pa.Array:
    """Fewer than the chunk's, if the values run out."""
    return as_array(values[chunk.start : chunk.start + len(chunk)])


# Whether two files hold the same values, however each spells them


def _disagreements(ours: pa.Array, theirs: pa.Array, our_decimal: str, their_decimal: str) -> Array:
    """The rows in which the values differ."""
    if not len(ours) or ours.equals(theirs):
        return np.empty(0, np.intp)
    rows = np.flatnonzero(_differ_as_keys(ours, theirs))
    if not len(rows) or not _may_hold_numbers(ours.type) or not _may_hold_numbers(theirs.type):
        return rows
    our_numbers, our_unreadable = parse_numbers(pc.take(ours, to_arrow(rows)), our_decimal)
    their_numbers, their_unreadable = parse_numbers(pc.take(theirs, to_arrow(rows)), their_decimal)
    same = _same_numbers(our_numbers, their_numbers)
    for unreadable in (our_unreadable, their_unreadable):
        if unreadable is not None:
            same &= ~unreadable
    return rows[~same]


def _differ_as_keys(ours: pa.Array, theirs: pa.Array) -> Array:
    our_keys = key_values(ours)
    their_keys = key_values(theirs)
    differ = our_keys.tokens != their_keys.tokens
    if our_keys.spellings is not None and their_keys.spellings is not None:
        # Two different texts may have one digest.
        spelt_differently = to_numpy(pc.not_equal(our_keys.spellings, their_keys.spellings))
        differ |= (our_keys.tokens >= FIRST_DIGEST) & spelt_differently
    return differ


def _may_hold_numbers(kind: pa.DataType) -> bool:
    return is_text(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind) or pa.types.is_integer(kind)


def _same_numbers(left: Array, right: Array) -> Array:
    """A measurement has many spellings, and one file may have kept it as a float32."""
    with np.errstate(over="ignore"):
        left_as_float32 = left.astype(np.float32)
        right_as_float32 = right.astype(np.float32)
    equal = (left == right) & (np.abs(left) < 2.0**53)
    fractions = (left != np.rint(left)) & (right != np.rint(right))
    one_was_float32 = fractions & ((left_as_float32 == right) | (left == right_as_float32))
    return equal | one_was_float32 | (np.isnan(left) & np.isnan(right))
