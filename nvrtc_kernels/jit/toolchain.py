"""Finds NVRTC and the packages that hold CUTLASS's and CUDA's headers."""

from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from cuda.bindings import nvrtc
from cuda.pathfinder import load_nvidia_dynamic_lib

from nvrtc_kernels.core.errors import CompileError

RELEASE = "0.2.0"
OLDEST_NVRTC = (12, 8)

# In include order. They come from package metadata: a search of the machine mixes versions.
_HEADER_PACKAGES = {
    "nvidia-cutlass": "cutlass_library/source/include",
    "nvidia-cuda-cccl-cu12": "nvidia/cuda_cccl/include",
    "nvidia-cuda-runtime-cu12": "nvidia/cuda_runtime/include",
    "nvidia-cuda-crt": "nvidia/cu13/include",
}


@dataclass(frozen=True)
class HeaderPackage:
    version: str
    folder: Path


@cache
def nvrtc_version() -> tuple[int, int]:
    try:
        path = load_nvidia_dynamic_lib("nvrtc").abs_path
        _, major, minor = nvrtc.nvrtcVersion()
    except (OSError, RuntimeError) as error:
        # The loader's message has the file that it tried, or the places where it looked.
        raise CompileError(
            f"NVRTC could not be loaded: {str(error).strip()}\nRepair or remove any file named "
            "there, or run: pip install --force-reinstall nvidia-cuda-nvrtc-cu12",
            log=str(error),
        ) from error
    if (major, minor) < OLDEST_NVRTC:
        raise CompileError(
            f"NVRTC is {major}.{minor}, in {path}, and 12.8 or later is needed. "
            "Run: pip install --upgrade nvidia-cuda-nvrtc-cu12"
        )
    return major, minor


def nvrtc_library() -> str:
    """The file that NVRTC was loaded from."""
    nvrtc_version()
    return str(load_nvidia_dynamic_lib("nvrtc").abs_path)


def architectures() -> list[int]:
    """The compute capabilities that this NVRTC builds for, such as 90."""
    nvrtc_version()
    return list(nvrtc.nvrtcGetSupportedArchs()[1])


@cache
def header_packages() -> dict[str, HeaderPackage]:
    return {name: _find_package(name, folder) for name, folder in _HEADER_PACKAGES.items()}


def versions() -> dict[str, str]:
    """All that can change a cubin, apart from the kernel's own id."""
    packages = {name: package.version for name, package in header_packages().items()}
    return {"nvrtc": "{}.{}".format(*nvrtc_version()), **packages}


def options() -> list[str]:
    """The options that belong to this installation, and so stay out of a kernel's id."""
    includes = [f"-I{package.folder}" for package in header_packages().values()]
    # NVRTC's own cache, new in 12.9, starts the driver, and that breaks a later fork.
    return [*includes, "-no-cache"] if nvrtc_version() >= (12, 9) else includes


@cache
def forwarding_headers() -> dict[str, str]:
    """Under NVRTC 13, CUTLASS asks for <cccl/cuda/std/...>; these lead to the pinned files."""
    folder = header_packages()["nvidia-cuda-cccl-cu12"].folder / "cuda" / "std"
    names = (path.name for path in folder.iterdir() if path.is_file())
    return {f"cccl/cuda/std/{name}": f"#include <cuda/std/{name}>\n" for name in names}


def _find_package(name: str, relative_folder: str) -> HeaderPackage:
    remedy = "Install nvrtc-kernels again, with its dependencies."
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        raise CompileError(f"The header package {name} is not installed. {remedy}") from None
    folder = Path(str(distribution.locate_file(relative_folder)))
    if not folder.is_dir():
        raise CompileError(f"{name} {distribution.version} has no headers in {folder}. {remedy}")
    return HeaderPackage(distribution.version, folder)
