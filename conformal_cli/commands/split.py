"""`split`: which rows of one file calibrate, and which test."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import count_repeats, keys_or_places, present_keys
from conformal_cli.columns.times import TimeColumn
from conformal_cli.commands.keywords import SPLIT, SplitFiles
from conformal_cli.commands.session import Data, Session
from conformal_cli.core import Array
from conformal_cli.core.draws import Purpose, shuffled
from conformal_cli.core.ranks import numbered
from conformal_cli.errors import DataError, counted, listed, pasted
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.formats.table import without_calibration
from conformal_cli.io.formats.writers import row_writer, write_parts
from conformal_cli.io.frames import is_frame
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.options import ColumnOptions, SplitOptions, require
from conformal_cli.render.view import Note
from conformal_cli.values.arrays import conformed, to_arrow
from conformal_cli.values.keys import Categories, category_keys

_REJECTED, _CALIBRATION, _TEST = range(3)
Part = TypeVar("Part")


@dataclass(frozen=True)
class _Reader:
    """`unit` are the columns whose rows stay together. With none, each row is its own unit."""

    unit: tuple[str, ...]
    time: TimeColumn | None
    label: str | None

    def request(self) -> Request:
        names = (*self.unit, self.label, self.time.name if self.time else None)
        return Request([name for name in names if name is not None])

    def __call__(self, chunk: Chunk) -> tuple[Array, Array, Array]:
        """Each row's place, the key of its unit, and its time or its class if the split goes by either."""
        places = chunk.start + chunk.positions
        keys = keys_or_places(chunk, self.unit)
        if self.time is not None:
            return places, keys, self.time.read(chunk)
        if self.label is not None:
            return places, keys, category_keys(Categories.of(chunk.batch.column(self.label)))
        return places, keys, np.empty(0)


def _split_source(
    source: Source, flags: ColumnOptions, options: SplitOptions, run: Run, make: Callable[[Chunk, list[Array]], Part]
) -> Iterator[Part]:
    """What `make` makes of each chunk, given which of its rows calibrate and which test."""
    require(
        not (options.stratify and (flags.time or flags.example)),
        "--stratify draws single rows at random, so it cannot be combined with --time or --example",
    )
    finder = Finder(source, flags)
    time = TimeColumn.find(finder, calendar=False)
    key = () if flags.example else finder.key()
    unit = () if time else key
    if flags.example:
        unit = (finder.needed("example", "the example"),)
    label = finder.needed("label", "the classes for --stratify") if options.stratify else None
    reader = _Reader(unit, time, label)
    sides = _sides(source, reader, "example" if flags.example else "row", options, run.preliminary())
    if time and key:
        _refuse_divided_ids(source, key, sides, run)

    def divide(chunk: Chunk) -> Part:
        if chunk.tolerant:
            # Sets aside the same bad rows as the first pass did, and this time reports them.
            chunk.checked(reader)
        return make(chunk, _by_side(chunk, sides))

    return scan(source, Request(), divide, run)


def _by_side(chunk: Chunk, sides: Array) -> list[Array]:
    of_chunk = sides.take(chunk.start + chunk.positions)
    return [of_chunk == _CALIBRATION, of_chunk == _TEST]


def _sides(source: Source, reader: _Reader, noun: str, options: SplitOptions, run: Run) -> Array:
    parts = list(scan(source, reader.request(), lambda chunk: chunk.checked(reader), run))
    if not parts:
        raise DataError(f"{source.name} has {counted(0, noun)}, too few to split")
    places, keys, times_or_classes = map(np.concatenate, zip(*parts, strict=True))
    del parts
    units, distinct = numbered(keys)
    if len(distinct) == 1 and len(keys) > 1 and noun == "row":
        raise DataError(
            f"every row of {source.name} has the same {listed(reader.unit)}, and an id stays on one side. If the rows "
            "are independent all the same, pass --id none"
        )
    if len(distinct) < 2:
        raise DataError(f"{source.name} has {counted(len(distinct), noun)}, too few to split")
    if reader.time:
        calibrating = _earliest(units, len(distinct), times_or_classes, options.fraction, source.name)
    else:
        calibrating = _drawn(units, distinct, times_or_classes if options.stratify else None, options)
    sides = np.full(run.tally["rows"] + run.tally["skipped"], _REJECTED, np.int8)
    sides[places] = np.where(calibrating[units], _CALIBRATION, _TEST)
    return sides


def _refuse_divided_ids(source: Source, key: tuple[str, ...], sides: Array, run: Run) -> None:
    """An id with rows before and after the cut cannot both stay together and be split by time."""

    def ids_by_side(chunk: Chunk) -> list[Array]:
        parts = (pc.filter(chunk.batch.select(key), to_arrow(chosen)) for chosen in _by_side(chunk, sides))
        return [present_keys(Chunk(part), key) for part in parts]

    early, late = zip(*scan(source, Request(key), ids_by_side, run.preliminary()), strict=True)
    if not count_repeats([*early, *late]):
        return
    if divided := len(np.intersect1d(np.concatenate(early), np.concatenate(late))):
        together = f", or --example {pasted(key[0])} to keep each with its first row" if len(key) == 1 else ""
        raise DataError(
            f"{source.name}: --time would put {counted(divided, 'value')} of {listed(key)} on both sides. Pass "
            f"--id none to split by time alone{together}"
        )


def _wanted(count: int, fraction: float) -> int:
    return min(max(round(count * fraction), 1), count - 1)


def _drawn(units: Array, keys: Array, strata: Array | None, options: SplitOptions) -> Array:
    draws = shuffled(options.seed, Purpose.SPLIT, keys)
    count = len(keys)
    if strata is None:
        wanted = _wanted(count, options.fraction)
        return draws < np.partition(draws, wanted)[wanted]
    order = np.lexsort((draws, _class_of_each(units, count, strata)))
    # Every so-many-th row down the classes in turn: each class gets its share to within one row.
    taken = np.floor(np.arange(count + 1) * options.fraction + 0.5)
    calibrating = np.empty(count, bool)
    calibrating[order] = np.diff(taken) > 0
    return calibrating


def _class_of_each(units: Array, count: int, strata: Array) -> Array:
    """An id whose rows have several classes goes with the rarest, which can least afford an uneven split."""
    classes = np.empty(count, np.uint64)
    if count == len(units):
        classes[units] = strata
        return classes
    codes, names = numbered(strata)
    rarest_first = np.argsort(np.bincount(codes), kind="stable")
    rarest = np.full(count, len(names))
    np.minimum.at(rarest, units, np.argsort(rarest_first)[codes])
    return names[rarest_first[rarest]]


def _earliest(units: Array, count: int, times: Array, fraction: float, name: str) -> Array:
    """Rows of one moment stay together, and an example goes by its first row."""
    first = np.full(count, times.max())
    np.minimum.at(first, units, times)
    wanted = _wanted(count, fraction)
    cut = np.partition(first, wanted)[wanted]
    choices = [early for early in (first < cut, first <= cut) if 0 < early.sum() < count]
    if not choices:
        raise DataError(f"every row of {name} has the same --time, so none is earlier. Split at random instead")
    return min(choices, key=lambda early: abs(int(early.sum()) - wanted))


def split(data: Data, **options: Any) -> Any:
    """The calibration rows and the test rows: DataFrames for a DataFrame, otherwise Arrow tables.

    With `calibration` and `test`, the rows stream to those files instead, and nothing is returned.

    >>> calibration, test = split({"day": ["2024-01-03", "2024-01-01", "2024-01-02"]}, time="day", fraction=0.3)
    >>> calibration["day"].to_pylist(), test.num_rows
    (['2024-01-01'], 2)
    """
    with Session(SPLIT, data, options) as session:
        files, chosen = session.take(SplitFiles), session.take(SplitOptions)
        outputs = [session.outputs.open(name) for name in (files.calibration, files.test) if name is not None]
        require(len(outputs) == 2 or not (outputs or files.to), "to write files, name both calibration and test")
        source, flags = session.source(rereadable=True)

        def divided(make: Callable[[Chunk, list[Array]], Any]) -> Iterator[Any]:
            return _split_source(source, flags, chosen, session.run, make)

        # One digest cannot speak for the rows of several files.
        schema = without_calibration(source.schema) if len(source.files) > 1 else source.schema
        if not outputs and is_frame(data):
            frame: Any = data
            return tuple(frame.take(np.concatenate(side)) for side in zip(*divided(_places), strict=True))
        if not outputs:
            sides = zip(*divided(_batches), strict=True)
            return tuple(pa.Table.from_batches([conformed(batch, schema) for batch in side], schema) for side in sides)
        header = not source.headerless
        writers = [row_writer(output, schema, files.to, source.decimal, header=header) for output in outputs]

        def encode(chunk: Chunk, sides: list[Array]) -> list[Any]:
            chunk.tally.update(calibration=int(sides[0].sum()), test=int(sides[1].sum()))
            return [writer.encode(batch) for writer, batch in zip(writers, _batches(chunk, sides), strict=True)]

        write_parts(writers, divided(encode))
    tally = session.run.tally
    summary = f"Wrote {tally['calibration']:,} calibration rows and {tally['test']:,} test rows."
    session.listener.summary(lambda: [Note(summary)])
    return None


def _places(chunk: Chunk, sides: list[Array]) -> list[Array]:
    return [chunk.start + chunk.positions[chosen] for chosen in sides]


def _batches(chunk: Chunk, sides: list[Array]) -> list[pa.RecordBatch]:
    return [pc.filter(chunk.batch, to_arrow(chosen)) for chosen in sides]
