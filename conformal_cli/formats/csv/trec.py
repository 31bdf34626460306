"""TREC runs and qrels: fields apart by any white space, with no header, no quotes, and names that the format fixes."""

import codecs
import os
import re
from collections.abc import Collection
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from conformal_cli.formats.csv.dialect import Dialect
from conformal_cli.formats.csv.reader import CsvReader
from conformal_cli.formats.pieces import Decoded
from conformal_cli.formats.text_stream import Records, TextStream
from conformal_cli.names import TREC_QRELS, TREC_RUN
from conformal_cli.options import ReadOptions
from conformal_cli.values.arrays import matches
from conformal_cli.values.buffers import literal, to_arrow

_RUN_LINE = re.compile(rb"\s*\S+[ \t]+Q0[ \t]+\S+[ \t]+\d+[ \t]+\S+[ \t]+\S+[ \t]*(?![^\r\n])")
_QRELS_LINE = re.compile(rb"\s*\S+[ \t]+\S+[ \t]+\S+[ \t]+-?\d+[ \t]*(?![^\r\n])")
_LABEL = TREC_QRELS[-1]


def trec_names(stream: TextStream, reading: ReadOptions, named: Collection[str]) -> tuple[str, ...] | None:
    """A run is known by its Q0, and qrels by the file's name. Flags that read the file another way come first."""
    by_position = any(re.search(r"\bcolumn_\d", name) for name in named)
    if by_position or reading.delimiter is not None or reading.header is not None:
        return None
    head = stream.head.removeprefix(codecs.BOM_UTF8)
    if _RUN_LINE.match(head):
        return TREC_RUN
    if "qrel" in os.path.basename(stream.name).lower() and _QRELS_LINE.match(head):
        return TREC_QRELS
    return None


class TrecReader(CsvReader):
    def __init__(self, stream: TextStream, reading: ReadOptions, names: tuple[str, ...]) -> None:
        self._columns = list(names)
        super().__init__(stream, replace(reading, quoting="none"), ())

    def _find_dialect(self, text: str) -> Dialect:
        width = len(self._columns)
        return Dialect(" ", ".", self._columns, width, lines_above=0, headerless=False, padded=False)

    def _conversion(self, columns: list[str], numeric: set[str]) -> arrow_csv.ConvertOptions:
        return super()._conversion(columns, numeric - {_LABEL})

    def _decode(self, records: Records, conversions: list[arrow_csv.ConvertOptions]) -> Decoded:
        decoded = super()._decode(replace(records, data=_single_spaced(records.data)), conversions)
        batch = decoded.batch
        if (place := batch.schema.get_field_index(_LABEL)) < 0:
            return decoded
        return replace(decoded, batch=batch.set_column(place, _LABEL, _relevant(batch.column(place))))


def _single_spaced(data: bytes) -> bytes:
    data = data.replace(b"\t", b" ")
    while b"  " in data:
        data = data.replace(b"  ", b" ")
    for line_end in (b"\n", b"\r"):
        data = data.replace(b" " + line_end, line_end).replace(line_end + b" ", line_end)
    return data.strip(b" ")


def _relevant(grades: pa.Array) -> pa.Array:
    """Any grade above 0 is 1, and any other 0. What is no grade stays, to be refused as a label."""
    labels = pc.if_else(to_arrow(matches(grades, r"^0*[1-9][0-9]*$")), literal("1"), grades)
    return pc.if_else(to_arrow(matches(grades, r"^-[0-9]+$")), literal("0"), labels)
