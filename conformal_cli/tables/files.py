"""Files, folders and pipes as one table."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa

from conformal_cli.errors import DataError
from conformal_cli.options import Reading
from conformal_cli.tables import kernels
from conformal_cli.tables.arrays import texts, to_arrow
from conformal_cli.tables.chunk import Chunk, Decoded, Piece, Request
from conformal_cli.tables.listing import FORMATS, Part, list_parts, suffixes
from conformal_cli.tables.parts import OpenPart, own_names, partition_names
from conformal_cli.tables.source import Source
from conformal_cli.tables.storage import display_name, is_pipe, is_remote, open_input, spooled, storage_errors
from conformal_cli.tables.text_stream import TextStream


class FileSource(Source):
    def __init__(
        self,
        names: Sequence[str],
        reading: Reading,
        named: Collection[str] = (),
        again: bool = False,
        live: bool = False,
    ) -> None:
        """`again` readies pipes for several passes; `live` starts on their first rows; `named` marks a header."""
        self._parts = list_parts(names)
        self._reading, self._named, self._again, self._live = reading, named, again, live
        self._copies: dict[int, IO[bytes]] = {}
        self.files = [part.name for part in self._parts]
        self.name = display_name(names[0] if names else self.files[0])
        self.name += f" and {len(names) - 1} more" if len(names) > 1 else ""
        first = next(filter(None, map(self._open, range(len(self._parts)))), None)
        if first is None:
            raise DataError(f"every file in {self.name} is empty. Check the step that wrote them")
        self._first, self._first_unread = first, True
        self.decimal = reading.decimal or first.decimal or "."
        self.headerless, self.repeated = first.headerless, first.repeated
        self.schema = first.reader.schema
        self._partitions = partition_names(self._parts, self.schema)
        self.implied = {name for name in self._partitions if all(name in part.implied for part in self._parts)}
        for name in self._partitions:
            self.schema = self.schema.append(pa.field(name, pa.string()))

    def _raw(self, place: int) -> tuple[IO[bytes], bool]:
        """The bytes of a part, and whether they come from a pipe."""
        name = self._parts[place].name
        if place not in self._copies:
            pipe, raw = is_pipe(name), open_input(name)
            if not (pipe and self._again):
                return raw, pipe
            self._copies[place] = spooled(raw, b"", display_name(name))
        return open(self._copies[place].fileno(), "rb", buffering=0, closefd=False), False

    def _open(self, place: int) -> OpenPart | None:
        """None for a file of no bytes in a folder, as Spark leaves for an empty partition."""
        part, reading = self._parts[place], self._reading
        name = display_name(part.name)
        extension, codec = suffixes(part.name)
        kind = reading.from_ or FORMATS.get(extension)
        if kind is None and extension and part.in_folder:
            raise DataError(f"{name} is not a known kind of data file. Move it, use a pattern, or pass --from")
        raw, pipe = self._raw(place)
        try:
            stream = None
            if kind != "parquet" or codec:
                stream = TextStream(raw, name, codec, reading.encoding, pipe)
                stream.read_head(self._live)
                if not stream.head and part.in_folder:
                    raw.close()
                    return None
                if stream.head.startswith(b"PAR1\x15") and not reading.from_:
                    kind = "parquet"
            if kind == "parquet" or stream is None:
                return self._open_parquet(place, raw, stream, pipe or bool(codec))
            return self._open_text(place, stream, kind, raw)
        except BaseException:
            raw.close()
            raise

    def _open_parquet(self, place: int, raw: IO[bytes], stream: TextStream | None, sequential: bool) -> OpenPart:
        from conformal_cli.tables.parquet_reader import ParquetReader

        name = self._parts[place].name
        file: str | IO[bytes] = raw
        if sequential:
            # The footer comes last, so Parquet cannot be read as it arrives.
            with raw:
                file = raw = spooled(
                    stream.bytes if stream else raw, stream.head if stream else b"", display_name(name)
                )
        elif place not in self._copies and not is_remote(name):
            file = os.path.abspath(name)
        return OpenPart(place, name, ParquetReader(file, display_name(name)), "Parquet", raw.close)

    def _open_text(self, place: int, stream: TextStream, kind: str | None, raw: IO[bytes]) -> OpenPart:
        if kind == "jsonl" or (kind is None and stream.head.lstrip(b"\xef\xbb\xbf \r\n").startswith((b"{", b"[{"))):
            from conformal_cli.tables.jsonl_reader import JsonLinesReader

            return OpenPart(place, self._parts[place].name, JsonLinesReader(stream), "JSON Lines", raw.close)
        from conformal_cli.tables.csv_reader import CsvReader

        reader = CsvReader(stream, self._reading, self._named)
        return OpenPart(
            place,
            self._parts[place].name,
            reader,
            "CSV",
            raw.close,
            reader.dialect.decimal,
            reader.dialect.headerless,
            reader.repeated,
        )

    def _reopened(self) -> Iterator[OpenPart]:
        for place in range(self._first.place, len(self._parts)):
            unread, self._first_unread = self._first_unread, False
            if part := self._first if unread else self._open(place):
                try:
                    yield part
                finally:
                    # The first part stays open, to give samples even after its pipe has run dry.
                    if part is not self._first:
                        part.close()

    def pieces(self, request: Request) -> Iterator[Piece | None]:
        names = request.among(self.schema)
        for part in self._reopened():
            own = own_names(part, self._first, self.decimal)
            if part.format == "JSON Lines":
                # Types inferred from a few lines are no reason to refuse a part: it is read under the first's.
                part.reader.schema = pa.schema(
                    [f.with_name(own.get(f.name, f.name)) for f in self._first.reader.schema]
                )
            spelt = [[own.get(name, name) for name in group] for group in (names, request.numeric, request.repetitive)]
            where = self._parts[part.place]
            for piece in part.reader.pieces(Request(*spelt)):
                yield piece and Piece(
                    partial(self._aligned, piece.decode, where, own, names),
                    (part.place + piece.done) / len(self._parts),
                    display_name(where.name),
                    part.place,
                )

    def _aligned(self, decode: Callable[[], Decoded], part: Part, own: dict[str, str], names: list[str]) -> Decoded:
        decoded = decode()
        batch = decoded.batch
        if not own and not self._partitions:
            return decoded
        columns = [
            _constant(part.partitions[name], batch.num_rows)
            if name in self._partitions
            else batch.column(own.get(name, name))
            for name in names
        ]
        return replace(decoded, batch=pa.RecordBatch.from_arrays(columns, names=names))

    def sample(self, columns: Collection[str]) -> Chunk:
        names = Request(columns).among(self.schema)
        part, own = self._first, {}
        batch = part.reader.sample(Request(names))
        for place in range(part.place + 1, len(self._parts)):
            if batch.num_rows or is_pipe(self._parts[place].name):
                break
            if later := self._open(place):
                part, own = later, own_names(later, self._first, self.decimal)
                batch = part.reader.sample(Request([own.get(name, name) for name in names]))
                part.close()
        where = self._parts[part.place]
        batch = self._aligned(partial(Decoded, batch), where, own, names).batch
        return Chunk(batch, display_name(where.name), decimal=self.decimal)

    def digests(self) -> dict[str, str]:
        """The SHA-256 of each file. Pipes need `again`."""
        import hashlib

        found = {}
        for place, part in enumerate(self._parts):
            digest, raw = hashlib.sha256(), self._raw(place)[0]
            with raw, storage_errors("read", part.name):
                raw.seek(0)
                while block := raw.read(2**22):
                    digest.update(block)
            found[display_name(part.name)] = digest.hexdigest()
        return found

    def close(self) -> None:
        self._first.close()
        for copy in self._copies.values():
            copy.close()


def _constant(value: str | None, rows: int) -> pa.Array:
    if value is None:
        return pa.nulls(rows, pa.string())
    return kernels.take(texts([value]), to_arrow(np.zeros(rows, np.int8)))
