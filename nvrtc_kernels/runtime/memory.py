"""Device memory of our own, and copies to and from it."""

import weakref
from typing import Any

from numpy.typing import NDArray

from nvrtc_kernels.core.errors import DeviceError
from nvrtc_kernels.runtime.device import Device, get_device
from nvrtc_kernels.runtime.driver import check, cu


class Allocation:
    """Freed when nothing refers to it any more."""

    def __init__(self, device: Device, size: int) -> None:
        device = get_device(device.ordinal)  # only the primary context lasts
        with device:
            reply = cu.cuMemAlloc(max(size, 1))
        if reply[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise DeviceError(
                f"GPU {device.ordinal} has no room for {size:,} more bytes. Free some memory, such "
                "as your array library's cache, or use a smaller problem."
            )
        self.address = int(check(reply))
        self.device = device
        self.size = size
        weakref.finalize(self, _free, device, self.address).atexit = False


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


def _free(device: Device, address: int) -> None:
    with device:
        cu.cuMemFree(address)
