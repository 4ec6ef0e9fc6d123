"""The cache's format on disk.

    <cache>/v1/<name>-<key>/    kernel.cu   kernel.ptx   kernel.cubin   entry.json

Each file is renamed into place, entry.json last. That holds the others' checksums, so an entry
that is half written, or damaged later, reads as absent. Its time is that of the entry's last use.
"""

import hashlib
import json
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.jit import toolchain
from nvrtc_kernels.jit.render import Unit

FORMAT_VERSION = 1

RECORD = "entry.json"
FILES = (_SOURCE, _PTX, _CUBIN, _) = ("kernel.cu", "kernel.ptx", "kernel.cubin", RECORD)
_FIELDS = {"format", "name", "id", "target", "toolchain", "sha256", "log"}


class Entry(NamedTuple):
    kernel: Kernel
    toolchain: dict[str, str]


def entries_folder(cache: Path) -> Path:
    return cache / f"v{FORMAT_VERSION}"


def entry_name(unit: Unit) -> str:
    return f"{unit.name}-{_key(unit.id, toolchain.versions())}"


def entry_folder(cache: Path, unit: Unit) -> Path:
    return entries_folder(cache) / entry_name(unit)


def read_entry(folder: Path) -> Entry | None:
    """Whichever toolchain built it. None unless every byte is as it was written."""
    try:
        record = (folder / RECORD).read_bytes()
        fields = json.loads(record)
        versions = fields["toolchain"]
        major, minor = map(int, versions["nvrtc"].split("."))
        kernel = Kernel(
            name=fields["name"],
            id=fields["id"],
            target=fields["target"],
            nvrtc_version=(major, minor),
            source=(folder / _SOURCE).read_bytes().decode(),
            ptx=(folder / _PTX).read_bytes().decode(),
            cubin=(folder / _CUBIN).read_bytes(),
            log="\n".join(fields["log"]),
            path=folder,
        )
        # No checksum covers these three, but the folder's name and the PTX repeat them.
        is_in_place = folder.name.endswith(_key(kernel.id, versions))
        is_sound = is_in_place and _has_its_target(kernel)
        is_sound = is_sound and _files(kernel, versions)[RECORD] == record
        return Entry(kernel, versions) if is_sound else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def is_damaged(folder: Path) -> bool:
    """An entry that has all of today's fields and more is not: a later release wrote it."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        if set(json.loads((folder / RECORD).read_bytes())) > _FIELDS:
            return False
    return read_entry(folder) is None


def read_label(folder: Path) -> dict[str, Any]:
    """What the record says of the entry's kernel, unverified."""
    try:
        fields = json.loads((folder / RECORD).read_bytes())
        return {
            "id": fields["id"],
            "target": fields["target"],
            "toolchain": {**fields["toolchain"]},
        }
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def write_entry(folder: Path, kernel: Kernel) -> int:
    """Returns its size."""
    files = _files(kernel, toolchain.versions())
    for name, content in files.items():
        write_file(folder / name, content)
    return sum(map(len, files.values()))


def write_file(path: Path, content: bytes) -> None:
    """A reader sees all of it or none."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def make_folder(cache: Path, folder: Path) -> None:
    # Private, because whoever can write here can run code on this user's GPU.
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)


def _key(kernel_id: str, versions: dict[str, str]) -> str:
    return _sha256(json.dumps([kernel_id, versions], sort_keys=True).encode())[:32]


def _has_its_target(kernel: Kernel) -> bool:
    kind, _, number = kernel.target.partition("_")
    return kind in ("sm", "compute") and (not kernel.ptx or f".target sm_{number}" in kernel.ptx)


def _files(kernel: Kernel, versions: dict[str, str]) -> dict[str, bytes]:
    files = {_SOURCE: kernel.source.encode(), _PTX: kernel.ptx.encode(), _CUBIN: kernel.cubin}
    checked = {**files, "name": kernel.name.encode(), "log": kernel.log.encode()}
    record = {
        "format": FORMAT_VERSION,
        "name": kernel.name,
        "id": kernel.id,
        "target": kernel.target,
        "toolchain": versions,
        "sha256": {name: _sha256(content) for name, content in checked.items()},
        "log": kernel.log.split("\n"),
    }
    return {**files, RECORD: json.dumps(record, indent=1).encode() + b"\n"}


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
