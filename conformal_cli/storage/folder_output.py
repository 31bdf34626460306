"""A folder of parts that replaces its predecessor whole or not at all."""

import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from conformal_cli.errors import StorageError, UsageError, listed
from conformal_cli.storage.locations import is_remote, is_within, storage_errors
from conformal_cli.storage.names import RECEIPTS
from conformal_cli.storage.output import Claim, Output, flush_to_disk, inherit_access

# Each part has a receipt, by which a later run can tell parts from files that are not its to delete. A receipt
# is an empty file, since Polars refuses a folder that holds any other kind beside the parts.
_RECEIPT = re.compile(rf"{RECEIPTS}/[0-9a-f]{{16}}")


class FolderOutput:
    """Filled under a hidden name beside the target. The old folder is moved aside only once the new one is whole."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._target = os.path.realpath(name)
        self._refuse_unmovable()
        self._claim = Claim(self._target, name)
        stem = self._claim.path.removesuffix(".partial")
        self._new = f"{stem}.new.partial"
        self._old = f"{stem}.old.partial"
        self._lock = threading.Lock()
        self._released = False
        try:
            # A run that was killed may have left either.
            self._tidy()
            self._refuse_other_files()
            os.mkdir(self._new)
            with _opened(self._new) as descriptor:
                inherit_access(descriptor, self._target)
        except BaseException:
            self.release()
            raise

    def _refuse_unmovable(self) -> None:
        if is_remote(self.name):
            raise UsageError(
                f"{self.name}: a store cannot replace a folder in one step. Name one object, or write a local folder "
                "and copy it there"
            )
        if os.path.ismount(self._target) or is_within(os.curdir, self._target):
            raise UsageError(
                f"{self.name} is a mount point or holds the working folder, so it cannot be replaced. Name a new "
                "folder in it"
            )

    def _refuse_other_files(self) -> None:
        if os.path.exists(self._target) and (others := _others_in(self._target)):
            raise UsageError(
                f"{self.name} holds files that predict did not write, and replacing it would delete them: "
                f"{listed(others, 3)}. Name a new folder, or move them"
            )

    @contextmanager
    def part(self, path: str) -> Iterator[Output]:
        """A new file, on disk when the block ends. Any thread or forked process may ask for one."""
        name = os.path.join(self.name, path)
        staged = os.path.join(self._new, path)
        with storage_errors("write", name):
            with self._lock:
                if self._released:
                    raise StorageError(f"cannot write {name}: the run has ended")
                os.makedirs(os.path.dirname(staged), exist_ok=True)
                stream = open(staged, "xb", buffering=0)  # noqa: SIM115
            with stream:
                yield Output(name, stream)
                flush_to_disk(stream.fileno())

    def prepare(self) -> None:
        parts = list(_files_in(self._new))
        Path(self._new, RECEIPTS).mkdir()
        for path, size in parts:
            Path(self._new, _receipt_for(path, size)).touch()
        for folder, _, _ in os.walk(self._new):
            with _opened(folder) as descriptor:
                flush_to_disk(descriptor)
        self._claim.check()
        self._refuse_other_files()

    def publish(self) -> None:
        with suppress(FileNotFoundError):
            os.rename(self._target, self._old)
        os.rename(self._new, self._target)

    def release(self) -> None:
        with self._lock:
            self._released = True
        with suppress(OSError, StorageError):
            if self._claim.is_held():
                self._tidy()
        self._claim.release()

    def _tidy(self) -> None:
        if os.path.exists(self._old):
            if os.path.exists(self._target):
                _remove_parts(self._old)
            else:
                os.rename(self._old, self._target)
        with suppress(FileNotFoundError):
            shutil.rmtree(self._new)


@contextmanager
def _opened(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _files_in(folder: str, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Paths and sizes. A link counts as a file."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _files_in(entry.path, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name, entry.stat(follow_symlinks=False).st_size


def _receipt_for(path: str, size: int) -> str:
    import hashlib

    digest = hashlib.sha256(os.fsencode(f"{size} {path}")).hexdigest()
    return f"{RECEIPTS}/{digest[:16]}"


def _others_in(folder: str) -> list[str]:
    files = dict(_files_in(folder))
    others = [path for path, size in files.items() if _receipt_for(path, size) not in files]
    return sorted(path for path in others if files[path] or not _RECEIPT.fullmatch(path))


def _remove_parts(folder: str) -> None:
    """A file that slipped in after the last check is kept, and so is the folder."""
    others = _others_in(folder)
    parts = dict(_files_in(folder)).keys() - others
    # Receipts go last, so that a run which is killed here leaves the next one able to finish.
    for path in sorted(parts, key=lambda path: path.startswith(f"{RECEIPTS}/")):
        os.unlink(os.path.join(folder, path))
    if others:
        raise StorageError(f"{folder} holds {listed(others, 3)}, which came while a run replaced it. Move them out")
    for inner, _, _ in os.walk(folder, topdown=False):
        os.rmdir(inner)
