"""Starts the driver, and turns its status codes into errors."""

import ctypes
import operator
from functools import cache
from importlib import metadata
from typing import Any

from cuda.bindings import driver as cu

from nvrtc_kernels.core.errors import DeviceError, NoDeviceError

__all__ = ["cu"]  # for mypy, since the other modules take it from here

_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

_OLD_DRIVER_REMEDY = (
    "Install a newer driver (525 or later for CUDA 12, and 580 for CUDA 13), or uninstall "
    "nvidia-cuda-nvrtc, so that CUDA 12's NVRTC is used."
)


def check(reply: tuple[Any, ...]) -> Any:
    """The value in a driver call's reply, or a tuple of them, or None."""
    if reply[0]:
        raise DeviceError(f"The CUDA driver reported {_describe(reply[0])}.")
    return reply[1:] if len(reply) > 2 else reply[1] if len(reply) == 2 else None


def call_symbol(symbol: str, *arguments: Any) -> None:
    """Calls one version of a driver function, with ctypes values.

    cuda-bindings calls the newest version that it knows, which an older driver may lack.
    """
    check((cu.CUresult(getattr(_library(), symbol)(*arguments)),))


def quick_symbol(symbol: str, *types: Any) -> Any:
    """A driver function that takes raw addresses, and is too short to release the GIL for."""
    return ctypes.PYFUNCTYPE(ctypes.c_int, *types)((symbol, _library()))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def read_handle(given: Any) -> int | None:
    """From an int, or a handle of cuda.bindings. None if it is neither."""
    if hasattr(given, "getPtr"):
        return int(given)
    is_number = hasattr(given, "__index__") and not isinstance(given, bool)
    return operator.index(given) if is_number and 0 <= given < 2**64 else None


@cache
def driver_version() -> tuple[int, int]:
    """Starts the driver, and returns the CUDA version that it supports."""
    try:
        (status,) = cu.cuInit(0)
    except (OSError, RuntimeError) as error:
        raise NoDeviceError(
            "The NVIDIA driver (libcuda.so.1) was not found. Install it to run kernels; "
            'building needs only a target, such as target="sm_90a".'
        ) from error
    if status:
        raise NoDeviceError(
            f"The NVIDIA driver did not start: {_describe(status)}. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES. A process forked after its parent used the GPU cannot use it."
        )
    version = check(cu.cuDriverGetVersion())
    return version // 1000, version % 1000 // 10


def bindings_version() -> tuple[int, int]:
    major, minor, *_ = metadata.version("cuda-bindings").split(".")
    return int(major), int(minor)


def require_driver_for(what: str, version: tuple[int, int]) -> None:
    """Cubins carry across minor versions of CUDA, but not major ones."""
    supported = driver_version()
    if version[0] > supported[0]:
        raise NoDeviceError(
            f"{what} is {version[0]}.{version[1]}, but the driver supports only CUDA "
            f"{supported[0]}.{supported[1]}. {_OLD_DRIVER_REMEDY}"
        )


class OutsideCapture:
    """For calls, such as allocations, that would otherwise ruin a stream capture in any thread.

    Warm calls enter it, and a generator would take them 2 us.
    """

    def __enter__(self) -> None:
        self._previous = check(cu.cuThreadExchangeStreamCaptureMode(_RELAXED))

    def __exit__(self, *_: object) -> None:
        cu.cuThreadExchangeStreamCaptureMode(self._previous)


def _describe(status: Any) -> str:
    failed, text = cu.cuGetErrorString(status)
    return str(status.name) if failed else f"{status.name} ({text.decode()})"
