"""One version of a table, in terms that Delta and Iceberg share."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from conformal_cli.core import Array
from conformal_cli.errors import ConformalError, DataError
from conformal_cli.storage.locations import storage_errors, without_secrets
from conformal_cli.storage.names import Part

EXPORT = "Export the table's rows to Parquet"


@dataclass(frozen=True)
class Column:
    """A column or nested field as the table now has it, and how to find it in a file of any age."""

    name: str
    type: pa.DataType
    id: int | None
    # What a file with no ids calls it. None where the table does not say.
    stored_names: tuple[str, ...] | None
    # The fields of a struct, the element of a list, or the key and value of a map.
    inner: tuple["Column", ...] = ()
    # Its value in files that were written before it was added.
    default: Any = None

    @property
    def field(self) -> pa.Field:
        return pa.field(self.name, self.type)


@dataclass(frozen=True)
class TableFile:
    name: str
    # By partition key, as text. A key may be no column, such as the day of a timestamp.
    partition: Mapping[str, str | None]
    # The values of columns that the file need not hold.
    constants: Mapping[str, Any]
    # As the log has them. Deleted rows count, and Delta need not say how many rows there are.
    size: int
    rows: int | None
    # Gives the places of its deleted rows, in order.
    deleted: Callable[[], Array] | None = None


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    # The oldest first.
    files: list[TableFile]
    # From a folder's name to the text that it stands for.
    unescape: Callable[[str], str]
    warning: str | None = None


@dataclass(frozen=True, kw_only=True)
class TablePart(Part):
    table: Table = field(repr=False)
    file: TableFile


def address_of(uri: str) -> str:
    """Our name for a location as Hadoop's clients spell it."""
    local = re.sub(r"^file:(//(localhost)?)?", "", uri)
    return re.sub(r"^s3[an]://", "s3://", local)


def unreadable(name: str, title: str, why: str) -> DataError:
    return DataError(f"cannot read the {title} table {name}: {why}")


@contextmanager
def library_errors(name: str, title: str) -> Iterator[None]:
    """The libraries raise many kinds of error on a log that they cannot follow."""
    with storage_errors("read", name):
        try:
            yield
        except (ConformalError, OSError, MemoryError):
            raise
        except Exception as error:
            cause = without_secrets(" ".join(str(error).split()))[:300]
            why = f"its log is damaged, or uses a feature that is not read ({cause}). {EXPORT}"
            raise unreadable(name, title, why) from None
