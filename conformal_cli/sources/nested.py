"""A source with one more column for each path that the flags or the threshold name."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from conformal_cli.formats.pieces import Decoded, Piece, Request
from conformal_cli.sources.chunk import Chunk
from conformal_cli.sources.source import RemoteSource, Source
from conformal_cli.values.paths import NoPath, Path


@dataclass(frozen=True)
class Paths:
    """Holds nothing of the source, so that it can be sent to another machine."""

    by_name: dict[str, Path]

    @classmethod
    def among(cls, choices: Iterable[str], schema: pa.Schema) -> "Paths":
        """A choice may be a list of names, or have bins. A column with the very name wins over a path."""
        paths = {}
        for choice in choices:
            for name in (choice, *map(str.strip, re.split(r"[,=]|:\d+$", choice))):
                # A wrong path is reported where its column is looked for.
                with suppress(NoPath):
                    if "." in name and name not in schema.names and (path := Path.parse(name, schema)):
                        paths[name] = path
        return cls(paths)

    def widened(self, schema: pa.Schema) -> pa.Schema:
        fields = [pa.field(name, path.type) for name, path in self.by_name.items()]
        return pa.schema([*schema, *fields], schema.metadata)

    def stored(self, names: Iterable[str]) -> list[str]:
        """The columns that must be read for these."""
        return list(dict.fromkeys(self.by_name[name].column if name in self.by_name else name for name in names))

    def picked(self, batch: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
        """From a batch of the `stored` columns."""
        columns = [self.by_name[name].values(batch) if name in self.by_name else batch.column(name) for name in names]
        return pa.RecordBatch.from_arrays(columns, names=names)


def with_paths(source: Source, choices: Collection[str]) -> Source:
    paths = Paths.among(choices, source.schema)
    if not paths.by_name:
        return source
    if isinstance(source, RemoteSource):
        source.follow(paths)
        return source
    return _NestedSource(source, paths)


class _NestedSource(Source):
    def __init__(self, inner: Source, paths: Paths) -> None:
        self._inner = inner
        self._paths = paths
        self.schema = paths.widened(inner.schema)
        self._describe_as(inner)
        self.files = inner.files
        self.run_inline = inner.run_inline
        self.ordered = inner.ordered

    @property
    def rereadable(self) -> bool:
        return self._inner.rereadable

    @property
    def stored(self) -> Source:
        return self._inner

    def pieces(self, request: Request) -> Iterator[Piece | None]:
        return self._with_paths(self._inner.pieces, request)

    def pieces_of(self, part: int, request: Request) -> Iterator[Piece | None]:
        return self._with_paths(partial(self._inner.pieces_of, part), request)

    def _with_paths(
        self, read: Callable[[Request], Iterator[Piece | None]], request: Request
    ) -> Iterator[Piece | None]:
        names = request.among(self.schema)
        numeric = [name for name in request.numeric if name not in self._paths.by_name]
        repetitive = [name for name in request.repetitive if name not in self._paths.by_name]
        for piece in read(Request(self._paths.stored(names), numeric, repetitive)):
            if piece is not None:
                paths = [name for name, path in self._paths.by_name.items() if path.column in piece.absent]
                piece = replace(
                    piece, decode=partial(self._decoded, piece.decode, names), absent=[*piece.absent, *paths]
                )
            yield piece

    def _decoded(self, decode: Callable[[], Decoded], names: list[str]) -> Decoded:
        decoded = decode()
        return replace(decoded, batch=self._paths.picked(decoded.batch, names))

    def first_rows(self, columns: Collection[str]) -> Chunk:
        names = Request(columns).among(self.schema)
        chunk = self._inner.first_rows(self._paths.stored(names))
        chunk.batch = self._paths.picked(chunk.batch, names)
        return chunk

    def calibration(self, part: int) -> str | None:
        return self._inner.calibration(part)

    def hidden_index(self) -> dict[str, pa.ChunkedArray | range]:
        return self._inner.hidden_index()
