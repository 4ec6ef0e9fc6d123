"""Lists and removes the cache's entries, and holds it to its size limit.

The folder may hold other things, so only names of our own making are ever touched, and links are
not followed.
"""

import os
import re
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nvrtc_kernels.jit.entries import FILES, RECORD, entries_folder
from nvrtc_kernels.jit.lock import LOCK, LONGEST_WAIT_SECONDS

_OWN_FOLDER = re.compile(r"\w+-[0-9a-f]{32}")
_OWN_FILE = re.compile(
    r"{0}|\.({0})\.[0-9a-f]{{32}}|{1}".format("|".join(map(re.escape, FILES)), re.escape(LOCK))
)
_SLACK = 0.1  # of the limit: freed beyond it, so that the next writes need no scan

_lock = threading.Lock()
_room: dict[tuple[Path, int], float] = {}  # what this process may write before it looks again


class Stored(NamedTuple):
    folder: Path
    bytes: int
    used: float  # when, in seconds since the epoch
    is_whole: bool  # if not, it is being compiled, or its compiler died

    @property
    def name(self) -> str:
        return self.folder.name.rpartition("-")[0]

    @property
    def key(self) -> str:
        return self.folder.name.rpartition("-")[2]

    @property
    def is_in_progress(self) -> bool:
        return not self.is_whole and time.time() - self.used < LONGEST_WAIT_SECONDS


def list_entries(cache: Path) -> list[Stored]:
    """The least recently used first, without those that a process is still writing."""
    found = []
    with (
        suppress(FileNotFoundError, NotADirectoryError),
        os.scandir(entries_folder(cache)) as items,
    ):
        for item in items:
            if _OWN_FOLDER.fullmatch(item.name) and item.is_dir(follow_symlinks=False):
                with suppress(FileNotFoundError):  # another process has just removed it
                    found.append(_measure(Path(item.path)))
    settled = (each for each in found if not each.is_in_progress)
    return sorted(settled, key=lambda each: (each.used, each.folder.name))


def mark_used(folder: Path) -> None:
    with suppress(OSError):  # a hit needs no write
        os.utime(folder / RECORD)


def remove(entries: Iterable[Stored]) -> None:
    for entry in entries:
        with suppress(FileNotFoundError):
            for file in _own_files(entry.folder):
                Path(file).unlink(missing_ok=True)
        with suppress(OSError):  # it holds something else
            entry.folder.rmdir()


def beyond(entries: list[Stored], limit: float) -> list[Stored]:
    """The first of them, without which the rest would fit."""
    excess, chosen = sum(each.bytes for each in entries) - limit, []
    for entry in entries:
        if excess <= 0:
            break
        chosen.append(entry)
        excess -= entry.bytes
    return chosen


def hold_to_limit(cache: Path, limit: int, newest: Path, written: int) -> None:
    """After a write. The newest entry stays, even if it alone is too large."""
    with _lock, suppress(OSError):
        room = _room.get((cache, limit), 0) - written
        if room < 0:
            entries = list_entries(cache)
            room = limit - sum(each.bytes for each in entries)
            if room < 0:
                evicted = [x for x in beyond(entries, (1 - _SLACK) * limit) if x.folder != newest]
                remove(evicted)
                room += sum(each.bytes for each in evicted)
        # Other processes write too, so even a cache with room is looked at now and then.
        _room[cache, limit] = min(room, _SLACK * limit)


def _measure(folder: Path) -> Stored:
    files = {file.name: file.stat(follow_symlinks=False) for file in _own_files(folder)}
    times = (status.st_mtime for status in files.values() or [folder.stat()])
    used = files[RECORD].st_mtime if RECORD in files else max(times)
    return Stored(folder, sum(status.st_size for status in files.values()), used, RECORD in files)


def _own_files(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as items:
        return [x for x in items if _OWN_FILE.fullmatch(x.name) and not x.is_dir()]
