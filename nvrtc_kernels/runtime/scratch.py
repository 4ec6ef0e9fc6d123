"""Scratch memory. It comes from a stream-ordered pool, so freeing it never stalls the GPU."""

import weakref
from functools import cache
from typing import Any

from nvrtc_kernels.runtime import retention
from nvrtc_kernels.runtime.device import Device
from nvrtc_kernels.runtime.driver import check, cu, outside_capture
from nvrtc_kernels.runtime.memory import allocated

_IDLE_BYTES = 256 * 2**20  # the pool returns the rest to the driver when it is synchronised


class LastingScratch:
    """For a graph. Its holder must not let go while a launch may still use it."""

    def __init__(self, device: Device, size: int) -> None:
        self.size, self.address = size, 0
        if size:
            with device, outside_capture():
                self.address = take(device, size, _idle_stream(device))
                check(cu.cuStreamSynchronize(_idle_stream(device)))
            weakref.finalize(self, _free_lasting, device, self.address).atexit = False


# By capture and stream: those launches run one after another, so they can share.
_captured: weakref.WeakValueDictionary[tuple[int, int], LastingScratch]
_captured = weakref.WeakValueDictionary()


def take(device: Device, size: int, stream: int) -> int:
    """Memory in the stream's order, so no two launches that may overlap ever share it."""
    return allocated(cu.cuMemAllocFromPoolAsync(size, _pool(device), stream), size, device)


def give_back(address: int, stream: int) -> None:
    check(cu.cuMemFreeAsync(address, stream))


def take_for_capture(device: Device, size: int, stream: int) -> int:
    """Memory that lives as long as the graph. One with allocation nodes could not be a child."""
    _, capture, graph, *_ = check(cu.cuStreamGetCaptureInfo(stream))
    scratch = _captured.get((int(capture), stream))
    if scratch is None or scratch.size < size:
        retention.release_unused()
        scratch = _captured[int(capture), stream] = LastingScratch(device, size)
        retention.Retained(int(graph), scratch)
    return scratch.address


def _free_lasting(device: Device, address: int) -> None:
    with device, outside_capture():
        cu.cuMemFreeAsync(address, _idle_stream(device))


@cache
def _idle_stream(device: Device) -> int:
    return int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))


@cache
def _pool(device: Device) -> Any:
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device.ordinal
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    with outside_capture():
        pool = check(cu.cuMemPoolCreate(properties))
        check(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(_IDLE_BYTES)))
    return pool
