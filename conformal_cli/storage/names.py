"""What a file's name tells: its extension, its compression, and the partition that it lies in."""

import os
from dataclasses import dataclass, field

CODECS = {".gz": "gzip", ".zst": "zstd"}
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# The mark of a folder that predict wrote.
RECEIPTS = "_conformal"


@dataclass(frozen=True)
class Part:
    """`partitions` has every key=value folder of the path; `implied` names those that the user spelt out."""

    name: str
    partitions: dict[str, str | None] = field(default_factory=dict)
    implied: frozenset[str] = frozenset()
    in_folder: bool = False


def is_partition_folder(name: str) -> bool:
    return "=" in name[1:]


def suffixes(name: str) -> tuple[str, str | None]:
    """The extension under any compression, and that compression."""
    stem, extension = os.path.splitext(name.lower())
    if extension not in CODECS:
        return extension, None
    return os.path.splitext(stem)[1], CODECS[extension]
