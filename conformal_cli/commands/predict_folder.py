"""`predict -o FOLDER/`: an output part for each input part, each read, predicted and written on its own."""

import os
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from typing import Any

import pyarrow as pa

from conformal_cli.commands.keywords import PredictFiles
from conformal_cli.commands.session import Session
from conformal_cli.io.files import FileSource
from conformal_cli.io.formats.writers import row_writer, write_parts
from conformal_cli.io.locations import is_within
from conformal_cli.io.part_scan import PartNames, PartScan, scan_parts
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.level_columns import by_route
from conformal_cli.options import PredictOptions, require
from conformal_cli.prediction.plan import Prediction
from conformal_cli.threads import threads_for_parts


def names_a_folder(files: PredictFiles) -> bool:
    return any(name.endswith("/") for name in (files.output, files.review) if name is not None)


class PredictFolders:
    """The folder of -o, and that of --review."""

    def __init__(self, session: Session, files: PredictFiles, options: PredictOptions) -> None:
        names = [name for name in (files.output, files.review) if name is not None]
        require(
            all(name.endswith("/") for name in names),
            "-o and --review must both be files or both be folders. End both names in /, or neither",
        )
        for flag, given in (("--online", options.online), ("--hardest", options.hardest)):
            require(not given, f"{flag} takes all rows as one sequence, so it cannot write a folder. Pass -o FILE")
        require(session.paths is not None, "a folder gets a part for each input file. For data in memory, name a file")
        for name, path in product(names, session.paths or ()):
            is_passed_over = os.path.basename(name.rstrip("/")).startswith(("_", "."))
            require(
                is_passed_over or is_within(path, name) or not is_within(name, path),
                f"{name} lies in the input {path}, and would be read with it next time. Write it beside that folder",
            )
        self._session = session
        self._to = files.to
        self._folders = [session.outputs.open_folder(name) for name in names]

    def write(self, source: Source, prediction: Prediction) -> None:
        files = source.stored
        assert isinstance(files, FileSource)
        names = PartNames(files)
        paths = [names.paths(folder.name, self._to) for folder in self._folders]
        # A column that predict adds is no partition, even under a partition's name.
        in_folders = set(names.columns_in_folders) & set(prediction.passed)
        fields = [field for field in prediction.schema if field.name not in in_folders]
        schema = pa.schema(fields, prediction.schema.metadata)
        predictor = prediction.predictor

        def write_part(place: int, scan: PartScan[list[Any]]) -> None:
            with ExitStack() as stack:
                writers = []
                for folder, own_paths in zip(self._folders, paths, strict=True):
                    output = stack.enter_context(folder.part(own_paths[place]))
                    writers.append(row_writer(output, schema, decimal=source.decimal, spelling=prediction.spelling))

                def encode(chunk: Chunk) -> list[Any]:
                    batch = predictor(chunk)
                    if in_folders:
                        batch = batch.drop_columns(list(in_folders))
                    shares = by_route(batch) if len(writers) > 1 else [batch]
                    return [writer.encode(share) for writer, share in zip(writers, shares, strict=True)]

                write_parts(writers, scan(encode))

        session = self._session
        run = replace(session.run, threads=session.running.threads or threads_for_parts())
        scan_parts(source, len(files.parts), prediction.request, write_part, run)
        session.run.tally = run.tally
        predictor.warn(run.tally, run)
