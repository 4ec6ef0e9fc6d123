"""Device memory of our own: lasting allocations, and scratch that lives for one launch."""

import weakref
from functools import cache
from typing import Any

from numpy.typing import NDArray

from nvrtc_kernels.core.errors import DeviceError
from nvrtc_kernels.runtime.device import Device
from nvrtc_kernels.runtime.driver import check, cu, outside_capture

_IDLE_SCRATCH_BYTES = 256 * 2**20  # the pool returns the rest to the driver when it is synchronised


class Allocation:
    """Freed when nothing refers to it any more."""

    def __init__(self, device: Device, size: int) -> None:
        with device, outside_capture():
            self.address = _allocated(cu.cuMemAlloc(max(size, 1)), size, device)
        self.device = device
        self.size = size
        weakref.finalize(self, _free, device, self.address).atexit = False


def take_scratch(device: Device, size: int, stream: int) -> int:
    """Memory in the stream's order, so no two launches that may overlap ever share it."""
    return _allocated(cu.cuMemAllocFromPoolAsync(size, _pool(device), stream), size, device)


def return_scratch(address: int, stream: int) -> None:
    check(cu.cuMemFreeAsync(address, stream))


def copy_to_device(address: int, dense: NDArray[Any], stream: int) -> None:
    if dense.size:
        check(cu.cuMemcpyHtoDAsync(address, dense.ctypes.data, dense.nbytes, stream))
        check(cu.cuStreamSynchronize(stream))


def copy_to_host(dense: NDArray[Any], address: int, stream: int) -> None:
    if dense.size:
        check(cu.cuMemcpyDtoHAsync(dense.ctypes.data, address, dense.nbytes, stream))
        check(cu.cuStreamSynchronize(stream))


def fill(address: int, byte: int, size: int, stream: int) -> None:
    check(cu.cuMemsetD8Async(address, byte, size, stream))


def _allocated(reply: tuple[Any, ...], size: int, device: Device) -> int:
    if reply[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DeviceError(
            f"GPU {device.ordinal} has no room for {size:,} more bytes. Free some memory, such as "
            "your array library's cache, or use a smaller problem."
        )
    return int(check(reply))


def _free(device: Device, address: int) -> None:
    with device, outside_capture():
        cu.cuMemFree(address)


@cache
def _pool(device: Device) -> Any:
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device.ordinal
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    with outside_capture():
        pool = check(cu.cuMemPoolCreate(properties))
        check(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(_IDLE_SCRATCH_BYTES)))
    return pool
