"""The `conformal` process: signals, start-up and exit."""

import ctypes
import gc
import os
import signal
import sys

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def _stop(number: int, frame: object) -> None:
    # A second signal must not break off the removal of temporary files.
    for other in _STOPPING:
        signal.signal(other, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _keep_freed_memory() -> None:
    """glibc hands each chunk's arrays back to the kernel, and faults them in again for the next chunk."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_MMAP_THRESHOLD, 2**24)
        mallopt(_TRIM_THRESHOLD, 2**26)


def main() -> None:
    for number in _STOPPING:
        # nohup and background jobs start with some ignored, on purpose.
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _stop)
    # Each of these saves tens of milliseconds of start-up on work that no command needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)
    _keep_freed_memory()
    try:
        from conformal_cli.cli.app import run

        status = 0
        run(sys.argv[1:])
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError as error:
            status = status or (141 if isinstance(error, BrokenPipeError) else 1)
    # Outputs are closed by now. Unloading Arrow is slow, and would wait for any thread still at work.
    os._exit(status)


if __name__ == "__main__":
    main()
