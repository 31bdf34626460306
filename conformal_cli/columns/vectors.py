"""Probabilities packed into one column: lists, Spark ML vectors, label/score pairs, and objects keyed by class."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.columns import packed_text
from conformal_cli.columns.log_probabilities import from_logs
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
    texts,
    to_arrow,
    to_numpy,
)
from conformal_cli.values.keys import Categories
from conformal_cli.values.set_text import split_sets
from conformal_cli.values.stored_types import SPARK_SCHEMA_KEY, notes_of
from conformal_cli.values.text import as_text, decoded, parse_numbers

_SPARK_FIELDS = {"type", "size", "indices", "values"}
_SPARK_SPARSE = 0
_SPARK_DENSE = 1
# In place of a length.
UNPAIRED = -1


@dataclass(frozen=True)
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
    names = [fields[name] for name in packed_text.NAME_FIELDS if name in fields]
    scores = [fields[name] for name in (*packed_text.SCORE_FIELDS, packed_text.LOG_FIELD) if name in fields]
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


def holds_spark_vectors(sample: pa.Array) -> bool:
    return is_spark_vector(sample.type) or packed_text.is_spark_cell(_first_text(sample))


def _is_struct_of_numbers(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and kind.num_fields > 0 and all(is_number(field.type) for field in kind)


def holds_keyed_numbers(sample: pa.Array) -> bool:
    """Whether the cells are objects such as {"cat": 0.7, "dog": 0.3}."""
    return _is_struct_of_numbers(sample.type) or packed_text.is_keyed_cell(_first_text(sample))


def packed_shape(sample: pa.Array) -> Shape | None:
    kind = sample.type
    if _pair_fields(kind) or _is_struct_of_numbers(kind):
        return "pairs"
    if is_spark_vector(kind) or (is_list(kind) and is_number(kind.value_type)):
        return "vector"
    return packed_text.cell_shape(_first_text(sample))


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


def unpack_sample(sample: pa.Array) -> Packed:
    return unpack(sample, packed_shape(sample) or "vector")


def split_names(names: pa.Array) -> tuple[Array, pa.Array]:
    """The length of each row's list of names, and the names of them all."""
    names = decoded(names)
    if is_text(names.type) and packed_text.are_number_lists(names):
        names = packed_text.split_numbers(names)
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
            return _unpack_spark(packed_text.spark_vectors(column))
        column = packed_text.split_numbers(column)
    counts, items = list_parts(column)
    return Packed(counts, parse_numbers(items)[0], counts)


def _unpack_pairs(column: pa.Array) -> Packed:
    if is_text(column.type):
        counts, names, scores, were_logs = packed_text.split_pairs(column)
        return Packed(counts, scores, counts, spellings=names, were_logs=were_logs)
    fields = _pair_fields(column.type)
    assert fields is not None
    counts, pairs = list_parts(column)
    names, scores = (pc.struct_field(pairs, field) for field in fields)
    values = parse_numbers(scores)[0]
    were_logs = fields[1].lower() == packed_text.LOG_FIELD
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
