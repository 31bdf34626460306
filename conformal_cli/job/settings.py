"""A job file, and the thresholds that it names."""

import os
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from conformal_cli.columns.selection import NO_MODEL
from conformal_cli.commands.keywords import CALIBRATE, PREDICT, REPORT, Keywords
from conformal_cli.errors import ConformalError, DataError, UsageError, listed, quoted
from conformal_cli.io.locations import is_file, is_remote, is_within, names_in, read_whole
from conformal_cli.kinds.options import given_flags
from conformal_cli.kinds.table import require_taken
from conformal_cli.monitor.trackers import Trackers
from conformal_cli.options import (
    CalibrateOptions,
    ColumnOptions,
    Period,
    PredictOptions,
    ReadOptions,
    ReportOptions,
    RunOptions,
    require,
    take,
)
from conformal_cli.threshold import Threshold
from conformal_cli.threshold.guarantee import calibration_digest
from conformal_cli.values.keys import natural_order

Table = dict[str, Any]
Periods = Annotated[int, Meta(ge=1)]
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

# These hold for every command, so they stand at the top of the file.
_SHARED = ("id", "label", "missing_label", "model", "time_format", "threads")
_TOP_LEVEL = "Set it at the top of the file"
_SET_BY_JOB = {
    **dict.fromkeys(("threshold", "output", "truth", "time", "every", "label", "missing_label"), _TOP_LEVEL),
    **dict.fromkeys(("to", "json"), "The job's files have fixed formats"),
    **dict.fromkeys(("online", "delay", "save"), "Set adapt = true instead"),
    "hardest": "The rows that it keeps are no random sample, so their coverage would mean nothing",
}
_NOT_IN_REPORT = dict.fromkeys(("rejects", "max_rejects"), "Bad rows are set aside under [predict]")


class Alarms(Struct, frozen=True, forbid_unknown_fields=True):
    no_scores: Periods | bool = 3
    no_labels: Periods | bool = 10
    broken_model: bool = True
    tolerance: Annotated[float, Meta(ge=0, lt=1)] | bool = 0.05
    since: Any = None


class Job(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    threshold: str | None = None
    scores: str
    truth: str | None = None
    output: str
    time: str | None = None
    every: Period = "day"
    adapt: bool = False
    id: str | list[str] | None = None
    label: str | list[str] | None = None
    missing_label: str | int | bool | None = None
    model: str | None = None
    time_format: str | None = None
    threads: int | None = None
    calibrate: Table | None = None
    predict: Table = {}
    report: Table = {}
    alarms: Alarms = Alarms()

    @property
    def shared(self) -> Table:
        return {name: value for name in _SHARED if (value := getattr(self, name)) is not None}

    @property
    def predicting(self) -> Table:
        return self.shared | self.predict

    @property
    def columns(self) -> ColumnOptions:
        return take(ColumnOptions, self.predicting | {"time": self.time})

    def time_of(self, threshold: Threshold) -> str:
        """Forecasts know their own."""
        time = self.time or threshold.columns.time
        assert time is not None
        return time


def only(options: Mapping[str, Any], *kinds: type) -> Table:
    """Those that are fields of these classes of options."""
    names = {spec.name for kind in kinds for spec in fields(kind)}
    return {name: value for name, value in options.items() if name in names}


def without(options: Mapping[str, Any], *names: str) -> Table:
    return {name: value for name, value in options.items() if name not in names}


def microseconds(when: object, name: str) -> int:
    """Since 1970. A time with no zone is in UTC, as in the rows."""
    try:
        moment = datetime.fromisoformat(when.isoformat() if isinstance(when, date) else str(when))
    except ValueError:
        raise UsageError(f"{name} takes an ISO 8601 date or time, such as 2024-01-31; got {quoted(when)}") from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def read_job(path: str) -> Job:
    """With its paths made relative to the working folder."""
    try:
        job = msgspec.convert(tomllib.loads(read_whole(path).decode("utf-8-sig")), Job)
        _check(job)
        job = _placed(job, os.path.dirname(path))
    except (ValueError, msgspec.ValidationError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None
    # `true` asks for an alarm's default.
    defaults = {name: getattr(Alarms(), name) for name in Alarms.__struct_fields__ if getattr(job.alarms, name) is True}
    return replace(job, alarms=replace(job.alarms, **defaults))


def _check(job: Job) -> None:
    require((job.threshold is None) != (job.calibrate is None), "give either threshold or a table [calibrate]")
    _check_table("predict", job.predicting | job.predict, job.predict, PREDICT, PredictOptions, _SET_BY_JOB)
    _check_table("report", job.report, job.report, REPORT, ReportOptions, _SET_BY_JOB | _NOT_IN_REPORT)
    if job.calibrate is not None:
        require(isinstance(job.calibrate.get("history"), str), "[calibrate] needs history, the rows to start from")
        require(not job.adapt, "a threshold that is calibrated afresh on each run cannot also adapt. Leave adapt out")
        options = without(job.calibrate, "history")
        _check_table("calibrate", options, options, CALIBRATE, CalibrateOptions, _SET_BY_JOB | _NOT_IN_REPORT)
    require(not (job.adapt and job.report.get("check")), "check has no test for a job that adapts. Use fail_under")
    if job.alarms.since is not None:
        microseconds(job.alarms.since, "since")


def _check_table(name: str, options: Table, given: Table, keywords: Keywords, own: type, refused: Table) -> None:
    for key in given:
        require(key not in refused, f"[{name}] cannot have {key}. {refused.get(key)}")
    try:
        keywords.checked(given)
        for kind in (own, ColumnOptions, ReadOptions, RunOptions):
            take(kind, dict(options))
    except UsageError as error:
        raise UsageError(f"in [{name}], {error}") from None


def _placed(job: Job, folder: str) -> Job:
    def placed(name: object) -> str:
        require(isinstance(name, str) and name, f"a path is text, and not empty; got {quoted(name)}")
        return str(name) if is_remote(str(name)) else os.path.join(folder, str(name))

    def with_paths(table: Table, *keys: str) -> Table:
        return table | {key: placed(table[key]) for key in keys if key in table}

    job = replace(
        job,
        **{key: placed(name) for key in ("threshold", "scores", "truth", "output") if (name := getattr(job, key))},
        predict=with_paths(job.predict, "rejects", "review"),
        calibrate=job.calibrate and with_paths(job.calibrate, "history"),
    )
    require(job.scores and job.output, "scores and output must each name a place")
    for written in filter(None, (job.output, job.predict.get("rejects"), job.predict.get("review"))):
        require(not is_remote(written), f"{written} is in a store, but a job writes only to local folders")
        for read in filter(None, (job.scores, job.truth)):
            require(not is_within(written, read), f"{written} lies in the input {read}. Write beside that folder")
    return job


class Model(Struct, frozen=True):
    """A threshold as it was calibrated. Rows that were predicted under one `history` are judged together."""

    file: str
    threshold: Threshold
    history: str

    @property
    def name(self) -> str:
        return os.path.basename(self.file).removesuffix(".json")

    @property
    def values(self) -> Sequence[str]:
        return self.threshold.columns.model_values


def read_models(job: Job, failed: dict[str, str]) -> list[Model]:
    """In a folder, a threshold that cannot be read goes to `failed`, and the others serve."""
    assert job.threshold is not None
    models = []
    files = _threshold_files(job.threshold)
    for file in files:
        try:
            threshold = Threshold.from_json(read_whole(file), file)
        except ConformalError as error:
            failed[file] = str(error)
            if failed.keys() >= set(files):
                raise
        else:
            check_threshold(job, threshold, file)
            models.append(Model(file, threshold, calibration_digest(threshold)))
    if len(models) > 1:
        _check_told_apart(job, models)
    return models


def _threshold_files(place: str) -> Collection[str]:
    if is_file(place):
        return [place]
    names = [name for name in names_in(place.rstrip("/")) if name.endswith(".json") and not name.startswith(".")]
    if not names:
        raise DataError(f"{place} is no threshold file, nor a folder with one. Make it with `conformal calibrate`")
    return [os.path.join(place, name) for name in sorted(names, key=natural_order)]


def check_threshold(job: Job, threshold: Threshold, file: str) -> None:
    """Refuse what the job asks of it, and it cannot do."""
    try:
        require(job.time or threshold.columns.time, "the job file needs time, the column that dates each row")
        predicting = take(PredictOptions, job.predicting | ({"route": True} if "review" in job.predict else {}))
        require_taken(threshold, *given_flags(predicting))
        if job.adapt:
            Trackers(threshold)
            require(
                not threshold.adapted, "a job adapts from a threshold that has not adapted. Name the calibrated one"
            )
        require(max(threshold.alphas) + job.alarms.tolerance < 1, "alpha and tolerance together must be below 1")
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None


def _check_told_apart(job: Job, models: Sequence[Model]) -> None:
    require(job.columns.model != NO_MODEL, f"only the model column can tell the thresholds of {job.threshold} apart")
    files: dict[str, str] = {}
    for model in models:
        if not model.values:
            raise DataError(
                f"{model.file} records no model, so its rows cannot be told from those of the thresholds beside it. "
                "Calibrate it with --model COL, or move it"
            )
        if shared := [value for value in model.values if value in files]:
            raise DataError(f"{files[shared[0]]} and {model.file} are both for the model {listed(shared)}. Keep one")
        files |= dict.fromkeys(model.values, model.file)
