"""Local files, pipes and objects in a store: what their names tell, opening them, and noticing that one changes."""

import errno
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from typing import IO, Any

from msgspec import Struct

from conformal_cli.errors import ConformalError, StorageError, UsageError

CODECS = {".gz": "gzip", ".zst": "zstd"}
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# The mark of a folder that predict wrote.
RECEIPTS = "_conformal"

STANDARD_STREAM = "-"
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# Arrow raises a store's errors under many types, those of damaged data among them. Only their words tell.
_STORE_ERROR = re.compile(r"AWS Error|google::cloud::Status\(")
# These regions have buckets of their own, which the lookup does not see.
_SEPARATE_CLOUDS = ("cn-", "us-gov-", "us-iso", "eu-iso", "eusc-")


class Part(Struct, frozen=True):
    """`partitions` has every key=value folder of the path; `implied` names those that the user spelt out."""

    name: str
    partitions: dict[str, str | None] = {}
    implied: frozenset[str] = frozenset()
    in_folder: bool = False


def is_partition_folder(name: str) -> bool:
    return "=" in name[1:]


def suffixes(name: str) -> tuple[str, str | None]:
    """The extension under any compression, and that compression."""
    stem, extension = os.path.splitext(name.lower())
    if extension not in CODECS:
        return extension, None
    return os.path.splitext(stem)[1], CODECS[extension]


class Forbidden(StorageError):
    """For want of a right, which trying again will not mend."""


def is_remote(name: str) -> bool:
    address = re.match(r"([A-Za-z][A-Za-z0-9+]+)://([^/]*)", name)
    if address is None:
        return False
    scheme, bucket = address.groups()
    if scheme not in ("s3", "gs"):
        raise UsageError(f"{scheme}:// is not supported. Give a local path, or an s3:// or gs:// address")
    if re.search("[@:]", bucket) or re.search(r"\?[\w-]+=", name):
        raise UsageError(
            f"a {scheme}:// address must hold only a bucket and a key. Put credentials, region and endpoint "
            "in the standard environment variables"
        )
    return True


def store_of(name: str) -> tuple[Any, str]:
    """The filesystem of a remote name, and the path within it."""
    scheme, path = name.split("://", 1)
    identity = tuple(os.environ.get(variable) for variable in _SECRETS)
    region = s3_region(path.split("/")[0]) if scheme == "s3" else None
    return _store(scheme, s3_endpoint(), region, identity), path.rstrip("/")


@cache
def _store(scheme: str, endpoint: str | None, region: str | None, identity: object) -> Any:
    """`identity` only keys the cache, so that new credentials get a new connection."""
    from pyarrow import fs

    if scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=timedelta(minutes=1))
    return fs.S3FileSystem(region=region, endpoint_override=endpoint)


def s3_endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def s3_region(bucket: str) -> str:
    configured = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if s3_endpoint():
        return configured or "us-east-1"
    return _bucket_region(bucket, configured)


@cache
def _bucket_region(bucket: str, configured: str | None) -> str:
    """The bucket's own. AWS_REGION is often just where the job runs, and Arrow follows no redirect."""
    from pyarrow import fs

    if configured and configured.startswith(_SEPARATE_CLOUDS):
        return configured
    try:
        return fs.resolve_s3_region(bucket)
    except OSError:
        # A private network may reach the endpoint of its own region alone.
        if configured:
            return configured
        raise


def without_secrets(message: str) -> str:
    for secret in filter(None, map(os.environ.get, _SECRETS)):
        message = re.sub(rf"(?<![\w/.]){re.escape(secret)}(?![\w/])", "***", message)
    return re.sub(r"://[^/\s]*@", "://***@", message)


@contextmanager
def storage_errors(action: str, name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except Exception as error:
        if not isinstance(error, OSError) and not is_storage_fault(error):
            raise
        cause = without_secrets(getattr(error, "strerror", None) or str(error))
        denied = getattr(error, "errno", None) in (errno.EACCES, errno.EPERM) or "ACCESS_DENIED" in cause
        kind = Forbidden if denied else StorageError
        raise kind(f"cannot {action} {name}: {cause}") from None


def is_storage_fault(error: BaseException) -> bool:
    """Whether the bytes could not be reached, rather than understood."""
    if isinstance(error, ConformalError):
        return False
    return bool(getattr(error, "errno", None) or _STORE_ERROR.search(str(error)))


def display_name(name: str) -> str:
    return "standard input" if name == STANDARD_STREAM else name


def open_input(name: str) -> IO[bytes]:
    with storage_errors("read", display_name(name)):
        if name == STANDARD_STREAM:
            return open(0, "rb", buffering=0, closefd=False)
        if is_remote(name):
            store, path = store_of(name)
            return store.open_input_file(path)
        return open(name, "rb", buffering=0)


def read_whole(name: str) -> bytes:
    with open_input(name) as stream, storage_errors("read", display_name(name)):
        content = stream.read()
        # An object's size and its bytes come in two requests.
        if is_remote(name) and _stamp_of(stream) != current_stamp(name):
            raise _changed_while_read(name)
        return content


def _stamp_of(opened: Any) -> tuple[object, ...]:
    """What tells the version of an object that was opened from any other."""
    details = opened.metadata()
    return opened.size(), details.get("ETag"), details.get("generation")


def current_stamp(name: str) -> tuple[object, ...]:
    with open_input(name) as stream:
        return _stamp_of(stream)


def _changed_while_read(name: str) -> StorageError:
    return StorageError(
        f"{display_name(name)} changed while it was being read. Run again once it is complete; to follow a file that "
        "grows, pipe it in"
    )


def exists(name: str) -> bool:
    if not is_remote(name):
        return os.path.exists(name)
    return _type_in_store(name) != "NotFound"


def is_file(name: str) -> bool:
    """Whether it is there, and no folder."""
    if not is_remote(name):
        return os.path.exists(name) and not os.path.isdir(name)
    return _type_in_store(name) == "File"


def _type_in_store(name: str) -> str:
    with storage_errors("read", name):
        store, path = store_of(name)
        return store.get_file_info(path).type.name


def names_in(folder: str) -> list[str]:
    """Empty where there is no such folder."""
    with storage_errors("read", folder):
        if not is_remote(folder):
            return os.listdir(folder or "/") if os.path.isdir(folder or "/") else []
        from pyarrow import fs

        store, path = store_of(folder)
        return [info.base_name for info in store.get_file_info(fs.FileSelector(path, allow_not_found=True))]


def is_within(name: str, folder: str) -> bool:
    """Whether it is the local folder itself, or lies anywhere under it."""
    if name == STANDARD_STREAM or is_remote(name):
        return False
    return f"{os.path.realpath(name)}/".startswith(os.path.join(os.path.realpath(folder), ""))


def is_pipe(name: str) -> bool:
    """Whether the input can be read only once."""
    if name == STANDARD_STREAM:
        return True
    if is_remote(name):
        return False
    with storage_errors("read", name):
        return not stat.S_ISREG(os.stat(name).st_mode)


def spooled(stream: IO[bytes], name: str) -> IO[bytes]:
    """A copy that can be read again, in a temporary file that has no name and so cannot be left behind."""
    keeping = partial(storage_errors, f"keep a temporary copy (see TMPDIR) of {name} in", tempfile.gettempdir())
    with keeping():
        copy = tempfile.TemporaryFile()  # noqa: SIM115
    # A fault in reading is not the temporary folder's, and is left to the caller.
    while block := stream.read(2**20):
        with keeping():
            copy.write(block)
    with keeping():
        copy.seek(0)
    return copy


def same_file(input_name: str, output_name: str) -> bool:
    """A dash means standard input in the one, and standard output in the other."""
    if is_remote(input_name) or is_remote(output_name):
        return input_name == output_name
    try:
        input_status = os.stat(0 if input_name == STANDARD_STREAM else input_name)
        if not stat.S_ISREG(input_status.st_mode):
            return False
        output_status = os.stat(1 if output_name == STANDARD_STREAM else output_name)
    except OSError:
        # One of them does not exist yet, so only their paths can tell.
        if STANDARD_STREAM in (input_name, output_name):
            return False
        return os.path.realpath(input_name) == os.path.realpath(output_name)
    return os.path.samestat(input_status, output_status)


class Version:
    """A file as it stood when the run began; an object, when it was first opened."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.remote = is_remote(name)
        # None for an object that has not been opened, and empty for a pipe, which has no version.
        self._stamp = None if self.remote else self._now()

    def _now(self) -> tuple[object, ...]:
        with storage_errors("read", display_name(self._name)):
            if self.remote:
                return current_stamp(self._name)
            status = os.stat(0 if self._name == STANDARD_STREAM else self._name)
        if not stat.S_ISREG(status.st_mode):
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def check(self) -> None:
        if self._stamp is None:
            self._stamp = self._now()
        elif self._stamp and self._now() != self._stamp:
            raise _changed_while_read(self._name)

    @contextmanager
    def as_cause(self) -> Iterator[None]:
        """If reading fails and the file has changed, report the change in place of the damage that it caused."""
        try:
            yield
        except Exception:
            if self._stamp:
                self.check()
            raise
