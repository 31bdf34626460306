"""The bytes of one file, in whichever way its format needs them."""

import codecs
import io
import os
import select
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from typing import IO, cast

import pyarrow as pa

from conformal_cli.errors import DataError
from conformal_cli.formats.text_stream import HEAD_BYTES, TextStream, undecodable, unpacking_errors
from conformal_cli.options import ReadOptions
from conformal_cli.storage.locations import display_name, is_remote, is_storage_fault, spooled, storage_errors
from conformal_cli.storage.names import Part, suffixes

_MAGIC_BYTES = 16


class Incoming(ExitStack):
    """Closing it closes the file and every copy made of it. `path` is set if a library may open the file itself."""

    def __init__(
        self,
        part: Part,
        raw: IO[bytes],
        pipe: bool,
        path: str | None,
        reading: ReadOptions,
        named: Collection[str],
        streaming: bool,
    ) -> None:
        super().__init__()
        self.name = display_name(part.name)
        self.in_folder = part.in_folder
        self.extension, self._codec = suffixes(part.name)
        self.reading = reading
        self.named = named
        self.pipe = pipe
        self.streaming = streaming and pipe
        self.path = None if pipe or self._codec else path
        self._remote = is_remote(part.name)
        self.callback(raw.close)
        self._raw = cast(IO[bytes], _Replayed(raw)) if pipe else raw

    def text(self) -> TextStream:
        return TextStream(self._raw, self.name, self._codec, self.reading.encoding, self.pipe)

    def unpacked(self) -> IO[bytes]:
        """From the first byte on, without the compression that the name gives."""
        return self.text().bytes

    def characters(self) -> Iterator[str]:
        """The text, in blocks of any length."""
        blocks = iter(partial(self.unpacked().read, HEAD_BYTES), b"")
        with unpacking_errors(self.name, self._codec):
            try:
                yield from codecs.iterdecode(blocks, self.reading.encoding)
            except UnicodeError:
                raise undecodable(self.name, self.reading.encoding) from None

    def seekable(self, local: bool = False) -> IO[bytes]:
        """For a format that is not read from front to back. `local` copies a remote file, to save many requests."""
        needs_copy = self.pipe or self._codec or (local and self._remote)
        if not needs_copy:
            return self.unpacked()
        with unpacking_errors(self.name, self._codec):
            return self.enter_context(spooled(self.unpacked(), self.name))

    @contextmanager
    def peeking(self) -> Iterator[None]:
        """What is read within this is read again afterwards, even from a pipe."""
        if isinstance(self._raw, _Replayed):
            with self._raw.recording():
                yield
        else:
            yield

    @cached_property
    def start(self) -> bytes:
        """Enough to tell the format: a live pipe is never asked for more than its first line."""
        start = b""
        with self.peeking(), unpacking_errors(self.name, self._codec):
            stream = self.unpacked()
            while len(start) < HEAD_BYTES and (block := stream.read(256)):
                start += block
                if len(start.lstrip()) >= _MAGIC_BYTES or b"\n" in start.lstrip():
                    break
        return start


@contextmanager
def damage_errors(name: str, title: str, *others: type[Exception]) -> Iterator[None]:
    """Tells a file that a library cannot make sense of from one that cannot be reached."""
    with storage_errors("read", name):
        try:
            yield
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeError, OSError, *others) as error:
            if is_storage_fault(error):
                raise
            cause = str(error).strip().partition("\n")[0]
            raise DataError(
                f"{name} is cut short, damaged or not {title} ({cause}). Write it again, or pass --from"
            ) from None


class _Replayed:
    """A pipe that can give its first bytes twice."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._recorded = io.BytesIO()
        self._recording = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._recording = True
        try:
            yield
        finally:
            self._recording = False
            self._recorded.seek(0)

    def read(self, size: int) -> bytes:
        if block := self._recorded.read(size):
            return block
        # A read would return nothing if another program left the pipe non-blocking.
        select.select([self._pipe], [], [])
        block = self._pipe.read(size)
        if self._recording:
            self._recorded.write(block)
        return block

    def fileno(self) -> int:
        """For `select`, which must not wait on the pipe while recorded bytes are still unread."""
        has_unread = self._recorded.tell() < self._recorded.getbuffer().nbytes
        return _always_ready() if has_unread else self._pipe.fileno()


@cache
def _always_ready() -> int:
    return os.open(os.devnull, os.O_RDONLY)
