"""One pass over a source of many files, each read and worked on by a worker of its own."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeAlias, TypeVar

import pyarrow as pa

from conformal_cli.formats.pieces import Request
from conformal_cli.processes import Task, can_fork, forked
from conformal_cli.sources.chunk import Chunk
from conformal_cli.sources.scan import Findings, Run, jobs_for
from conformal_cli.sources.source import Source
from conformal_cli.storage.locations import is_pipe, is_remote
from conformal_cli.threads import WORKERS_PER_STREAM, in_order

Result = TypeVar("Result")
# Takes the work for each chunk of one part, and gives the results in order.
PartScan: TypeAlias = Callable[[Callable[[Chunk], Result]], Iterator[Result]]
# What a chunk has counted, its bad rows, and the share of its part that has been read.
_Report: TypeAlias = tuple[Findings, list[pa.RecordBatch], float]

_HELD_REJECT_BYTES = 2**20
_PROGRESS_SECONDS = 0.2


def scan_parts(
    source: Source, parts: int, request: Request, handle: Callable[[int, PartScan[Result]], None], run: Run
) -> None:
    """`handle` is given each part's place and scan, perhaps in another process.

    Errors, bad rows, counts and warnings are those of `scan`.
    """
    workers = min(run.threads, parts)
    # With fewer parts than threads, each part gets several.
    threads = min(run.threads // workers, WORKERS_PER_STREAM)

    def scan(place: int, report: Callable[[_Report], None], work: Callable[[Chunk], Result]) -> Iterator[Result]:
        jobs = jobs_for(source, partial(source.pieces_of, place), request, work, tolerant=run.reject is not None)
        finished = in_order(jobs, threads) if threads > 1 else (job() for job in jobs if job)
        for result, chunk, share_done in finished:
            findings = Findings()
            findings.add(chunk)
            report((findings, chunk.rejected, share_done))
            yield result

    def task(place: int, report: Callable[[_Report], None]) -> None:
        handle(place, partial(scan, place, report))

    # A store's connections cannot be shared with a copy, and a worker that waits on a pipe could outlive the run.
    plain_files = not any(is_remote(name) or is_pipe(name) for name in source.files)
    if workers > 1 and plain_files and can_fork():
        with forked(task, workers) as task_elsewhere:
            findings = _gathered(task_elsewhere, parts, workers, run)
    else:
        findings = _gathered(task, parts, workers, run)
    findings.conclude(source, run)


def _gathered(task: Task[_Report], count: int, workers: int, run: Run) -> Findings:
    parts = [_PartState(run.reject) for _ in range(count)]

    def stop_from(place: int) -> None:
        for part in parts[place:]:
            part.stop()

    def work_on(place: int) -> None:
        part = parts[place]
        part.leave_if_stopped()
        try:
            task(place, part.take)
        except BaseException:
            # Earlier parts go on, since one of them may hold the first fault.
            stop_from(place)
            raise

    findings = Findings()
    pool = ThreadPoolExecutor(workers)
    try:
        futures = [pool.submit(work_on, place) for place in range(count)]
        for place, part in enumerate(parts):
            part.turn.set()
            while wait([futures[place]], _PROGRESS_SECONDS).not_done:
                run.progress((place + part.done) / count)
            futures[place].result()
            part.pass_on_rejects()
            findings.merge(part.findings)
            run.progress((place + 1) / count)
    finally:
        stop_from(0)
        pool.shutdown(wait=False, cancel_futures=True)
    return findings


class _PartState:
    """What one part has reported. Its bad rows wait for those of the parts before it."""

    def __init__(self, reject: Callable[[pa.RecordBatch], None] | None) -> None:
        self._reject = reject
        self._rejected: list[pa.RecordBatch] = []
        self._stopped = False
        self.findings = Findings()
        self.done = 0.0
        self.turn = threading.Event()

    def take(self, report: _Report) -> None:
        findings, rejected, self.done = report
        self.findings.merge(findings)
        self._rejected += rejected
        holds_too_much = sum(rows.nbytes for rows in self._rejected) > _HELD_REJECT_BYTES
        if holds_too_much:
            self.turn.wait()
        self.leave_if_stopped()
        if holds_too_much:
            self.pass_on_rejects()

    def pass_on_rejects(self) -> None:
        for rows in self._rejected:
            assert self._reject is not None
            self._reject(rows)
        self._rejected = []

    def stop(self) -> None:
        self._stopped = True
        self.turn.set()

    def leave_if_stopped(self) -> None:
        if self._stopped:
            raise CancelledError
