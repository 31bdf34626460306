"""How a threshold or state file lists the rows that it has counted."""

import base64
import zlib

import numpy as np
from msgspec import field

from conformal_cli.core import Array
from conformal_cli.errors import DataError
from conformal_cli.schema.strict import Count, Strict


def packed(values: Array) -> str:
    """A byte plane at a time, which shrinks to nothing where the high bytes are all alike."""
    planes = values.astype(values.dtype.newbyteorder("<")).view(np.uint8).reshape(-1, values.itemsize).T
    return base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode()


def unpacked(text: str, kind: type[np.unsignedinteger]) -> Array:
    dtype = np.dtype(kind).newbyteorder("<")
    try:
        planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(dtype.itemsize, -1)
    except (ValueError, zlib.error):
        raise damaged_list() from None
    return np.ascontiguousarray(planes.T).view(dtype)[:, 0]


def damaged_list() -> DataError:
    return DataError("the list of counted rows in the state is damaged. Restore the file, or start anew")


class CountedFile(Strict, frozen=True, kw_only=True):
    """The rows that one input file added: all of them, or only a few by which to notice the others."""

    rows: Count
    # What the rows were known by, such as ["id", "output"].
    known_by: list[str]
    # Of all the file's labelled rows, and of their labels.
    digest: str
    label_digest: str
    # The gaps between the sorted keys; then, in that order, digests of the model's outputs and of the labels.
    keys: str
    outputs: str = field(name="said")
    labels: str


class CountedRows(Strict, frozen=True, kw_only=True):
    """One run of release 0.1: its rows' sorted keys, and a byte of the content of some. Old runs have only `digest`."""

    rows: Count
    digest: str
    keys: str = ""
    checks: str = ""
