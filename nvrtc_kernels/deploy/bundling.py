"""Puts a bundle where the user asks, and never over a file of another kind."""

import os
from collections.abc import Mapping
from pathlib import Path

from nvrtc_kernels.core.errors import Error, SpecError
from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.jit import bundle
from nvrtc_kernels.jit.entries import write_file

_HEAD_BYTES = 64


def require_bundle_path(given: object) -> Path:
    """Before the build, which may be long."""
    if not isinstance(given, str | os.PathLike):
        raise SpecError(f"bundle is {given!r}. Give the path of a file to write.")
    path = Path(os.path.realpath(os.path.expanduser(given)))  # noqa: PTH111 (this never raises)
    try:
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise SpecError(f"{path.parent} is not a writable folder. Give another for the bundle.")
        if path.exists() and not _may_replace(path):
            raise SpecError(f"{path} exists, and is not a bundle. Give another name, or remove it.")
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}. Give another path for the bundle.") from None
    return path


def write_bundle(
    path: Path, kernels: list[Kernel], manifest: str, records: Mapping[str, bytes]
) -> None:
    if not kernels:
        raise SpecError("There are no specs, so the bundle would be empty. Give some.")
    content = bundle.pack(kernels, manifest, records)
    if len(content) > bundle.MOST_BYTES:
        raise SpecError("The bundle would be over 1 GiB. Write one for each target, or program.")
    try:
        write_file(path, content)
    except OSError as error:
        raise Error(f"{path}: {error.strerror}. The kernels are kept in the cache.") from None


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or bundle.starts_like_a_bundle(head)
