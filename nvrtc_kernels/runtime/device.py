"""A GPU, its primary context, and the kernels loaded into that."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

from nvrtc_kernels.core.errors import NoDeviceError
from nvrtc_kernels.core.kernel import Kernel, Variant
from nvrtc_kernels.core.targets import Target, target_name
from nvrtc_kernels.runtime.driver import (
    check,
    cu,
    driver_version,
    outside_capture,
    require_driver_for,
)

_lock = threading.Lock()
_devices: dict[int, "Device"] = {}


class Function:
    """A loaded kernel. Its module is never unloaded, because any graph may still name it."""

    def __init__(self, kernel: Kernel, variant: Variant) -> None:
        require_driver_for(f"The NVRTC that built {kernel.name}", kernel.nvrtc_version)
        with outside_capture():
            # The cubin, not the PTX, which a driver older than NVRTC cannot read.
            module = check(cu.cuModuleLoadData(kernel.cubin))
            self.handle = check(cu.cuModuleGetFunction(module, kernel.name.encode()))
            most_shared = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(self.handle, most_shared, variant.shared_bytes))
        self.variant = variant

    def launch_config(self, blocks: int) -> Any:
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.variant.threads, 1, 1
        config.sharedMemBytes = self.variant.shared_bytes
        return config

    def fit_grid(self, blocks: int) -> int:
        """Large clusters leave some SMs unused, and a block that had to queue would run late."""
        return min(blocks, self._resident_blocks) if self.variant.cluster_size > 2 else blocks

    @cached_property
    def _resident_blocks(self) -> int:
        size = self.variant.cluster_size
        config = self.launch_config(size)
        return size * max(1, int(check(cu.cuOccupancyMaxActiveClusters(self.handle, config))))


class Device:
    """`with device:` makes its context current, and then restores the caller's."""

    def __init__(self, ordinal: int) -> None:
        driver_version()
        if ordinal >= (count := check(cu.cuDeviceGetCount())):
            raise NoDeviceError(f"GPU {ordinal} was asked for, but the driver sees {count}.")
        self.ordinal = ordinal
        self.handle = check(cu.cuDeviceGet(ordinal))
        self.name: str = check(cu.cuDeviceGetName(256, self.handle)).split(b"\0")[0].decode()
        self.target = Target(
            target_name(
                self._attribute("COMPUTE_CAPABILITY_MAJOR"),
                self._attribute("COMPUTE_CAPABILITY_MINOR"),
            ),
            shared_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            sm_count=self._attribute("MULTIPROCESSOR_COUNT"),
        )
        self.functions: dict[Variant, Function] = {}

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
