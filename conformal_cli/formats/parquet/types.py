"""Parquet's types that Arrow reads as something else, and Arrow's that Parquet cannot hold."""

import json
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from conformal_cli.errors import DataError, quoted
from conformal_cli.values.stored_types import Opaque, UtcTime, retyped, true_types, with_pandas_tag


def stored_types(parquet: pq.ParquetFile, schema: pa.Schema) -> dict[str, pa.DataType]:
    """The columns that must be given another type than Arrow read."""
    # Wide files are nearly all floats.
    floats = {pa.float32().id, pa.float64().id}
    schema = pa.schema([schema.field(place) for place, kind in enumerate(schema.types) if kind.id not in floats])
    types = true_types(schema, lambda field: _with_variant_tag(with_pandas_tag(field)))
    # Most writers mark every time of day as UTC, while DuckDB marks only those that have a zone.
    zones_are_meant = (parquet.metadata.created_by or "").startswith("DuckDB")
    leaves = parquet.schema
    names_to_check = set(schema.names)
    for place, path in enumerate(parquet.reader.column_paths):
        if path[0] not in names_to_check:
            continue
        leaf = leaves.column(place)
        name = path[0]
        nested = len(path) > 1
        if leaf.physical_type == "FIXED_LEN_BYTE_ARRAY" and leaf.converted_type == "INTERVAL":
            kind = schema.field(name).type
            types[name] = Opaque(kind, b"nested INTERVAL") if nested else pa.month_day_nano_interval()
        elif zones_are_meant and _is_utc_time(leaf.logical_type):
            kind = schema.field(name).type
            types[name] = Opaque(kind, b"nested TIME WITH TIME ZONE") if nested else UtcTime(kind, b"")
    return types


def _is_utc_time(logical: pq.ParquetLogicalType) -> bool:
    return logical.type == "TIME" and json.loads(logical.to_json())["isAdjustedToUTC"]


def _with_variant_tag(field: pa.Field) -> pa.Field:
    """Arrow does not show the mark of a VARIANT, so it is known by the fields that the format lays down."""
    if not pa.types.is_struct(field.type):
        return field
    inner = {child.name: child.type for child in field.type}
    binary = inner.get("metadata") == inner.get("value") == pa.binary()
    if binary and inner.keys() <= {"metadata", "value", "typed_value"}:
        return field.with_type(Opaque(field.type, b"VARIANT"))
    return field


def refuse_unkept(schema: pa.Schema) -> None:
    """Refuses columns that Parquet cannot hold unchanged, before any row is written."""
    for column in schema:
        # `retyped` is used here only to visit every nested field.
        retyped(column, partial(_checked, column=column.name))


def _checked(field: pa.Field, column: str) -> pa.Field:
    kind = field.type
    if isinstance(kind, Opaque):
        what = f"{kind.detail.decode()} values"
        other_remedy = ""
    elif isinstance(kind, UtcTime):
        what = "times of day with a zone"
        other_remedy = ", or write CSV or JSON Lines"
    elif pa.types.is_interval(kind):
        what = "INTERVAL values"
        other_remedy = ", or write CSV, JSON Lines or Arrow"
    elif pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind) or kind == pa.struct([]):
        what = f"{kind} values"
        other_remedy = ", or write Arrow"
    else:
        return field
    raise DataError(
        f"column {quoted(column)} holds {what}, which cannot be written to Parquet unchanged. Leave it out "
        f"with --keep{other_remedy}"
    )
