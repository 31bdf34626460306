"""What the files of one table must have in common."""

from collections.abc import Callable, Collection, Sequence

import pyarrow as pa

from conformal_cli.errors import DataError, listed, quoted
from conformal_cli.records import record
from conformal_cli.tables.arrays import is_text
from conformal_cli.tables.chunk import Reader
from conformal_cli.tables.listing import Part


@record
class OpenPart:
    place: int
    name: str
    reader: Reader
    format: str
    close: Callable[[], None]
    decimal: str | None = None
    headerless: bool = False
    repeated: Collection[str] = ()


def own_names(part: OpenPart, first: OpenPart, decimal: str) -> dict[str, str]:
    """How a part spells the first part's columns. Parts that differ are refused, never cast."""
    schema = part.reader.schema
    if part.format == first.format and schema.equals(first.reader.schema) and part.decimal in (None, decimal):
        return {}

    def differs(how: str) -> DataError:
        return DataError(f"{part.name} differs from {first.name}: {how}. Write the parts alike, or run them one by one")

    if part.format != first.format:
        raise differs(f"it is {part.format}, not {first.format}")
    if part.decimal not in (None, decimal):
        raise differs(f"its decimal mark is {quoted(part.decimal)}")
    exact = set(schema.names) == set(first.reader.schema.names)
    own, expected = ({n if exact else n.casefold(): n for n in each.names} for each in (schema, first.reader.schema))
    if own.keys() != expected.keys() or len(schema) != len(first.reader.schema):
        raise differs(f"only one of them has {listed((own | expected)[key] for key in own.keys() ^ expected)}")
    for key, column in expected.items():
        kind, usual = schema.field(own[key]).type, first.reader.schema.field(column).type
        alike = kind == usual or (is_text(kind) and is_text(usual)) or pa.types.is_null(kind)
        if not alike and part.format == "Parquet":
            raise differs(f"column {quoted(column)} is {kind}, not {usual}")
    return {column: own[key] for key, column in expected.items()}


def partition_names(parts: Sequence[Part], schema: pa.Schema) -> list[str]:
    """The columns that key=value folders give to every part."""
    stored = {name.casefold() for name in schema.names}
    names = dict.fromkeys(name for part in parts for name in part.partitions if name.casefold() not in stored)
    for part in parts:
        for name in [name for name in names if name not in part.partitions]:
            if any(name in other.partitions and name not in other.implied for other in parts):
                raise DataError(f"{part.name} is not in a {name}=... folder as the other parts are. Move it")
            del names[name]
    return list(names)
