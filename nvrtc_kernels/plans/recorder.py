"""Adds the specs that a run uses to a manifest, if the settings name one."""

import fcntl
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from nvrtc_kernels.core import settings
from nvrtc_kernels.core.spec import Spec, manifest_heading
from nvrtc_kernels.core.targets import Target

_unwritable: set[Path] = set()


def record(spec: Spec, config: Any, target: Target) -> None:
    """Entries are only ever appended, so runs and processes can share a file."""
    path = settings.record_file()
    if path is None or path in _unwritable:
        return
    entry = f"\n{spec._manifest_entry(config)}\n"
    try:
        with path.open("a+", encoding="utf-8", errors="replace") as file:
            with suppress(OSError):  # without locks an entry may be repeated, which is harmless
                fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            text = file.read()
            heading = "" if text else manifest_heading([target.name])
            if f"{entry}\n" not in f"{text}\n":
                file.write(heading + entry)
    except OSError as error:
        _unwritable.add(path)
        message = f"Nothing is recorded: {error}. Set {settings.RECORD} to a writable file."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
