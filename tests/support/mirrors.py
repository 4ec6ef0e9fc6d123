"""Puts a Placed view on the GPU exactly as it lies on the host."""

from nvrtc_kernels.runtime.arrays import host
from nvrtc_kernels.runtime.arrays.plain import DeviceArray


class Mirror:
    def __init__(self, placed, device):
        self._placed = placed
        self._storage = host.to_device(placed.storage, device)
        self.array = self.view(placed)

    def view(self, placed):
        """Of the same storage."""
        return DeviceArray(placed.tensor("mirror"), self._storage._allocation, placed.byte_offset)

    def copy_back(self):
        self._placed.storage[...] = self._storage._read()
