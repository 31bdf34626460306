"""The current version of a Delta table, from deltalake."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable
from pyarrow import fs

from conformal_cli.core import Array
from conformal_cli.errors import listed
from conformal_cli.io.lakes.table import EXPORT, Column, Table, TableFile, address_of, library_errors, unreadable
from conformal_cli.io.locations import is_remote, s3_endpoint, s3_region, store_of
from conformal_cli.values.arrays import as_batch, to_numpy
from conformal_cli.values.keys import natural_order
from conformal_cli.values.text import as_text

_TITLE = "Delta"
# deltalake opens tables that it could not scan, so what a reader must understand is checked here.
_READER_VERSION = 3
_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}


def read_delta(root: str) -> Table:
    with library_errors(root, _TITLE):
        delta = DeltaTable(_as_uri(root), storage_options=_storage_options(root))
        _refuse_unknown_features(delta, root)
        _refuse_empty_commits(root)
        metadata = delta.metadata()
        mapping = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
        keys = metadata.partition_columns
        columns = []
        for field in pa.schema(delta.schema().to_arrow()):
            column = _column(field, mapping)
            # A partition's value is the log's, whatever a file holds.
            columns.append(Column(field.name, column.type, None, ()) if field.name in keys else column)
        return Table(_TITLE, columns, _files(delta, root, keys), unquote)


def _as_uri(root: str) -> str:
    # deltalake unescapes a path once too often, and would read the log of "a b" for that of "a%20b".
    if unquote(root) != root:
        raise unreadable(root, _TITLE, "deltalake misreads a path that holds an escape such as %20. Rename the folder")
    escaped = quote(root, safe="/:")
    return escaped if is_remote(root) else f"file://{escaped}"


def _storage_options(root: str) -> dict[str, str]:
    """So that the log comes from the same place as the files."""
    if not root.startswith("s3://"):
        return {}
    options = {"aws_region": s3_region(root.split("/")[2])}
    if endpoint := s3_endpoint():
        options["aws_endpoint_url"] = endpoint
        options["aws_allow_http"] = str(endpoint.startswith("http://")).lower()
    return options


def _refuse_unknown_features(delta: DeltaTable, root: str) -> None:
    protocol = delta.protocol()
    if protocol.min_reader_version > _READER_VERSION:
        raise unreadable(root, _TITLE, f"it needs a reader of version {protocol.min_reader_version}. {EXPORT}")
    if unknown := set(protocol.reader_features or ()) - _READER_FEATURES:
        raise unreadable(root, _TITLE, f"it uses {listed(sorted(unknown))}, which is not read. {EXPORT}")


def _refuse_empty_commits(root: str) -> None:
    """deltalake takes a commit that has lost its bytes for one that changed nothing."""
    log = f"{root}/_delta_log"
    store, path = store_of(log) if is_remote(log) else (fs.LocalFileSystem(), log)
    sizes = {entry.base_name: entry.size for entry in store.get_file_info(fs.FileSelector(path))}
    for name in sorted(sizes, reverse=True):
        if re.fullmatch(r"\d{20}\.checkpoint\..*", name):
            return
        if re.fullmatch(r"\d{20}\.json", name) and not sizes[name]:
            raise unreadable(root, _TITLE, f"its commit {name} is empty, so rows may be lost. Restore that file")


def _column(field: pa.Field, mapping: str) -> Column:
    kind = field.type
    inner: tuple[Column, ...] = ()
    if pa.types.is_struct(kind):
        inner = tuple(_column(child, mapping) for child in kind)
        kind = pa.struct([child.field for child in inner])
    elif pa.types.is_map(kind):
        inner = (_column(kind.key_field, mapping), _column(kind.item_field, mapping))
        kind = pa.map_(inner[0].type, inner[1].type)
    elif pa.types.is_list(kind):
        inner = (_column(kind.value_field, mapping),)
        kind = pa.list_(inner[0].type)
    metadata = field.metadata or {}
    stored_name = metadata.get(b"delta.columnMapping.physicalName")
    if mapping == "none" or stored_name is None:
        return Column(field.name, kind, None, (field.name,), inner)
    if mapping == "id":
        return Column(field.name, kind, int(metadata[b"delta.columnMapping.id"]), None, inner)
    return Column(field.name, kind, None, (stored_name.decode(),), inner)


def _files(delta: DeltaTable, root: str, keys: list[str]) -> list[TableFile]:
    # Not pa.table, which imports pandas.
    actions = as_batch(pa.RecordBatchReader.from_stream(delta.get_add_actions()).read_all())
    if not actions.num_rows:
        return []
    names = [_file_name(root, path) for path in actions["path"].to_pylist()]
    values = {key: actions["partition"].field(key) for key in keys}
    spelt = {key: as_text(column).to_pylist() for key, column in values.items()}
    deletions = _deletions(delta, root, actions, names)
    times = actions["modification_time"].to_pylist()
    sizes = actions["size_bytes"].to_pylist()
    rows = actions["num_records"].to_pylist()
    files = []
    for place in sorted(range(len(names)), key=lambda place: (times[place], natural_order(names[place]))):
        partition = {key: spelt[key][place] for key in keys}
        constants = {key: values[key][place] for key in keys}
        files.append(
            TableFile(names[place], partition, constants, sizes[place], rows[place], deletions.get(names[place]))
        )
    return files


def _file_name(root: str, path: str) -> str:
    """The log holds URIs: relative ones, or in a shallow clone absolute ones."""
    if re.match(r"/|[a-z][a-z0-9]*:/", path):
        return address_of(unquote(path))
    return f"{root}/{unquote(path)}"


def _deletions(
    delta: DeltaTable, root: str, actions: pa.RecordBatch, names: list[str]
) -> dict[str, Callable[[], Array]]:
    if "deletionVectors" not in (delta.protocol().reader_features or ()):
        return {}
    kept = {}
    for batch in pa.RecordBatchReader.from_stream(delta.deletion_vectors()):
        for uri, mask in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            kept[_file_name(root, uri)] = mask.values
    # A vector that was paired with no file would bring its rows back.
    descriptors: list[Any] = actions["deletion_vector"].to_pylist()
    for name, descriptor in zip(names, descriptors, strict=True):
        logged = descriptor["cardinality"] if descriptor else 0
        found = kept[name].false_count if name in kept else 0
        if found != logged:
            why = f"its log deletes {logged:,} rows of {name}, but {found:,} were found. {EXPORT}"
            raise unreadable(root, _TITLE, why)
    return {name: partial(_places_of_false, mask) for name, mask in kept.items()}


def _places_of_false(mask: pa.Array) -> Array:
    return np.flatnonzero(~to_numpy(mask))
