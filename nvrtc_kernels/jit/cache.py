"""Gets a kernel from the disk cache, or compiles it and puts it there."""

import logging
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nvrtc_kernels.core import settings
from nvrtc_kernels.core.errors import CacheMissError
from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.jit.compiler import compile_unit
from nvrtc_kernels.jit.entries import entry_folder, make_folder, read_entry, write_entry
from nvrtc_kernels.jit.render import Unit
from nvrtc_kernels.jit.stats import count
from nvrtc_kernels.jit.turns import turn_to_compile

_log = logging.getLogger("nvrtc_kernels")

# For each cache that could not be written, the kernels that belong in it, by id.
_unsaved: dict[Path | None, dict[str, Kernel]] = {}


Compiler = Callable[[Unit], Kernel]


def get_kernel(unit: Unit, compiler: Compiler | None = None) -> Kernel:
    cache = settings.cache_folder()
    if kernel := _look_up(cache, unit):
        return kernel
    if settings.compiling_is_off():
        raise CacheMissError(
            f"{unit.name} for {unit.target} is not in the cache at {cache}, "
            f"and {settings.NO_COMPILE} is set."
        )
    if cache is None:
        return _keep_in_memory(cache, _compile(unit, compiler), "there is no home folder")
    folder = entry_folder(cache, unit)
    with suppress(OSError):  # reported below, when the write fails
        make_folder(cache, folder)
    try:
        with turn_to_compile(folder):
            return _look_up(cache, unit) or _save(cache, folder, _compile(unit, compiler))
    finally:
        with suppress(OSError):
            folder.rmdir()  # succeeds only if nothing was saved


def is_cached(unit: Unit) -> bool:
    cache = settings.cache_folder()
    return cache is not None and read_entry(entry_folder(cache, unit), unit) is not None


def _look_up(cache: Path | None, unit: Unit) -> Kernel | None:
    kernel = _unsaved.get(cache, {}).get(unit.id)
    if kernel is None and cache is not None:
        kernel = read_entry(entry_folder(cache, unit), unit)
    if kernel is not None:
        count(hits=1)
    return kernel


def _compile(unit: Unit, compiler: Compiler | None) -> Kernel:
    started = time.perf_counter()
    kernel = (compiler or compile_unit)(unit)
    seconds = time.perf_counter() - started
    count(compiles=1, compile_seconds=seconds)
    _log.info("Compiled %s for %s in %.2f s.", unit.name, unit.target, seconds)
    return kernel


def _save(cache: Path, folder: Path, kernel: Kernel) -> Kernel:
    try:
        write_entry(folder, kernel)
    except OSError as error:
        return _keep_in_memory(cache, kernel, f"{cache}: {error.strerror}")
    # Not read back: on a shared folder, a file just renamed may not be visible yet.
    return replace(kernel, path=folder)


def _keep_in_memory(cache: Path | None, kernel: Kernel, reason: str) -> Kernel:
    first = cache not in _unsaved
    _unsaved.setdefault(cache, {})[kernel.id] = kernel
    if first:
        warnings.warn(
            f"The kernel cache cannot be written ({reason}), so new kernels last only as long as "
            f"this process. Set {settings.CACHE} to a writable folder.",
            RuntimeWarning,
            stacklevel=2,
        )
    return kernel
