"""The outputs of one run, which are published together."""

import os
import re
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Self

from conformal_cli.errors import UsageError
from conformal_cli.storage.folder_output import FolderOutput
from conformal_cli.storage.locations import STANDARD_STREAM, is_remote, is_within, same_file, storage_errors
from conformal_cli.storage.managed_folders import refuse_output_in_table
from conformal_cli.storage.output import Output, Replacement

_DESCRIPTORS = {STANDARD_STREAM: 1, "/dev/stdout": 1, "/dev/stderr": 2}


class Outputs:
    """The outputs of one run. None replaces its predecessor until all are complete."""

    def __init__(self) -> None:
        self._outputs: dict[str, Output | FolderOutput] = {}
        self._inputs: list[str] = []

    def __enter__(self) -> Self:
        return self

    def protect(self, inputs: Collection[str], except_opened: bool = False) -> None:
        """Refuse to write over these. With `except_opened`, the outputs that are already open may."""
        self._inputs += inputs
        if not except_opened:
            for name in self._outputs:
                _refuse_overwriting(inputs, name)

    def open(self, name: str | None) -> Output:
        if name is None or name == "/dev/stdout":
            name = STANDARD_STREAM
        with storage_errors("write", _display_name(name)):
            self._check_place(name)
            self._outputs[name] = output = _new_output(name)
        return output

    def open_folder(self, name: str) -> FolderOutput:
        """`name` ends in a slash."""
        with storage_errors("write", name):
            self._check_place(name)
            self._outputs[name] = folder = FolderOutput(name)
        return folder

    def withdraw(self, output: Output | None) -> None:
        """Leave its predecessor as it is, whatever becomes of the other outputs."""
        for name in [name for name, opened in self._outputs.items() if opened is output]:
            self._outputs.pop(name).release()

    def _check_place(self, name: str) -> None:
        _refuse_overwriting(self._inputs, name)
        if self._is_taken(name):
            raise UsageError(f"{name} is named for two outputs. Give each its own file")
        for opened in self._outputs:
            for inner, outer in ((name, opened), (opened, name)):
                if outer.endswith("/") and is_within(inner, outer):
                    raise UsageError(f"{inner} lies in {outer}, which is replaced whole. Write it beside that folder")
        if _descriptor_of(name) is None:
            refuse_output_in_table(name)

    def _is_taken(self, name: str) -> bool:
        if name in self._outputs and name != os.devnull:
            return True
        if name == STANDARD_STREAM:
            return False
        return any(same_file(opened, name) for opened in self._outputs if opened != STANDARD_STREAM)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if kind is None:
                publish(self._outputs.values())
        finally:
            for output in self._outputs.values():
                output.release()


def publish(outputs: Collection[Output | FolderOutput]) -> None:
    for output in outputs:
        with storage_errors("write", output.name):
            output.prepare()
    with _signals_deferred():
        for output in outputs:
            with storage_errors("write", output.name):
                output.publish()


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """A signal mask would not do: another thread would take the signal, and its handler still run on this one."""
    arrived: list[int] = []
    handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                # Python cannot put back a handler that it did not set.
                if signal.getsignal(number) is not None:
                    handlers[number] = signal.signal(number, lambda number, frame: arrived.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for waiting in arrived:
            signal.raise_signal(waiting)


def _display_name(name: str) -> str:
    return "standard output" if name == STANDARD_STREAM else name


def _refuse_overwriting(inputs: Collection[str], name: str) -> None:
    if any(same_file(source, name) for source in inputs):
        raise UsageError(f"{_display_name(name)} is also an input, and would be overwritten. Write to another place")
    if name.endswith("/") and (held := next((source for source in inputs if is_within(source, name)), None)):
        raise UsageError(f"{name} holds the input {held}, and would be replaced. Write to another place")


def _new_output(name: str) -> Output:
    if (descriptor := _descriptor_of(name)) is not None:
        # Opening these by name would truncate a log that the shell appends to.
        return Output(_display_name(name), open(descriptor, "wb", buffering=0, closefd=False))
    if is_remote(name):
        from conformal_cli.storage.upload import upload_to

        return upload_to(name)
    is_special = os.path.exists(name) and not os.path.isfile(name)
    if is_special or not name or name.endswith("/"):
        # A FIFO or a device is written directly. A folder or an empty name gets the system's own error.
        return Output(name, open(name, "wb", buffering=0))
    return Replacement(name)


def _descriptor_of(name: str) -> int | None:
    if numbered := re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", name):
        return int(numbered[1])
    return _DESCRIPTORS.get(name)
