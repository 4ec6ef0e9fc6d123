"""Our own device array: the result for plain DLPack operands, and the mirror of a NumPy one."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.runtime import memory
from nvrtc_kernels.runtime.arrays import dlpack
from nvrtc_kernels.runtime.arrays.library import Allocator, Library
from nvrtc_kernels.runtime.device import Device, get_device
from nvrtc_kernels.runtime.streams import DEFAULT_STREAM, synchronize

_MOST_IDLE_BYTES = 256 * 2**20


class DeviceArray:
    """A finished result on the GPU. Pass it to any library's `from_dlpack`, or back to us."""

    def __init__(self, tensor: Tensor, allocation: memory.Allocation, offset: int = 0) -> None:
        self._tensor = tensor
        self._allocation = allocation
        self._address = allocation.address + offset

    @classmethod
    def _empty(cls, tensor: Tensor, device: Device) -> Self:
        return cls(tensor, memory.Allocation(device, tensor.span[1]))

    @property
    def shape(self) -> Shape:
        return self._tensor.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._tensor.dtype.numpy

    @property
    def mT(self) -> "DeviceArray":
        """A view with the last two axes swapped."""
        if self._tensor.rank < 2:
            raise ValueError("it has fewer than two axes")
        offset = self._address - self._allocation.address
        return DeviceArray(self._tensor.transposed(), self._allocation, offset)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self._tensor.dtype})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._allocation.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> object:
        # Calls on these arrays finish before they return, so `stream` has nothing to wait for.
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("A DeviceArray is shared in place, never copied.")
        ordinal = self._allocation.device.ordinal
        return dlpack.export_array(self._tensor, self._address, ordinal, self, max_version)

    def _write(self, values: NDArray[Any], stream: int = DEFAULT_STREAM) -> None:
        """For a dense array, which may have broadcast axes."""
        tensor = self._tensor.without_repeats()
        corner: Any = (..., *map(slice, tensor.shape))
        unique = values[corner].transpose(tensor.order)
        with self._allocation.device:
            memory.copy_to_device(self._address, np.ascontiguousarray(unique, self.dtype), stream)

    def _read(self, stream: int = DEFAULT_STREAM) -> NDArray[Any]:
        """For a dense array."""
        order = self._tensor.order
        stored = np.empty(self._tensor.permuted(order).shape, self.dtype)
        with self._allocation.device:
            memory.copy_to_host(stored, self._address, stream)
        return stored.transpose([order.index(axis) for axis in range(len(order))])


class Plain(Library):
    """Any DLPack producer that we know nothing more about."""

    def __init__(self) -> None:
        # Freeing waits for the whole GPU, so each keeps its last scratch memory for the next call.
        self._idle: dict[Device, memory.Allocation] = {}

    def allocator(self, tensor: Tensor, device: Device) -> Allocator:
        def allocate() -> tuple[Any, int]:
            result = DeviceArray._empty(tensor, device)
            return result, result._address

        return allocate

    def scratch(self, size: int, ordinal: int) -> tuple[Any, int]:
        device = get_device(ordinal)
        allocation = self._idle.pop(device, None)
        if allocation is None or allocation.size < size:
            del allocation
            allocation = memory.Allocation(device, size)
        return allocation, allocation.address

    def release_scratch(self, owner: Any, stream: int) -> None:
        synchronize(stream)
        if owner.size <= _MOST_IDLE_BYTES:
            self._idle[owner.device] = owner


PLAIN = Plain()
