"""Opening the formats that are lines of text."""

from conformal_cli.formats.incoming import Incoming
from conformal_cli.formats.pieces import Contents
from conformal_cli.formats.text_stream import TextStream
from conformal_cli.storage.managed_folders import is_of_finished_job


def read_csv(incoming: Incoming) -> Contents | None:
    from conformal_cli.formats.csv.reader import CsvReader
    from conformal_cli.formats.csv.trec import TrecReader, trec_names

    stream = _started(incoming, lines_to_first_row=1 if incoming.reading.header is False else 2)
    if stream is None:
        return None
    if names := trec_names(stream, incoming.reading, incoming.named):
        return Contents(TrecReader(stream, incoming.reading, names), decimal=".")
    reader = CsvReader(stream, incoming.reading, incoming.named)
    return Contents(reader, reader.dialect.decimal, reader.dialect.headerless, reader.repeated)


def read_json_lines(incoming: Incoming) -> Contents | None:
    from conformal_cli.formats.json.reader import JsonLinesReader

    stream = _started(incoming, lines_to_first_row=1)
    if stream is None:
        return None
    return Contents(JsonLinesReader(stream, incoming.named))


def _started(incoming: Incoming, lines_to_first_row: int) -> TextStream | None:
    """None for the file of no bytes that Spark leaves for an empty partition. An export that died leaves one too."""
    stream = incoming.text()
    stream.read_head(incoming.streaming, lines_to_first_row)
    if incoming.in_folder and not stream.head and is_of_finished_job(incoming.name):
        return None
    return stream
