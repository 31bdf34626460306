"""From a name to the files of the table, or of the partition, that it stands for."""

import os
from functools import cache

from conformal_cli.errors import DataError, listed, quoted
from conformal_cli.extras import require_extra
from conformal_cli.sources.lakes.table import Table, TableFile, TablePart
from conformal_cli.storage.locations import is_remote
from conformal_cli.storage.managed_folders import Folders, is_iceberg_metadata
from conformal_cli.storage.names import HIVE_NULL, is_partition_folder

_NULL_FOLDERS = {"Delta": HIVE_NULL, "Iceberg": "null"}


class Tables:
    """Each is loaded once, so that all the partitions that a run names are of one version."""

    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._table_at = cache(self._load)
        # By metadata folder, the version that was named.
        self._versions: dict[str, str] = {}

    def parts_of_version(self, name: str) -> list[TablePart]:
        """`name` is an Iceberg metadata file."""
        require_extra("iceberg", f"the Iceberg table {name}")
        from conformal_cli.sources.lakes.iceberg import read_iceberg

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
            from conformal_cli.sources.lakes.delta import read_delta

            return read_delta(folder)
        for root in dict.fromkeys([folder, folder.removesuffix("/data")]):
            names = self._folders.names(f"{root}/metadata")
            if any(map(is_iceberg_metadata, names)):
                require_extra("iceberg", f"the Iceberg table {root}")
                from conformal_cli.sources.lakes.iceberg import read_iceberg_folder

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
