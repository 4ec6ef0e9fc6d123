"""Every environment variable that the package reads. Each is read when it is needed."""

import os
from contextlib import suppress
from pathlib import Path

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.fields import parse_size

BUNDLE = "NVRTC_KERNELS_BUNDLE"
CACHE = "NVRTC_KERNELS_CACHE"
CACHE_LIMIT = "NVRTC_KERNELS_CACHE_LIMIT"
NO_COMPILE = "NVRTC_KERNELS_NO_COMPILE"
RECORD = "NVRTC_KERNELS_RECORD"
SHARED_CACHE = "NVRTC_KERNELS_SHARED_CACHE"
STAND_IN = "_NVRTC_KERNELS_STAND_IN"

_SWITCH_VALUES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}

# For each variable, its last value and the absolute path that this was first seen to mean.
_anchors: dict[str, tuple[str, Path]] = {}


def cache_folder() -> Path | None:
    """Where kernels are kept, or None if that is in a home folder and there is none."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        given = os.environ.get(CACHE) or f"{user_cache}/nvrtc-kernels"
        return _anchored(CACHE, Path(given).expanduser())
    except RuntimeError:
        return None


def cache_limit() -> int | None:
    """In bytes, or None for no limit."""
    given = os.environ.get(CACHE_LIMIT) or "5GB"
    if (limit := parse_size(given, CACHE_LIMIT)) == 0:
        raise SpecError(f"{CACHE_LIMIT} is {given!r}. Give a size, or none for no limit.")
    return limit


def bundle_file() -> Path | None:
    return _file(BUNDLE, os.environ.get(BUNDLE))


def shared_cache_url() -> str | None:
    given = os.environ.get(SHARED_CACHE, "").strip()
    is_folder = given and "://" not in given and "::" not in given and not given.startswith("file:")
    return str(_file(SHARED_CACHE, given)) if is_folder else given or None


def compiling_is_off() -> bool:
    given = os.environ.get(NO_COMPILE, "")
    switch = _SWITCH_VALUES.get(given.strip().lower())
    if switch is None:
        raise SpecError(f"{NO_COMPILE} is {given!r}. Set it to 1 or 0.")
    return switch


def stand_in() -> str | None:
    """For our own tests: an older target, whose kernels and limits the GPU is to use."""
    return os.environ.get(STAND_IN)


def record_file() -> Path | None:
    """The manifest to which a run adds the specs that it uses."""
    return _file(RECORD, os.environ.get(RECORD))


def _file(variable: str, given: str | None) -> Path | None:
    # Unlike Path's, this expanduser never raises.
    return _anchored(variable, Path(os.path.expanduser(given))) if given else None  # noqa: PTH111


def _anchored(variable: str, path: Path) -> Path:
    """A relative path keeps its meaning when the program changes its working folder."""
    if _anchors.get(variable, ("",))[0] != str(path):
        _anchors[variable] = str(path), path.absolute()
    return _anchors[variable][1]


# What the program was started with is anchored now, before it can move.
with suppress(OSError):  # the working folder is gone
    cache_folder(), bundle_file(), shared_cache_url(), record_file()
