"""The current snapshot of an Iceberg table, from pyiceberg. Its own scan would hold whole files in memory."""

from collections.abc import Collection, Sequence
from functools import partial
from urllib.parse import unquote_plus

import pyarrow as pa
from pyiceberg import types
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestEntry
from pyiceberg.table.delete_file_index import DeleteFileIndex
from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.transforms import IdentityTransform, VoidTransform

from conformal_cli.sources.lakes.iceberg_files import TableFiles
from conformal_cli.sources.lakes.iceberg_versions import current_metadata, metadata_text
from conformal_cli.sources.lakes.table import EXPORT, Column, Table, TableFile, library_errors, unreadable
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


def read_iceberg_folder(root: str, metadata_names: Collection[str]) -> Table:
    with library_errors(root, _TITLE):
        return read_iceberg(current_metadata(root, metadata_names))


def read_iceberg(metadata_name: str) -> Table:
    with library_errors(metadata_name, _TITLE):
        metadata = TableMetadataUtil.parse_raw(metadata_text(metadata_name))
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
