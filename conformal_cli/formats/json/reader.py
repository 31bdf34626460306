"""JSON Lines. Keys and types must be known before the first row is handed over, so every later line is checked."""

import codecs
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from conformal_cli import names
from conformal_cli.core import Array
from conformal_cli.errors import DataError, quoted
from conformal_cli.formats import text_stream
from conformal_cli.formats.json.blocks import has_only_keys, possible_keys, read_unchanged
from conformal_cli.formats.json.types import Seen
from conformal_cli.formats.json.values import AS_NUMBERS, MOVE_UP, conformed_object, objects_in, parse_line
from conformal_cli.formats.pieces import BrokenRecord, Decoded, Piece, Request
from conformal_cli.formats.text_stream import Records, TextStream, count_lines, decode
from conformal_cli.values.stored_types import UNSETTLED

# The name given to lines that are bare arrays, as Hugging Face pipelines return them.
BARE_ARRAYS = "scores"
TAIL_BYTES = 2**17
# Past this, the keys are data, such as ids, and a column for each would not fit in memory.
_MOST_LATE_KEYS = 1000


@dataclass(frozen=True)
class _Plan:
    """The `wanted` columns, and the `whole` schema with their types in it."""

    wanted: pa.Schema
    whole: pa.Schema
    # Whether to convert the unwanted columns too, so that Arrow itself refuses a line with a new key.
    read_whole: bool


def _cut(data: bytes, final: bool, first_line: int) -> tuple[int, bool]:
    end = len(data) if final else data.rfind(b"\n") + 1
    return end, False


class JsonLinesReader:
    def __init__(self, stream: TextStream, named: Collection[str] = ()) -> None:
        """`named` has the columns that flags or the threshold ask for."""
        self._stream = stream
        self._named = {names.plain(name) for name in named}
        self._head = stream.head.removeprefix(codecs.BOM_UTF8)
        self._bare = self._head.lstrip().startswith(b"[")
        end, _ = _cut(self._head, stream.ended, 1)
        self._first_lines = self._head[:end]
        text = decode(self._wrapped(self._first_lines), stream.name)
        if stream.ended and not text.strip():
            raise DataError(
                f"{stream.name} is empty, so it names no columns. Check the step that wrote it; where a file may "
                "have no rows, use CSV or Parquet, which keep their columns"
            )
        seen = Seen()
        for row in objects_in(text):
            seen.add(row)
        top_line = text.lstrip().partition("\n")[0].rstrip()
        if not seen.keys or top_line.endswith(("{", "[", ",")):
            problem = "has no keys"
            try:
                parse_line(top_line)
            except ValueError as error:
                problem = str(error)
            raise DataError(
                f"{stream.name}: its first line {problem}. For an array of rows, pass --from json; for objects over "
                "many lines, pipe it through jq -c '.', or jq -c '.KEY[]' if the rows are under a key"
            )
        self.schema = seen.schema(pa.string())
        if stream.can_look_ahead:
            self._survey(seen)

    def _survey(self, seen: Seen) -> None:
        """If the last lines differ from the first, take the keys and types from all of them."""
        before = seen.schema(pa.null())
        most_keys = seen.key_count() + _MOST_LATE_KEYS
        for block in self._stream.look_ahead(TAIL_BYTES):
            self._learn(seen, block)
        if seen.schema(pa.null()).equals(before):
            return
        for block in self._stream.look_ahead():
            if seen.key_count() > most_keys:
                return
            self._learn(seen, block)
        if seen.key_count() <= most_keys:
            self.schema = seen.schema(pa.string())

    def _learn(self, seen: Seen, block: bytes) -> None:
        block = self._wrapped(block.removeprefix(codecs.BOM_UTF8))
        if read_unchanged(block, seen.schema(pa.null()), ignore_others=False) is None:
            # Text that is not UTF-8 is refused, with its line, when the rows are read.
            for row in objects_in(block.decode(errors="replace")):
                seen.add(row)

    def _wrapped(self, data: bytes) -> bytes:
        """Lines that are bare arrays become objects with one key."""
        if not self._bare:
            return data
        opening = b'{"%b":[' % BARE_ARRAYS.encode()
        lines = b"\n" + data.replace(b"\r", b"") + b"\n"
        return lines.replace(b"\n[", b"\n" + opening).replace(b"]\n", b"]}\n")[1:-1]

    def sample(self, request: Request) -> pa.RecordBatch:
        data = self._first_lines
        records = Records(data, first_line=1, line_count=count_lines(data), last=False, irregular=False)
        return self._decode(records, self._plan(request)).batch

    def pieces(self, request: Request) -> Iterator[Piece | None]:
        plan = self._plan(request)
        for records in self._stream.records(self._head, 1, _cut, text_stream.BLOCK_BYTES):
            if records is None:
                yield None
            else:
                yield Piece(partial(self._decode, records, plan), self._stream.done)

    def _plan(self, request: Request) -> _Plan:
        measures = names.measures_among(self.schema.names)
        numeric = set(request.numeric)
        classes = set(request.repetitive)
        fields = {}
        for field in self.schema:
            if field.name in numeric:
                if pa.types.is_integer(field.type):
                    field = field.with_type(pa.float64())
                field = field.with_metadata(AS_NUMBERS)
            elif field.name in classes and field.metadata == UNSETTLED:
                # A class or a group is matched by its text, whatever its type.
                field = field.remove_metadata()
            elif field.name in measures and pa.types.is_list(field.type):
                field = field.with_metadata(AS_NUMBERS)
            fields[field.name] = field
        whole = pa.schema(fields.values())
        wanted = pa.schema([fields.pop(name) for name in request.among(self.schema)])
        unwanted_are_flat = not any(pa.types.is_nested(field.type) for field in fields.values())
        # Arrow ignores other keys at every depth or at none.
        read_whole = _holds_objects(wanted) or unwanted_are_flat
        return _Plan(wanted, whole, read_whole)

    def _decode(self, records: Records, plan: _Plan) -> Decoded:
        data = self._wrapped(records.data)
        if not data.isascii():
            # Only to refuse text that is not UTF-8.
            decode(data, self._stream.name, records.first_line)
        batch = self._read_at_once(data, plan)
        if batch is None:
            return self._read_each_line(data, records.first_line, plan)
        return Decoded(batch.select(plan.wanted.names), partial(_lines, data, records.first_line))

    def _read_at_once(self, data: bytes, plan: _Plan) -> pa.RecordBatch | None:
        """The fast way. None if some line needs a closer look."""
        can_skip_columns = len(plan.wanted) < len(plan.whole) and not _holds_objects(plan.wanted)
        if can_skip_columns and has_only_keys(data, plan.whole.names):
            return read_unchanged(data, plan.wanted, ignore_others=True)
        if plan.read_whole:
            batch = read_unchanged(data, plan.whole, ignore_others=False)
            if batch is not None:
                return batch
        if not can_skip_columns:
            return None
        late_keys = [key for key in possible_keys(data) - set(plan.whole.names) if self._matters(key)]
        if len(late_keys) > _MOST_LATE_KEYS:
            return None
        # As columns of nulls, these fail the read if they stand at the top level with a value.
        late_fields = [pa.field(key, pa.null()) for key in late_keys]
        return read_unchanged(data, pa.schema([*plan.wanted, *late_fields]), ignore_others=True)

    def _read_each_line(self, data: bytes, first_line: int, plan: _Plan) -> Decoded:
        fields = {field.name: field for field in plan.wanted}
        known = set(plan.whole.names)
        objects = []
        lines = []
        broken = []
        for number, line in enumerate(data.decode().split("\n"), first_line):
            if not line.strip():
                continue
            try:
                row = parse_line(line)
                for key in row.keys() - known:
                    if row[key] is not None and self._matters(key):
                        raise self._late_key(key, number)
                objects.append(conformed_object(row, fields, ignore_others=len(fields) < len(known)))
                lines.append(number)
            except ValueError as error:
                broken.append(BrokenRecord(number, line, str(error)))
        batch = pa.RecordBatch.from_pylist(objects, plan.wanted)
        return Decoded(batch, lambda: np.array(lines), broken)

    def _matters(self, key: str) -> bool:
        """Whether a step could have chosen this column, had it been there from the start."""
        name = names.plain(key)
        marks_truth = name in (*names.ANOMALY_LABELS, *names.TRUTH_MARKS) or name.startswith(("y_", "label_"))
        return name in self._named or marks_truth or names.is_known(key)

    def _late_key(self, key: str, line: int) -> DataError:
        return DataError(
            f"{self._stream.name}, line {line}: the key {quoted(key)} starts here, after the first lines settled the "
            f"columns. {MOVE_UP}, or write the key on every line, as null if need be"
        )


def _holds_objects(fields: pa.Schema) -> bool:
    for kind in fields.types:
        while pa.types.is_list(kind):
            kind = kind.value_type
        if pa.types.is_struct(kind):
            return True
    return False


def _lines(data: bytes, first_line: int) -> Array:
    # Arrow also reads several objects from one line; the last line then stands for them.
    numbers = [number for number, line in enumerate(data.split(b"\n"), first_line) if line.strip()]
    return np.pad(numbers, (0, data.count(b"{")), mode="edge")
