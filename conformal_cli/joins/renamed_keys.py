"""A key that the input and the truth file hold under different names, which a join by position must not ignore.

First rows only point to such a key. Its columns must then agree on every row, or the run stops.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import combinations, product
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import count_repeats
from conformal_cli.columns.survey import Survey
from conformal_cli.core import Array
from conformal_cli.core.draws import combine
from conformal_cli.core.search import is_among
from conformal_cli.formats.sizes import SAMPLE_ROWS
from conformal_cli.joins.advice import truth_file_advice
from conformal_cli.joins.by_position import as_array
from conformal_cli.joins.key_columns import Pair
from conformal_cli.names import is_index, is_place, plain
from conformal_cli.sources.chunk import Chunk
from conformal_cli.sources.scan import Run
from conformal_cli.values.formatting import NoText
from conformal_cli.values.key_values import key_values

# Keys stand among a table's first columns, and the combinations of many more would take long to try.
_MOST_COLUMNS = 6
_WIDEST_KEY = 3
# Not all, since one file may be shifted by some rows.
_SHARE_IN_COMMON = 0.9

# By column name, a token for each row.
_Columns: TypeAlias = dict[str, Array]


def renamed_key(
    scores: Finder, truth: Finder, names: Sequence[str], truth_names: Sequence[str], run: Run
) -> list[Pair]:
    """The fewest of these columns, or hidden indexes, that tell rows apart in both files by the same values."""
    if all(map(is_index, [*names, *truth_names])):
        return []
    with truth_file_advice():
        first_of_truth = _first_values(truth, truth_names)
    ours = _first_values(scores, names) if first_of_truth else {}
    pairs = [pair for pair in product(ours, first_of_truth) if _may_pair(pair, ours, first_of_truth)]
    if not pairs:
        return []
    with truth_file_advice():
        theirs = _all_values(truth, {truth_name for _, truth_name in pairs}, run)
    ordered = {name: np.sort(tokens) for name, tokens in theirs.items()}
    pairs = [(name, truth_name) for name, truth_name in pairs if _mostly_among(ours[name], ordered[truth_name])]
    for width in range(1, _WIDEST_KEY + 1):
        if keys := [key for key in combinations(pairs, width) if _is_key(key, ours, theirs)]:
            return list(min(keys, key=lambda key: _doubts(key, ours, theirs)))
    return []


def _first_values(finder: Finder, names: Sequence[str]) -> _Columns:
    """Of the columns that could be part of a key. Fractions are measurements."""
    samples: dict[str, pa.Array] = {}
    for name, sample in zip(names, finder.samples(names), strict=True):
        if len(samples) >= _MOST_COLUMNS and not is_index(name):
            continue
        numbers = finder.numbers(name)
        if numbers is None or (numbers == np.rint(numbers)).all():
            samples[name] = sample
    for name, index in finder.source.hidden_index().items():
        if name not in finder.names:
            samples[name] = as_array(index[:SAMPLE_ROWS])
    rows = min(map(len, samples.values()), default=0)
    columns = {}
    for name, sample in samples.items():
        with suppress(NoText):
            columns[name] = key_values(sample[:rows]).tokens
    return columns if rows > 1 else {}


def _all_values(truth: Finder, names: Collection[str], run: Run) -> _Columns:
    stored = [name for name in truth.names if name in names]

    def tokens_in(chunk: Chunk) -> list[Array]:
        return [key_values(chunk.batch.column(name)).tokens for name in stored]

    columns = {}
    if stored:
        chunks = Survey(truth.source, replace(run, reject=None)).answers(stored, tokens_in)
        columns = dict(zip(stored, map(np.concatenate, zip(*chunks, strict=True)), strict=True))
    for name, index in truth.source.hidden_index().items():
        if name in names and name not in stored:
            columns[name] = key_values(as_array(index)).tokens
    return columns


def _may_pair(pair: Pair, ours: _Columns, theirs: _Columns) -> bool:
    """A column with a namesake is no other's partner, and two files may number their rows from different starts."""
    name, truth_name = pair
    if _numbers_rows(ours[name]) and _numbers_rows(theirs[truth_name]):
        return False
    if plain(name) == plain(truth_name):
        return True
    return not _has_namesake(name, theirs) and not _has_namesake(truth_name, ours)


def _has_namesake(name: str, others: Collection[str]) -> bool:
    return not is_index(name) and not is_place(name) and plain(name) in map(plain, others)


def _numbers_rows(tokens: Array) -> bool:
    """A whole number is its own token."""
    first = tokens[:SAMPLE_ROWS]
    return bool(first[0] <= 1 and (np.diff(first) == 1).all())


def _mostly_among(tokens: Array, ordered: Array) -> bool:
    return bool(is_among(tokens, ordered).mean() >= _SHARE_IN_COMMON)


def _is_key(key: Sequence[Pair], ours: _Columns, theirs: _Columns) -> bool:
    names, truth_names = zip(*key, strict=True)
    # An index can be out of date, if it outlived some of its rows.
    same_length = len({len(theirs[name]) for name in truth_names}) == 1
    if len(set(names)) < len(key) or len(set(truth_names)) < len(key) or not same_length:
        return False
    our_keys = reduce(combine, map(ours.__getitem__, names))
    if count_repeats([our_keys]):
        return False
    their_keys = np.sort(reduce(combine, map(theirs.__getitem__, truth_names)))
    return not count_repeats([their_keys]) and _mostly_among(our_keys, their_keys)


def _doubts(key: Sequence[Pair], ours: _Columns, theirs: _Columns) -> tuple[int, int]:
    """Row numbers may have been made afresh. Of the other keys, one in the same order in both files wins."""
    row_numbers = sum(_numbers_rows(ours[name]) or _numbers_rows(theirs[truth_name]) for name, truth_name in key)
    moved = sum(not np.array_equal(ours[name], theirs[other][: len(ours[name])]) for name, other in key)
    return row_numbers, moved
