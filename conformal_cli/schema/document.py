"""Strict, versioned JSON that a person can read."""

import json
import math
import os
import re
from typing import Any, ClassVar, Self

import msgspec

from conformal_cli.errors import DataError
from conformal_cli.io.locations import STANDARD_STREAM, display_name, is_remote, open_input, read_whole, storage_errors
from conformal_cli.io.outputs import Outputs
from conformal_cli.schema.strict import Strict

FORMAT_VERSION = 1
_TELLING_BYTES = 2**16


class Document(Strict, frozen=True):
    """A whole file."""

    kind: ClassVar[str]
    remedy: ClassVar[str]

    def check(self, content: dict[str, Any]) -> None:
        """Raise ValueError for what the types alone cannot rule out."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read the file at a local path or an s3:// or gs:// address."""
        name = os.fspath(path)
        return cls.from_json(read_whole(name), display_name(name))

    @classmethod
    def from_json(cls, text: str | bytes, name: str = "the text") -> Self:
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{name} is not a {cls.kind}: it is not whole JSON ({error}). {cls.remedy}") from None
        version = content.get("format_version") if isinstance(content, dict) else None
        if type(version) is not int or version < 1:
            raise DataError(f"{name} is not a {cls.kind}: it has no format_version. {cls.remedy}")
        if version > FORMAT_VERSION:
            raise DataError(f"{name} has format_version {version}, newer than {FORMAT_VERSION}. Upgrade conformal")
        try:
            # Not strict, so that "inf" is read as a number.
            document = msgspec.convert(content, cls, strict=False)
            document.check(content)
        except (msgspec.ValidationError, ValueError) as error:
            raise DataError(f"{name} is not a sound {cls.kind}: {error}. {cls.remedy}") from None
        return document

    def to_json(self) -> str:
        return indented(self.to_dict()) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file whole, or leave the previous one as it is."""
        with Outputs() as outputs:
            outputs.open(os.fspath(path)).write(self.to_json().encode())


_ENCODER = msgspec.json.Encoder(enc_hook=lambda number: number.item())


def _one_line(value: Any) -> str:
    text = _ENCODER.encode(value)
    # That is also how it writes infinity.
    if b"null" in text:
        text = _ENCODER.encode(_with_infinity_as_text(value))
    return msgspec.json.format(text, indent=0).decode()


def _with_infinity_as_text(value: Any) -> Any:
    if isinstance(value, float):
        return str(value) if math.isinf(value) else value
    if isinstance(value, dict):
        return {key: _with_infinity_as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_infinity_as_text(item) for item in value]
    return value


def indented(value: Any, margin: str = "") -> str:
    """Objects open out, while each record in a list keeps to one line."""
    inner = margin + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{_one_line(key)}: {indented(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{margin}}}"
    if isinstance(value, list | tuple) and value and isinstance(value[0], dict):
        nested = any(isinstance(item, list) and item and isinstance(item[0], dict) for item in value[0].values())
        lines = [inner + (indented(item, inner) if nested else _one_line(item)) for item in value]
        return "[\n" + ",\n".join(lines) + f"\n{margin}]"
    return _one_line(value)


def is_document(name: str) -> bool:
    """Whether a file opens as our JSON documents do. A pipe is not looked into, and counts as a table."""
    if name == STANDARD_STREAM or not ((is_remote(name) and name.endswith(".json")) or os.path.isfile(name)):
        return False
    with open_input(name) as stream, storage_errors("read", name):
        start = stream.read(_TELLING_BYTES)
    return bool(re.match(rb"\s*\{", start)) and b'"format_version"' in start
