"""PyTorch tensors."""

from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor as TorchTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor
from nvrtc_kernels.runtime.arrays.library import HOST, Allocator, Form, StreamLibrary, placement
from nvrtc_kernels.runtime.arrays.pytorch_refusals import (
    require_plain_tensor,
    require_storage,
    require_untraced,
)
from nvrtc_kernels.runtime.device import Device

USUAL_TYPES = {TorchTensor, torch.nn.Parameter}
_NO_POOL = 0, 0

# What Inductor's code calls. It skips the dispatcher, and allocates on the current GPU.
_empty = torch._C._dynamo.guards._empty_strided_cuda
_in_jit_trace = torch._C._is_tracing
_in_transform = torch._C._are_functorch_transforms_active


class PyTorch(StreamLibrary):
    def __init__(self) -> None:
        # torch.cuda.current_stream() alone would take longer than a launch. CPU builds lack this.
        self.current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: 0)

    mark_written = staticmethod(torch._C._increment_version)

    def inspect(self, arrays: dict[str, Any]) -> tuple[list[Any], list[Form]] | None:
        """Every call comes here, so cheap tests decide whether to look any closer."""
        if is_dynamo_compiling():
            return None
        if _python_dispatch._is_in_torch_dispatch_mode or _in_jit_trace():
            require_untraced()
        may_be_wrapped = forward_ad._current_level >= 0 or _in_transform()
        addresses: list[int] = []
        forms = []
        for name, x in arrays.items():
            if may_be_wrapped or type(x) not in USUAL_TYPES:
                if not isinstance(x, TorchTensor):
                    return None
                require_plain_tensor(name, x)
            try:
                address = x.data_ptr()
                ordinal = x.get_device() if x.is_cuda else HOST
                offset = (address % ALIGNMENT or address in addresses) and placement(
                    address, addresses
                )
                forms.append((name, x.shape, x.stride(), x.dtype, ordinal, offset))
                is_short = not address or x.untyped_storage().nbytes() < x.nbytes
            except RuntimeError:
                require_plain_tensor(name, x)
                raise
            if x.requires_grad and torch.is_grad_enabled():
                require_plain_tensor(name, x)
            if is_short:  # or else it is only empty, or broadcast
                require_storage(name, x)
            if x.is_neg():
                return None
            addresses.append(address)
        return addresses, forms

    def require_concrete(self, name: str, array: Any) -> None:
        require_plain_tensor(name, array)
        require_storage(name, array)

    def allocator(self, tensor: Tensor, device: Device) -> Allocator:
        shape, strides = tensor.shape, tensor.strides
        dtype = getattr(torch, tensor.dtype.long_name)

        def allocate() -> tuple[Any, int]:
            result = _empty(shape, strides, dtype)
            return result, result.data_ptr()

        return allocate

    def allocating_on(self, stream: int, device: Device) -> AbstractContextManager[Any]:
        ours = torch.cuda.ExternalStream(stream, device.ordinal) if stream else None
        scope: AbstractContextManager[Any]
        scope = torch.cuda.stream(ours or torch.cuda.default_stream(device.ordinal))
        return scope

    def scratch(self, size: int, ordinal: int) -> tuple[Any, int]:
        return _bytes(size)

    def pools_capture(self, capture: int) -> bool:
        return _is_pytorchs(capture)


def _bytes(size: int) -> tuple[Any, int]:
    memory = _empty((size,), (1,), torch.uint8)
    return memory, memory.data_ptr()


@lru_cache(maxsize=64)
def _is_pytorchs(capture: int) -> bool:
    """The allocator knows nothing of a capture that was begun through the driver, and would hand
    the graph's memory out again. Only a look at where it allocates tells the two apart."""
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return bool(backend == "cudaMallocAsync")  # whose allocations become nodes of any graph
    _, address = _bytes(1)
    return any(
        0 <= address - each["address"] < each["total_size"]
        and tuple(each["segment_pool_id"]) != _NO_POOL
        for each in torch.cuda.memory_snapshot()
    )
