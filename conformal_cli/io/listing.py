"""From names, folders, patterns and tables to the files that hold their rows."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any
from urllib.parse import unquote

from conformal_cli.errors import DataError, StorageError, UsageError, listed, quoted, require_extra
from conformal_cli.io.formats.table import BY_EXTENSION
from conformal_cli.io.lakes.table import Table, TableFile, TablePart
from conformal_cli.io.locations import (
    HIVE_NULL,
    STANDARD_STREAM,
    Part,
    is_file,
    is_partition_folder,
    is_remote,
    storage_errors,
    store_of,
    suffixes,
)
from conformal_cli.io.managed_folders import MARKERS, Folders, is_iceberg_metadata, refuse_managed
from conformal_cli.values.keys import natural_order

_NULL_FOLDERS = {"Delta": HIVE_NULL, "Iceberg": "null"}

# Hadoop's S3 clients leave an empty object with this ending beside each folder.
_FOLDER_MARK = "_$folder$"


class NoFiles(StorageError):
    """A folder or a pattern has no data file, as yet."""


def list_parts(names: Sequence[str]) -> list[Part]:
    folders = Folders()
    tables = _Tables(folders)
    parts = [part for name in names or [STANDARD_STREAM] for part in _expand(name, folders, tables)]
    if not parts:
        raise StorageError(f"cannot read {names[0]}: it only marks a folder. Name the folder")
    _refuse_repeats(parts)
    plain = [part for part in parts if part.name != STANDARD_STREAM and not isinstance(part, TablePart)]
    files = [part.name for part in plain]
    whole_folder = len(files) > 1 or any(part.in_folder for part in plain)
    refuse_managed(files, folders, all(map(_is_text_name, files)), whole_folder)
    return parts


def is_data_name(name: str) -> bool:
    """Whether a file found in a folder may be a part. SageMaker names each result as its input, plus .out."""
    extension, _ = suffixes(name)
    extension_before_out, _ = suffixes(name.lower().removesuffix(".out"))
    return not extension or extension_before_out in BY_EXTENSION


def _refuse_repeats(parts: Sequence[Part]) -> None:
    seen: set[str] = set()
    for part in parts:
        identity = part.name if is_remote(part.name) else os.path.realpath(part.name)
        if identity in seen:
            raise UsageError(f"{part.name} is named twice, so its rows would count twice. Name it once")
        seen.add(identity)


def _is_text_name(name: str) -> bool:
    extension, _ = suffixes(name)
    return extension in BY_EXTENSION and not BY_EXTENSION[extension].binary


def _expand(name: str, folders: Folders, tables: "_Tables") -> Sequence[Part]:
    if name in (STANDARD_STREAM, "/dev/stdin"):
        return [Part(STANDARD_STREAM)]
    if name.endswith(_FOLDER_MARK):
        return []
    if is_file(name):
        if is_iceberg_metadata(name):
            return tables.parts_of_version(name)
        return [_part(name, os.path.dirname(name), in_folder=False)]
    is_pattern = glob.has_magic(name) and not os.path.exists(name)
    if name and not is_pattern and (table_parts := tables.parts_of_folder(name)):
        return table_parts
    with storage_errors("read", name):
        root, files = _remote_files(name, folders) if is_remote(name) else _local_files(name)
    if files == [name]:
        return [_part(name, os.path.dirname(name), in_folder=False)]
    parts = []
    for file in sorted(files, key=natural_order):
        steps = file[len(root) :].split("/")
        if markers := MARKERS.keys() & steps:
            marker = markers.pop()
            folder = file[: file.index(marker, len(root))].rstrip("/") or os.curdir
            raise DataError(f"{folder} is {MARKERS[marker]}")
        hidden = any(step.startswith(("_", ".")) and "=" not in step for step in steps)
        if not hidden and not file.endswith(_FOLDER_MARK):
            parts.append(_part(file, root, in_folder=True))
    if not parts:
        raise NoFiles(f"cannot read {name}: no file matches it, or the folder holds no data files")
    return parts


def _part(name: str, root: str, in_folder: bool) -> Part:
    return Part(name, _partitions(os.path.dirname(name)), frozenset(_partitions(root)), in_folder)


def _partitions(path: str) -> dict[str, str | None]:
    partitions = {}
    for step in path.split("/"):
        if is_partition_folder(step):
            key, value = step.split("=", 1)
            partitions[unquote(key)] = None if value == HIVE_NULL else unquote(value)
    return partitions


def _local_files(name: str) -> tuple[str, list[str]]:
    """The folder that the name spells out, and the files that it stands for."""

    def refuse(error: OSError) -> None:
        raise error

    if os.path.exists(name) or not glob.has_magic(name):
        root = name
        matched = [name]
    else:
        root = _fixed_root(name)
        matched = glob.glob(name, recursive=True)
    files = []
    for path in matched:
        if not os.path.isdir(path):
            files.append(path)
            continue
        for folder, folders, names in os.walk(path, onerror=refuse, followlinks=True):
            # A marker folder counts even when it is empty.
            markers = MARKERS.keys() & folders
            files += [os.path.join(folder, file) for file in [*names, *markers]]
    return root, list(dict.fromkeys(files))


def _fixed_root(pattern: str) -> str:
    """The folder above the pattern's first wildcard."""
    before_wildcard = re.split(r"[*?\[]", pattern)[0]
    return os.path.dirname(before_wildcard)


def _remote_files(name: str, folders: Folders) -> tuple[str, list[str]]:
    store, path = store_of(name)
    scheme = name[: name.index("://") + 3]
    root = _fixed_root(path) if glob.has_magic(path) else path
    if not root:
        raise UsageError(f"{name}: a pattern cannot stand for buckets. Name each bucket")
    pattern = [step for step in path[len(root) :].split("/") if step]
    return scheme + root, [scheme + file for file in _matching(store, scheme, root, pattern, folders)]


def _matching(store: Any, scheme: str, folder: str, pattern: list[str], folders: Folders) -> Iterator[str]:
    """A level at a time, so that folders which the pattern rules out are never listed."""
    from pyarrow import fs

    whole = not pattern or pattern[0] == "**"
    listing = store.get_file_info(fs.FileSelector(folder, recursive=whole, allow_not_found=True))
    if whole:
        folders.remember(scheme + folder, [scheme + entry.path.rstrip("/") for entry in listing])
        files = [entry.path for entry in listing if entry.is_file]
        yield from (file for file in files if _under(file[len(folder) + 1 :].split("/"), pattern))
        return
    paths = [entry.path.rstrip("/") for entry in listing]
    folders.remember_names(scheme + folder, map(os.path.basename, paths))
    for entry, path in zip(listing, paths, strict=True):
        if not fnmatchcase(os.path.basename(path), pattern[0]):
            continue
        if not entry.is_file:
            yield from _matching(store, scheme, path, pattern[1:], folders)
        elif _under([], pattern[1:]):
            yield path


def _under(steps: list[str], pattern: list[str]) -> bool:
    """Whether the pattern matches the path or a folder above it."""
    if not pattern:
        return True
    if not steps:
        return False
    if pattern[0] == "**":
        return _under(steps, pattern[1:]) or _under(steps[1:], pattern)
    return fnmatchcase(steps[0], pattern[0]) and _under(steps[1:], pattern[1:])


class _Tables:
    """Each is loaded once, so that all the partitions that a run names are of one version."""

    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._table_at = cache(self._load)
        # By metadata folder, the version that was named.
        self._versions: dict[str, str] = {}

    def parts_of_version(self, name: str) -> list[TablePart]:
        """`name` is an Iceberg metadata file."""
        require_extra("iceberg", f"the Iceberg table {name}")
        from conformal_cli.io.lakes.iceberg import read_iceberg

        path = _resolved(name)
        if self._versions.setdefault(os.path.dirname(path), path) != path:
            raise DataError(
                f"{name} is another version of an Iceberg table among the inputs. Give only the current one"
            )
        table = read_iceberg(path)
        return _parts(name, table, table.files, [])

    def parts_of_folder(self, name: str) -> list[TablePart] | None:
        """None unless the folder is a table, or a partition of one."""
        folder = root = _resolved(name)
        steps: list[str] = []
        while (table := self._table_at(root)) is None:
            root, _, step = root.rpartition("/")
            if not is_partition_folder(step):
                return None
            steps.insert(0, step)
        wanted = {}
        for step in steps:
            key, value = map(table.unescape, step.split("=", 1))
            wanted[key] = None if value == _NULL_FOLDERS[table.title] else value
        return _parts(name, table, _in_partition(name, folder, table, wanted), list(wanted))

    def _load(self, folder: str) -> Table | None:
        if self._folders.has(folder, "_delta_log"):
            require_extra("delta", f"the Delta table {folder}")
            from conformal_cli.io.lakes.delta import read_delta

            return read_delta(folder)
        for root in dict.fromkeys([folder, folder.removesuffix("/data")]):
            names = self._folders.names(f"{root}/metadata")
            if any(map(is_iceberg_metadata, names)):
                require_extra("iceberg", f"the Iceberg table {root}")
                from conformal_cli.io.lakes.iceberg import read_iceberg_folder

                return read_iceberg_folder(root, names)
        return None


def _resolved(name: str) -> str:
    return name.rstrip("/") if is_remote(name) else os.path.realpath(name)


def _in_partition(name: str, folder: str, table: Table, wanted: dict[str, str | None]) -> list[TableFile]:
    """By the values in the log, since a partition's files need not all lie in its folder."""
    for file in table.files:
        if lacking := [key for key in wanted if key not in file.partition]:
            keys = listed(file.partition) or "nothing"
            raise DataError(
                f"{name}: the {table.title} table has rows that are partitioned by {keys}, not {quoted(lacking[0])}, "
                "so this folder may lack some of its own. Name the table's folder"
            )

    def values_of(file: TableFile) -> tuple[str | None, ...]:
        return tuple(file.partition[key] for key in wanted)

    # Writers spell times and fractions in several ways, so the files in the folder show what its name means.
    meant = {values_of(file) for file in table.files if file.name.startswith(f"{folder}/")}
    for key, values in zip(wanted, zip(*meant, strict=True), strict=False):
        if {None, _NULL_FOLDERS[table.title]} <= set(values):
            raise DataError(f"{name} holds both a missing {quoted(key)} and that word as text. Name the table's folder")
    meant.add(tuple(wanted.values()))
    return [file for file in table.files if values_of(file) in meant]


def _parts(name: str, table: Table, files: list[TableFile], spelt_out: list[str]) -> list[TablePart]:
    if not files:
        raise DataError(
            f"the {table.title} table now has no rows in {name}. Check the name, and the step that fills it"
        )
    return [TablePart(file.name, implied=frozenset(spelt_out), table=table, file=file) for file in files]
