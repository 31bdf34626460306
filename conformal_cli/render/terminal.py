"""A view on a terminal. Apart from view.py, since rich is slow to load."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from conformal_cli.render.view import Note, Row, Table, View, printable, width

_MOST_ROWS, _WORST_ROWS, _NAME_WIDTH = 40, 20, 26


def _style(part: Row | Note) -> str:
    return "bold red" if part.alert else "bold" if part.strong else ""


def show(view: View, console: Console) -> None:
    for place, part in enumerate(view):
        if isinstance(part, Note):
            if place and isinstance(view[place - 1], Table):
                console.print()
            # Text, unlike a string, is never read as markup or emoji.
            console.print(Text(printable(part.text), _style(part)))
        else:
            console.print()
            _show_table(part, console)


def _show_table(table: Table, console: Console) -> None:
    rows, cut = table.rows, ""
    if len(rows) > _MOST_ROWS and table.rankable:
        rows = [rows[place] for place in sorted(range(len(rows)), key=table.ranks.__getitem__)[:_WORST_ROWS]]
        cut = f"The worst {len(rows)} of {len(table.rows):,}. To see all, pipe this to less, or pass --to csv."
    columns = {place: max(width(printable(row.cells[place])) for row in rows) for place in range(len(table.headers))}
    # A header may break at its spaces; a figure never does.
    widths = {
        place: max(size, *map(width, printable(table.headers[place]).split() or [""]))
        for place, size in columns.items()
        if size or table.headers[place]
    }
    for header in table.optional:
        if sum(widths.values()) - max(widths[0] - _NAME_WIDTH, 0) + 2 * (len(widths) - 1) > console.width:
            widths = {place: size for place, size in widths.items() if not place or table.headers[place] != header}
    others = sum(widths.values()) - widths[0] + 2 * (len(widths) - 1)
    widths[0] = max(min(widths[0], console.width - others), 4)
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for place, size in widths.items():
        grid.add_column(
            Text(printable(table.headers[place])),
            justify="right" if place and not table.text and table.headers[place] != " " else "left",
            width=size,
            overflow="fold",
        )
    for row in rows:
        grid.add_row(*(Text(printable(row.cells[place])) for place in widths), style=_style(row))
    console.print(grid)
    if cut:
        console.print(Text(cut, "dim"))
