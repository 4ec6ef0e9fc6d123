"""Lets one process compile a kernel while the others that want it wait.

This only saves work. Entries are safe to write twice, so every failure here means "go ahead".
"""

import fcntl
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK = ".lock"
HEARTBEAT_SECONDS = 0.5
SILENCE_SECONDS = 10.0  # a holder that is quiet this long has been stopped
LONGEST_WAIT_SECONDS = 300.0
_POLL_SECONDS = 0.02

_log = logging.getLogger("nvrtc_kernels")


@contextmanager
def compile_lock(folder: Path) -> Iterator[None]:
    """Holds the entry's lock if it can be had, and touches it to show signs of life."""
    path = folder / LOCK
    try:
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:
        yield
        return
    finished = threading.Event()
    heart = threading.Thread(target=_beat, args=(lock, finished), daemon=True)
    try:
        if _wait_for(lock, folder):
            heart.start()
        yield
    finally:
        finished.set()
        if heart.ident is not None:
            heart.join()
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough after a fork
                path.unlink()
        os.close(lock)


def _wait_for(lock: int, folder: Path) -> bool:
    started = last_heard = time.monotonic()
    last_beat = None
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            now, beat = time.monotonic(), os.fstat(lock).st_mtime_ns
        except OSError:  # a file system without locks
            return False
        if beat != last_beat:
            last_heard, last_beat = now, beat
        if now - last_heard > SILENCE_SECONDS or now - started > LONGEST_WAIT_SECONDS:
            _log.warning(
                "Waited %.0f s for another process to compile %s; compiling it here instead.",
                now - started,
                folder.name,
            )
            return False
        time.sleep(_POLL_SECONDS)


def _beat(lock: int, finished: threading.Event) -> None:
    with suppress(OSError):
        while not finished.wait(HEARTBEAT_SECONDS):
            os.utime(lock)
