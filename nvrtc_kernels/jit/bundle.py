"""A bundle: one ZIP file of kernels, with the manifest that they serve and its tuning records.

    nvrtc-kernels.json    manifest.toml    kernels/<id>/kernel.{cu,ptx,cubin,log}    tuning/...

It is read where it lies, so its names never become paths. ZIP's checksums show any damage.
"""

import io
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from nvrtc_kernels.core import settings
from nvrtc_kernels.core.errors import BundleError
from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.jit.toolchain import RELEASE

FORMAT_VERSION = 1
MOST_BYTES = 2**30

_INDEX, _MANIFEST, _TUNING = "nvrtc-kernels.json", "manifest.toml", "tuning/"
_FIRST_NAME_AT = 30  # in any ZIP file
_MOST_MEMBER_BYTES = 64 * 2**20
_DAMAGE = (
    *(BadZipFile, zlib.error, EOFError, OSError, RuntimeError, OverflowError),  # from zipfile
    *(ValueError, LookupError, TypeError, AttributeError),  # from an index that is not ours
)


class Bundle:
    def __init__(self, content: bytes, path: Path) -> None:
        self.path = path
        with self._reading():
            self._archive = ZipFile(io.BytesIO(content))
            index = json.loads(self._read(_INDEX))
            if (version := index["format"]) != FORMAT_VERSION:
                raise BundleError(
                    f"{path} has format {version!r}, and this release reads {FORMAT_VERSION}. "
                    "Upgrade."
                )
            self.release = str(index["release"])
            self.labels = {
                each: (str(label["name"]), str(label["target"]), _version(label["nvrtc"]))
                for each, label in index["kernels"].items()
            }
            self.tuning = {name: self._read(_TUNING + name) for name in index["tuning"]}

    def kernel(self, kernel_id: str) -> Kernel | None:
        if kernel_id not in self.labels:
            return None
        name, target, nvrtc_version = self.labels[kernel_id]
        with self._reading():
            source, ptx, cubin, log = map(self._read, _kernel_members(kernel_id))
            texts = source.decode(), ptx.decode()
            return Kernel(
                name, kernel_id, target, nvrtc_version, *texts, cubin, log.decode(), self.path
            )

    def manifest(self) -> bytes:
        with self._reading():
            return self._read(_MANIFEST)

    def _read(self, name: str) -> bytes:
        member = self._archive.getinfo(name)
        is_bounded = member.compress_type in (ZIP_DEFLATED, ZIP_STORED)
        if member.file_size > _MOST_MEMBER_BYTES or not is_bounded:
            raise BadZipFile(f"{name} is too large, or is packed in another way")
        with self._archive.open(member) as file:
            return file.read(member.file_size + 1)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise BundleError(
                f"{self.path} is damaged, or is not a bundle ({error}). Copy it again, or write a "
                "new one with precompile --bundle."
            ) from error


def given_bundle() -> Bundle | None:
    """The one that the settings name."""
    path = settings.bundle_file()
    try:
        return open_bundle(path) if path else None
    except BundleError as error:
        raise BundleError(f"{settings.BUNDLE}: {error}") from error


def open_bundle(path: Path) -> Bundle:
    try:
        status = path.stat()
        if status.st_size > MOST_BYTES or not path.is_file():
            raise BundleError(f"{path} is not a file of at most 1 GiB. Give the path of a bundle.")
        return _open(path, (status.st_ino, status.st_mtime_ns, status.st_size))
    except OSError as error:
        raise BundleError(f"{path}: {error.strerror}. Give the path of a bundle.") from None


def starts_like_a_bundle(head: bytes) -> bool:
    return head.startswith(b"PK") and head.startswith(_INDEX.encode(), _FIRST_NAME_AT)


def pack(kernels: Iterable[Kernel], manifest: str, tuning: Mapping[str, bytes]) -> bytes:
    """The same arguments give the same bytes."""
    ordered = sorted(kernels, key=lambda kernel: kernel.id)
    index = {
        "format": FORMAT_VERSION,
        "release": RELEASE,
        "kernels": {
            x.id: {"name": x.name, "target": x.target, "nvrtc": "{}.{}".format(*x.nvrtc_version)}
            for x in ordered
        },
        "tuning": sorted(tuning),
    }
    members = {_INDEX: json.dumps(index, indent=1).encode(), _MANIFEST: manifest.encode()}
    members |= {_TUNING + name: tuning[name] for name in sorted(tuning)}
    for kernel in ordered:
        contents = kernel.source.encode(), kernel.ptx.encode(), kernel.cubin, kernel.log.encode()
        members |= zip(_kernel_members(kernel.id), contents, strict=True)
    with ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(ZipInfo(name), content, ZIP_DEFLATED)
    return buffer.getvalue()


@lru_cache(maxsize=2)
def _open(path: Path, version: object) -> Bundle:
    # In memory, because forked processes would share an open file's position.
    return Bundle(path.read_bytes(), path)


def _kernel_members(kernel_id: str) -> list[str]:
    return [f"kernels/{kernel_id}/kernel.{kind}" for kind in ("cu", "ptx", "cubin", "log")]


def _version(text: str) -> tuple[int, int]:
    major, minor = map(int, text.split("."))
    return major, minor
