"""Which metadata file of an Iceberg folder is current. A catalog knows; without one, the files must leave no doubt."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from conformal_cli.errors import DataError
from conformal_cli.sources.lakes.table import unreadable
from conformal_cli.storage.locations import read_whole
from conformal_cli.storage.managed_folders import is_iceberg_metadata

_HINT = "version-hint.text"
_NUMBER = re.compile(r"v(\d+)\.|(\d+)-")


def metadata_text(name: str) -> str:
    content = read_whole(name)
    if name.endswith((".gz.metadata.json", ".gz")):
        import gzip

        content = gzip.decompress(content)
    return content.decode()


def current_metadata(root: str, names: Collection[str]) -> str:
    """`names` are those in the table's metadata folder."""
    folder = f"{root}/metadata"

    def in_doubt(why: str) -> DataError:
        remedy = f"Give the one metadata file in {folder} that its catalog points to"
        return unreadable(root, "Iceberg", f"its current version cannot be told, since {why}. {remedy}")

    by_number = defaultdict(list)
    for name in sorted(filter(is_iceberg_metadata, names)):
        number = _number_of(name)
        if number is None:
            raise in_doubt(f"{name} has no version number")
        by_number[number].append(name)
    latest, *rivals = by_number[max(by_number)]
    if rivals:
        raise in_doubt(f"{latest} and {rivals[0]} have the same number")
    # With no catalog, a version is committed by taking the name vN, and the hint may lag behind.
    if _HINT in names and not latest.startswith("v"):
        hint = read_whole(f"{folder}/{_HINT}").decode().strip()
        if hint not in (latest, latest.removesuffix(".metadata.json"), str(max(by_number))):
            raise in_doubt(f"{_HINT} does not name {latest}")
    head = json.loads(metadata_text(f"{folder}/{latest}"))
    elsewhere = head.get("properties", {}).get("write.metadata.path")
    if elsewhere and elsewhere.rstrip("/") != f"{head['location'].rstrip('/')}/metadata":
        why = f"it keeps its later versions in {elsewhere}. Give the metadata file there that its catalog points to"
        raise unreadable(root, "Iceberg", why)
    for name in _strays(by_number, latest, head):
        stray = json.loads(metadata_text(f"{folder}/{name}"))
        if stray.get("table-uuid") != head.get("table-uuid"):
            raise in_doubt(f"{name} and {latest} belong to different tables")
        if stray["last-updated-ms"] > head["last-updated-ms"]:
            raise in_doubt(f"{name} was written after {latest}")
    return f"{folder}/{latest}"


def later_metadata(name: str, siblings: Collection[str]) -> str | None:
    """The highest-numbered file beside the one that was named, if that is higher than its own."""
    own = _number_of(os.path.basename(name))
    numbers = {sibling: _number_of(sibling) or 0 for sibling in filter(is_iceberg_metadata, siblings)}
    later = [sibling for sibling, number in numbers.items() if own is not None and number > own]
    return max(later, key=numbers.__getitem__, default=None)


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
