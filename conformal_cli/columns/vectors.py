"""Cells that pack several numbers: vectors, pairs of class and score, and their forms as text."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.core import Array
from conformal_cli.core.lazy import lazy
from conformal_cli.layout import Shape
from conformal_cli.values.arrays import (
    blank,
    coded,
    holds_any,
    is_list,
    is_number,
    is_text,
    list_parts,
    matches,
    nulls,
    replaced,
    texts,
    to_arrow,
    to_numpy,
)
from conformal_cli.values.keys import Categories
from conformal_cli.values.set_text import split_sets
from conformal_cli.values.stored_types import SPARK_SCHEMA_KEY, notes_of
from conformal_cli.values.text import as_text, decoded, parse_numbers

_NAME_FIELDS = ("label", "class", "name", "key", "token")
_SCORE_FIELDS = ("score", "prob", "probability", "value")
_LOG_FIELD = "logprob"

# In brackets as JSON and NumPy print it, or in braces as PostgreSQL does.
_NUMBER_LIST = re.compile(r"[\[{]\s*[-.0-9].*[\]}]", re.DOTALL)
_AROUND_NUMBER = " \t\r\n'\""
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_NUMBER = r"[-+.0-9][-+.0-9eE]*|null|None|NaN|nan"
# One `"cat": 0.7` of an object that is keyed by class. Python also has keys with no quotes, such as 0 and True.
_ENTRY = rf"({_QUOTED}|[-.\w]+)\s*:\s*({_NUMBER})\s*"
_KEYED_BY_CLASS = rf"^\s*\{{\s*{_ENTRY}(?:,\s*{_ENTRY})*\}}\s*$"
_TO_CLOSING_BRACE = rf"""((?:{_QUOTED}|[^'"}}])*\}})"""
# A noncharacter, to mark where a pair ends.
_PAIR_END = "\ufdd0"
# pandas prints the lists in a Spark vector as array([...]).
_LIST_FIELD = r"(?:array\()?\[\s*(?P<text>[^\]]*)\]"
_SPARK_FIELDS = {"type", "size", "indices", "values"}
_SPARK_SPARSE = 0
_SPARK_DENSE = 1
# In place of the length of a cell whose names and scores do not pair up.
UNPAIRED = -1


def _field(names: str, value: str) -> str:
    """The pattern of an object's field that has one of `names`."""
    return rf"""['"](?:{names})['"]\s*:\s*{value}"""


_PAIR_NAME = _field("|".join(_NAME_FIELDS), rf"(?P<text>{_QUOTED}|[^,}}]+)")
_PAIR_SCORE = _field("|".join(_SCORE_FIELDS), r"(?P<text>[^,}]+)")
_PAIR_LOG = _field(_LOG_FIELD, r"(?P<text>[^,}]+)")

_SPARK_TYPE = _field("type", r"(?P<text>[01])")
_SPARK_SIZE = _field("size", r"(?P<text>[0-9]{1,9})\b")
_SPARK_INDICES = _field("indices", _LIST_FIELD)
_SPARK_VALUES = _field("values", _LIST_FIELD)


def _cell_shape(cell: str) -> Shape | None:
    if _is_keyed_cell(cell):
        return "pairs"
    if _is_spark_cell(cell) or _NUMBER_LIST.fullmatch(cell):
        return "vector"
    if cell.startswith("[") and cell.endswith("]") and "{" in cell:
        return "pairs"
    return None


def _is_keyed_cell(cell: str) -> bool:
    return cell.startswith("{") and bool(matches(texts([cell]), _KEYED_BY_CLASS)[0])


def _is_spark_cell(cell: str) -> bool:
    return cell.startswith("{") and all(re.search(field, cell) for field in (_SPARK_TYPE, _SPARK_VALUES))


def _split_numbers(cells: pa.Array) -> pa.Array:
    """A list of texts for each cell."""
    inner = pc.ascii_trim(cells, "[]{}" + _AROUND_NUMBER)
    # Splitting an empty text would give one item rather than none.
    inner = _null_where(blank(inner), inner)
    if not holds_any(inner, b","):
        return pc.ascii_split_whitespace(inner)
    parts = pc.split_pattern(inner, ",")
    return pa.ListArray.from_arrays(parts.offsets, pc.ascii_trim(parts.values, _AROUND_NUMBER))


def _null_where(where: Array, cells: pa.Array) -> pa.Array:
    return pc.if_else(to_arrow(where), pa.nulls(len(cells), pa.string()), cells) if where.any() else cells


def _are_number_lists(cells: pa.Array) -> bool:
    """Whether every cell that is not empty is such as [3, 14]."""
    return bool((matches(cells, r"^\s*\[[-.,\d\s]*\]\s*$") | blank(cells)).all())


def spark_vectors(cells: pa.Array) -> pa.Array:
    """The struct that Spark stores. Any other cell is taken for a dense list, so that it spoils no row but its own."""
    values = pc.coalesce(_extracted(cells, _SPARK_VALUES), cells)
    fields = {
        "type": pc.cast(_extracted(cells, _SPARK_TYPE), pa.int64()),
        "size": pc.cast(_extracted(cells, _SPARK_SIZE), pa.int64()),
        "indices": _split_numbers(_extracted(cells, _SPARK_INDICES)),
        "values": _split_numbers(values),
    }
    return pa.StructArray.from_arrays(list(fields.values()), names=list(fields))


def _split_pairs(cells: pa.Array) -> tuple[Array, pa.Array, Array, bool]:
    """The number of pairs in each cell, the names and scores of them all, and whether those stood as logarithms."""
    cells = _null_where(matches(cells, r"^\s*(\[\s*\]|\{\s*\})\s*$"), cells)
    cells = _keyed_as_pairs(cells)
    counts, pairs = list_parts(pc.split_pattern(cells, "},"))
    scores, were_logs = _pair_scores(pairs)
    if np.isnan(scores).any():
        # That quick cut also falls inside a token such as "},", and leaves a part with no score.
        marked = pc.replace_substring_regex(cells, _TO_CLOSING_BRACE, rf"\1{_PAIR_END}")
        counts, pairs = list_parts(pc.split_pattern(marked, f"{_PAIR_END},"))
        scores, were_logs = _pair_scores(pairs)
    names = pc.dictionary_encode(_extracted(pairs, _PAIR_NAME))
    spellings = texts([_unquoted(name) for name in names.dictionary.to_pylist()])
    return counts, pa.DictionaryArray.from_arrays(names.indices, spellings), scores, were_logs


def _pair_scores(pairs: pa.Array) -> tuple[Array, bool]:
    scores, _ = parse_numbers(_extracted(pairs, _PAIR_SCORE))
    unscored = np.isnan(scores)
    if not unscored.any():
        return scores, False
    logs, _ = parse_numbers(_extracted(pairs, _PAIR_LOG))
    return np.where(unscored, from_logs(logs), scores), not np.isnan(logs[unscored]).all()


def _keyed_as_pairs(cells: pa.Array) -> pa.Array:
    """Rewrites each `"cat": 0.7` as `{"label": "cat", "score": 0.7}`."""
    keyed = matches(cells, _KEYED_BY_CLASS)
    if not keyed.any():
        return cells
    pairs = pc.replace_substring_regex(pc.filter(cells, to_arrow(keyed)), _ENTRY, r'{"label":\1,"score":\2}')
    return replaced(cells, keyed, pairs)


def _extracted(cells: pa.Array, pattern: str) -> pa.Array:
    """The group `text` of the pattern; null where a cell does not match."""
    return pc.struct_field(pc.extract_regex(cells, pattern), "text")


def _unquoted(name: str) -> str:
    if not re.fullmatch(_QUOTED, name):
        return name
    read = json.loads if name.startswith('"') else ast.literal_eval
    try:
        return str(read(name))
    except (ValueError, SyntaxError):
        # A backslash that starts no escape is part of the name.
        return name[1:-1]


def from_logs(logs: Array) -> Array:
    """By way of float32, since exp would widen the gap between a float32 and its text past the slack for ties."""
    with np.errstate(over="ignore"):
        return np.exp(logs.astype(np.float32, copy=False), dtype=np.float64)


@dataclass(frozen=True, eq=False, repr=False)
class Packed:
    """Row i stores `counts[i]` of the values, and stands for `lengths[i]`, which is more in a sparse vector.

    `places` (sparse vectors) or `spellings` (pairs) give the class of each value.
    """

    counts: Array
    values: Array
    lengths: Array
    places: Array | None = None
    spellings: pa.Array | None = None
    # The pairs' own field said that they hold logarithms, which `values` has undone.
    were_logs: bool = False

    @lazy
    def names(self) -> Categories | None:
        return None if self.spellings is None else Categories.of(self.spellings)

    def value_rows(self) -> Array:
        """The row of each value."""
        return np.repeat(np.arange(len(self.counts)), self.counts)


def _pair_fields(kind: pa.DataType) -> tuple[str, str] | None:
    """The fields that hold a pair's class and its score, if this is a map or a list of pairs."""
    if pa.types.is_map(kind):
        return kind.key_field.name, kind.item_field.name
    if not (is_list(kind) and pa.types.is_struct(kind.value_type)):
        return None
    fields = {field.name.lower(): field.name for field in kind.value_type}
    names = [fields[name] for name in _NAME_FIELDS if name in fields]
    scores = [fields[name] for name in (*_SCORE_FIELDS, _LOG_FIELD) if name in fields]
    if not names or not scores:
        return None
    return names[0], scores[0]


def paths_to_pairs(name: str, kind: pa.DataType) -> list[str]:
    """For advice only: the innermost lists of pairs in a column, by way of each list's first item."""
    inner = []
    if pa.types.is_struct(kind):
        inner = [path for field in kind for path in paths_to_pairs(f"{name}.{field.name}", field.type)]
    elif is_list(kind):
        inner = paths_to_pairs(f"{name}.0", kind.value_type)
    return inner or ([name] if _pair_fields(kind) else [])


def is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and {field.name for field in kind} == _SPARK_FIELDS


def _is_struct_of_numbers(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and kind.num_fields > 0 and all(is_number(field.type) for field in kind)


def holds_keyed_numbers(sample: pa.Array) -> bool:
    """Whether the cells are objects such as {"cat": 0.7, "dog": 0.3}."""
    return _is_struct_of_numbers(sample.type) or _is_keyed_cell(_first_text(sample))


def packed_shape(sample: pa.Array) -> Shape | None:
    kind = sample.type
    if _pair_fields(kind) or _is_struct_of_numbers(kind):
        return "pairs"
    if is_spark_vector(kind) or (is_list(kind) and is_number(kind.value_type)):
        return "vector"
    return _cell_shape(_first_text(sample))


def holds_quoted_numbers(sample: pa.Array) -> bool:
    """Whether the cells are lists such as ["-3.9", "-6.3"]. They could as well be names, so only a flag picks them."""
    is_quoted = is_text(sample.type.value_type) if is_list(sample.type) else holds_name_lists(sample)
    return is_quoted and not np.isnan(_unpack_vectors(decoded(sample)).values).all()


def holds_name_lists(sample: pa.Array) -> bool:
    if is_list(sample.type):
        return is_text(sample.type.value_type) or pa.types.is_integer(sample.type.value_type)
    return _first_text(sample).startswith(("['", '["'))


def _first_text(sample: pa.Array) -> str:
    """The first cell that is not empty. Text has no type that says what it packs, so this cell stands in for one."""
    if not is_text(sample.type):
        return ""
    filled = np.flatnonzero(~blank(decoded(sample)) & ~matches(decoded(sample), r"^(\[\]|\{\})$"))
    if not len(filled):
        return ""
    return str(sample[int(filled[0])].as_py()).strip()


def split_names(names: pa.Array) -> tuple[Array, pa.Array]:
    """The length of each row's list of names, and the names of them all."""
    names = decoded(names)
    if is_text(names.type) and _are_number_lists(names):
        names = _split_numbers(names)
        # Numbers of any other kind stay text, and are matched as such.
        with suppress(pa.ArrowInvalid):
            names = pc.cast(names, pa.list_(pa.int64()))
    if is_list(names.type):
        return list_parts(names)
    sizes, members = split_sets(names)
    return sizes, coded(members.codes, members.keys)


def unpack_with_names(scores: pa.Array, names: pa.Array) -> Packed:
    """Two lists that go together. A row whose lists differ in length gets none of its values, and is UNPAIRED."""
    packed = unpack(scores, "vector")
    sizes, spellings = split_names(names)
    paired = sizes == packed.counts
    if paired.all():
        return Packed(sizes, packed.values, sizes, spellings=spellings)
    counts = np.where(paired, packed.counts, 0)
    values = packed.values[np.repeat(paired, packed.counts)]
    spellings = pc.filter(spellings, to_arrow(np.repeat(paired, sizes)))
    return Packed(counts, values, np.where(paired, sizes, UNPAIRED), spellings=spellings)


def unpack(column: pa.Array, shape: Shape) -> Packed:
    column = decoded(column)
    if is_spark_vector(column.type):
        return _unpack_spark(column)
    # A column of any other type is read as its text, so that each row which holds no scores is named.
    if shape == "vector":
        return _unpack_vectors(column if is_list(column.type) else as_text(column))
    if _is_struct_of_numbers(column.type):
        return _unpack_keyed(column)
    return _unpack_pairs(column if _pair_fields(column.type) else as_text(column))


def _unpack_vectors(column: pa.Array) -> Packed:
    if is_text(column.type):
        # A plain list of numbers has no colon.
        if holds_any(column, b":"):
            return _unpack_spark(spark_vectors(column))
        column = _split_numbers(column)
    counts, items = list_parts(column)
    return Packed(counts, parse_numbers(items)[0], counts)


def _unpack_pairs(column: pa.Array) -> Packed:
    if is_text(column.type):
        counts, names, scores, were_logs = _split_pairs(column)
        return Packed(counts, scores, counts, spellings=names, were_logs=were_logs)
    fields = _pair_fields(column.type)
    assert fields is not None
    counts, pairs = list_parts(column)
    names, scores = (pc.struct_field(pairs, field) for field in fields)
    values = parse_numbers(scores)[0]
    were_logs = fields[1].lower() == _LOG_FIELD
    return Packed(counts, from_logs(values) if were_logs else values, counts, spellings=names, were_logs=were_logs)


def _unpack_keyed(column: pa.Array) -> Packed:
    """A struct with a field for each class. A null field is a key that the row lacks."""
    fields = column.flatten()
    scores = np.column_stack([parse_numbers(field)[0] for field in fields])
    present = ~np.column_stack([nulls(field) for field in fields])
    counts = present.sum(axis=1)
    _, field_numbers = np.nonzero(present)
    keys = texts([field.name for field in column.type])
    return Packed(counts, scores[present], counts, spellings=coded(field_numbers, keys))


def _unpack_spark(column: pa.Array) -> Packed:
    counts, items = list_parts(pc.struct_field(column, "values"))
    values = parse_numbers(items)[0]
    sparse = to_numpy(pc.struct_field(column, "type"), _SPARK_DENSE) == _SPARK_SPARSE
    if not sparse.any():
        return Packed(counts, values, counts)
    index_counts, index_items = list_parts(pc.struct_field(column, "indices"))
    # The reader refuses a length of 0 and a place of -1, and names the row.
    indices = np.nan_to_num(parse_numbers(index_items)[0], nan=-1).clip(-1, 2**31)
    lengths = np.where(sparse, to_numpy(pc.struct_field(column, "size")), counts)
    lengths[sparse & (index_counts != counts)] = 0
    indexed = sparse & (index_counts == counts)
    row_starts = np.cumsum(counts) - counts
    places = np.arange(len(values)) - np.repeat(row_starts, counts)
    places[np.repeat(indexed, counts)] = indices[np.repeat(indexed, index_counts)]
    return Packed(counts, values, lengths, places)


def spark_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The class names that Spark ML attached to indexed columns, by column."""
    fields = notes_of(schema, SPARK_SCHEMA_KEY).get("fields", [])
    attributes = {field.get("name"): field.get("metadata", {}).get("ml_attr", {}) for field in fields}
    return {name: attribute["vals"] for name, attribute in attributes.items() if "vals" in attribute}
