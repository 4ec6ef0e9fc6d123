"""Adds the specs that a run uses to a manifest, if the settings name one."""

import fcntl
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from nvrtc_kernels.core import settings
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.manifest_text import MOST_BYTES, parse_manifest
from nvrtc_kernels.core.spec import OPERATORS, Spec, manifest_heading, require_known_keys
from nvrtc_kernels.core.targets import Target

watchers: list[list[tuple[Spec, Any]]] = []  # each gets the specs too, with their configs

_unwritable: set[Path] = set()
_checked: set[tuple[Path, str]] = set()  # a file, and an operator whose tables may be added to it


def is_recording() -> bool:
    return bool(watchers or settings.record_file())


def record(spec: Spec, config: Any, target: Target) -> None:
    """Entries are only ever appended, so runs and processes can share a file."""
    for entries in watchers:
        entries.append((spec, config))
    path = settings.record_file()
    if path is None or path in _unwritable:
        return
    entry = f"\n{spec._manifest_entry(config)}\n".encode()
    try:
        with path.open("ab+") as file:
            with suppress(OSError):  # without locks an entry may be repeated, which is harmless
                fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            content = file.read(MOST_BYTES + 1)
            if (path, spec._operator) not in _checked:
                _require_manifest(path, content, entry)
                _checked.add((path, spec._operator))
            heading = b"" if content else manifest_heading([target.name]).encode()
            if entry + b"\n" not in content.replace(b"\r\n", b"\n") + b"\n":
                file.write(heading + entry)
    except (OSError, SpecError) as error:
        _unwritable.add(path)
        message = (
            f"Nothing is recorded in {str(path)!r}: {str(error).rstrip('.')}. "
            f"Set {settings.RECORD} to a manifest, or a new file."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _require_manifest(path: Path, content: bytes, entry: bytes) -> None:
    try:
        document = parse_manifest(content)
        require_known_keys(document, ["format", "target", *OPERATORS], "A manifest")
        if content.strip() and not document and path.suffix != ".toml":
            raise SpecError("It holds only comments.")
        parse_manifest(content + entry)
    except SpecError as error:
        raise SpecError(f"it is not a manifest to add to, and is left as it is. {error}") from None
