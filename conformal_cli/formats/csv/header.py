"""Where a table starts below any title, and whether its first row holds names."""

import re
from dataclasses import dataclass
from itertools import dropwhile

from conformal_cli.errors import DataError, quoted
from conformal_cli.names import is_known, plain
from conformal_cli.values.numbers import MISSING_WORDS

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?inf|nan|\[[-+\d\s.,e]+\]", re.IGNORECASE)
_WHOLE = re.compile(r"[+-]?\d+([.,]0*)?")
_TITLE_LINES = 20
HEADER_ADVICE = "Pass --header or --no-header, or begin the file with a line of other names, such as label or p_0,p_1"


@dataclass(frozen=True)
class Line:
    """One record near the top of a file."""

    cells: list[str]
    lines_above: int
    lines_through: int
    comment: bool

    @property
    def numeric(self) -> bool:
        return any(map(NUMBER.fullmatch, self.cells))


def known_names(cells: list[str], wanted: set[str]) -> int:
    """How many cells are column names that are well known, or that a flag asks for."""
    return sum(plain(cell) in wanted or _is_well_known(cell) for cell in cells[:100])


def _is_well_known(cell: str) -> bool:
    # A whole line that starts like a known name, split at the wrong mark, is not one.
    return is_known(cell) and not re.search(r"[,;|\t]", cell)


def table_start(lines: list[Line], width: int, wanted: set[str]) -> int:
    """The first record below any title."""
    filled = [sum(1 for cell in line.cells if cell) for line in lines]
    usual_filled = sorted(filled)[len(filled) // 2]
    fewest_filled = max(usual_filled - 1, min(usual_filled, 2))
    # In a wide table, one known name may be just a word of the title.
    names_needed = 2 if width > 2 else 1
    for place, line in enumerate(lines[:_TITLE_LINES]):
        if not line.numeric and known_names(line.cells, wanted) >= names_needed:
            return place
        is_wide = len(line.cells) >= width - 1 and filled[place] >= fewest_filled
        if is_wide or NUMBER.fullmatch(line.cells[0]) or _below_unnamed_index(line, width):
            return _clearer_header(lines, place, wanted)
    return 0


def _clearer_header(lines: list[Line], start: int, wanted: set[str]) -> int:
    """A title can be as wide as the table. This is the place of a header just below it, or else `start`."""
    if lines[start].numeric:
        return start
    names_at_start = known_names(lines[start].cells, wanted)
    for place in range(start + 1, min(start + 7, len(lines), _TITLE_LINES)):
        line = lines[place]
        if line.numeric:
            break
        names = known_names(line.cells, wanted)
        if names > 1 or (names > names_at_start and _heads_numbers(line, lines[place + 1 :])):
            return place
    return start


def _below_unnamed_index(line: Line, width: int) -> bool:
    """pandas leaves an empty name for each level of an index."""
    names = [cell for cell in line.cells if cell]
    if len(line.cells) != width or line.cells[-len(names) :] != names:
        return False
    return not line.numeric or _counts_up(names)


def _heads_numbers(line: Line, below: list[Line]) -> bool:
    """A row of labels may hold a known name too, such as y for yes, but it has no word above a number."""
    if not below:
        return False
    pairs = zip(line.cells, below[0].cells, strict=False)
    return any(_is_word(cell) and NUMBER.fullmatch(under) for cell, under in pairs)


def first_row(lines: list[Line], start: int, width: int) -> int:
    """With no header to end a title, a line that could be a row with gaps is a row."""
    for place, line in enumerate(lines[:start]):
        if not line.comment and (len(line.cells) == width or line.numeric):
            return place
    return start


def _is_word(cell: str) -> bool:
    return not NUMBER.fullmatch(cell) and not re.match(MISSING_WORDS, cell)


def _counts_up(cells: list[str]) -> bool:
    return bool(cells) and cells == [str(place) for place in range(len(cells))]


def is_header(top_row: list[str], rows: list[list[str]], wanted: set[str], name: str) -> bool:
    """Whether `top_row` holds the names of the `rows` below it."""
    if _shows_names(top_row, rows, wanted, name):
        return True
    names = _after_index(top_row)
    if not _counts_up(names):
        return False
    if known_names(top_row, wanted):
        return True
    if len(names) == len(top_row) and not any(_lack_integers(rows)):
        return False
    raise DataError(
        f"{name}: the first row, {quoted(','.join(top_row))}, could be values, or the numbers that pandas gives to "
        f"columns with no name. {HEADER_ADVICE}"
    )


def _after_index(cells: list[str]) -> list[str]:
    return list(dropwhile(lambda cell: not cell, cells))


def _lack_integers(rows: list[list[str]]) -> list[bool]:
    """For each column, whether it has numbers and none is a bare integer, which is how pandas writes floats."""
    columns = ([cell for cell in column if NUMBER.fullmatch(cell)] for column in zip(*rows, strict=False))
    return [bool(numbers) and not any(map(_is_integer, numbers)) for numbers in columns]


def _is_integer(cell: str) -> bool:
    return cell.lstrip("+-").isdigit()


def _shows_names(top_row: list[str], rows: list[list[str]], wanted: set[str], name: str) -> bool:
    numbers = [cell for cell in top_row if NUMBER.fullmatch(cell)]
    has_known_name = known_names(top_row, wanted) > 0
    if not numbers:
        if has_known_name and len(top_row) == 1 and top_row in rows and plain(top_row[0]) not in wanted:
            raise DataError(f"{name}: the first row, {quoted(top_row[0])}, could be a name or a label. {HEADER_ADVICE}")
        return has_known_name or (any(map(_is_word, top_row)) and not _comes_again(top_row, rows))
    asked_by_place = any(cell and f"column_{place}" in wanted for place, cell in enumerate(top_row, 1))
    if asked_by_place and not has_known_name:
        return False
    if _has_word_above_numbers(top_row, rows):
        return True
    # Numbers can be names only as classes, which are whole and distinct.
    could_be_classes = all(map(_WHOLE.fullmatch, numbers)) and len(set(numbers)) == len(numbers)
    if not could_be_classes or len(top_row) == 1:
        return False
    if has_known_name and not _comes_again(top_row, rows):
        return True
    has_unnamed_index = not top_row[0] and (len(numbers) > 1 or _counts_up(numbers))
    if has_unnamed_index:
        return True
    values = [cell for row in rows for cell in row if NUMBER.fullmatch(cell)]
    return _names_classes(numbers, values, name)


def _has_word_above_numbers(top_row: list[str], rows: list[list[str]]) -> bool:
    for place, cell in enumerate(top_row):
        below = [row[place] for row in rows[:20] if len(row) > place and not re.match(MISSING_WORDS, row[place])]
        if _is_word(cell) and below and all(map(NUMBER.fullmatch, below)):
            return True
    return False


def _comes_again(top_row: list[str], rows: list[list[str]]) -> bool:
    """A name would not stand again in its own column."""
    words = [(place, cell) for place, cell in enumerate(top_row[:100]) if _is_word(cell)]
    return any(place < len(row) and row[place] == word for row in rows for place, word in words)


def _names_classes(numbers: list[str], values: list[str], name: str) -> bool:
    """Whether distinct whole `numbers` name the classes of the `values` below them."""
    if values and not all(cell.isdigit() for cell in numbers):
        return False
    if set(numbers) == {"0", "1"} and (numbers == ["1", "0"] or not {"0", "1"}.isdisjoint(values)):
        raise DataError(f"{name}: the first row could be class names or values. {HEADER_ADVICE}")
    if values and all(map(_is_integer, values)):
        return False
    probabilities = all(abs(float(cell.replace(",", "."))) <= 1 for cell in values[:200] if cell[0] != "[")
    return probabilities or (_counts_up(numbers) and len(numbers) > 2)
