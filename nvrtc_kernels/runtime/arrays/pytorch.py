"""PyTorch tensors."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor
from nvrtc_kernels.runtime.arrays.library import HOST, Allocator, Form, StreamLibrary
from nvrtc_kernels.runtime.device import Device


class PyTorch(StreamLibrary):
    def __init__(self) -> None:
        # torch.cuda.current_stream() alone would take longer than a launch. CPU builds lack this.
        self.current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: 0)

    def inspect(self, arrays: dict[str, Any]) -> tuple[list[Any], list[Form]] | None:
        addresses, forms = [], []
        for name, x in arrays.items():
            if not isinstance(x, torch.Tensor):
                return None
            if x.requires_grad and torch.is_grad_enabled():
                raise UnsupportedError(
                    f"{name} requires a gradient, which this call would not give it. "
                    "Call it under torch.no_grad(), or detach the tensor."
                )
            try:
                address = x.data_ptr()
                ordinal = x.get_device() if x.is_cuda else HOST
                forms.append((name, x.shape, x.stride(), x.dtype, ordinal, address % ALIGNMENT))
            except RuntimeError as error:
                raise SpecError(f"{name} has no strided memory. Give a dense tensor.") from error
            addresses.append(address)
        return addresses, forms

    def allocator(self, tensor: Tensor, device: Device) -> Allocator:
        dtype = getattr(torch, tensor.dtype.numpy.name)
        # A method of an empty tensor parses fewer arguments than torch.empty.
        with torch.inference_mode(False):
            make = torch.empty(0, dtype=dtype, device=f"cuda:{device.ordinal}").new_empty_strided
        shape, strides = tensor.shape, tensor.strides

        def allocate() -> tuple[Any, int]:
            result = make(shape, strides)
            return result, result.data_ptr()

        return allocate

    def allocating_on(self, stream: int, device: Device) -> AbstractContextManager[Any]:
        ours = torch.cuda.ExternalStream(stream, device.ordinal) if stream else None
        scope: AbstractContextManager[Any]
        scope = torch.cuda.stream(ours or torch.cuda.default_stream(device.ordinal))
        return scope
