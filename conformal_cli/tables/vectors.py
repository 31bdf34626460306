"""Probabilities packed into one column: lists, Spark ML vectors, `[0.4, 0.6]` cells, and label/score pairs."""

import json

import numpy as np
import pyarrow as pa

from conformal_cli.maths import Array
from conformal_cli.records import record
from conformal_cli.tables import kernels
from conformal_cli.tables.arrays import decoded, holds_any, is_list, is_number, is_text, list_parts, to_numpy
from conformal_cli.tables.keys import Categories
from conformal_cli.tables.layout import Shape
from conformal_cli.tables.numbers import parse_numbers

_NAME_FIELDS, _SCORE_FIELDS = ("label", "class", "name", "key"), ("score", "prob", "probability", "value")
SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"


@record
class Packed:
    """Row i has `counts[i]` values. `places` (sparse vectors) or `names` (pairs) say whose each is."""

    counts: Array
    values: Array
    lengths: Array
    places: Array | None = None
    names: Categories | None = None


def _pair_fields(kind: pa.DataType) -> tuple[str, str] | None:
    if pa.types.is_map(kind):
        return kind.key_field.name, kind.item_field.name
    if not (is_list(kind) and pa.types.is_struct(kind.value_type)):
        return None
    fields = {field.name.lower(): field.name for field in kind.value_type}
    name, score = (next((fields[f] for f in known if f in fields), None) for known in (_NAME_FIELDS, _SCORE_FIELDS))
    return (name, score) if name and score else None


def _is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and {"type", "size", "indices", "values"} == {field.name for field in kind}


def packed_shape(sample: pa.Array) -> Shape | None:
    kind = sample.type
    if _pair_fields(kind):
        return "pairs"
    if _is_spark_vector(kind) or (is_list(kind) and is_number(kind.value_type)):
        return "vector"
    if is_text(kind):
        first = next((text.strip() for text in sample.slice(0, 20).to_pylist() if text), "")
        if first.startswith("[") and first.endswith("]"):
            return "pairs" if "{" in first else "vector" if first[1:].lstrip()[:1] in set("0123456789.-") else None
    return None


def unpack(column: pa.Array, shape: Shape) -> Packed:
    column = decoded(column)
    if _is_spark_vector(column.type):
        return _spark(column)
    if shape == "vector":
        counts, items = list_parts(_split_numbers(column) if is_text(column.type) else column)
        return Packed(counts, parse_numbers(items)[0], counts)
    if is_text(column.type):
        counts, names, scores = _split_pairs(column)
    else:
        counts, items = list_parts(column)
        names, scores = (kernels.struct_field(items, field) for field in _pair_fields(column.type) or ())
    return Packed(counts, parse_numbers(scores)[0], counts, names=Categories.of(names))


def _split_numbers(cells: pa.Array) -> pa.Array:
    inner = kernels.ascii_trim(cells, "[] \r\n")
    if not holds_any(inner, b","):
        return kernels.ascii_split_whitespace(inner)
    parts = kernels.split_pattern(inner, ",")
    return pa.ListArray.from_arrays(parts.offsets, kernels.ascii_trim_whitespace(parts.values))


def _split_pairs(cells: pa.Array) -> tuple[Array, pa.Array, pa.Array]:
    """JSON, or Python's spelling of it as pandas saves a column of lists."""
    counts, pairs = list_parts(kernels.split_pattern(cells, "},"))
    name = rf"""['"](?:{"|".join(_NAME_FIELDS)})['"]: *(?P<text>"[^"]*"|'[^']*'|[^,}}]+)"""
    score = rf"""['"](?:{"|".join(_SCORE_FIELDS)})['"]: *(?P<text>[^,}}]+)"""
    names, scores = (kernels.struct_field(kernels.extract_regex(pairs, pattern), "text") for pattern in (name, score))
    return counts, kernels.replace_substring_regex(names, r"""^['"](.*)['"]$""", r"\1"), scores


def _spark(column: pa.Array) -> Packed:
    counts, items = list_parts(kernels.struct_field(column, "values"))
    values = parse_numbers(items)[0]
    sparse = to_numpy(kernels.struct_field(column, "type"), 1) == 0
    if not sparse.any():
        return Packed(counts, values, counts)
    index_counts, indices = list_parts(kernels.struct_field(column, "indices"))
    sound = ~sparse | (index_counts == counts)
    lengths = np.where(sparse, to_numpy(kernels.struct_field(column, "size")), counts) * sound
    places = np.arange(len(values)) - np.repeat(np.cumsum(counts) - counts, counts)
    places[np.repeat(sparse & sound, counts)] = to_numpy(indices)[np.repeat(sparse & sound, index_counts)]
    return Packed(counts, values, lengths, places)


def spark_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The class names that Spark ML attached to indexed columns, by column."""
    stored = (schema.metadata or {}).get(SPARK_SCHEMA_KEY)
    fields = json.loads(stored)["fields"] if stored else []
    attributes = {field["name"]: field.get("metadata", {}).get("ml_attr", {}) for field in fields}
    return {name: attribute["vals"] for name, attribute in attributes.items() if "vals" in attribute}
