"""A result as titled tables and notes, and those as plain text or Markdown."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

from msgspec import Struct


class Row(Struct, frozen=True):
    cells: list[str]
    alert: bool = False
    strong: bool = False


class Table(Struct, frozen=True):
    """The first column names the row; the others are figures. `optional` columns go first when space is short."""

    headers: list[str]
    rows: list[Row]
    optional: list[str] = []
    # Whether a terminal may show the worst rows alone.
    rankable: bool = False
    ranks: list[float] = []
    # Whether the other columns hold words, which stand to the left.
    text: bool = False


class Note(Struct, frozen=True):
    text: str
    alert: bool = False
    strong: bool = False


View = list[Table | Note]


def printable(text: str) -> str:
    """Control characters, which could drive a terminal or reorder a line, as visible escapes."""
    if text.isprintable():
        return text
    return "".join(ascii(sign)[1:-1] if _is_control(sign) else sign for sign in text)


def _is_control(sign: str) -> bool:
    return unicodedata.category(sign) in ("Cc", "Cs", "Zl", "Zp") or bool(
        re.match("[\u202a-\u202e\u2066-\u2069]", sign)
    )


def percentage(share: float | None) -> str:
    if share is None:
        return "-"
    # Rounding must not turn a few rows into none.
    return "<0.1%" if 0 < share < 0.0005 else ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.2f}" if 0.1 <= abs(value) < 1000 or not value else f"{value:.3g}"


def group_name(group: dict[str, Any]) -> str:
    return " / ".join("(missing)" if value is None else value for value in group.values())


def width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(sign) else 1 + (unicodedata.east_asian_width(sign) in "WF") for sign in text)


def _aligned(table: Table, clean: Callable[[str], str]) -> list[list[str]]:
    lines = [[clean(cell) for cell in cells] for cells in (table.headers, *(row.cells for row in table.rows))]
    widths = [max(map(width, column)) for column in zip(*lines, strict=True)]

    def padded(place: int, cell: str) -> str:
        gap = " " * (widths[place] - width(cell))
        return gap + cell if place and not table.text else cell + gap

    return [[padded(place, cell) for place, cell in enumerate(cells)] for cells in lines]


def _joined(view: View, note: Callable[[Note], str], table: Callable[[Table], list[str]], between_notes: str) -> str:
    text = ""
    for place, part in enumerate(view):
        if place:
            text += (
                between_notes
                if isinstance(part, Note) and isinstance(view[place - 1], Note) and not part.strong
                else "\n"
            )
        text += (note(part) if isinstance(part, Note) else "\n".join(table(part))) + "\n"
    return text


def plain_text(view: View) -> str:
    def table(part: Table) -> list[str]:
        return ["  ".join(cells).rstrip() for cells in _aligned(part, printable)]

    return _joined(view, lambda note: printable(note.text), table, "")


def markdown_text(text: str) -> str:
    """With nothing left that Markdown would take for markup, a link, an emoji or a mention."""
    text = re.sub(r"[\\`*_\[\]|~#$!@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown(view: View) -> str:
    def note(part: Note) -> str:
        return f"**{markdown_text(part.text)}**" if part.alert or part.strong else markdown_text(part.text)

    def table(part: Table) -> list[str]:
        header, *rows = _aligned(part, lambda cell: markdown_text(cell) if cell.strip("# ") or len(cell) < 20 else cell)
        rule = [
            ":" + "-" * max(len(cell) - 1, 2) if not place else "-" * max(len(cell) - 1, 2) + ":"
            for place, cell in enumerate(header)
        ]
        return [f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)]

    return _joined(view, note, table, "\n")
