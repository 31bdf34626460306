r"""Sets in a text cell: `cat|dog`, with a backslash before a `|` or a `\` inside a label."""

import ast
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.values.arrays import (
    blank,
    holds_any,
    is_list,
    list_parts,
    lists,
    literal,
    matches,
    replaced,
    texts,
    to_arrow,
)
from conformal_cli.values.keys import Categories
from conformal_cli.values.text import as_text

# Noncharacters, which stand in for escaped marks while a cell is split.
_STAND_INS = {"\\\\": "\ufdd0", "\\|": "\ufdd1", "\\[": "\ufdd2"}
# How pandas saves a column of lists or arrays, and how JSON spells one.
_PRINTED_ITEM = r"""'(?:[^'\\]|\\.)*'|\x22(?:[^"\\]|\\.)*\x22"""
_PRINTED_LIST = rf"^\[((?:{_PRINTED_ITEM}),?\s*)*\]$"
# How SQL engines export an array: [cat, 'a, b'] or {cat,"a, b"}.
_ARRAY = r"(?s)^(\[.*\]|\{.*\})$"
_ARRAY_ITEM = rf"(?s)\s*(?:({_PRINTED_ITEM})\s*|([^,]+))(?:,|$)"


def join_sets(sets: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(sets.type):
        return pc.take(join_sets(sets.dictionary), sets.indices)
    encoded = pa.types.is_dictionary(sets.values.type)
    names = sets.values.dictionary if encoded else sets.values
    if holds_any(names, b"\\|"):
        names = pc.replace_substring_regex(names, r"([\\|])", r"\\\1")
    members = pc.take(names, sets.values.indices) if encoded else names
    cells = pc.binary_join(pa.ListArray.from_arrays(sets.offsets, members), literal("|"))
    if holds_any(names, b"["):
        # A token such as [] must not be read back as a printed list.
        cells = pc.replace_substring_regex(cells, f"({_PRINTED_LIST})", r"\\\1")
    return cells


def split_sets(sets: pa.Array) -> tuple[Array, Categories]:
    """The size of each set, and all their members, from lists or text."""
    if is_list(sets.type):
        sizes, members = list_parts(sets)
        return sizes, Categories.of(members)
    text = as_text(sets)
    if holds_any(text, b"["):
        printed = matches(text, _PRINTED_LIST)
        if printed.any():
            if (printed | blank(text)).all():
                return split_sets(_lists_by(_printed_items, text))
            printed_sets = _lists_by(_printed_items, pc.filter(text, to_arrow(printed)))
            text = replaced(text, printed, join_sets(printed_sets))
    return split_at_bars(text)


def split_arrays(sets: pa.Array) -> tuple[Array, Categories] | None:
    """As `split_sets`, if every cell holds an array as a SQL engine exports it."""
    if is_list(sets.type):
        return None
    text = as_text(sets)
    if not holds_any(text, b"[{"):
        return None
    filled = ~blank(text)
    if not matches(text, _ARRAY)[filled].all() or matches(text, _PRINTED_LIST)[filled].all():
        return None
    return split_sets(_lists_by(_array_items, text))


def _array_items(cell: str) -> list[str]:
    items = re.findall(_ARRAY_ITEM, cell[1:-1].strip())
    return [_unquoted(in_quotes) if in_quotes else bare for in_quotes, bare in items]


def _printed_items(cell: str) -> list[str]:
    return [_unquoted(item) for item in re.findall(_PRINTED_ITEM, cell)]


def _unquoted(item: str) -> str:
    # Engines leave line ends as they are, which Python's own quotes cannot hold.
    return ast.literal_eval(item.replace("\n", r"\n").replace("\r", r"\r"))


def split_at_bars(text: pa.Array) -> tuple[Array, Categories]:
    has_escapes = holds_any(text, b"\\")
    if has_escapes:
        for escape, stand_in in _STAND_INS.items():
            text = pc.replace_substring(text, escape, stand_in)
    filled = ~blank(text)
    filled_text = text if filled.all() else pc.filter(text, to_arrow(filled))
    counts, members = list_parts(pc.split_pattern(filled_text, "|"))
    if has_escapes:
        for escape, stand_in in _STAND_INS.items():
            members = pc.replace_substring(members, stand_in, escape.removeprefix("\\"))
    sizes = np.zeros(len(text), np.int64)
    sizes[filled] = counts
    return sizes, Categories.of(members)


def _lists_by(items_of: Callable[[str], list[str]], text: pa.Array) -> pa.Array:
    cells = pc.dictionary_encode(pc.coalesce(text, literal("")))
    items_by_cell = [items_of(cell) for cell in cells.dictionary.to_pylist()]
    sizes = np.array([len(items) for items in items_by_cell])
    names = texts([item for items in items_by_cell for item in items])
    return pc.take(lists(sizes, names), cells.indices)
