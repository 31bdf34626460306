"""Finding quoted fields. Arrow lets a stray quote swallow rows without a word, so quoting is checked first."""

import re

import numpy as np

from conformal_cli.errors import DataError
from conformal_cli.maths import Array
from conformal_cli.tables.text_stream import count_lines, line_end

_QUOTE = ord('"')


class Quoting:
    def __init__(self, delimiter: str, name: str) -> None:
        self._name, self._spaced = name, delimiter == " "
        self._borders = np.zeros(256, bool)
        self._borders[list(b'"\r\n' + delimiter.encode())] = True
        inside = b"[^\r\n" + re.escape(delimiter.encode()) + b"]"
        padding = b"" if self._spaced else b" *+"
        self._field = re.compile(b'(?<!%b)%b("(?:[^"]++|"")*+("?))%b(%b?)' % (inside, padding, padding, inside))

    def cut(self, data: bytes, final: bool, first_line: int) -> tuple[int, bool]:
        """Where the last whole record ends, and whether quotes stand anywhere but at the edges of fields."""
        if b'"' not in data:
            return len(data) if final else line_end(data, len(data)), False
        codes = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(codes == _QUOTE)
        opens, closes = quotes[::2], quotes[1::2]
        # Clipping makes a quote at either end of the data its own neighbour, which is a border.
        regular = (
            self._borders[codes.take(opens - 1, mode="clip")].all()
            and self._borders[codes.take(closes + 1, mode="clip")].all()
        )
        if not regular:
            opens, closes = self._spans(data, first_line)
        if final and len(opens) > len(closes):
            start = len(opens) - 1
            while start and opens[start] == closes[start - 1] + 1:
                start -= 1
            raise self._fault(data, first_line, opens[start], "is never closed. The file may be cut short")
        if final:
            return len(data), not regular
        end = line_end(data, len(data))
        while (span := int(np.searchsorted(opens, end)) - 1) >= 0 and (span == len(closes) or closes[span] >= end):
            end = line_end(data, int(opens[span]))
        return end, not regular

    def _spans(self, data: bytes, first_line: int) -> tuple[Array, Array]:
        opens, closes = [], []
        for field in self._field.finditer(data):
            if field[3]:
                reason = 'is closed in the middle of a field. A quote inside a quoted field is written twice ("")'
                raise self._fault(data, first_line, field.start(1), reason)
            opens.append(field.start(1))
            if field[2]:
                closes.append(field.end(1) - 1)
        return np.array(opens, int), np.array(closes, int)

    def _fault(self, data: bytes, first_line: int, position: int, reason: str) -> DataError:
        line = first_line + count_lines(data[:position])
        return DataError(f"{self._name}, line {line}: the quote that opens here {reason}")

    def tidy(self, data: bytes, irregular: bool) -> bytes:
        """Without spaces around quoted fields or, where spaces separate, without the extra ones."""
        if not self._spaced:
            return self._field.sub(rb"\1", data) if irregular else data
        codes = np.frombuffer(data, np.uint8)
        if irregular or b'"' in data:
            return re.sub(rb'((?<![^ \r\n])"(?:[^"]++|"")*+")|(?<![^\r\n]) +| +(?![^ \r\n])', rb"\1", data)
        for direction in (1, -1):
            # Forwards drops the spaces that follow a gap; backwards, the one left before a line end.
            ordered = codes[::direction]
            extra = (ordered == 32) & np.append(True, ordered[:-1] <= 32)
            codes = ordered[~extra][::direction] if extra.any() else codes
        return data if len(codes) == len(data) else codes.tobytes()
