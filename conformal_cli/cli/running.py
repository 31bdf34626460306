"""Running a command: its messages and progress on standard error, and the exit code of its outcome."""

import math
import os
import shlex
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from conformal_cli.cli.commands import COMMANDS, as_keywords, flags_of
from conformal_cli.errors import MODEL_OUTPUTS, ConformalError, MissingColumns, NotProbability
from conformal_cli.listener import LISTENER, Listener
from conformal_cli.options import require
from conformal_cli.render.view import plain_text, printable

if TYPE_CHECKING:
    from rich.progress import Progress

_PROGRESS_AFTER_SECONDS = 0.7

_CHECK_FAILED = 4
_CLOSED_PIPE = 141
_STANDARD_STREAM = "-"

_LONE_PROBABILITY = "a lone column is the probability of the positive class, not of the predicted one"
_READY_MADE = "ready-made scores: higher is worse, already compared with the truth"


def exit_code(name: str, parsed: Mapping[str, Any], arguments: Sequence[str]) -> int:
    """`arguments` are the command line as it was typed."""
    if not COMMANDS[name].takes_jobs or not parsed["inputs"]:
        return _exit_code_of_call(name, parsed, arguments)
    codes = [_exit_code_of_call(name, {**parsed, "inputs": [job]}, arguments) for job in parsed["inputs"]]
    # The lower a code, the less was done.
    return min(filter(None, codes), default=0)


def _exit_code_of_call(name: str, parsed: Mapping[str, Any], arguments: Sequence[str]) -> int:
    listener = _TerminalListener(parsed.get("quiet", False), parsed.get("verbose", False))
    token = LISTENER.set(listener)
    try:
        result = _called(name, parsed)
        if COMMANDS[name].takes_jobs:
            return int(result.exit_code)
        return _CHECK_FAILED if COMMANDS[name].failed(result) else 0
    except BrokenPipeError:
        return _CLOSED_PIPE
    except Exception as error:
        listener.make_room()
        if parsed.get("debug"):
            traceback.print_exc()
        return _explained(error, parsed, arguments)
    finally:
        listener.make_room()
        LISTENER.reset(token)


def _called(name: str, parsed: Mapping[str, Any]) -> Any:
    require(not (parsed.get("quiet") and parsed.get("verbose")), "--quiet and --verbose exclude each other. Choose one")
    command = COMMANDS[name]
    given = as_keywords(flags_of(command), parsed)
    keywords = {keyword: value for keyword, value in given.items() if keyword in command.keywords.names}
    if "output" in command.keywords.names:
        keywords.setdefault("output", _STANDARD_STREAM)
    function = getattr(import_module(f"conformal_cli.commands.{name}"), name)
    if command.inputs is None:
        return function(**keywords)
    if command.takes_jobs:
        require(parsed["inputs"], "name a job file. --help says what it holds")
        return function(*parsed["inputs"], **keywords)
    require(parsed["inputs"] or not os.isatty(0), "name an input file, or pipe one in. --help shows examples")
    return function(parsed["inputs"] or [_STANDARD_STREAM], **keywords)


def _explained(error: Exception, parsed: Mapping[str, Any], arguments: Sequence[str]) -> int:
    if isinstance(error, ConformalError):
        say("check failed" if error.exit_code == _CHECK_FAILED else "error", str(error))
        for flags in _completions(error, parsed):
            _offer(flags, parsed, arguments)
        return error.exit_code
    if isinstance(error, MemoryError):
        say("error", "out of memory. Lower --threads, or split the input")
    else:
        say("internal error", f"{type(error).__name__}: {error}. Run again with --debug to see where")
    return 1


def _completions(error: ConformalError, parsed: Mapping[str, Any]) -> Sequence[str]:
    if isinstance(error, MissingColumns):
        return error.completions
    by_names_alone = not any(parsed.get(name) for name in ("probs", "method", "threshold"))
    return MODEL_OUTPUTS if isinstance(error, NotProbability) and by_names_alone else ()


def _offer(flags: str, parsed: Mapping[str, Any], arguments: Sequence[str]) -> None:
    """A wrong column under these two flags would be read without an error, so their lines say what they take."""
    heading = "fill in"
    calibrates = not parsed.get("threshold")
    if calibrates and "--probs COL" in flags:
        heading += f" ({_LONE_PROBABILITY})"
    elif calibrates and "--score-column COL" in flags and "outlier" not in (parsed.get("method") or ()):
        heading += f" ({_READY_MADE})"
        if not parsed.get("per_class"):
            arguments = _without_label(arguments)
            flags = flags.removeprefix("--label COL ")
    say(heading, f"conformal {shlex.join(arguments)} {flags}")


def _without_label(arguments: Sequence[str]) -> list[str]:
    pairs = pairwise(["", *arguments])
    return [word for before, word in pairs if before != "--label" and word.partition("=")[0] != "--label"]


def say(kind: str, message: str) -> None:
    _write(f"conformal: {kind}: {printable(message)}\n")


def _write(text: str) -> None:
    # With standard error closed, the exit code is all that is left to speak with.
    with suppress(OSError, AttributeError):
        sys.stderr.write(text)


class _TerminalListener(Listener):
    """Off a terminal, success is silent unless `verbose`."""

    def __init__(self, quiet: bool, verbose: bool) -> None:
        self._quiet = quiet
        self._verbose = verbose
        self._watched = os.isatty(2) and not quiet and not verbose
        self._bar_from = time.monotonic() + _PROGRESS_AFTER_SECONDS
        self._bar: Progress | None = None

    def warn(self, message: str) -> None:
        if not self._quiet:
            self.alert("warning", message)

    def alert(self, kind: str, message: str) -> None:
        self._stop_bar()
        say(kind, message)

    def summary(self, view: Callable[[], Any]) -> None:
        self._stop_bar()
        if self._verbose:
            _write(plain_text(view()))
        elif self._watched:
            from rich.console import Console

            from conformal_cli.render.terminal import show

            show(view(), Console(stderr=True, highlight=False))

    def progress(self, done: float) -> None:
        if self._watched and self._bar is None and time.monotonic() > self._bar_from:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

            columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bar.add_task("", total=None)
            self._bar.start()
        if self._bar is not None and done:
            self._bar.update(self._bar.task_ids[0], total=1, completed=done)

    def make_room(self) -> None:
        self._stop_bar()
        self._bar_from = math.inf

    def _stop_bar(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar = None
