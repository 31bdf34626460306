"""Folders where a log, not the listing, says which files are the table. They are never read or written as plain."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from conformal_cli.errors import DataError, UsageError
from conformal_cli.io.locations import RECEIPTS, Forbidden, exists, is_partition_folder, is_remote, names_in, read_whole

_ICEBERG = (
    "an Iceberg table, whose folder also holds deleted rows. Name the table's folder, one of its key=value folders, "
    "or its current *.metadata.json"
)
_HUDI = "a Hudi table, whose folder also holds deleted rows. Export its current version to Parquet"
_LOGS = {
    "_delta_log": "a Delta table, whose folder also holds deleted rows. Name the table's folder, or one of its "
    "key=value folders",
    ".hoodie": _HUDI,
    "_spark_metadata": "a Spark streaming sink, whose folder may also hold uncommitted rows. Read it with Spark, and "
    "write the rows to a plain folder",
}
_UNFINISHED = "still being written, or its job failed (it holds {}). Wait for the job, or run it again"
MARKERS = _LOGS | {"_temporary": _UNFINISHED.format("_temporary")}
# What stands between a table and its files: partitions, hashes, Delta's random prefixes and its change feed.
_INNER_FOLDER = re.compile(r".+=.*|[\d-]+|[0-9a-f]{8}|\w\w|data|_change_data")
_TRANSACTION = re.compile(r"-tid-(\d+)-")
_COMMIT = re.compile(r"_committed_\d+")


class Folders:
    """What folders hold. A listing that is already at hand spares a store a request for each question."""

    def __init__(self) -> None:
        self._known: dict[str, set[str]] = {}

    def remember(self, root: str, files: Iterable[str]) -> None:
        """`files` are all that lie under `root`."""
        for path in files:
            while len(path) > len(root):
                path, _, name = path.rpartition("/")
                self._known.setdefault(path, set()).add(name)

    def remember_names(self, folder: str, names: Iterable[str]) -> None:
        self._known[folder] = set(names)

    def has(self, folder: str, name: str) -> bool:
        if folder in self._known:
            return name in self._known[folder]
        try:
            return exists(f"{folder}/{name}")
        except Forbidden:
            # The right to read an object need not reach to its neighbours.
            return False

    def names(self, folder: str) -> Collection[str]:
        if folder not in self._known:
            try:
                self._known[folder] = set(names_in(folder))
            except Forbidden:
                return ()
        return self._known[folder]


def is_of_finished_job(file: str) -> bool:
    """Whether Spark's mark or our own lies beside the file, or above the key=value folders that hold it."""
    folder = os.path.dirname(file if is_remote(file) else os.path.abspath(file))
    while not any(exists(f"{folder}/{mark}") for mark in ("_SUCCESS", RECEIPTS)):
        folder, name = os.path.split(folder)
        if not is_partition_folder(name):
            return False
    return True


def lies_in_data_folder(file: str) -> bool:
    """As the files of an Iceberg table do."""
    folder = os.path.dirname(file if is_remote(file) else os.path.realpath(file))
    return any(os.path.basename(root) == "data" for root in _possible_tables(folder))


def is_iceberg_metadata(name: str) -> bool:
    return name.endswith((".metadata.json", ".metadata.json.gz")) and not os.path.basename(name).startswith(".")


def refuse_output_in_table(name: str) -> None:
    """A table's log would not list the output, and its upkeep would delete it."""
    folders = Folders()
    folder = name.rstrip("/") if is_remote(name) else os.path.realpath(name)
    if not name.endswith("/"):
        folder = folder.rpartition("/")[0]
    while folder and not folder.endswith(":/"):
        if any(folders.has(folder, log) for log in ("_delta_log", ".hoodie")) or _is_iceberg_table(folder, folders):
            raise UsageError(
                f"{name} lies in the table {folder}, which only its own library may write to. Write to another place"
            )
        folder = folder.rpartition("/")[0]


def _is_iceberg_table(folder: str, folders: Folders) -> bool:
    return any(map(is_iceberg_metadata, folders.names(f"{folder}/metadata")))


def refuse_managed(files: Sequence[str], folders: Folders, all_text: bool, whole_folder: bool) -> None:
    """Refuse files that lie in such a folder, however they were named.

    Text files cannot belong to a Delta, Hudi or Iceberg table. An unfinished job matters only if the files stand for
    its `whole_folder`.
    """
    by_folder = defaultdict(list)
    for file in files:
        if is_iceberg_metadata(file):
            raise DataError(f"{file} is part of {_ICEBERG}")
        by_folder[os.path.dirname(file)].append(file)
    checked = set()
    for folder, folder_files in by_folder.items():
        first_file = folder_files[0]
        if not is_remote(folder):
            folder = os.path.realpath(folder)
        if whole_folder or _TRANSACTION.search(first_file):
            _refuse_uncommitted(folder, folder_files, folders)
        for root in _possible_tables(folder):
            if root not in checked and (table := _table_at(root, folders, all_text)):
                raise DataError(f"{first_file} is part of {table}")
            checked.add(root)
        if not all_text and folders.has(folder, ".hoodie_partition_metadata"):
            raise DataError(f"{first_file} is part of {_HUDI}")
        if whole_folder and folders.has(folder, "_temporary"):
            raise DataError(f"{folder} is {MARKERS['_temporary']}")


def _possible_tables(folder: str) -> Iterator[str]:
    """The folder, and each above it that could be the root of its table."""
    while True:
        yield folder
        folder, _, name = folder.rpartition("/")
        if not _INNER_FOLDER.fullmatch(name) or folder.endswith(":/"):
            return


def _table_at(folder: str, folders: Folders, all_text: bool) -> str | None:
    """What kind of managed table the folder is, in the words of a refusal."""
    logs = ["_spark_metadata"] if all_text else list(_LOGS)
    for log in logs:
        if folders.has(folder, log):
            return _LOGS[log]
    parent, _, name = folder.rpartition("/")
    if all_text or name != "data":
        return None
    return _ICEBERG if _is_iceberg_table(parent, folders) else None


def _refuse_uncommitted(folder: str, files: list[str], folders: Folders) -> None:
    """Databricks marks a write with _started_N and then _committed_N, and puts N in the names of its files."""
    names = folders.names(folder)
    transactions = set(map(_transaction_of, files))
    for marker in names:
        if not marker.startswith("_started_"):
            continue
        number = marker.removeprefix("_started_")
        # A file with no number in its name may come from any write.
        may_have_written = number in transactions or None in transactions
        if may_have_written and f"_committed_{number}" not in names:
            raise DataError(f"{folder} is {_UNFINISHED.format(f'{marker} but no _committed_{number}')}")
    if transactions == {None}:
        return
    for marker in filter(_COMMIT.fullmatch, names):
        removed = _removed_by(folder, marker)
        for file in files:
            if os.path.basename(file) in removed:
                raise DataError(f"{file} was replaced by a later write, as {marker} says. Remove it, or run VACUUM")


def _transaction_of(file: str) -> str | None:
    match = _TRANSACTION.search(os.path.basename(file))
    return match[1] if match else None


def _removed_by(folder: str, marker: str) -> set[str]:
    try:
        commit = json.loads(read_whole(f"{folder}/{marker}") or "{}")
    except ValueError:
        raise DataError(f"{folder} is {_UNFINISHED.format(f'a damaged {marker}')}") from None
    return set(commit.get("removed", ()))
