"""Settling once, from the top of a file, where its table starts, and its separator, header and decimal mark."""

import re
from collections import Counter
from collections.abc import Collection
from fnmatch import fnmatchcase
from itertools import dropwhile, islice, zip_longest

from msgspec import Struct

from conformal_cli.errors import DataError, UsageError, quoted
from conformal_cli.io.formats.csv_quoting import SPANS_LINES, lines_of_one_empty_cell, split_records
from conformal_cli.io.locations import suffixes
from conformal_cli.names import ROLES, is_known, measures_among, plain
from conformal_cli.options import ReadOptions
from conformal_cli.values.text import MISSING_WORDS

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?inf|nan|\[[-+\d\s.,e]+\]", re.IGNORECASE)
_WHOLE = re.compile(r"[+-]?\d+([.,]0*)?")
_TITLE_LINES = 20
_HEADER_ADVICE = "Pass --header or --no-header, or begin the file with a line of other names, such as label or p_0,p_1"
_NAMED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
_SAMPLE_RECORDS = 120
_SAMPLE_CELLS = 3000
_FRACTION = re.compile(r"[+-]?\d*([.,])\d+(e[+-]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class Dialect(Struct, frozen=True):
    """Data rows have `width` fields; those past `names` are the empty ones that a trailing separator leaves.

    `padded` says that spaces around cells are trimmed.
    """

    delimiter: str
    decimal: str | None
    names: list[str]
    width: int
    lines_above: int
    headerless: bool
    padded: bool


class _Line(Struct, frozen=True):
    """One record near the top of a file."""

    cells: list[str]
    lines_above: int
    lines_through: int
    comment: bool

    @property
    def numeric(self) -> bool:
        return any(map(_NUMBER.fullmatch, self.cells))


class _Split(Struct, frozen=True):
    """The top of a file under one separator. `lines[start]` is the first below any title. The best `fit` wins."""

    delimiter: str
    lines: list[_Line]
    start: int
    width: int
    fit: tuple[float, ...]


def find_dialect(text: str, name: str, reading: ReadOptions, named: Collection[str]) -> Dialect:
    """`named` has the columns that flags ask for, which mark a header as the well-known names do."""
    excel_hint = re.match(r'"?sep=(.)"?(\r\n?|\n)', text, re.IGNORECASE)
    given = _given_delimiter(reading)
    if given is None and excel_hint:
        given = excel_hint[1]
    wanted = {plain(column) for column in named}
    candidates = [given] if given else _candidates(text, name)
    splits = [_split(text, delimiter, bool(excel_hint), wanted, reading) for delimiter in candidates]
    best = max(splits, key=lambda split: split.fit)
    if not best.lines:
        raise DataError(f"{name} is empty: it has no header and no rows. Check the step that wrote it")

    has_header = reading.header
    if has_header is None:
        has_header = _has_header(best, text, wanted, name)
    start = best.start if has_header else _first_row(best.lines, best.start, best.width)
    if best.delimiter == "\t" and reading.quoting is None:
        _refuse_quoted_line_breaks(best.lines[: start + 1], name)

    top_line = best.lines[start]
    if has_header:
        rows = [line.cells for line in best.lines[start + 1 :]]
        cells = top_line.cells
        if len(cells) == best.width - 1 and _has_row_names(best.delimiter, rows, text, name):
            cells = ["", *cells]
        names = _column_names(cells, rows, has_header)
        lines_above = top_line.lines_through
        padded = _is_padded(top_line, text, best.delimiter)
    else:
        rows = [line.cells for line in best.lines[start:]]
        if not given and best.delimiter == ",":
            _refuse_possible_decimal_commas(rows, wanted, name)
        names = _column_names([""] * best.width, rows, has_header)
        lines_above = top_line.lines_above
        if len(names) == 1:
            lines_above = min([lines_above, *(line - 1 for line in lines_of_one_empty_cell(text))])
        # With no header to show it, padding must not depend on which row comes first.
        padded = True
    return Dialect(
        delimiter=best.delimiter,
        decimal=reading.decimal or _decimal_mark(names, rows, wanted, best.delimiter),
        names=names,
        width=max(best.width, len(names)),
        lines_above=lines_above,
        headerless=not has_header,
        padded=padded and best.delimiter != " " and len(names) > 1,
    )


# The separator


def _given_delimiter(reading: ReadOptions) -> str | None:
    if reading.delimiter is None:
        return "\t" if reading.from_ == "tsv" else None
    mark = _NAMED_DELIMITERS.get(reading.delimiter.lower(), reading.delimiter)
    if len(mark.encode()) != 1 or mark in '"\r\n':
        raise UsageError(f"--delimiter is one ASCII character, 'tab' or 'space'; got {quoted(reading.delimiter)}")
    return mark


def _candidates(text: str, name: str) -> list[str]:
    """In the order in which they win a tie. A separator that the text lacks stands for the reading "one column"."""
    extension, _ = suffixes(name)
    named_tsv = extension in (".tsv", ".tab")
    marks = "\t,;|" if named_tsv else ",\t;|"
    present = [mark for mark in marks if mark in text]
    # Tabs bring stricter rules for quotes, so they stand for one column only in a TSV file.
    absent = [mark for mark in marks if mark not in text and (mark != "\t" or named_tsv)]
    candidates = present + absent[:1]
    if " " in text:
        candidates.append(" ")
    return candidates


def _split(text: str, delimiter: str, hinted: bool, wanted: set[str], reading: ReadOptions) -> _Split:
    lines = _top_lines(text, delimiter, hinted, reading.quoting or "standard")
    if not lines:
        return _Split(delimiter, lines, start=0, width=0, fit=())
    width = _usual_width(lines)
    start = 0 if reading.header else _table_start(lines, width, wanted)
    return _Split(delimiter, lines, start, width, _fit(lines[start:], width, delimiter, wanted))


def _usual_width(lines: list[_Line]) -> int:
    """Lines with a number are surely rows, so only they count if there are any. The wider wins a tie."""
    widths = Counter(len(line.cells) for line in lines if line.numeric)
    if not widths:
        widths = Counter(len(line.cells) for line in lines)
    return max(widths, key=lambda width: (widths[width], width))


def _fit(table: list[_Line], width: int, delimiter: str, wanted: set[str]) -> tuple[float, ...]:
    """The evidence that this is the right separator, strongest first."""
    top_cells = table[0].cells
    name_count = 0
    if width > 1 or abs(len(top_cells) - width) <= 1:
        name_count = _known_names(top_cells, wanted)
    rows = table[1:9] if len(table) > 1 else table
    cells = [cell for line in rows for cell in line.cells[:100] if cell]
    share_of_numbers = sum(1 for cell in cells if _NUMBER.fullmatch(cell)) / max(len(cells), 1)
    share_of_usual_width = sum(len(line.cells) == width for line in table) / len(table)
    separates_columns = width > 1 and delimiter != " "
    return name_count, share_of_numbers, share_of_usual_width, separates_columns


def _top_lines(text: str, delimiter: str, hinted: bool, quoting: str) -> list[_Line]:
    """The first records that hold something. If `hinted`, the very first is Excel's sep= line."""
    lines: list[_Line] = []
    lines_above = 0
    cell_count = 0
    records = split_records(text, delimiter, quoting, padded=True)
    for raw_cells, lines_through in islice(records, 10 * _SAMPLE_RECORDS):
        cells = [cell.strip() for cell in raw_cells]
        is_comment = False
        if not lines and cells and cells[0].startswith("#"):
            # NumPy writes its header behind a #.
            is_comment = cells[0] == "#" or cells[0].startswith("# ")
            cells[0] = cells[0].lstrip("# ")
            if delimiter == " " and not cells[0]:
                del cells[0]
        is_hint = hinted and lines_above == 0
        if any(cells) and not is_hint:
            lines.append(_Line(cells, lines_above, lines_through, is_comment))
            cell_count += len(cells)
        lines_above = lines_through
        if len(lines) >= _SAMPLE_RECORDS or (cell_count > _SAMPLE_CELLS and len(lines) >= 16):
            break
    return lines


# The title and the header


def _table_start(lines: list[_Line], width: int, wanted: set[str]) -> int:
    """The first record below any title."""
    filled = [sum(1 for cell in line.cells if cell) for line in lines]
    usual_filled = sorted(filled)[len(filled) // 2]
    fewest_filled = max(usual_filled - 1, min(usual_filled, 2))
    # In a wide table, one known name may be just a word of the title.
    names_needed = 2 if width > 2 else 1
    for place, line in enumerate(lines[:_TITLE_LINES]):
        if not line.numeric and _known_names(line.cells, wanted) >= names_needed:
            return place
        is_wide = len(line.cells) >= width - 1 and filled[place] >= fewest_filled
        if is_wide or _NUMBER.fullmatch(line.cells[0]) or _below_unnamed_index(line, width):
            return _clearer_header(lines, place, wanted)
    return 0


def _clearer_header(lines: list[_Line], start: int, wanted: set[str]) -> int:
    """A title can be as wide as the table. This is the place of a header just below it, or else `start`."""
    if lines[start].numeric:
        return start
    names_at_start = _known_names(lines[start].cells, wanted)
    for place in range(start + 1, min(start + 7, len(lines), _TITLE_LINES)):
        line = lines[place]
        if line.numeric:
            break
        names = _known_names(line.cells, wanted)
        if names > 1 or (names > names_at_start and _heads_numbers(line, lines[place + 1 :])):
            return place
    return start


def _known_names(cells: list[str], wanted: set[str]) -> int:
    """How many cells are column names that are well known, or that a flag asks for."""
    return sum(plain(cell) in wanted or _is_well_known(cell) for cell in cells[:100])


def _is_well_known(cell: str) -> bool:
    # A whole line that starts like a known name, split at the wrong mark, is not one.
    return is_known(cell) and not re.search(r"[,;|\t]", cell)


def _below_unnamed_index(line: _Line, width: int) -> bool:
    """pandas leaves an empty name for each level of an index."""
    names = [cell for cell in line.cells if cell]
    if len(line.cells) != width or line.cells[-len(names) :] != names:
        return False
    return not line.numeric or _counts_up(names)


def _heads_numbers(line: _Line, below: list[_Line]) -> bool:
    """A row of labels may hold a known name too, such as y for yes, but it has no word above a number."""
    if not below:
        return False
    pairs = zip(line.cells, below[0].cells, strict=False)
    return any(_is_word(cell) and _NUMBER.fullmatch(under) for cell, under in pairs)


def _first_row(lines: list[_Line], start: int, width: int) -> int:
    """With no header to end a title, a line that could be a row with gaps is a row."""
    for place, line in enumerate(lines[:start]):
        if not line.comment and (len(line.cells) == width or line.numeric):
            return place
    return start


def _has_header(split: _Split, text: str, wanted: set[str], name: str) -> bool:
    top_line = split.lines[split.start]
    if split.width == len(top_line.cells) == 1 and not top_line.numeric:
        # Among many classes, a label may take long to come again.
        rows = [[line.strip(' "')] for line in text.splitlines()[top_line.lines_through :]]
    else:
        rows = [line.cells for line in split.lines[split.start + 1 :]]
    return _is_header(top_line.cells, rows, wanted, name)


def _is_header(top_row: list[str], rows: list[list[str]], wanted: set[str], name: str) -> bool:
    """Whether `top_row` holds the names of the `rows` below it."""
    if _shows_names(top_row, rows, wanted, name):
        return True
    names = _after_index(top_row)
    if not _counts_up(names):
        return False
    if _known_names(top_row, wanted):
        return True
    if len(names) == len(top_row) and not any(_lack_integers(rows)):
        return False
    raise DataError(
        f"{name}: the first row, {quoted(','.join(top_row))}, could be values, or the numbers that pandas gives to "
        f"columns with no name. {_HEADER_ADVICE}"
    )


def _is_word(cell: str) -> bool:
    return not _NUMBER.fullmatch(cell) and not re.match(MISSING_WORDS, cell)


def _counts_up(cells: list[str]) -> bool:
    return bool(cells) and cells == [str(place) for place in range(len(cells))]


def _after_index(cells: list[str]) -> list[str]:
    return list(dropwhile(lambda cell: not cell, cells))


def _lack_integers(rows: list[list[str]]) -> list[bool]:
    """For each column, whether it has numbers and none is a bare integer, which is how pandas writes floats."""
    columns = ([cell for cell in column if _NUMBER.fullmatch(cell)] for column in zip(*rows, strict=False))
    return [bool(numbers) and not any(map(_is_integer, numbers)) for numbers in columns]


def _is_integer(cell: str) -> bool:
    return cell.lstrip("+-").isdigit()


def _shows_names(top_row: list[str], rows: list[list[str]], wanted: set[str], name: str) -> bool:
    numbers = [cell for cell in top_row if _NUMBER.fullmatch(cell)]
    has_known_name = _known_names(top_row, wanted) > 0
    if not numbers:
        if has_known_name and len(top_row) == 1 and top_row in rows and plain(top_row[0]) not in wanted:
            raise DataError(
                f"{name}: the first row, {quoted(top_row[0])}, could be a name or a label. {_HEADER_ADVICE}"
            )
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
    values = [cell for row in rows for cell in row if _NUMBER.fullmatch(cell)]
    return _names_classes(numbers, values, name)


def _has_word_above_numbers(top_row: list[str], rows: list[list[str]]) -> bool:
    for place, cell in enumerate(top_row):
        below = [row[place] for row in rows[:20] if len(row) > place and not re.match(MISSING_WORDS, row[place])]
        if _is_word(cell) and below and all(map(_NUMBER.fullmatch, below)):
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
        raise DataError(f"{name}: the first row could be class names or values. {_HEADER_ADVICE}")
    if values and all(map(_is_integer, values)):
        return False
    probabilities = all(abs(float(cell.replace(",", "."))) <= 1 for cell in values[:200] if cell[0] != "[")
    return probabilities or (_counts_up(numbers) and len(numbers) > 2)


def _refuse_quoted_line_breaks(lines: list[_Line], name: str) -> None:
    for line in lines:
        if line.lines_through > line.lines_above + 1:
            raise DataError(f"{name}, line {line.lines_above + 1}: the quote that opens here {SPANS_LINES}")


def _column_names(cells: list[str], rows: list[list[str]], has_header: bool) -> list[str]:
    """A column with no name is named by its place, unless it is an index or only a trailing separator."""
    width = len(cells)
    while width > 1 and not cells[width - 1] and _is_empty_column(rows, width - 1):
        width -= 1
    names = [cell or f"column_{number}" for number, cell in enumerate(cells[:width], 1)]
    if has_header and width > 1 and not cells[0]:
        # pandas and R leave their index unnamed.
        names[0] = ""
    return names


def _is_empty_column(rows: list[list[str]], place: int) -> bool:
    return not any(row[place] for row in rows if len(row) > place)


def _is_padded(header: _Line, text: str, delimiter: str) -> bool:
    """Whether a space follows a separator, outside quotes."""
    top = re.split(r"\r\n?|\n", text, maxsplit=header.lines_above + 1)[header.lines_above]
    return delimiter + " " in re.sub('"[^"]*"', "x", top)


def _has_row_names(delimiter: str, rows: list[list[str]], text: str, name: str) -> bool:
    """R's write.table leaves the row names without a header cell. A separator that ends each row looks much alike."""
    quoted_names = text.startswith('"')
    looks_like_r = quoted_names or delimiter in " \t"
    first_cells_repeat = len({row[0] for row in rows}) < len(rows)
    if first_cells_repeat or not looks_like_r:
        return False
    ends_filled = [bool(row[-1]) for row in rows]
    if all(ends_filled) or (quoted_names and any(ends_filled)):
        return True
    if quoted_names or any(ends_filled):
        raise DataError(
            f"{name}: the rows have one field more than the header, which may lack the first name or the last. "
            "Add the missing name to the header"
        )
    return False


# The decimal mark


def _decimal_mark(names: list[str], rows: list[list[str]], wanted: set[str], delimiter: str) -> str | None:
    """The mark of the columns that flags, the threshold or common names choose. The others only fill their silence."""
    measures = measures_among(names)
    patterns = [name for name in wanted if "*" in name]
    chosen: list[str] = []
    others: list[str] = []
    for name, cells in zip(names, zip_longest(*rows, fillvalue=""), strict=False):
        key = plain(name)
        is_named = key in wanted or any(fnmatchcase(key, pattern) for pattern in patterns)
        if is_named or name in measures or key in ROLES["label"]:
            chosen += cells
        else:
            others += cells
    if mark := _usual_mark(chosen):
        return mark
    # Between commas, numbers that have no comma of their own owe nothing to a cell such as the list "3,7".
    has_numbers = measures or any(map(_FRACTION.fullmatch, chosen))
    if delimiter == "," and has_numbers and not any("," in cell for cell in chosen if _FRACTION.fullmatch(cell)):
        return None
    return _usual_mark(others)


def _usual_mark(cells: list[str]) -> str | None:
    """The mark that most fractions use. 1,234 could be either, and has no vote."""
    votes: Counter[str] = Counter()
    for cell in cells:
        fraction = _FRACTION.fullmatch(cell)
        if fraction and not _MAYBE_THOUSANDS.fullmatch(cell):
            votes[fraction[1]] += 1
    if not votes:
        return None
    return "," if votes[","] > votes["."] else "."


def _refuse_possible_decimal_commas(rows: list[list[str]], wanted: set[str], name: str) -> None:
    """A flag that names only the first column may mean whole lines, with their decimal commas."""
    if "column_1" not in wanted or "column_2" in wanted:
        return
    split_rows = [row for row in rows if len(row) > 1]
    if split_rows and all(_NUMBER.fullmatch(",".join(row)) for row in rows):
        raise DataError(
            f"{name}: {quoted(','.join(split_rows[0]))} could be one number or two. "
            "Pass --delimiter semicolon for one, or --delimiter comma for two"
        )
