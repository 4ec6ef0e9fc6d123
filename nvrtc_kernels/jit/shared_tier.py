"""A second cache at any fsspec URL, through which a fleet compiles each kernel once.

    <url>/<name>-<key>.v1.zip    a bundle of one kernel

It only saves work, so whatever goes wrong here costs a bounded wait and one warning.
"""

import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from nvrtc_kernels.core import settings
from nvrtc_kernels.core.errors import BundleError
from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.jit import bundle
from nvrtc_kernels.jit.entries import entry_name, make_folder, write_file
from nvrtc_kernels.jit.render import Unit

REQUEST_SECONDS = 2.0  # about a compile, so a tier that is always slower is of no use
PATIENCE_SECONDS = 10.0  # beyond that, over all of a process's requests

_MOST_BYTES = 32 * 2**20
_SECRET_MARKS = "@?#"  # what ends a URL's user and password, or starts its query

_Answer = TypeVar("_Answer")
_lock = threading.Lock()
_tiers: dict[str, "SharedTier"] = {}


class SharedTier:
    def __init__(self, url: str) -> None:
        self._url = url
        # A password may hold any character, so no part of such a URL is safe to show. Errors may
        # quote any part of it too.
        self._is_secret = any(mark in url for mark in _SECRET_MARKS)
        self._patience = PATIENCE_SECONDS
        self._is_up = self._is_writable = True
        self._has_warned = False
        self._holds: dict[str, bool] = {}  # by id, as far as we have seen

    def fetch(self, unit: Unit) -> Kernel | None:
        name = _object_name(unit)
        try:
            content = self._ask(lambda files, root: _download(files, f"{root}/{name}"))
            kernel = bundle.Bundle(content, Path(name)).kernel(unit.id) if content else None
            if content is not None and kernel is None:
                raise BundleError(f"{name} lacks its kernel")
        except BundleError:
            self._warn(f"holds a damaged {name}, which is compiled again")
            kernel = None
        except Exception as error:  # each file system has errors of its own
            self._is_up = False
            self._warn(f"cannot be read, and this process goes on without it ({self._why(error)})")
            return None
        self._holds[unit.id] = kernel is not None
        return kernel and replace(kernel, path=None)

    def offer(self, unit: Unit, kernel: Kernel) -> None:
        """Stores the kernel, unless the tier has it."""
        if unit.id not in self._holds:
            self.fetch(unit)
        if self._holds.get(unit.id) or not (self._is_up and self._is_writable):
            return
        name, content = _object_name(unit), bundle.pack([kernel], "", {})
        try:
            self._ask(lambda files, root: _upload(files, f"{root}/{name}", content))
            self._holds[unit.id] = True
        except Exception as error:
            self._is_writable = False
            self._warn(f"cannot be written, so this process only reads it ({self._why(error)})")

    def _ask(self, request: Callable[[Any, str], _Answer]) -> _Answer | None:
        if not self._is_up:
            return None
        from fsspec.core import url_to_fs

        def run() -> None:
            try:
                files, root = url_to_fs(self._url)
                answer.set_result(request(files, root.rstrip("/")))
            except Exception as error:
                answer.set_exception(error)

        answer: Future[_Answer] = Future()
        started, allowed = time.monotonic(), REQUEST_SECONDS + self._patience
        threading.Thread(target=run, daemon=True).start()  # a hung one must not delay the exit
        wait([answer], allowed)
        overrun = max(time.monotonic() - started - REQUEST_SECONDS, 0)
        self._patience = max(self._patience - overrun, 0)
        if not answer.done():
            raise TimeoutError(f"no answer in {allowed:.0f} s")
        return answer.result()

    def _warn(self, trouble: str) -> None:
        with _lock:
            is_first, self._has_warned = not self._has_warned, True
        if is_first:
            where = "" if self._is_secret else f" {self._url}"
            message = f"The shared cache{where} {trouble}. It is {settings.SHARED_CACHE}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _why(self, error: Exception) -> str:
        detail = "" if self._is_secret else f": {error}"
        remedy = "; install nvrtc-kernels with its shared or s3 extra"
        return type(error).__name__ + detail + remedy * isinstance(error, ImportError)


def given_tier() -> SharedTier | None:
    """The one that the settings name."""
    url = settings.shared_cache_url()
    with _lock:
        return _tiers.setdefault(url, SharedTier(url)) if url else None


def _object_name(unit: Unit) -> str:
    return f"{entry_name(unit)}.v{bundle.FORMAT_VERSION}.zip"


def _download(files: Any, path: str) -> bytes | None:
    try:
        with files.open(path, "rb") as file:
            return bytes(file.read(_MOST_BYTES))
    except FileNotFoundError:
        return None


def _upload(files: Any, path: str, content: bytes) -> None:
    from fsspec.implementations.cached import CachingFileSystem
    from fsspec.implementations.local import LocalFileSystem

    while isinstance(files, CachingFileSystem):  # such as filecache::, which only helps reads
        files = files.fs
    if isinstance(files, LocalFileSystem):  # where, unlike in a bucket, a reader could see half
        make_folder(Path(path).parent, Path(path).parent)
        write_file(Path(path), content)
    else:
        files.pipe_file(path, content)
