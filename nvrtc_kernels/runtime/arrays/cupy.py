"""CuPy arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cupy

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor
from nvrtc_kernels.runtime.arrays.library import (
    Allocator,
    Form,
    StreamLibrary,
    element_strides,
    placement,
)
from nvrtc_kernels.runtime.device import Device


class CuPy(StreamLibrary):
    def __init__(self) -> None:
        self.current_stream = lambda ordinal: cupy.cuda.get_current_stream(ordinal).ptr

    def inspect(self, arrays: dict[str, Any]) -> tuple[list[Any], list[Form]] | None:
        addresses: list[int] = []
        forms = []
        for name, x in arrays.items():
            if not isinstance(x, cupy.ndarray):
                return None
            address, ordinal = x.data.ptr, x.data.device_id
            strides = element_strides(name, x)
            offset = (address % ALIGNMENT or address in addresses) and placement(address, addresses)
            forms.append((name, x.shape, strides, x.dtype, ordinal, offset))
            addresses.append(address)
        return addresses, forms

    def require_concrete(self, name: str, array: Any) -> None:
        element_strides(name, array)

    def allocator(self, tensor: Tensor, device: Device) -> Allocator:
        try:
            cupy.empty(0, tensor.dtype.numpy)
        except (TypeError, ValueError):
            raise UnsupportedError(
                f"{tensor.buffer} would be {tensor.dtype}, which CuPy {cupy.__version__} cannot "
                "hold. Use PyTorch, JAX or NumPy arrays."
            ) from None
        order = tensor.order
        stored = tensor.permuted(order).shape
        back = [order.index(axis) for axis in range(tensor.rank)]

        def allocate() -> tuple[Any, int]:
            # CuPy allocates on the current context's GPU, which is ours during a call.
            result = cupy.empty(stored, tensor.dtype.numpy).transpose(back)
            return result, result.data.ptr

        return allocate

    def scratch(self, size: int, ordinal: int) -> tuple[Any, int]:
        memory = cupy.cuda.alloc(size)
        return memory, memory.ptr

    @contextmanager
    def allocating_on(self, stream: int, device: Device) -> Iterator[None]:
        if hasattr(cupy.cuda.Stream, "from_external"):  # replaces ExternalStream in CuPy 14
            handle = SimpleNamespace(__cuda_stream__=lambda: (0, stream))
            scope = cupy.cuda.Stream.from_external(handle)
        else:
            scope = cupy.cuda.ExternalStream(stream, device.ordinal)
        with scope:
            yield
