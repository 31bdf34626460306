"""Strict, versioned JSON that a person can read."""

import json
import math
import os
import re
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema

from conformal_cli.errors import DataError, quoted
from conformal_cli.tables.output import Outputs
from conformal_cli.tables.storage import display_name, read_whole

FORMAT_VERSION = 1

# JSON has no infinity, so it is written "inf". The bound refuses NaN.
Number = Annotated[
    float, Field(ge=-math.inf), WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": ["inf", "-inf"]}]})
]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, lt=1)]
Count = Annotated[int, Field(ge=0)]


class Strict(BaseModel):
    # Validators are built on first use, since a run needs few of them.
    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True, defer_build=True)


class Document(Strict):
    kind: ClassVar[str]
    remedy: ClassVar[str]
    format_version: int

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
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            place = f"{quoted('.'.join(map(str, first['loc'])))}: " if first["loc"] else ""
            unknown = first["type"] in ("extra_forbidden", "unexpected_keyword_argument")
            problem = "this key is not known" if unknown else first["msg"].removeprefix("Value error, ")
            raise DataError(f"{name} is not a sound {cls.kind}: {place}{problem}. {cls.remedy}") from None

    def to_json(self) -> str:
        return indented(self._content()) + "\n"

    def _content(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_defaults=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file whole, or leave the previous one as it is."""
        with Outputs() as outputs:
            outputs.open(os.fspath(path), durable=True).write(self.to_json().encode())


_ENCODER = json.JSONEncoder(ensure_ascii=False)


def _one_line(value: Any) -> str:
    text = _ENCODER.encode(value)
    if "Infinity" not in text:
        return text
    return re.sub(r'("(?:[^"\\]|\\.)*")|(-?)Infinity', lambda found: found[1] or f'"{found[2]}inf"', text)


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
