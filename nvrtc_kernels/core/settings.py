"""Every environment variable that the package reads. Each is read when it is needed."""

import os
from pathlib import Path

from nvrtc_kernels.core.errors import SpecError

CACHE = "NVRTC_KERNELS_CACHE"
NO_COMPILE = "NVRTC_KERNELS_NO_COMPILE"
RECORD = "NVRTC_KERNELS_RECORD"
STAND_IN = "_NVRTC_KERNELS_STAND_IN"

_SWITCH_VALUES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


def cache_folder() -> Path | None:
    """Where kernels are kept, or None if that is in a home folder and there is none."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        return Path(os.environ.get(CACHE) or f"{user_cache}/nvrtc-kernels").expanduser().absolute()
    except RuntimeError:
        return None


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
    given = os.environ.get(RECORD)
    return Path(os.path.expanduser(given)) if given else None  # noqa: PTH111 (this never raises)
