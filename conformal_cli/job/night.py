"""One run of a job: take in what is new, judge the history, and publish what has changed."""

import glob
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any

from msgspec.structs import replace

from conformal_cli.commands.calibrate import calibrate
from conformal_cli.errors import ConformalError, DataError, FailedCheck, MissingColumns, has_extra
from conformal_cli.io.listing import is_data_name
from conformal_cli.io.locations import is_remote, read_whole, storage_errors, suffixes
from conformal_cli.job import alarms
from conformal_cli.job.history import Joining, update_weeks
from conformal_cli.job.intake import ScoreFile, label_pieces, past_pieces, quiet_run
from conformal_cli.job.judging import Judge, calibrating
from conformal_cli.job.settings import Job, Model, check_threshold, microseconds, read_models, without
from conformal_cli.job.store import (
    ID,
    PAST,
    ROW,
    Delivery,
    Input,
    Piece,
    Store,
    Tally,
    deliveries,
    encodable,
    signature,
    write_file,
)
from conformal_cli.kinds.table import spec_of
from conformal_cli.listener import LISTENER, Listener
from conformal_cli.render.prometheus import job_metrics
from conformal_cli.schema.document import FORMAT_VERSION, indented
from conformal_cli.threshold import Threshold

_MOST_SECONDS_UNSAVED = 10
_COUNTS = ("repeated_rows", "corrected_rows", "corrected_labels")


@dataclass(frozen=True)
class Status:
    """How a run of a job ended. `failed` has each bad file with its reason."""

    _content: dict[str, Any]

    @property
    def alarms(self) -> list[str]:
        return list(self._content["alarms"])

    @property
    def failed(self) -> dict[str, str]:
        return dict(self._content["failed"])

    @property
    def exit_code(self) -> int:
        return DataError.exit_code if self.failed else FailedCheck.exit_code if self.alarms else 0

    def to_dict(self) -> dict[str, Any]:
        """What `status.json` holds."""
        return dict(json.loads(indented(self._content)))

    def __repr__(self) -> str:
        return f"<Status alarms={self.alarms} failed={list(self.failed)}>"


class _Collector(Listener):
    """Keeps the commands' warnings from the terminal, where they would break a healthy night's silence."""

    def __init__(self) -> None:
        self.warnings: dict[str, None] = {}

    def warn(self, message: str) -> None:
        self.warnings[encodable(message)] = None


class Night:
    """The caller holds the job's lock."""

    def __init__(self, job: Job, folder: str, now: int) -> None:
        """`folder` is the job file's."""
        self._job, self._folder, self._now = job, folder, now
        self._failed: dict[str, str] = {}
        self._store = Store(job.output)
        self._state = self._store.state
        self._models = self._first_model() if job.threshold is None else read_models(job, self._failed)
        self._current: dict[str, tuple[str, Threshold | None]] = {}
        self._labels_taken = False
        # The files that this run predicted, each with its warnings.
        self.predicted: dict[str, list[str]] = {}

    def run(self) -> Status:
        state = self._state
        state.began = self._now if state.began is None else state.began
        # Labels come first, so that tonight's rows get the threshold that knows of them.
        self._take_labels()
        if changed := self._changed_scores():
            self._update_history()
            for name, delivery, taken in changed:
                self._predict(name, delivery, taken)
        # Only now, so that a run which finishes a killed one's files gives them the same thresholds.
        state.scores |= {name: taken for name, taken in state.pending.items() if taken is not None}
        state.pending = {name: None for name, taken in state.pending.items() if taken is None}
        self._take_labels()
        self._update_history()
        status = self._judge_and_publish()
        self._store.save()
        self._store.clear_unused()
        return status

    @contextmanager
    def _trying(self, name: str, or_raise: bool = False) -> Iterator[_Collector]:
        """Whatever goes wrong with one file or step, it is named, and the others go on."""
        collector = _Collector()
        token = LISTENER.set(collector)
        try:
            yield collector
        except Exception as error:
            if or_raise:
                raise
            is_ours = isinstance(error, ConformalError)
            self._failed[name] = str(error) if is_ours else f"internal error: {type(error).__name__}: {error}"
        finally:
            LISTENER.reset(token)

    def _output(self, *steps: str) -> str:
        return os.path.join(self._job.output, *steps)

    def _shown(self, path: str) -> str:
        """As the job file would name it."""
        return encodable(path.removeprefix(os.path.join(self._folder, "")))

    # Scores

    def _changed_scores(self) -> list[tuple[str, Delivery, Input]]:
        """Each with the name of its predictions. A file that is gone counts for as long as those are there."""
        state, changed = self._state, []
        for name in [name for name in state.scores if not os.path.exists(self._predictions(name))]:
            del state.scores[name]
        paths: dict[str, str] = {}
        for delivery in self._listed(self._job.scores, required=True):
            with self._trying(delivery.path):
                name = _without_extension(delivery)
                if paths.setdefault(name, delivery.path) != delivery.path:
                    raise DataError(f"{delivery.path} would have the same predictions file as {paths[name]}. Rename it")
                records = state.pending if name in state.pending else state.scores
                before = records.get(name)
                taken = delivery.as_input(before)
                if before is not None and taken.digest == before.digest:
                    records[name] = taken
                else:
                    changed.append((name, delivery, taken))
        return changed

    def _listed(self, place: str, required: bool) -> list[Delivery]:
        with self._trying(place):
            if required or glob.has_magic(place) or is_remote(place) or os.path.exists(place):
                return deliveries(place)
        return []

    def _predictions(self, name: str) -> str:
        return self._output("predictions", f"{name}.parquet")

    def _predict(self, name: str, delivery: Delivery, taken: Input) -> None:
        pending = self._state.pending
        before = {name: pending[name]} if name in pending else {}
        # A long backlog keeps its progress, and predictions that are about to change are marked as unsure.
        if name in pending or name in self._state.scores or self._store.seconds_unsaved > _MOST_SECONDS_UNSAVED:
            pending[name] = None
            self._store.save()
            del pending[name]
            pending |= before
        with self._trying(delivery.path) as heard:
            scores = ScoreFile(self._job, delivery.path, name, self._models)
            thresholds = self._thresholds_for(scores)
            pieces = scores.pieces(self._store, thresholds)
            scores.publish(self._predictions(name), thresholds)
            pending[name] = replace(taken, pieces=pieces, warnings=list(heard.warnings))
            self.predicted[delivery.path] = list(heard.warnings)

    def _thresholds_for(self, scores: ScoreFile) -> Callable[[Model], Threshold]:
        """Forecasts that come after their labels are calibrated on what was known before them."""
        model = self._models[0]
        start = None if self._job.calibrate is None else scores.overtaken_start(model, self._threshold(model))
        if start is None:
            return self._threshold
        earlier = Threshold.load(self._store.path(self._judge.calibrated(model.threshold, until=start)))
        return lambda model: earlier

    def _pieces(self, model: Model | None = None) -> list[Piece]:
        pieces = [piece for own in self._state.scores.values() for piece in own.pieces]
        return pieces if model is None else [piece for piece in pieces if piece.history == model.history]

    def _newest(self) -> Model:
        """The model whose rows began last."""
        starts = [min((piece.made[0] for piece in self._pieces(model)), default=None) for model in self._models]
        begun = [(start, place) for place, start in enumerate(starts) if start is not None]
        return self._models[max(begun)[1] if begun else -1]

    # Labels

    def _take_labels(self) -> None:
        """They wait for the first row, which shows what they are to be joined to."""
        job, state = self._job, self._state
        if job.truth is None:
            state.labels = {}
            return
        model = self._newest()
        pieces = self._pieces(model) or (state.past.pieces if job.calibrate and state.past else [])
        if self._labels_taken or not pieces:
            return
        self._labels_taken = True
        listed = self._listed(job.truth, required=bool(state.labels))
        if job.truth in self._failed:
            return
        settings = signature(job.columns.id, job.label, job.missing_label, spec_of(model.threshold).truth_columns)
        earlier = state.labels
        state.labels = {delivery.name: earlier[delivery.name] for delivery in listed if delivery.name in earlier}
        row = None
        for delivery in listed:
            with self._trying(delivery.path):
                _without_extension(delivery)
                taken = delivery.as_input(earlier.get(delivery.name))
                if taken.settings != settings:
                    if row is None:
                        row = self._store.batch(max(pieces, key=lambda piece: piece.made))[:1].drop_columns([ID, ROW])
                    own = label_pieces(job, self._store, delivery.path, model.threshold, row)
                    taken = replace(taken, pieces=own, settings=settings)
                state.labels[delivery.name] = taken

    # The history, and the thresholds that follow from it

    def _update_history(self) -> None:
        job, state, threshold = self._job, self._state, self._newest().threshold
        layout = spec_of(threshold)
        given = [piece.labels for own in state.labels.values() for piece in own.pieces]
        labels = () if job.truth is None else given[-1] if given else layout.truth_columns or ("label",)
        missing_label = (job.columns.missing_label or layout.missing_label) if state.labels else None
        example = layout.example if layout.rows_are_items else None
        joining = Joining(labels, missing_label, example, job.time_of(threshold))
        histories = {model.history for model in self._models}
        if job.calibrate is not None:
            # Rows that were predicted under other settings are no longer judged, but still serve for calibrating.
            histories |= {PAST, *(piece.history for piece in self._pieces())}
        with self._trying(self._output(".history")):
            if update_weeks(self._store, histories, joining, quiet_run(job)):
                state.last_label = self._now
        self._judge = Judge(job, self._store, joining)
        self._current.clear()
        self._store.derived_files.clear()

    def _first_model(self) -> list[Model]:
        """For [calibrate]: the threshold of its history alone, which shows how the rows are read.

        Its rows are judged together for as long as the settings stay the same, whatever the night's threshold.
        """
        job, state, store = self._job, self._state, self._store
        assert job.calibrate is not None
        path = job.calibrate["history"]
        settings = signature(sorted(without(calibrating(job), "threads").items()), job.time)
        has_new_settings = state.past is None or state.past.settings != settings
        if has_new_settings:
            state.last_threshold = None
        # With no earlier threshold of these settings to go on with, the error is the job's.
        with self._trying(path, or_raise=has_new_settings):
            files = [file for delivery in deliveries(path) for file in delivery.files]
            taken = Delivery(PAST, path, files).as_input(state.past)
            if taken.settings != settings:
                threshold = self._calibrated_on(path)
                check_threshold(job, threshold, path)
                taken = replace(taken, pieces=past_pieces(job, store, threshold), settings=settings)
                file = f"{signature(taken.digest, settings)}.json"
                store.derived(file, threshold.to_json)
                state.first_threshold = file
            state.past = taken
        assert state.first_threshold is not None
        threshold = Threshold.load(store.path(state.first_threshold))
        check_threshold(job, threshold, path)
        return [Model(path, threshold, settings)]

    def _calibrated_on(self, path: str) -> Threshold:
        """With its own labels if it has any, since those of `truth` are for later rows."""
        options = calibrating(self._job)
        try:
            return calibrate(path, **without(options, "missing_label"))
        except MissingColumns:
            if self._job.truth is None:
                raise
        return calibrate(path, truth=self._job.truth, **options)

    def _threshold_file(self, model: Model) -> str:
        """Of the threshold that the model's next rows get. If it cannot be moved on, the last good one serves."""
        if model.history not in self._current:
            state, file = self._state, model.file
            if self._job.calibrate is not None:
                with self._trying("[calibrate]"):
                    state.last_threshold = self._judge.calibrated(model.threshold)
                file = self._store.path(state.last_threshold or state.first_threshold or "")
            elif self._job.adapt:
                with self._trying(f"adapting {model.file}"):
                    for replay in self._judge.replays(model):
                        file = replay()
            self._current[model.history] = file, model.threshold if file == model.file else None
        return self._current[model.history][0]

    def _threshold(self, model: Model) -> Threshold:
        file = self._threshold_file(model)
        threshold = self._current[model.history][1] or Threshold.load(file)
        self._current[model.history] = file, threshold
        return threshold

    # Results

    def _judge_and_publish(self) -> Status:
        job, state = self._job, self._state
        for week in state.weeks.values():
            for name, reason in week.failed.items():
                path = os.path.join(job.truth or "", name) if os.path.isdir(job.truth or "") else name
                self._failed.setdefault(path, reason)
        raised: dict[str, list[str | None]] = {name: [] for name in alarms.NAMES}
        self._watch_arrivals(raised)
        labelled_periods = {model.history: self._watch_coverage(model, raised) for model in self._models}
        self._judge.forget_other_tallies()
        thresholds = [self._publish_threshold(model) for model in self._models]
        recent = self._publish_reports(labelled_periods)
        raised[alarms.FAILED_GATE] += recent["failures"] if recent else []

        messages = {name: own for name, lines in raised.items() if (own := list(filter(None, lines)))}
        judged = {model.history for model in self._models}
        parts = [part for week in state.weeks.values() for history, part in week.parts.items() if history in judged]
        content = {
            "format_version": FORMAT_VERSION,
            "time": datetime.fromtimestamp(self._now // 10**6, UTC).isoformat().replace("+00:00", "Z"),
            "alarms": list(messages),
            "messages": messages,
            "failed": {self._shown(name): encodable(reason) for name, reason in self._failed.items()},
            "thresholds": thresholds,
            "rows": sum(part.rows for part in parts),
            "labelled_rows": sum(part.labelled for part in parts),
            **{name: sum(week.counts.get(name, 0) for week in state.weeks.values()) for name in _COUNTS},
            "warnings": {own.name: own.warnings for _, own in sorted(state.scores.items()) if own.warnings},
        }
        states = {name: name in messages for name in alarms.NAMES}
        metrics = job_metrics(
            recent, self._newest().threshold.alphas, states, len(self._failed), os.path.abspath(job.output)
        )
        write_file(self._output("metrics.prom"), metrics.encode())
        return Status(content)

    def _period(self, time: int) -> int:
        return alarms.period_of(time, self._job.every)

    @property
    def _since(self) -> int | None:
        since = self._job.alarms.since
        return None if since is None else self._period(microseconds(since, "since"))

    def _watch_arrivals(self, raised: dict[str, list[str | None]]) -> None:
        job, state, now = self._job, self._state, self._period(self._now)
        assert state.began is not None
        # A stray row that is dated far ahead must not hide a feed that has stopped.
        made = [min(piece.made[1], self._now) for piece in self._pieces() if piece.made[0] <= self._now]
        last_rows = self._period(max(made)) if made else self._period(state.began) - 1
        cleared = last_rows + 1 if self._since is None else self._since
        raised[alarms.NO_SCORES].append(alarms.no_scores(job, max(last_rows, cleared - 1), now))
        if state.first_rows is None and self._pieces():
            state.first_rows = self._now
        waiting_since = state.last_label if state.last_label is not None or job.truth is None else state.first_rows
        if waiting_since is not None:
            last_label = self._period(waiting_since)
            raised[alarms.NO_LABELS].append(alarms.no_labels(job, max(last_label, self._since or last_label), now))

    def _watch_coverage(self, model: Model, raised: dict[str, list[str | None]]) -> list[int]:
        """Returns its labelled periods."""
        job, issued = self._job, []
        named = replace(model, file=self._shown(model.file))

        def watched(tallies: Sequence[Tally]) -> list[Tally]:
            since = self._since
            return [tally for tally in tallies if since is None or tally.period >= since]

        with self._trying(f"judging {model.file}"):
            issued = self._judge.tallies(model, raw=False)
            if self._is_retired(model):
                return [tally.period for tally in issued]
            if job.alarms.tolerance is not False:
                # The test takes a period's misses as final.
                now = self._period(self._now)
                ended = [tally for tally in watched(issued) if tally.period < now]
                raised[alarms.TOLERANCE].append(alarms.tolerance(job, named, ended))
            if job.alarms.broken_model:
                raw = self._judge.tallies(model, raw=True) if job.adapt or "fdr" in job.predict else issued
                raised[alarms.BROKEN_MODEL].append(alarms.broken_model(job, named, watched(raw)))
        return [tally.period for tally in issued]

    def _is_retired(self, model: Model) -> bool:
        """Whether another model took over where this one's rows end."""

        def periods_of(model: Model) -> list[int]:
            times = [time for piece in self._pieces(model) for time in piece.made]
            return [self._period(min(times)), self._period(max(times))] if times else []

        own = periods_of(model)
        others = [periods_of(other) for other in self._models if other is not model]
        return bool(own) and any(
            other and other[0] >= own[1] and own[1] < other[1] <= self._period(self._now) for other in others
        )

    def _publish(self, name: str, made_from: str, content: Callable[[], bytes]) -> None:
        path = self._output(name)
        if self._state.published.get(name) != made_from or not os.path.exists(path):
            write_file(path, content())
            self._state.published[name] = made_from

    def _publish_threshold(self, model: Model) -> dict[str, Any]:
        file = self._threshold_file(model)
        current = model.file
        if self._job.adapt or self._job.calibrate is not None:
            name = os.path.join("thresholds", f"{model.name if self._job.adapt else 'calibrated'}.json")
            self._publish(name, signature(os.path.basename(file), model.history), partial(read_whole, file))
            current = self._output(name)
        return {"file": self._shown(model.file), "models": list(model.values), "in_use": self._shown(current)}

    def _publish_reports(self, labelled_periods: dict[str, list[int]]) -> dict[str, Any] | None:
        """Returns the report on the latest periods, with the failed gates of the whole."""
        newest = self._newest()
        # A report has one kind of result and one target.
        alike = [model for model in self._models if _promise(model.threshold) == _promise(newest.threshold)]
        histories = [model.history for model in alike]
        if not any(history in week.parts for week in self._state.weeks.values() for history in histories):
            for name in ("report.json", "report.html"):
                with storage_errors("delete", self._output(name)), suppress(FileNotFoundError):
                    os.unlink(self._output(name))
            return None
        made_from = signature(self._judge.made_from(histories), os.path.basename(self._threshold_file(newest)))

        @cache
        def whole() -> dict[str, Any]:
            return self._judge.whole_report(_with_classes_of(alike, self._threshold(newest)), histories)

        def recent() -> str:
            threshold = _with_classes_of(alike, self._threshold(newest))
            periods = [period for history in histories for period in labelled_periods[history]]
            content = self._judge.recent_report(threshold, histories, periods) if periods else whole()
            return indented(content | {"failures": whole()["failures"]})

        with self._trying(self._output("report.json")):
            self._publish("report.json", made_from, lambda: (indented(whole()) + "\n").encode())
            if has_extra("html"):
                self._publish("report.html", made_from, lambda: self._page(whole(), newest))
            return dict(json.loads(read_whole(self._store.derived(f"{made_from}.json", recent))))
        return None

    def _page(self, content: dict[str, Any], model: Model) -> bytes:
        from conformal_cli.render.html import report_html

        return report_html(content, self._threshold(model), {}, []).encode(errors="backslashreplace")


def _with_classes_of(models: Sequence[Model], threshold: Threshold) -> Threshold:
    """An earlier model's sets may hold a class that has since been dropped."""
    if threshold.classes is None:
        return threshold
    others = [name for model in models for name in model.threshold.classes or ()]
    return threshold.changed(classes=list(dict.fromkeys([*threshold.classes, *others])))


def _promise(threshold: Threshold) -> tuple[object, ...]:
    return threshold.task, threshold.alphas, threshold.side, len(threshold.columns.targets)


def _without_extension(delivery: Delivery) -> str:
    if len(delivery.files) == 1 and delivery.path == delivery.files[0] and not is_data_name(delivery.name):
        raise DataError(f"{delivery.path} is not a known kind of data file. Move it, or name the others by a pattern")
    extension, codec = suffixes(delivery.name)
    name = os.path.splitext(delivery.name)[0] if codec else delivery.name
    return name[: len(name) - len(extension)]
