"""Settling, once for each file, its separator, decimal mark and header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from itertools import islice

from conformal_cli import limits
from conformal_cli.errors import DataError, UsageError, quoted
from conformal_cli.options import Reading
from conformal_cli.records import record
from conformal_cli.tables.names import is_known, plain

_DELIMITERS = ",\t;| "
_NAMED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
_SAMPLE_RECORDS, _SAMPLE_CELLS = 120, 3000
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?inf|nan|\[[-+\d\s.,e]+\]", re.IGNORECASE)
_WHOLE = re.compile(r"[+-]?\d+([.,]0*)?")
_FRACTION = re.compile(r"[+-]?\d*([.,])\d+(e[+-]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")

csv.field_size_limit(max(csv.field_size_limit(), 4 * limits.RECORD_BYTES))


@record
class Dialect:
    """Data rows have `width` fields; those past `names` are the empty ones that a trailing separator leaves."""

    delimiter: str
    decimal: str | None
    names: list[str]
    width: int
    lines_above: int
    headerless: bool
    padded: bool


@record
class _Record:
    cells: list[str]
    lines_above: int
    lines_through: int


@record
class _Split:
    """The top of a file under one separator. `records[0]` is the header or the first data row."""

    delimiter: str
    records: list[_Record]
    width: int
    fit: tuple[float, ...]


def find_dialect(text: str, name: str, reading: Reading, named: Collection[str]) -> Dialect:
    """`named` has the columns that flags ask for, which mark a header as the well-known names do."""
    hint = re.match(r'"?sep=(.)"?(\r\n?|\n)', text, re.IGNORECASE)
    given = _given_delimiter(reading) or (hint and hint[1])
    present = [mark for mark in _DELIMITERS if mark in text]
    # A separator that the text lacks stands for the reading "one column".
    absent = [mark for mark in ",;\t|" if mark not in text][:1]
    wanted = {plain(column) for column in named}
    splits = [_split(text, mark, bool(hint), wanted, reading.header) for mark in given or present + absent]
    best = max(splits, key=lambda split: split.fit)
    if not best.records:
        raise DataError(f"{name} is empty: it has no header and no rows. Check the step that wrote it")
    first, *below = best.records
    rows = [line.cells for line in below]
    header = reading.header if reading.header is not None else _is_header(first.cells, rows, wanted, name)
    rows = rows if header else [first.cells, *rows]
    names = first.cells if header else [""] * best.width
    if header and len(names) == best.width - 1 and _has_row_names(best, text):
        names = ["", *names]
    while len(names) > 1 and not names[-1] and not any(len(row) >= len(names) and row[len(names) - 1] for row in rows):
        names = names[:-1]
    names = [
        cell or ("" if header and not place and len(names) > 1 else f"column_{place + 1}")
        for place, cell in enumerate(names)
    ]
    top = text.splitlines()[first.lines_above] if best.delimiter != " " and len(names) > 1 else ""
    return Dialect(
        delimiter=best.delimiter,
        decimal=reading.decimal or _decimal_mark(rows),
        names=names,
        width=max(best.width, len(names)),
        lines_above=first.lines_through if header else first.lines_above,
        headerless=not header,
        padded=best.delimiter + " " in top,
    )


def _given_delimiter(reading: Reading) -> str | None:
    if reading.delimiter is None:
        return "\t" if reading.from_ == "tsv" else None
    mark = _NAMED_DELIMITERS.get(reading.delimiter.lower(), reading.delimiter)
    if len(mark.encode()) != 1 or mark in '"\r\n':
        raise UsageError(f"--delimiter is one ASCII character, 'tab' or 'space'; got {quoted(reading.delimiter)}")
    return mark


def _split(text: str, delimiter: str, hinted: bool, wanted: set[str], header: bool | None) -> _Split:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    records, above, cell_count = list[_Record](), 0, 0
    for raw in islice(reader, 10 * _SAMPLE_RECORDS):
        cells = [cell.strip() for cell in raw]
        if cells and cells[0].startswith("#") and not records:
            cells[0] = cells[0].lstrip("# ")
        cells = [cell for cell in cells if cell] if delimiter == " " and '"' not in text else cells
        if any(cells) and not (hinted and not above):
            records.append(_Record(cells, above, reader.line_num))
            cell_count += len(cells)
        above = reader.line_num
        if len(records) >= _SAMPLE_RECORDS or (cell_count > _SAMPLE_CELLS and len(records) >= 16):
            break
    if not records:
        return _Split(delimiter, [], 0, ())
    numeric = [line for line in records if any(map(_NUMBER.fullmatch, line.cells))]
    widths = Counter(len(line.cells) for line in numeric or records)
    width = max(widths, key=lambda size: (widths[size], size))
    records = records[0 if header else _table_start(records, width, wanted) :]
    first = records[0].cells
    cells = [cell for line in records[1:9] or records for cell in line.cells[:100]]
    fit = (
        _known_names(first, wanted) if abs(len(first) - width) <= 1 or width > 1 else 0,
        sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) / len(cells),
        sum(len(line.cells) == width for line in records) / len(records),
        width > 1 and delimiter != " ",
    )
    return _Split(delimiter, records, width, fit)


def _known_names(cells: list[str], wanted: set[str]) -> int:
    # A whole line that starts like a known name, split at the wrong mark, is not one.
    return sum(plain(cell) in wanted or (is_known(cell) and not re.search(r"[,;|\t]", cell)) for cell in cells[:100])


def _table_start(records: list[_Record], width: int, wanted: set[str]) -> int:
    """The first record below any title."""
    filled = [sum(map(bool, line.cells)) for line in records]
    usual = sorted(filled)[len(filled) // 2]
    start = None
    for place, line in enumerate(records[:20]):
        numeric = any(map(_NUMBER.fullmatch, line.cells))
        if _known_names(line.cells, wanted) > (width > 2) and not numeric:
            return place
        wide = len(line.cells) >= width - 1 and filled[place] >= max(usual - 1, min(usual, 2))
        if start is None and (wide or _NUMBER.fullmatch(line.cells[0])):
            start = place
        elif start is not None and not numeric and _known_names(line.cells, wanted):
            return place
        if start is not None and (numeric or place > start + 5):
            break
    return start or 0


def _is_header(first: list[str], rows: list[list[str]], wanted: set[str], name: str) -> bool:
    numbers = [cell for cell in first if _NUMBER.fullmatch(cell)]
    if not numbers:
        # One column of labels: a name would not come again below.
        return len(first) > 1 or first not in rows or _known_names(first, wanted) > 0
    for place, cell in enumerate(first):
        below = [row[place] for row in rows[:20] if len(row) > place and row[place]]
        if cell and not _NUMBER.fullmatch(cell) and below and all(map(_NUMBER.fullmatch, below)):
            return True
    if not all(map(_WHOLE.fullmatch, numbers)) or len(set(numbers)) < len(numbers) or len(first) == 1:
        return False
    if _known_names(first, wanted) or not first[0]:
        return True
    values = [cell for row in rows for cell in row if _NUMBER.fullmatch(cell)]
    if values and (all(map(_WHOLE.fullmatch, values)) or any(not cell.isdigit() for cell in numbers)):
        return False
    if set(numbers) == {"0", "1"} and not {"0", "1"}.isdisjoint(values):
        raise DataError(f"{name}: the first row could be class names or probabilities. Pass --header or --no-header")
    return all(abs(float(cell.replace(",", "."))) <= 1 for cell in values[:200] if cell[0] != "[") or (
        [int(cell) for cell in numbers] == list(range(len(numbers))) and len(numbers) > 2
    )


def _has_row_names(split: _Split, text: str) -> bool:
    """R's write.table leaves the row names without a header cell."""
    rows = [line.cells for line in split.records[1:]]
    distinct = len({row[0] for row in rows}) == len(rows)
    return distinct and any(row[-1] for row in rows) and (split.delimiter in " \t" or text.startswith('"'))


def _decimal_mark(rows: list[list[str]]) -> str | None:
    """The mark that most fractions use. 1,234 could be either, and has no vote."""
    cells = islice((cell for row in rows for cell in row), _SAMPLE_CELLS)
    votes = Counter(
        found[1] for cell in cells if (found := _FRACTION.fullmatch(cell)) and not _MAYBE_THOUSANDS.fullmatch(cell)
    )
    return None if not votes else "," if votes[","] > votes["."] else "."
