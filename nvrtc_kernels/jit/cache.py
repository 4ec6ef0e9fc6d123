"""Gets a kernel from the bundle, the disk cache or the shared tier, or else compiles it."""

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
from nvrtc_kernels.jit import upkeep
from nvrtc_kernels.jit.bundle import given_bundle
from nvrtc_kernels.jit.compiler import compile_unit
from nvrtc_kernels.jit.entries import entry_folder, make_folder, read_entry, write_entry
from nvrtc_kernels.jit.lock import compile_lock
from nvrtc_kernels.jit.misses import explain_miss
from nvrtc_kernels.jit.render import Unit
from nvrtc_kernels.jit.shared_tier import given_tier
from nvrtc_kernels.jit.stats import count

_log = logging.getLogger("nvrtc_kernels")

# For each cache that could not be written, the kernels that belong in it, by id.
_unsaved: dict[Path | None, dict[str, Kernel]] = {}


Compiler = Callable[[Unit], Kernel]


def get_kernel(unit: Unit, compiler: Compiler | None = None) -> Kernel:
    cache = settings.cache_folder()
    if kernel := _use(_look_up(cache, unit)):
        return kernel
    if cache is None:
        return _keep_in_memory(cache, _obtain(cache, unit, compiler), "there is no home folder")
    folder, limit = entry_folder(cache, unit), settings.cache_limit()
    with suppress(OSError):  # reported below, when the write fails
        make_folder(cache, folder)
    try:
        with compile_lock(folder):
            kernel = _use(_look_up(cache, unit))
            return kernel or _save(cache, folder, _obtain(cache, unit, compiler), limit)
    finally:
        with suppress(OSError):
            folder.rmdir()  # succeeds only if nothing was saved


def is_cached(unit: Unit) -> bool:
    kernel = _look_up(settings.cache_folder(), unit)
    return bool(kernel and kernel.path)


def share(unit: Unit) -> None:
    """Gives the shared tier a kernel that the cache had already."""
    tier, cache = given_tier(), settings.cache_folder()
    if tier and cache and (entry := read_entry(entry_folder(cache, unit))):
        tier.offer(unit, entry.kernel)


def _look_up(cache: Path | None, unit: Unit) -> Kernel | None:
    """The bundle comes first, since a look-up there does not even load NVRTC."""
    bundle = given_bundle()
    kernel = (bundle and bundle.kernel(unit.id)) or _unsaved.get(cache, {}).get(unit.id)
    if kernel is None and cache and (entry := read_entry(entry_folder(cache, unit))):
        return entry.kernel
    return kernel


def _use(kernel: Kernel | None) -> Kernel | None:
    if kernel:
        count(hits=1)
        if kernel.path:
            upkeep.mark_used(kernel.path)
    return kernel


def _obtain(cache: Path | None, unit: Unit, compiler: Compiler | None) -> Kernel:
    tier = given_tier()
    if tier and (kernel := tier.fetch(unit)):
        count(hits=1, shared_hits=1)
        _log.info("Fetched %s for %s from the shared cache.", unit.name, unit.target)
        return kernel
    count(misses=1)
    if settings.compiling_is_off():
        raise CacheMissError(
            f"{unit.name} for {unit.target} is not in the cache at {cache} "
            f"({explain_miss(cache, unit)}), and {settings.NO_COMPILE} is set."
        )
    started = time.perf_counter()
    kernel = (compiler or compile_unit)(unit)
    seconds = time.perf_counter() - started
    count(compiles=1, compile_seconds=seconds)
    if _log.isEnabledFor(logging.INFO):
        facts = {"kernel": unit.name, "target": unit.target, "spec": unit.purpose}
        facts |= {"reason": explain_miss(cache, unit)}
        _log.info(
            "Compiled %(kernel)s for %(target)s in %(seconds).2f s, as %(reason)s. "
            "It serves %(spec)s.",
            facts | {"seconds": seconds},
        )
    if tier:
        tier.offer(unit, kernel)
    return kernel


def _save(cache: Path, folder: Path, kernel: Kernel, limit: int | None) -> Kernel:
    try:
        make_folder(cache, folder)  # again, since the cache may have been cleared meanwhile
        written = write_entry(folder, kernel)
    except OSError as error:
        return _keep_in_memory(cache, kernel, f"{cache}: {error.strerror}")
    if limit is not None:
        upkeep.hold_to_limit(cache, limit, folder, written)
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
