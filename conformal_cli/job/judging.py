"""What the other commands make of the history: reports, tallies and the next threshold.

Each result is kept under a name that says what it was made from, so a run works only on the weeks that changed.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import pyarrow as pa

from conformal_cli.commands.calibrate import calibrate
from conformal_cli.commands.keywords import REPORT
from conformal_cli.commands.report import report
from conformal_cli.commands.session import Session
from conformal_cli.core import Array
from conformal_cli.errors import DataError
from conformal_cli.job.alarms import period_of, period_start, summed, tallies_of
from conformal_cli.job.history import Joining, is_labelled
from conformal_cli.job.intake import reading_back
from conformal_cli.job.settings import Job, Model, Table, only, without
from conformal_cli.job.store import ID, ROW, TIME, Store, StoredRows, Tally, signature
from conformal_cli.kinds.steps.checking import check_later
from conformal_cli.monitor.adapt import adapt_to
from conformal_cli.options import AdaptOptions, ReadOptions
from conformal_cli.threshold import Threshold
from conformal_cli.values.arrays import to_numpy
from conformal_cli.version import __version__

_GATES = ("check", "fail_under", "max_size", "min_labels")
_RECENT_PERIODS = 7
# The first microsecond of a stretch of time, and the first after it.
Span = tuple[int, int]


def _week_span(week: int) -> Span:
    return period_start(week, "week"), period_start(week + 1, "week")


def _within(span: Span) -> tuple[Collection[str], Callable[[pa.RecordBatch], Array]]:
    def chosen(rows: pa.RecordBatch) -> Array:
        times = to_numpy(rows.column(TIME))
        return (times >= span[0]) & (times < span[1])

    return [TIME], chosen


class Judge:
    def __init__(self, job: Job, store: Store, joining: Joining) -> None:
        self._job, self._store, self._joining = job, store, joining
        self._weeks = store.state.weeks
        self._tallied: set[str] = set()

    def _weeks_of(self, histories: Collection[str], span: Span | None = None) -> list[int]:
        weeks = [number for number, week in self._weeks.items() if not week.parts.keys().isdisjoint(histories)]
        if span is None:
            return weeks
        return [week for week in weeks if period_of(span[0], "week") <= week <= period_of(span[1] - 1, "week")]

    def _files(self, histories: Collection[str], weeks: Sequence[int]) -> list[str]:
        return [part.file for week in weeks for name, part in self._weeks[week].parts.items() if name in histories]

    def _options(self, threshold: Threshold) -> Table:
        return reading_back(self._job, threshold, self._joining.labels)

    def _report(
        self,
        threshold: Threshold,
        histories: Collection[str],
        weeks: Sequence[int],
        options: Table,
        span: Span | None = None,
        hidden: Collection[str] = (),
    ) -> dict[str, Any]:
        options = self._options(threshold) | options
        truth = list(dict.fromkeys(filter(None, (self._weeks[week].truth for week in weeks))))
        if truth:
            options |= {"truth": list(map(self._store.path, truth)), "missing_label": self._joining.missing_label}
        with closing(StoredRows(self._store, self._files(histories, weeks), hidden, span and _within(span))) as rows:
            return report(rows, threshold, **options).to_dict()

    # Reports

    def made_from(self, histories: Collection[str]) -> str:
        """Of everything that a report on these depends on, but its threshold."""
        job = self._job
        files = self._files(histories, self._weeks_of(histories))
        return signature(files, job.report, job.predicting, job.every, job.time, __version__)

    def _shown(self, histories: Collection[str], weeks: Sequence[int]) -> Table:
        """The user's keywords. No gate can be passed before the first label."""
        parts = [part for week in weeks for name, part in self._weeks[week].parts.items() if name in histories]
        options = without(self._job.report, *only(self._job.report, ReadOptions))
        return options if any(part.labelled for part in parts) else without(options, *_GATES)

    def whole_report(self, threshold: Threshold, histories: Collection[str]) -> dict[str, Any]:
        weeks = self._weeks_of(histories)
        return self._report(threshold, histories, weeks, self._shown(histories, weeks) | {"every": self._job.every})

    def recent_report(self, threshold: Threshold, histories: Collection[str], periods: Sequence[int]) -> dict[str, Any]:
        """On the latest of these `periods`, with no gates."""
        recent, every = sorted(set(periods))[-_RECENT_PERIODS:], self._job.every
        span = (period_start(recent[0], every), period_start(recent[-1] + 1, every)) if recent else None
        weeks = self._weeks_of(histories, span)
        return self._report(threshold, histories, weeks, without(self._shown(histories, weeks), *_GATES), span)

    def tallies(self, model: Model, raw: bool) -> list[Tally]:
        """Of the results as they were issued or, if `raw`, as the calibrated threshold would have made them."""
        state, options = self._store.state, {"every": self._job.every}
        hidden = self._added_columns(model.history) if raw else ()
        tallies = []
        for week in self._weeks_of([model.history]):
            part = self._weeks[week].parts[model.history]
            if part.labelled:
                key = signature(part.file, self._weeks[week].truth, raw, self._job.every, __version__)
                if key not in state.tallies:
                    content = self._report(model.threshold, [model.history], [week], options, hidden=hidden)
                    state.tallies[key] = tallies_of(content, self._job.every)
                self._tallied.add(key)
                tallies += state.tallies[key]
        return summed(tallies)

    def forget_other_tallies(self) -> None:
        state = self._store.state
        state.tallies = {key: tallies for key, tallies in state.tallies.items() if key in self._tallied}

    def _added_columns(self, history: str) -> set[str]:
        pieces = [piece for own in self._store.state.scores.values() for piece in own.pieces]
        return {name for piece in pieces if piece.history == history for name in piece.added}

    # The next threshold

    def replays(self, model: Model) -> list[Callable[[], str]]:
        """The stretches of a replay. Each goes on from the one before, and gives the path of its threshold."""
        every = self._job.every
        spans = [_week_span(week) for week in self._weeks_of([model.history])]
        if every == "month":
            months = sorted({period_of(time, every) for start, end in spans for time in (start, end - 1)})
            spans = [(period_start(month, every), period_start(month + 1, every)) for month in months]
        steps: list[Callable[[], str]] = []
        before = None
        for span in spans:
            weeks = self._weeks_of([model.history], span) if every == "month" else [period_of(span[0], "week")]
            if any(self._weeks[week].parts[model.history].labelled for week in weeks):
                files = self._files([model.history], weeks)
                file = f"{signature(before, files, span, every, __version__)}.json"
                steps.append(partial(self._store.derived, file, partial(self._replayed, model, before, files, span)))
                before = file
        return steps

    def _replayed(self, model: Model, before: str | None, files: Sequence[str], span: Span) -> str:
        threshold = model.threshold if before is None else Threshold.load(self._store.path(before))
        with (
            closing(StoredRows(self._store, files, where=_within(span))) as rows,
            Session(REPORT, rows, self._options(threshold)) as session,
        ):
            source, flags = session.source(threshold)
            adapted = adapt_to(source, threshold, flags, AdaptOptions(every=self._job.every), session.run)
            if failure := check_later(source.name, threshold, session.run):
                raise failure
        return adapted.threshold.to_json()

    def calibrated(self, first: Threshold, until: str | None = None) -> str:
        """The file of a threshold from the past and from what the job has predicted, read as `first` read the past."""
        job, store = self._job, self._store
        assert job.calibrate is not None and store.state.past is not None
        past, reading = store.state.past.pieces[0], only(job.calibrate, ReadOptions)
        # Forecasts that await their labels show which labels are late, and so where the next forecasts start.
        uses_unlabelled = first.series_history is not None
        every_part = [part for week in self._weeks.values() for part in week.parts.values()]
        parts = [part for part in every_part if part.labelled or uses_unlabelled]
        evidence = [part.file if uses_unlabelled else part.evidence for part in parts]
        file = f"{signature(evidence, job.calibrate, job.shared, until, __version__)}.json"

        def calibrate_afresh() -> str:
            if not parts:
                raise DataError("no row of the history has a label, so there is nothing to calibrate on")
            columns = {*store.batch(past).schema.names, *self._joining.labels} - {ID, ROW, TIME}
            labels = self._joining.labels or past.labels
            where = labels, lambda rows: is_labelled([rows.column(name) for name in labels])
            options = without(calibrating(job), *reading, "missing_label") | ({"until": until} if until else {})
            options |= {name: self._options(first).get(name) for name in ("id", "label") if name in options}
            with closing(
                StoredRows(store, [part.file for part in parts], where=None if uses_unlabelled else where)
            ) as rows:
                rows.schema = pa.schema([field for field in rows.schema if field.name in columns])
                return calibrate(rows, **options).to_json()

        store.derived(file, calibrate_afresh)
        return file


def calibrating(job: Job) -> Table:
    """The keywords of [calibrate], which takes a time only for forecasts or to choose rows."""
    assert job.calibrate is not None
    options = job.shared | without(job.calibrate, "history")
    if options.keys() & {"series", "origin", "step", "origin_at", "since", "until"}:
        return options | {"time": job.time}
    return without(options, "time_format")
