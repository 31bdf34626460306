"""NumPy's .npy and .npz, a run of rows at a time. Nothing is unpickled.

The bytes are read rather than mapped: a mapped file that is cut short kills the process.
"""

import lzma
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.lib import format as npy

from conformal_cli import limits
from conformal_cli.core import Array
from conformal_cli.errors import DataError, abridged, counted, quoted
from conformal_cli.io.formats.incoming import Incoming, damage_errors
from conformal_cli.io.formats.pieces import SAMPLE_ROWS, Contents, Decoded, Piece, Request, batch_rows
from conformal_cli.io.formats.table import ARCHIVE, PYTORCH, WORKBOOK
from conformal_cli.io.locations import spooled
from conformal_cli.values.arrays import lists, texts, to_arrow

# Arrow has no unit coarser than these.
_FINER_UNITS = {"M8[Y]": "M8[D]", "M8[M]": "M8[D]", "M8[W]": "M8[D]", "M8[h]": "M8[s]", "M8[m]": "M8[s]"}
_FINER_UNITS |= dict.fromkeys(("m8[W]", "m8[D]", "m8[h]", "m8[m]"), "m8[s]")


def read_npy(incoming: Incoming) -> Contents:
    """Records have names; any other array is like a CSV file with no header."""
    if incoming.reading.header:
        raise DataError(f"{incoming.name} is a NumPy array, which has no header row. Leave out --header")
    stream = incoming.seekable(local=True)
    with _errors(incoming.name):
        size = stream.seek(0, 2)
        stream.seek(0)
        array = _StoredArray(stream, size, incoming.name)
    keys: dict[str, Any]
    if array.dtype.names:
        keys = {name: name for name in array.dtype.names}
    elif len(array.shape) == 1:
        keys = {"column_1": ...}
    else:
        keys = {f"column_{place + 1}": (..., place) for place in range(array.width)}
    columns = {name: _Column(array, key) for name, key in keys.items()}
    return Contents(_NumpyReader(columns, incoming.name), headerless=not array.dtype.names)


def read_npz(incoming: Incoming) -> Contents:
    stream = incoming.seekable(local=True)
    arrays = {}
    with _errors(incoming.name):
        archive = incoming.enter_context(zipfile.ZipFile(stream))
        _refuse_other_zips(archive.namelist(), incoming.name)
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            shown = f"the array {quoted(name)} in {incoming.name}"
            array = _StoredArray(incoming.enter_context(archive.open(member)), member.file_size, shown)
            if array.by_column:
                # Each step back within a member would unpack it again from its start.
                with archive.open(member) as packed:
                    copy = incoming.enter_context(spooled(packed, incoming.name))
                array = _StoredArray(copy, member.file_size, shown)
            arrays[name] = array
    if len({array.rows for array in arrays.values()}) > 1:
        lengths = abridged([f"{quoted(name)} has {array.rows:,}" for name, array in arrays.items()])
        raise DataError(
            f"the arrays in {incoming.name} differ in their number of rows: {lengths}. Save only arrays with a row "
            "for each example; class names go in --classes"
        )
    return Contents(_NumpyReader({name: _Column(array, ...) for name, array in arrays.items()}, incoming.name))


def _refuse_other_zips(members: list[str], name: str) -> None:
    if not members:
        raise DataError(f"{name} is empty: it holds no arrays. Check the step that wrote it")
    if any(member.endswith("/data.pkl") for member in members):
        raise PYTORCH.refusal(name)
    if "xl/workbook.xml" in members:
        raise WORKBOOK.refusal(name)
    if not all(member.endswith(".npy") for member in members):
        raise ARCHIVE.refusal(name)


class _StoredArray:
    def __init__(self, stream: IO[bytes], size: int, name: str) -> None:
        self._stream = stream
        self._name = name
        version = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        self.shape, fortran, self.dtype = read_header(stream)
        if version == (3, 0) and self.dtype.names:
            # This version differs only in that names are UTF-8, and has no public reader.
            self.dtype.names = tuple(field.encode("latin-1").decode() for field in self.dtype.names)
        self._first_byte = stream.tell()
        if self.dtype.hasobject:
            raise DataError(
                f"{name} holds pickled Python objects, and loading those can run code. Save the array as "
                "array.astype(str) or array.astype(float)"
            )
        most_dimensions = 1 if self.dtype.names else 2
        if not 1 <= len(self.shape) <= most_dimensions or min(self.shape) < 0 or 0 in self.shape[1:]:
            raise DataError(f"{name} has the shape {self.shape}. Save it with the shape (rows,) or (rows, columns)")
        self.rows = self.shape[0]
        self.width = math.prod(self.shape[1:])
        if self.width > limits.CLASSES:
            raise DataError(
                f"{name} has {self.width:,} columns, and the limit is {limits.CLASSES:,}. If those are its rows, "
                "save array.T"
            )
        self.row_bytes = self.width * self.dtype.itemsize
        if not 0 < self.row_bytes <= limits.RECORD_BYTES:
            raise DataError(
                f"{name} has rows of {self.row_bytes:,} bytes, and a row takes from 1 byte to the limit of "
                f"{limits.RECORD_BYTES >> 20} MiB. Convert it with astype, or leave it out"
            )
        self.by_column = fortran and self.width > 1
        spare = size - self._first_byte - self.rows * self.row_bytes
        if spare < 0:
            raise DataError(f"{name} is cut short by {counted(-spare, 'byte')}. Write it again")
        if spare:
            raise DataError(f"{name} goes on after its array ends. Save the rows as one array, or as a file for each")

    def read(self, start: int, count: int) -> Array:
        if not self.by_column:
            return self._values(start * self.width, count * self.width).reshape(count, *self.shape[1:])
        columns = [self._values(column * self.rows + start, count) for column in range(self.width)]
        return np.stack(columns).T

    def _values(self, first: int, count: int) -> Array:
        self._stream.seek(self._first_byte + first * self.dtype.itemsize)
        size = count * self.dtype.itemsize
        data = self._stream.read(size)
        if len(data) < size:
            raise DataError(f"{self._name} is cut short. Write it again")
        return np.ndarray(count, self.dtype, data)


class _Column(Struct, frozen=True):
    """`key` picks it out of a run of its array's rows."""

    array: _StoredArray
    key: Any


class _NumpyReader:
    def __init__(self, columns: dict[str, _Column], name: str) -> None:
        self._columns = columns
        self._name = name
        self._rows = next(iter(columns.values())).array.rows
        decode_no_rows = self._read(list(columns), start=0, count=0)
        self.schema = decode_no_rows().batch.schema

    def sample(self, request: Request) -> pa.RecordBatch:
        names = request.among(self.schema)
        count = min(self._rows, SAMPLE_ROWS, self._batch_rows(names))
        decode = self._read(names, 0, count)
        return decode().batch

    def pieces(self, request: Request) -> Iterator[Piece | None]:
        names = request.among(self.schema)
        step = self._batch_rows(names)
        for start in range(0, self._rows, step):
            count = min(step, self._rows - start)
            yield Piece(self._read(names, start, count), (start + count) / self._rows)

    def _arrays(self, names: list[str]) -> set[_StoredArray]:
        return {self._columns[name].array for name in names}

    def _batch_rows(self, names: list[str]) -> int:
        return batch_rows(sum(array.row_bytes for array in self._arrays(names)) / 8)

    def _read(self, names: list[str], start: int, count: int) -> Callable[[], Decoded]:
        """Reads now, and leaves the converting to a worker."""
        with _errors(self._name):
            runs = {array: array.read(start, count) for array in self._arrays(names)}
        return partial(self._decode, names, runs)

    def _decode(self, names: list[str], runs: dict[_StoredArray, Array]) -> Decoded:
        columns = []
        for name in names:
            column = self._columns[name]
            values = runs[column.array][column.key]
            try:
                columns.append(_as_arrow(values))
            except (pa.ArrowNotImplementedError, ValueError, TypeError, OverflowError):
                raise DataError(
                    f"{self._name}, column {quoted(name)}: its {values.dtype} values are not real numbers, times or "
                    "UTF-8 text. Convert them with astype"
                ) from None
        return Decoded(pa.RecordBatch.from_arrays(columns, names=names))


def _errors(name: str) -> AbstractContextManager[None]:
    # zipfile raises RuntimeError for a member that is encrypted, or packed in a way that it lacks.
    of_archives = RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError
    return damage_errors(name, "a NumPy file", ValueError, TypeError, EOFError, SyntaxError, TokenError, *of_archives)


def _as_arrow(values: Array) -> pa.Array:
    """A row of several values becomes a vector."""
    if values.ndim > 1:
        items = _as_arrow(values.reshape(-1))
        width = math.prod(values.shape[1:])
        return items if width == 1 else lists(np.full(len(values), width), items)
    kind = values.dtype.kind
    if kind == "U":
        # NumPy does not check that its numbers are characters.
        np.ascontiguousarray(values, values.dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
        return texts(values.tolist())
    if kind == "S":
        return texts([value.decode() for value in values.tolist()])
    if kind in "Mm":
        return _times(values)
    if kind not in "biuf":
        raise ValueError(kind)
    return to_arrow(values.astype(np.float64) if values.dtype.itemsize > 8 else values)


def _times(values: Array) -> pa.Array:
    # A type may count in steps of several units, as datetime64[10s] does.
    unit, _ = np.datetime_data(values.dtype)
    single_steps = f"{values.dtype.kind}8[{unit}]"
    times = values.astype(_FINER_UNITS.get(single_steps, single_steps))
    kind = pa.from_numpy_dtype(times.dtype)
    counts = times.view(np.int64).astype(f"i{kind.byte_width}")
    missing = np.isnat(values)
    if ((counts.astype(times.dtype).astype(values.dtype) != values) & ~missing).any():
        raise OverflowError
    return to_arrow(counts, missing).view(kind)
