"""One pass over a source: decode and work on a pool of threads, results in order, memory bounded."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import NamedTuple, TypeVar

import pyarrow as pa

from conformal_cli.errors import DataError, counted, listed
from conformal_cli.io.formats.pieces import SAMPLE_ROWS, Piece, Request
from conformal_cli.io.source import Chunk, RemoteSource, Selection, Source
from conformal_cli.threads import default_threads, in_order
from conformal_cli.values.arrays import as_batch, conformed, empty_batch

Result = TypeVar("Result")


class TooManyRejects(DataError):
    """The one failure after which an output is kept: the rejects, which say what is wrong."""


@dataclass(eq=False, repr=False)
class Run:
    """Where a step's warnings, progress and bad rows go."""

    warn: Callable[[str], None]
    progress: Callable[[float], None] = lambda done: None
    reject: Callable[[pa.RecordBatch], None] | None = None
    threads: int = field(default_factory=default_threads)
    tally: Counter[str] = field(default_factory=Counter)
    # The checks that --allow, or the threshold, lets pass.
    allowed: frozenset[str] = frozenset()
    # The share of the rows that may go to `reject`.
    max_rejects: float = 1.0
    # In a preliminary pass, the run that reports.
    main: "Run | None" = None

    def preliminary(self) -> "Run":
        """For a pass before the last, which will meet the same bad rows and report them once."""
        reject = None if self.reject is None else _ignore
        return Run(_ignore, self.progress, reject, self.threads, allowed=self.allowed, main=self.main or self)


class Findings:
    """What the chunks of a pass have counted."""

    def __init__(self) -> None:
        self.tally: Counter[str] = Counter()

    def add(self, chunk: Chunk) -> None:
        self.merge(chunk)
        for rows in chunk.rejected:
            self.tally["rejected"] += rows.num_rows

    def merge(self, other: "Findings | Chunk") -> None:
        self.tally.update(other.tally)

    def rejects_exceed(self, share: float) -> bool:
        return self.tally["rejected"] / max(self._records, 1) > share

    @property
    def _records(self) -> int:
        return self.tally["rows"] + self.tally["broken"]

    def conclude(self, source: Source, run: Run) -> None:
        """After the whole source."""
        if self.rejects_exceed(run.max_rejects):
            raise TooManyRejects(
                f"{source.name}: {self.tally['rejected']:,} of {counted(self._records, 'row')} went to the --rejects "
                f"file, more than --max-rejects {run.max_rejects:g} allows. Mend the cause that its reject_reason gives"
            )
        source.finish(self.tally)
        run.tally = self.tally
        _warn_of_skipped_rows(source, run)


def _ignore(value: object) -> None:
    pass


def fold(
    source: Source,
    request: Request,
    work: Callable[[Chunk], Result],
    merge: Callable[[Result, Result], Result],
    run: Run,
) -> Result:
    """Every chunk's result merged into one. A table with no rows counts as one empty chunk."""
    results = scan(source, request, work, run, merge)
    for first_result in results:
        return reduce(merge, results, first_result)
    return work(Chunk(empty_batch(source.schema), source.name))


def scan(
    source: Source,
    request: Request,
    work: Callable[[Chunk], Result],
    run: Run,
    merge: Callable[[Result, Result], Result] | None = None,
) -> Iterator[Result]:
    """`work` for each chunk, in order. A source that works elsewhere may `merge` results before sending them."""
    if isinstance(source, RemoteSource):
        results, run.tally = source.run(_with_selection(source, request), work, merge)
        yield from results
        _warn_of_skipped_rows(source, run)
        return

    jobs = jobs_for(source, source.pieces, request, work, tolerant=run.reject is not None)
    finished = (job() for job in jobs if job) if source.run_inline else in_order(jobs, run.threads)
    findings = Findings()
    for result, chunk, share_done in finished:
        findings.add(chunk)
        for rows in chunk.rejected:
            assert run.reject is not None
            run.reject(rows)
        run.progress(share_done)
        yield result
    if run.main is not None and findings.rejects_exceed(run.main.max_rejects):
        # The step may not live to its last pass, so this one is repeated to write the rejects, and fails.
        deque(scan(source, request, work, run.main), maxlen=0)
    findings.conclude(source, run)


def _with_selection(source: Source, request: Request) -> Request:
    return request if source.selection is None else source.selection.widened(request)


class _Position(NamedTuple):
    """Where a piece ends, counting either all rows or only the skipped ones."""

    rows: int = 0
    part: int = 0
    rows_in_file: int = 0

    def in_part(self, part: int) -> "_Position":
        return self if part == self.part else _Position(self.rows, part, 0)

    def after(self, rows: int) -> "_Position":
        return _Position(self.rows + rows, self.part, self.rows_in_file + rows)


class _Link(NamedTuple):
    """How a piece learns where the one before it ends, and tells the next."""

    previous_end: Future[_Position]
    end: Future[_Position]

    @classmethod
    def before_first(cls) -> "_Link":
        link = cls(Future(), Future())
        link.end.set_result(_Position())
        return link

    def following(self) -> "_Link":
        return _Link(self.end, Future())

    def start(self, part: int, rows: int) -> _Position:
        """Waits for the earlier pieces, which the pool starts first."""
        start = self.previous_end.result().in_part(part)
        self.end.set_result(start.after(rows))
        return start

    def fail(self, error: BaseException) -> None:
        if not self.end.done():
            self.end.set_exception(error)


def jobs_for(
    source: Source,
    pieces: Callable[[Request], Iterator[Piece | None]],
    request: Request,
    work: Callable[[Chunk], Result],
    tolerant: bool,
) -> Iterator[Callable[[], tuple[Result, Chunk, float]] | None]:
    """A job gives the result of `work`, the chunk without its rows, and the share of the source that has been read."""
    used = set(request.columns or ()).difference(request.optional)

    def chunk_of(piece: Piece, read: _Link, skipped: _Link) -> Chunk:
        decoded = piece.decode()
        rows = decoded.batch.num_rows
        start, _, start_in_file = read.start(piece.part, rows)
        chunk = Chunk(decoded.batch, piece.file, piece.part, start, start_in_file, decoded.lines, source.decimal)
        chunk.tolerant = tolerant
        chunk.tally.update(rows=rows, blank_lines=decoded.blank_lines)
        source.complete(chunk)
        if decoded.broken:
            chunk.refuse(decoded.broken)
        if source.selection is not None:
            chunk.calibration = source.calibration(piece.part)
            source.selection.apply(chunk)
            chunk.skipped_before, _, chunk.skipped_before_in_file = skipped.start(piece.part, chunk.tally["skipped"])
        # Only now, since a part whose rows are all skipped need not have them.
        if len(chunk) and (lacking := used.intersection(piece.absent)):
            raise DataError(
                f"{piece.file} lacks {listed(sorted(lacking))}, which other parts have and this command uses. Add it, "
                "or leave the file out"
            )
        return chunk

    def job(piece: Piece, read: _Link, skipped: _Link) -> tuple[Result, Chunk, float]:
        try:
            chunk = chunk_of(piece, read, skipped)
        except BaseException as error:
            read.fail(error)
            skipped.fail(error)
            raise
        return work(chunk), replace(chunk, batch=None, lines=None), piece.done

    read = _Link.before_first()
    skipped = _Link.before_first()
    # A rejected row is written whole and as it was read, so all of its columns are needed.
    for piece in pieces(Request() if tolerant else _with_selection(source, request)):
        if piece is None:
            yield None
            continue
        read = read.following()
        skipped = skipped.following()
        yield partial(job, piece, read, skipped)


def _warn_of_skipped_rows(source: Source, run: Run) -> None:
    if source.selection is not None:
        for warning in source.selection.warnings(source.name, run.tally):
            run.warn(warning)
    if rejected := run.tally["rejected"]:
        run.warn(f"{counted(rejected, 'bad row')} of {source.name} went to the --rejects file")
    if blank_lines := run.tally["blank_lines"]:
        blanks = counted(blank_lines, "blank line")
        run.warn(f"skipped {blanks} in {source.name}; in a file of one column they may be missing values")


def select(source: Source, selection: Selection, run: Run) -> None:
    """Even the rows by which columns are found are then selected ones."""
    source.selection = selection
    if not selection.columns:
        return
    head = _selected_head(source, selection, selection.columns)
    if not head.tally["skipped"]:
        return
    if source.rereadable:
        source.selected_sample = _first_selected_rows(source, run.preliminary())
    elif len(head):
        # A stream cannot be searched ahead. If none of its first rows is selected, they show its columns even so.
        source.selected_sample = _selected_head(source, selection, source.schema.names).batch


def _selected_head(source: Source, selection: Selection, columns: list[str]) -> Chunk:
    head = source.first_rows(columns)
    # Bad rows are for the pass itself to report.
    head.tolerant = True
    selection.apply(head)
    return head


def _first_selected_rows(source: Source, run: Run) -> pa.RecordBatch:
    def first_of(chunk: Chunk) -> pa.RecordBatch:
        return conformed(chunk.batch.select(source.schema.names).slice(0, SAMPLE_ROWS), source.schema)

    batches = []
    rows = 0
    for batch in scan(source, Request(), first_of, run):
        if batch.num_rows:
            batches.append(batch)
            rows += batch.num_rows
        if rows >= SAMPLE_ROWS:
            break
    return as_batch(pa.Table.from_batches(batches, source.schema).slice(0, SAMPLE_ROWS))
