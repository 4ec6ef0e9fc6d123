"""The cache's format on disk.

    <cache>/v1/<name>-<key>/    kernel.cu   kernel.ptx   kernel.cubin   entry.json

Each file is renamed into place, entry.json last. That holds the others' checksums, so an entry
that is half written, or damaged later, reads as absent.
"""

import hashlib
import json
import uuid
from pathlib import Path

from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.jit import toolchain
from nvrtc_kernels.jit.render import Unit

FORMAT_VERSION = 1

_RECORD = "entry.json"
_SOURCE, _PTX, _CUBIN = "kernel.cu", "kernel.ptx", "kernel.cubin"


def entry_folder(cache: Path, unit: Unit) -> Path:
    key = _sha256(json.dumps([unit.id, toolchain.versions()], sort_keys=True).encode())
    return cache / f"v{FORMAT_VERSION}" / f"{unit.name}-{key[:32]}"


def list_entries(cache: Path) -> list[Path]:
    return sorted(record.parent for record in cache.glob(f"v{FORMAT_VERSION}/*/{_RECORD}"))


def read_entry(folder: Path, unit: Unit) -> Kernel | None:
    """The entry's kernel, or None unless every byte is as it was written."""
    try:
        record = (folder / _RECORD).read_bytes()
        fields = json.loads(record)
        kernel = Kernel(
            name=fields["name"],
            id=unit.id,
            target=unit.target,
            nvrtc_version=toolchain.nvrtc_version(),
            source=(folder / _SOURCE).read_bytes().decode(),
            ptx=(folder / _PTX).read_bytes().decode(),
            cubin=(folder / _CUBIN).read_bytes(),
            log="\n".join(fields["log"]),
            path=folder,
        )
        return kernel if _files(kernel)[_RECORD] == record else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def write_entry(folder: Path, kernel: Kernel) -> None:
    for name, content in _files(kernel).items():
        write_file(folder / name, content)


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


def _files(kernel: Kernel) -> dict[str, bytes]:
    files = {_SOURCE: kernel.source.encode(), _PTX: kernel.ptx.encode(), _CUBIN: kernel.cubin}
    checked = {**files, "name": kernel.name.encode(), "log": kernel.log.encode()}
    record = {
        "format": FORMAT_VERSION,
        "name": kernel.name,
        "id": kernel.id,
        "target": kernel.target,
        "toolchain": toolchain.versions(),
        "sha256": {name: _sha256(content) for name, content in checked.items()},
        "log": kernel.log.split("\n"),
    }
    return {**files, _RECORD: json.dumps(record, indent=1).encode() + b"\n"}


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
