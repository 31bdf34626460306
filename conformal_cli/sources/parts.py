"""The files of one table: the columns that they have between them, and each file's rows under those."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.errors import DataError, quoted
from conformal_cli.formats.pieces import Contents, Reader
from conformal_cli.formats.table import Format
from conformal_cli.storage.names import Part
from conformal_cli.values.formatting import as_text
from conformal_cli.values.kinds import is_text, value_type
from conformal_cli.values.stored_types import UNSETTLED, retyped


@dataclass(frozen=True)
class OpenPart:
    place: int
    name: str
    format: Format
    contents: Contents
    # As the file has it, whatever its reader is told later.
    schema: pa.Schema
    close: Callable[[], None]

    @property
    def reader(self) -> Reader:
        return self.contents.reader


def refuse_unlike(part: OpenPart, first: OpenPart) -> None:
    how = None
    if part.format.title != first.format.title:
        how = f"it is {part.format.title}, not {first.format.title}"
    elif first.contents.headerless and len(part.schema) != len(first.schema):
        how = "it has another number of columns, which with no header are known only by their places"
    if how:
        raise DataError(f"{part.name} differs from {first.name}: {how}. Write the parts alike, or run them one by one")


def spellings_in(own: Sequence[str], names: Iterable[str]) -> dict[str, str]:
    """For those of the table's `names` that a part has, its `own` spelling.

    Letter case is ignored only where it must be, since two columns may differ by nothing else.
    """
    spellings = {name: name for name in set(own).intersection(names)}
    unmatched = {name.casefold(): name for name in own if name not in spellings}
    for name in names:
        if name not in spellings and name.casefold() in unmatched:
            spellings[name] = unmatched.pop(name.casefold())
    return spellings


def widened(schema: pa.Schema, own: pa.Schema) -> pa.Schema:
    """With a part's `own` columns, in types that hold the values of both."""
    if own.remove_metadata().equals(schema.remove_metadata(), check_metadata=True):
        return schema
    names = {spelling: name for name, spelling in spellings_in(own.names, schema.names).items()}
    # A part that lacks a column has nulls there.
    fields = {field.name: field.with_nullable(True) for field in schema}
    for field in own:
        name = names.get(field.name, field.name)
        field = field.with_name(name).with_nullable(True)
        fields[name] = _wider(fields.get(name, field), field)
    return pa.schema(fields.values(), schema.metadata)


def _wider(field: pa.Field, other: pa.Field) -> pa.Field:
    if field.equals(other, check_metadata=True):
        return field
    schemas = [pa.schema([retyped(each, _settled_only)]) for each in (field, other)]
    try:
        return retyped(pa.unify_schemas(schemas, promote_options="permissive").field(0), _null_as_unsettled)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        # As the same rows would be read from CSV.
        return pa.field(field.name, pa.string())


def _settled_only(field: pa.Field) -> pa.Field:
    return field.with_type(pa.null() if field.metadata == UNSETTLED else value_type(field.type)).remove_metadata()


def _null_as_unsettled(field: pa.Field) -> pa.Field:
    return pa.field(field.name, pa.string(), metadata=UNSETTLED) if pa.types.is_null(field.type) else field


def converted(values: pa.Array, field: pa.Field, file: str) -> pa.Array:
    """A part's values in the type that `widened` gave their column."""
    try:
        if is_text(field.type) and not pa.types.is_null(values.type):
            values = as_text(values)
        return pc.cast(values, field.type)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise DataError(
            f"{file}: column {quoted(field.name)} cannot be read as {field.type}, which the other parts call for "
            f"({error}). Write the parts alike, or leave it out with --keep"
        ) from None


def partition_names(parts: Sequence[Part], schema: pa.Schema) -> list[str]:
    """The columns that key=value folders give to every part."""
    stored = {name.casefold() for name in schema.names}
    in_any_path = dict.fromkeys(name for part in parts for name in part.partitions if name.casefold() not in stored)
    names = []
    for name in in_any_path:
        lacking = [part for part in parts if name not in part.partitions]
        if not lacking:
            names.append(name)
        # A folder that the user spelt out need not be a partition at all.
        elif any(name in part.partitions and name not in part.implied for part in parts):
            raise DataError(f"{lacking[0].name} is not in a {name}=... folder as the other parts are. Move it")
    return names
