"""A GPU, its primary context, and the kernels loaded into that."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

from nvrtc_kernels.core.errors import NoDeviceError
from nvrtc_kernels.core.kernel import Kernel, Variant
from nvrtc_kernels.core.targets import LEAST_CAPABILITY, TOO_OLD_REMEDY, target_of_gpu
from nvrtc_kernels.runtime.driver import (
    check,
    cu,
    driver_version,
)
from nvrtc_kernels.runtime.functions import Function, LoadedKernel

_lock = threading.Lock()
_devices: dict[int, "Device"] = {}


class Device:
    """`with device:` makes its context current, and then restores the caller's."""

    def __init__(self, ordinal: int) -> None:
        driver_version()
        if ordinal >= (count := check(cu.cuDeviceGetCount())):
            raise NoDeviceError(f"GPU {ordinal} was asked for, but the driver sees {count}.")
        self.ordinal = ordinal
        self.handle = check(cu.cuDeviceGet(ordinal))
        self.name: str = check(cu.cuDeviceGetName(256, self.handle)).split(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self.target = target_of_gpu(
            10 * major + minor,
            shared_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            sm_count=self._attribute("MULTIPROCESSOR_COUNT"),
        )
        self.functions: dict[Variant, Function] = {}
        self._loaded: dict[str, LoadedKernel] = {}  # by id
        self._loading = threading.Lock()

    def load(self, kernel: Kernel, variant: Variant) -> None:
        """Makes `variant` ready to launch. The context must be current."""
        with self._loading:
            if kernel.id not in self._loaded:
                self._loaded[kernel.id] = LoadedKernel(kernel, self.target)
            self.functions[variant] = Function(self._loaded[kernel.id], variant)

    def require_ampere(self) -> None:
        """For our own kernels. The user's may run on an older GPU."""
        if self.target.capability < LEAST_CAPABILITY:
            raise NoDeviceError(f"The GPU is {self.name} ({self.target.name}). {TOO_OLD_REMEDY}")

    @cached_property
    def context(self) -> int:
        """The primary context, which PyTorch, CuPy and JAX also use."""
        return int(check(cu.cuDevicePrimaryCtxRetain(self.handle)))

    def __enter__(self) -> Self:
        check(cu.cuCtxPushCurrent(self.context))
        return self

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(attribute, self.handle)))


def get_device(ordinal: int) -> Device:
    with _lock:
        if ordinal not in _devices:
            _devices[ordinal] = Device(ordinal)
        return _devices[ordinal]


def current_device() -> Device:
    """The GPU of this thread's current context, or else the first."""
    driver_version()
    has_context = int(check(cu.cuCtxGetCurrent()))
    return get_device(int(check(cu.cuCtxGetDevice())) if has_context else 0)


# Returns (status, context). Named here so that warm paths call the driver with no wrapper between.
current_context: Callable[[], tuple[Any, Any]] = cu.cuCtxGetCurrent
