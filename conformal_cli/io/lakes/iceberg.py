"""The current snapshot of an Iceberg table, from pyiceberg. Its own scan would hold whole files in memory."""

import gzip
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NoReturn
from urllib.parse import unquote_plus

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg import types
from pyiceberg.io import FileIO, InputFile
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestEntry
from pyiceberg.table.delete_file_index import DeleteFileIndex
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.transforms import IdentityTransform, VoidTransform

from conformal_cli.core import Array
from conformal_cli.errors import DataError
from conformal_cli.io.lakes.table import EXPORT, Column, Table, TableFile, address_of, library_errors, unreadable
from conformal_cli.io.locations import exists, read_whole
from conformal_cli.io.managed_folders import is_iceberg_metadata
from conformal_cli.values.arrays import literal, to_numpy
from conformal_cli.values.keys import natural_order

_TITLE = "Iceberg"
# pyiceberg's own conversion imports pandas, which would add a fifth to a run on ten million rows.
_PRIMITIVES = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
    "timestamp_ns": pa.timestamp("ns"),
    "timestamptz_ns": pa.timestamp("ns", "UTC"),
    "string": pa.string(),
    "uuid": pa.uuid(),
    "binary": pa.binary(),
    "unknown": pa.null(),
}
_HINT = "version-hint.text"
_NUMBER = re.compile(r"v(\d+)\.|(\d+)-")


def read_iceberg_folder(root: str, metadata_names: Collection[str]) -> Table:
    with library_errors(root, _TITLE):
        return read_iceberg(_current_metadata(root, metadata_names))


def read_iceberg(metadata_name: str) -> Table:
    with library_errors(metadata_name, _TITLE):
        metadata = TableMetadataUtil.parse_raw(_metadata_text(metadata_name))
        mapping = metadata.name_mapping()
        columns = [_column(field, mapping.root if mapping else None) for field in metadata.schema().fields]
        return Table(_TITLE, columns, _files(metadata_name, metadata), unquote_plus)


def _column(field: types.NestedField, mapping: Sequence[MappedField] | None) -> Column:
    """`mapping` has the names of this field and its siblings in files that were written without ids."""
    stored_names = inner_mapping = None
    if mapping is not None:
        own = [mapped for mapped in mapping if mapped.field_id == field.field_id]
        stored_names = tuple(name for mapped in own for name in mapped.names)
        inner_mapping = [child for mapped in own for child in mapped.fields]
    declared = field.field_type
    inner: tuple[Column, ...] = ()
    if isinstance(declared, types.StructType):
        inner = tuple(_column(child, inner_mapping) for child in declared.fields)
        kind = pa.struct([child.field for child in inner])
    elif isinstance(declared, types.MapType):
        inner = (_column(declared.key_field, inner_mapping), _column(declared.value_field, inner_mapping))
        kind = pa.map_(inner[0].type, inner[1].type)
    elif isinstance(declared, types.ListType):
        inner = (_column(declared.element_field, inner_mapping),)
        kind = pa.list_(inner[0].type)
    else:
        kind = _primitive(declared)
    return Column(field.name, kind, field.field_id, stored_names, inner, field.initial_default)


def _primitive(declared: types.IcebergType) -> pa.DataType:
    if isinstance(declared, types.DecimalType):
        return pa.decimal128(declared.precision, declared.scale)
    if isinstance(declared, types.FixedType):
        return pa.binary(len(declared))
    return _PRIMITIVES[str(declared)]


def _files(name: str, metadata: TableMetadata) -> list[TableFile]:
    snapshot = metadata.current_snapshot()
    if snapshot is None:
        if metadata.current_snapshot_id is not None:
            raise unreadable(name, _TITLE, f"it lacks its own current snapshot. {EXPORT}")
        return []
    store = TableFiles(name, metadata)
    data = []
    deletes = DeleteFileIndex()
    for manifest in snapshot.manifests(store):
        for entry in manifest.fetch_manifest_entry(store):
            _refuse_unread(name, entry.data_file)
            if entry.data_file.content == DataFileContent.DATA:
                data.append(entry)
            else:
                deletes.add_delete_file(entry, entry.data_file.partition)
    # Tables of version 1 have no sequence numbers.
    times = {each.snapshot_id: each.timestamp_ms for each in metadata.snapshots}

    def age(entry: ManifestEntry) -> tuple[object, ...]:
        return (
            entry.sequence_number or 0,
            times.get(entry.snapshot_id or 0, 0),
            natural_order(entry.data_file.file_path),
        )

    partitioning = _Partitioning(metadata)
    files = []
    for entry in sorted(data, key=age):
        file = entry.data_file
        own_deletes = deletes.for_data_file(entry.sequence_number or 0, file, file.partition)
        deleted = partial(store.deleted_rows, file, own_deletes) if own_deletes else None
        address = store.address(file.file_path)
        files.append(TableFile(address, *partitioning.of(file), file.file_size_in_bytes, file.record_count, deleted))
    return files


def _refuse_unread(name: str, file: DataFile) -> None:
    if file.content == DataFileContent.EQUALITY_DELETES:
        why = "it has equality deletes, which pyiceberg does not apply. Compact it, as with Spark's rewrite_data_files"
        raise unreadable(name, _TITLE, f"{why} and then remove the delete files, or export its rows to Parquet")
    if file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
        raise unreadable(name, _TITLE, f"it has {file.file_format.name} files, and only Parquet is read. {EXPORT}")


class _Partitioning:
    def __init__(self, metadata: TableMetadata) -> None:
        self._specs = metadata.specs()
        self._names = {field.field_id: field.name for field in metadata.schema().fields}
        # An old file may be partitioned by a column that has since been dropped.
        self._types = {
            field_id: schema.find_type(field_id) for schema in metadata.schemas for field_id in schema.field_ids
        }

    def of(self, file: DataFile) -> tuple[dict[str, str | None], dict[str, object]]:
        """The file's partition as text, and the values of the columns that it is partitioned by as they are."""
        partition: dict[str, str | None] = {}
        constants = {}
        for place, key in enumerate(self._specs[file.spec_id].fields):
            # What is left of a key that a table of version 1 has dropped.
            if isinstance(key.transform, VoidTransform):
                continue
            value = file.partition[place]
            partition[key.name] = None
            if value is not None:
                partition[key.name] = key.transform.to_human_string(self._types[key.source_id], value)
            if isinstance(key.transform, IdentityTransform) and key.source_id in self._names:
                constants[self._names[key.source_id]] = value
        return partition, constants


class TableFiles(FileIO):
    """Reads through our own stores. pyiceberg's would let a table's properties choose an endpoint, or code to run."""

    def __init__(self, metadata_name: str, metadata: TableMetadata) -> None:
        super().__init__()
        self._name = metadata_name
        self._written_at = address_of(metadata.location).rstrip("/")
        self._found_at = self._written_at
        root, folder = os.path.split(os.path.dirname(metadata_name))
        if folder == "metadata" and "write.metadata.path" not in metadata.properties:
            self._found_at = root

    def address(self, location: str) -> str:
        """Paths in the metadata are absolute, so those of a table that was copied or moved are moved with it."""
        name = address_of(location)
        if name.startswith(f"{self._written_at}/"):
            return self._found_at + name.removeprefix(self._written_at)
        return name

    def deleted_rows(self, data_file: DataFile, delete_files: set[DataFile]) -> Array:
        places = [np.empty(0, np.int64)]
        with library_errors(self._name, _TITLE):
            for delete_file in delete_files:
                content = read_whole(self.address(delete_file.file_path))
                read = _from_vectors if delete_file.file_format == FileFormat.PUFFIN else _from_positions
                places += read(content, data_file.file_path)
        return np.unique(np.concatenate(places))

    def new_input(self, location: str) -> InputFile:
        return _Input(self.address(location))

    def new_output(self, location: str) -> NoReturn:
        raise io.UnsupportedOperation("tables are only read")

    def delete(self, location: Any) -> NoReturn:
        raise io.UnsupportedOperation("tables are only read")


class _Input(InputFile):
    def __len__(self) -> int:
        return len(read_whole(self.location))

    def exists(self) -> bool:
        return exists(self.location)

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(read_whole(self.location))


def _from_positions(content: bytes, path: str) -> list[Array]:
    places = []
    for batch in pq.ParquetFile(pa.BufferReader(content)).iter_batches(columns=["file_path", "pos"]):
        own = pc.equal(pc.cast(batch["file_path"], pa.string()), literal(path))
        places.append(to_numpy(pc.filter(batch["pos"], own)))
    return places


def _from_vectors(content: bytes, path: str) -> list[Array]:
    vectors = deletion_vectors_from_puffin_file(PuffinFile(content))
    own = [vector.to_vector() for vector in vectors if vector.referenced_data_file == path]
    return [to_numpy(chunk) for places in own for chunk in places.chunks if len(chunk)]


def _metadata_text(name: str) -> str:
    content = read_whole(name)
    if name.endswith((".gz.metadata.json", ".gz")):
        content = gzip.decompress(content)
    return content.decode()


def _current_metadata(root: str, names: Collection[str]) -> str:
    """Among the `names` in the metadata folder. A catalog knows; without one, the files must leave no doubt."""
    folder = f"{root}/metadata"

    def ambiguous(why: str) -> DataError:
        remedy = f"Give the one metadata file in {folder} that its catalog points to"
        return unreadable(root, _TITLE, f"its current version cannot be told, since {why}. {remedy}")

    by_number = defaultdict(list)
    for name in sorted(filter(is_iceberg_metadata, names)):
        number = _number_of(name)
        if number is None:
            raise ambiguous(f"{name} has no version number")
        by_number[number].append(name)
    latest, *rivals = by_number[max(by_number)]
    if rivals:
        raise ambiguous(f"{latest} and {rivals[0]} have the same number")
    # With no catalog, a version is committed by taking the name vN, and the hint may lag behind.
    if _HINT in names and not latest.startswith("v"):
        hint = read_whole(f"{folder}/{_HINT}").decode().strip()
        if hint not in (latest, latest.removesuffix(".metadata.json"), str(max(by_number))):
            raise ambiguous(f"{_HINT} does not name {latest}")
    head = json.loads(_metadata_text(f"{folder}/{latest}"))
    elsewhere = head.get("properties", {}).get("write.metadata.path")
    if elsewhere and elsewhere.rstrip("/") != f"{head['location'].rstrip('/')}/metadata":
        why = f"it keeps its later versions in {elsewhere}. Give the metadata file there that its catalog points to"
        raise unreadable(root, _TITLE, why)
    for name in _strays(by_number, latest, head):
        stray = json.loads(_metadata_text(f"{folder}/{name}"))
        if stray.get("table-uuid") != head.get("table-uuid"):
            raise ambiguous(f"{name} and {latest} belong to different tables")
        if stray["last-updated-ms"] > head["last-updated-ms"]:
            raise ambiguous(f"{name} was written after {latest}")
    return f"{folder}/{latest}"


def _number_of(name: str) -> int | None:
    match = _NUMBER.match(name)
    return int(match[1] or match[2]) if match else None


def _strays(by_number: dict[int, list[str]], latest: str, head: dict[str, Any]) -> list[str]:
    """Files that may not be the head's ancestors: those of a failed commit, or of a table that was made anew."""
    lineage = {latest, *(os.path.basename(entry["metadata-file"]) for entry in head.get("metadata-log", ()))}
    oldest = min(_number_of(name) or 0 for name in lineage)
    strays = []
    for number, names in by_number.items():
        # The log forgets old versions. An unbroken line of them need not be opened.
        forgotten = number < oldest and len(names) == 1 and number + 1 in by_number
        if not forgotten:
            strays += [name for name in names if name not in lineage]
    return strays
