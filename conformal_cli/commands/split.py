from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformal_cli.calibration.split import split_source
from conformal_cli.commands.keywords import SPLIT, SplitFiles
from conformal_cli.commands.session import Data, Session
from conformal_cli.core import Array
from conformal_cli.io.formats.table import without_calibration
from conformal_cli.io.formats.writers import row_writer, write_parts
from conformal_cli.io.frames import is_frame
from conformal_cli.io.source import Chunk
from conformal_cli.options import SplitOptions, require
from conformal_cli.render.view import Note
from conformal_cli.values.arrays import conformed, to_arrow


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
            return split_source(source, flags, chosen, session.run, make)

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
