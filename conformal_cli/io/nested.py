"""Paths into nested values, as columns of a source: `a.b` is a field, `a.0` an item, `a.*.b` a field of every item."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace

from conformal_cli.errors import listed, quoted
from conformal_cli.io.formats.pieces import Decoded, Piece, Request
from conformal_cli.io.source import Chunk, RemoteSource, Source
from conformal_cli.values.arrays import is_list, is_text, list_parts, lists, literal, nulls, to_arrow

_EVERY = "*"
# Past the end of any list.
_FAR = 2**31 - 1


class NoPath(ValueError):
    """The message says where a path leaves the value."""


class Path(Struct, frozen=True):
    column: str
    steps: tuple[str, ...]
    type: pa.DataType

    @classmethod
    def parse(cls, text: str, schema: pa.Schema) -> "Path | None":
        """None unless the text starts with the name of a nested column. A column's own name may hold dots."""
        parts = text.split(".")
        for length in range(len(parts) - 1, 0, -1):
            column = ".".join(parts[:length])
            place = schema.get_field_index(column)
            if place >= 0 and pa.types.is_nested(kind := schema.field(place).type):
                steps = tuple(parts[length:])
                # Following it through no rows shows whether it leads anywhere, and to which type.
                return cls(column, steps, _followed(pa.nulls(0, kind), steps, column).type)
        return None

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        """Null where a row has nothing at this place."""
        column = batch.column(self.column)
        if pa.types.is_null(column.type):
            return pa.nulls(len(column), self.type)
        return _followed(column, self.steps, self.column)


def _followed(values: pa.Array, steps: Sequence[str], so_far: str) -> pa.Array:
    if not steps:
        return values
    step, *rest = steps
    if step == _EVERY and is_list(values.type):
        sizes, items = list_parts(values)
        return lists(sizes, _followed(items, rest, f"{so_far}.{step}"), nulls(values))
    return _followed(_stepped(values, step, so_far), rest, f"{so_far}.{step}")


def _stepped(values: pa.Array, step: str, so_far: str) -> pa.Array:
    kind = values.type
    if pa.types.is_struct(kind):
        if (place := kind.get_field_index(step)) < 0:
            raise NoPath(f"{quoted(so_far)} has no field {quoted(step)}, only {listed(field.name for field in kind)}")
        return pc.struct_field(values, [place])
    if pa.types.is_map(kind) and is_text(kind.key_type):
        return pc.map_lookup(values, literal(step).cast(kind.key_type), "first")
    if not is_list(kind):
        raise NoPath(f"{quoted(so_far)} holds values of type {kind}, which have no part {quoted(step)}")
    if not (step.isascii() and step.isdigit()):
        raise NoPath(f"{quoted(so_far)} is a list, so a position from 0, or * for every item, must follow it")
    place = int(step) if len(step) < len(str(_FAR)) else _FAR
    sizes, items = list_parts(values)
    starts = np.cumsum(sizes, dtype=np.int64) - sizes
    return pc.take(items, to_arrow(starts + place, sizes <= place))


class Paths(Struct, frozen=True):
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
