"""Writing a result that is for reading: to the terminal, or as text, JSON or a document."""

import os
from collections.abc import Callable, Collection
from typing import Any

from conformal_cli.errors import require_extra
from conformal_cli.io.formats.table import BY_EXTENSION, FOREIGN_BY_EXTENSION
from conformal_cli.io.formats.writers import compressed
from conformal_cli.io.locations import suffixes
from conformal_cli.io.outputs import Output
from conformal_cli.listener import LISTENER
from conformal_cli.options import require
from conformal_cli.render.view import View, plain_text, printable
from conformal_cli.schema.document import Document, indented

_EXTENSIONS = {
    ".json": "json",
    ".csv": "csv",
    ".md": "markdown",
    ".markdown": "markdown",
    ".html": "html",
    ".htm": "html",
    ".prom": "prometheus",
}
_TABLE_EXTENSIONS = {*BY_EXTENSION, *FOREIGN_BY_EXTENSION} - {".txt"}


def result_format(output: str | None, to: str | None, as_json: bool, offered: Collection[str]) -> str:
    require(output is not None or not (to or as_json), "to and json give the format of output. Pass output=FILE")
    require(not as_json or to in (None, "json"), f"--json and --to {to} ask for different formats. Choose one")
    extension = suffixes(output or "")[0]
    chosen = "json" if as_json else to or _EXTENSIONS.get(extension)
    if chosen is None:
        chosen = extension if extension in _TABLE_EXTENSIONS else "table"
    endings = ", ".join([".txt", *(ending for ending, kind in _EXTENSIONS.items() if kind in offered)])
    require(chosen in offered, f"this result cannot be written as {extension}. End the name in one of {endings}")
    if chosen == "html":
        require_extra("html", "HTML")
    return chosen


def check_document_name(name: str | None, flag: str) -> None:
    """A threshold or state under another format's name would be misread by whatever opens it next."""
    extension, codec = suffixes(name or "")
    means_another = extension != ".json" and extension in _TABLE_EXTENSIONS
    require(not codec and not means_another, f"a threshold or state file is plain JSON. End {flag} in .json")


def write_document(output: Output | None, document: Document) -> None:
    if output is not None:
        _make_room(output)
        output.write(document.to_json().encode())


def write_text(output: Output, text: str) -> None:
    _make_room(output)
    output.write(compressed(text.encode(errors="backslashreplace"), suffixes(output.name)[1]))


def write_json(output: Output, content: dict[str, Any]) -> None:
    write_text(output, indented(content) + "\n")


def write_metrics(output: Output, metrics: Callable[[str], str]) -> None:
    """`metrics` takes the file's own name, which no other file in its folder has."""
    text = metrics(os.path.basename(output.name))
    if output.on_terminal:
        text = "\n".join(map(printable, text.split("\n")))
    write_text(output, text)


def write_view(output: Output, view: View) -> None:
    if not output.on_terminal:
        write_text(output, plain_text(view))
        return
    from rich.console import Console

    from conformal_cli.render.terminal import show

    _make_room(output)
    show(view, Console(highlight=False))


def _make_room(output: Output) -> None:
    if output.on_terminal:
        LISTENER.get().make_room()
