"""One run of a command: its options, its inputs with their late labels, and its outputs."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import pyarrow as pa

from conformal_cli.columns.finder import (
    Finder,
    asks_for_forecasts,
    refuse_forecast_flags,
    split_list,
    with_trec_defaults,
)
from conformal_cli.columns.selection import KnownModels, RowSelection, Window
from conformal_cli.commands.keywords import CALIBRATE, COMPARE, INSPECT, PREDICT, REPORT, Keywords
from conformal_cli.errors import DataError, command_line, quoted
from conformal_cli.io.files import FileSource
from conformal_cli.io.formats.writers import row_writer
from conformal_cli.io.frames import in_memory
from conformal_cli.io.locations import STANDARD_STREAM, display_name, read_whole
from conformal_cli.io.nested import with_paths
from conformal_cli.io.outputs import Output, Outputs, publish
from conformal_cli.io.scan import Run, TooManyRejects, select
from conformal_cli.io.source import REJECT_FIELDS, MemorySource, Source
from conformal_cli.kinds.table import spec_of
from conformal_cli.layout import Layout
from conformal_cli.listener import LISTENER
from conformal_cli.names import plain
from conformal_cli.options import (
    CalibrateOptions,
    ColumnOptions,
    Options,
    PredictOptions,
    ReadOptions,
    RunOptions,
    as_flags,
    require,
    take,
)
from conformal_cli.threads import default_threads
from conformal_cli.threshold import Threshold
from conformal_cli.threshold.guarantee import calibration_digest

if TYPE_CHECKING:
    import pandas as pd

Path: TypeAlias = str | os.PathLike[str]
InMemory: TypeAlias = "pd.DataFrame | Mapping[str, Any] | ArrowStream | Iterable[pa.RecordBatch] | Source"
Data: TypeAlias = "Path | Sequence[Path] | InMemory"

# The parts whose columns may be named like the values of a row, as the classes 0 and 1 are.
_MAY_BE_VALUES = ("probs", "by", "features", "quantile_columns")


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


def paths_in(data: object) -> list[str] | None:
    """None for data in memory."""
    names = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(names, list | tuple) and names and all(isinstance(name, str | os.PathLike) for name in names):
        return [os.fspath(name) for name in names]
    return None


class Session(ExitStack):
    """The outputs are published together, and only if the `with` block ends well."""

    def __init__(self, keywords: Keywords, data: Any, given: Mapping[str, Any]) -> None:
        super().__init__()
        self._values = keywords.checked(given)
        self._command = keywords
        # Flags that name columns, but belong to the command's own options.
        grouping = take(CalibrateOptions, {name: given.get(name) for name in ("by", "each")})
        self._other_columns = [*grouping.by, *grouping.each]
        self._other_columns += take(PredictOptions, {"keep": given.get("keep")}).keep
        self._data = data
        self._truth = self._values.pop("truth", None)
        self.paths = paths_in(data)
        self.reading = self.take(ReadOptions)
        self.running = self.take(RunOptions)
        self.columns = self.take(ColumnOptions)
        if self._truth is not None:
            self.columns = replace(self.columns, truth=" ".join(paths_in(self._truth) or [MemorySource.name]))
        self.listener = LISTENER.get()
        warn = _refuse if self.running.strict else self.listener.warn
        self.run = Run(warn, self.listener.progress, threads=self.running.threads or default_threads())
        self.run.allowed = frozenset(self.running.allow)
        self.outputs = self.enter_context(Outputs())
        self._files: list[FileSource] = []
        self._threshold_files: dict[str, bytes] = {}

    @property
    def _has_window(self) -> bool:
        return self.columns.since is not None or self.columns.until is not None

    def take(self, options: type[Options]) -> Options:
        return take(options, self._values)

    def open(self, name: str | None) -> Output | None:
        return None if name is None else self.outputs.open(name)

    def threshold(self, threshold: Threshold | Path, replaceable: bool = False) -> Threshold:
        """No output may land on the threshold file, unless it is `replaceable` by the next one."""
        if isinstance(threshold, Threshold):
            return threshold
        require(isinstance(threshold, str | os.PathLike), "the threshold is a Threshold, or the path of one")
        name = os.fspath(threshold)
        self._refuse_shared_input("-t", [name])
        self.outputs.protect([name], except_opened=replaceable)
        content = self._threshold_files[display_name(name)] = read_whole(name)
        return Threshold.from_json(content, display_name(name))

    def _refuse_shared_input(self, flag: str, names: Sequence[str]) -> None:
        both = STANDARD_STREAM in names and STANDARD_STREAM in (self.paths or ())
        require(not both, f"{flag} - and the rows cannot both be standard input")

    def source(
        self,
        threshold: Threshold | None = None,
        rereadable: bool = False,
        streaming: bool = False,
        skip_other_calibrations: bool = False,
        data: Any = None,
    ) -> tuple[Source, ColumnOptions]:
        """The source to work on, with only the selected rows, and the flags that name its columns."""
        flags = self.columns
        remembered = spec_of(threshold) if threshold else None
        self.run.allowed |= set(threshold.provenance.allowed if threshold else ())
        self._refuse_shared_input("--truth", paths_in(self._truth) or ())
        has_forecasts = asks_for_forecasts(flags) if remembered is None else "time" in remembered.parts
        if has_forecasts:
            # A forecast's row is read in the light of its others.
            rereadable, streaming = True, False
        else:
            self._check_time_flags()
        source = self._opened(self._data if data is None else data, self.reading, remembered, rereadable, streaming)
        names = _column_names(flags, remembered) + self._other_columns
        if remembered is not None:
            names += chain(*remembered.parts.values())
        source = with_paths(source, names)
        flags = with_trec_defaults(source, flags)
        if has_forecasts:
            from conformal_cli.kinds.forecasts.columns import with_forecast_flags

            flags = with_forecast_flags(Finder(source, flags, remembered))
        if self._truth is None:
            require(flags.missing_label is None, "--missing-label is for rows that --truth lacks. Pass --truth FILE")
            _refuse_prediction_as_label(source, flags, remembered)
        else:
            from conformal_cli.join.truth import JoinedSource, reading_truth

            # The labels come from another system, so only the encoding and the quoting carry over.
            reading = ReadOptions(encoding=self.reading.encoding, quoting=self.reading.quoting)
            with reading_truth():
                truth = self._opened(self._truth, reading, remembered, rereadable=True)
            classes = (threshold and threshold.classes) or ()
            calibrating = threshold is None and self._command in (CALIBRATE, COMPARE, INSPECT)
            joined = JoinedSource(source, with_paths(truth, names), flags, remembered, self.run, classes, calibrating)
            source = joined
            flags = replace(flags, label=joined.label)
        if self.running.rejects is not None:
            self._open_rejects(source, self.running.rejects)
        self._select(Finder(source, flags, remembered), threshold, skip_other_calibrations)
        return source, flags

    def _check_time_flags(self) -> None:
        flags = self.columns
        flags.check_time()
        refuse_forecast_flags(flags)
        if self._command in (CALIBRATE, PREDICT, COMPARE, INSPECT) and flags.time is not None:
            require(
                self._has_window, "here --time only chooses rows. Add --since WHEN or --until WHEN, or leave it out"
            )

    def _select(self, finder: Finder, threshold: Threshold | None, skip_other_calibrations: bool) -> None:
        source = finder.source
        predicting = self._command is PREDICT
        reporting = self._command is REPORT
        models = digest = None
        if threshold is None:
            require(not reporting or finder.flags.model is None, "--model needs -t, which records the model")
        else:
            models = KnownModels.find(finder, spec_of(threshold), needed=predicting)
            if reporting or skip_other_calibrations:
                digest = calibration_digest(threshold)
        window = Window.find(finder)
        if window or models or digest:
            select(source, RowSelection(window, models, predicting, digest, skip_other_calibrations), self.run)
        if window and self._command in (CALIBRATE, COMPARE) and not len(source.sample([window.time.name])):
            raise DataError(f"no row of {source.name} has a --time within --since and --until. Widen them")

    def _opened(
        self, data: Any, reading: ReadOptions, remembered: Layout | None, rereadable: bool, streaming: bool = False
    ) -> Source:
        if isinstance(data, Source):
            return data
        if (paths := paths_in(data)) is None:
            return in_memory(data, rereadable, reading.decimal)
        source = FileSource(paths, reading, _column_names(self.columns, remembered), rereadable, streaming)
        self.callback(source.close)
        self.outputs.protect(source.files)
        self._files.append(source)
        return source

    def digests(self) -> dict[str, str]:
        """The SHA-256 of every file that was read."""
        of_rows = {name: digest for source in self._files for name, digest in source.digests().items()}
        return of_rows | {name: hashlib.sha256(content).hexdigest() for name, content in self._threshold_files.items()}

    def calibrate_line(self, flags: Sequence[str], paths: Sequence[str] | None) -> str:
        """A `calibrate` command, with the same options for reading."""
        inputs = [f"./{name}" if name.startswith("-") and name != "-" else name for name in paths or ["FILE"]]
        return command_line(
            ["conformal", "calibrate", *inputs, *flags, *as_flags(self.reading), "-o", "threshold.json"]
        )

    def _open_rejects(self, source: Source, name: str) -> None:
        # Rows of an earlier rejects file get a fresh reason.
        details = {extra.name for extra in REJECT_FIELDS}
        kept = [field.with_nullable(True) for field in source.schema if field.name not in details]
        output = self.outputs.open(name)
        writer = row_writer(output, pa.schema([*kept, *REJECT_FIELDS]), decimal=source.decimal)

        def reject(rows: pa.RecordBatch) -> None:
            places = [rows.schema.names.index(field.name) for field in kept]
            detail_places = range(rows.num_columns - len(REJECT_FIELDS), rows.num_columns)
            writer.write(writer.encode(rows.select([*places, *detail_places])))

        def finish(kind: object, error: BaseException | None, traceback: object) -> None:
            if error is None:
                writer.finish()
            elif isinstance(error, TooManyRejects):
                writer.finish()
                publish([output])

        self.run.reject = reject
        self.run.max_rejects = 0.5 if self.running.max_rejects is None else self.running.max_rejects
        self.push(finish)


def _refuse_prediction_as_label(source: Source, flags: ColumnOptions, remembered: Layout | None) -> None:
    """The --label that named a column of the truth file names the prediction, once --truth is left out."""
    if remembered is None or flags.label is None or flags.pred is not None:
        return
    pred = remembered.column("pred")
    if pred is not None and plain(flags.label) == plain(pred):
        raise DataError(
            f"{source.name}: {quoted(flags.label)} is the threshold's prediction, so it cannot be the label. Join the "
            "labels with --truth FILE, or name the prediction with --pred COL"
        )


def _refuse(warning: str) -> None:
    raise DataError(f"{warning}. (--strict makes this an error.)")


def _column_names(flags: ColumnOptions, remembered: Layout | None) -> list[str]:
    """Whatever may name a column, by which a header is recognised."""
    names = [
        *astuple(
            replace(flags, since=None, until=None, origin_at=None, missing_label=None, positive=None, classes=None)
        ),
        *flags.id,
        *(name for choice in flags.id for name in re.split("[,=]", choice)),
    ]
    if remembered is not None:
        names += [name for part, columns in remembered.parts.items() if part not in _MAY_BE_VALUES for name in columns]
        names += [*remembered.truth_id, remembered.truth_label]
    choices = [name for name in names if isinstance(name, str)]
    return [*choices, *(name for choice in choices if "," in choice for name in split_list(choice))]
