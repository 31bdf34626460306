"""A JSON file, which is an array of rows or JSON Lines.

An array is copied a row to a line, so that the JSON Lines reader alone decides what type a value has.
"""

import json
import re
import tempfile
from collections.abc import Iterator
from typing import Any

from conformal_cli import limits
from conformal_cli.errors import DataError, quoted
from conformal_cli.formats.incoming import Incoming
from conformal_cli.formats.json.reader import JsonLinesReader
from conformal_cli.formats.pieces import Contents
from conformal_cli.formats.text import read_json_lines
from conformal_cli.formats.text_stream import TextStream
from conformal_cli.storage.locations import storage_errors

_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_AFTER_ROW = re.compile(r"[ \t\r\n]*([,\]])")
_DECODER = json.JSONDecoder()


class _Text:
    """The unread part of a text, which grows on demand up to the limit of one record."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks
        self.held = ""
        self.position = 0

    @property
    def full(self) -> bool:
        return len(self.held) - self.position > limits.RECORD_BYTES

    def grow(self, double: bool = True) -> bool:
        """Whether there was more. Doubling keeps the parsing of a long value linear."""
        if self.full:
            return False
        unread = self.held[self.position :]
        more = []
        size = 0
        for block in self._blocks:
            more.append(block)
            size += len(block)
            if not double or size >= len(unread):
                break
        self.held = "".join([unread, *more])
        self.position = 0
        return bool(more)

    def next_mark(self) -> str:
        """The next character after any white space. Empty at the end."""
        while True:
            space = _SPACE.match(self.held, self.position)
            assert space is not None
            self.position = space.end()
            if self.position < len(self.held) or not self.grow():
                return self.held[self.position : self.position + 1]

    def line(self) -> str:
        while self.held.find("\n", self.position) < 0 and self.grow(double=len(self.held) > 2**16):
            pass
        return self.held[self.position :].partition("\n")[0]

    def value(self) -> tuple[Any, int] | None:
        """The value that begins here and where it ends, if all of it is held."""
        try:
            return _DECODER.raw_decode(self.held, self.position)
        except (ValueError, RecursionError):
            return None


def read_json(incoming: Incoming) -> Contents | None:
    with incoming.peeking():
        text = _Text(incoming.characters())
        is_array = text.next_mark() == "[" and _is_one_array(text, incoming)
    return _read_array(incoming) if is_array else read_json_lines(incoming)


def _is_one_array(text: _Text, incoming: Incoming) -> bool:
    """Otherwise each line is an array, and one row."""
    line = text.line()
    parsed = text.value()
    if parsed is None:
        return True
    items, end = parsed
    if end > text.position + len(line):
        return True
    text.position = end
    called_json = incoming.reading.from_ == "json" or incoming.extension == ".json"
    if not called_json and items and isinstance(items[0], dict) and items[0].keys() == {"label", "score"}:
        # These keys name the classes of one row.
        return False
    return not text.next_mark()


def _read_array(incoming: Incoming) -> Contents | None:
    with storage_errors(f"keep a temporary copy (see TMPDIR) of {incoming.name} in", tempfile.gettempdir()):
        lines = tempfile.TemporaryFile()  # noqa: SIM115
        # Closing the buffer would try again to write what a full disk has refused.
        incoming.callback(lines.raw.close)
        plain_values = None
        for row in _rows(_Text(incoming.characters()), incoming.name):
            if plain_values is None:
                plain_values = not row.startswith(("{", "["))
            line = f'{{"column_1":{row}}}' if plain_values else row
            # JSON has line ends only between its tokens.
            lines.write(line.replace("\n", " ").replace("\r", " ").encode() + b"\n")
        lines.flush()
    if plain_values is None and incoming.in_folder:
        return None
    stream = TextStream(lines, incoming.name, codec=None, encoding="utf-8", pipe=False)
    stream.read_head(streaming=False)
    return Contents(JsonLinesReader(stream, incoming.named), headerless=bool(plain_values))


def _rows(text: _Text, name: str) -> Iterator[str]:
    """Each item of the array as it was written."""
    text.next_mark()
    text.position += 1
    ended = text.next_mark() == "]"
    if ended:
        text.position += 1
    number = 1
    while not ended:
        text.next_mark()
        parsed = text.value()
        after = _AFTER_ROW.match(text.held, parsed[1]) if parsed else None
        if after:
            yield text.held[text.position : after.start()]
            text.position = after.end()
            ended = after[1] == "]"
            number += 1
        elif not text.grow():
            unread = text.held[text.position :]
            too_long = f", or is longer than the limit of {limits.RECORD_BYTES >> 20} MiB" if text.full else ""
            raise DataError(
                f"{name}, row {number}: {quoted(unread)} is not a whole row of a JSON array{too_long}. "
                "The file may be cut short; if each line is a row, pass --from jsonl"
            )
    if text.next_mark():
        raise DataError(f"{name} goes on after its JSON array ends. Pipe it through jq -c '.[]' to join the arrays")
