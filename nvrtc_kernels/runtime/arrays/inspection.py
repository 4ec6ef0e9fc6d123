"""Looks at operands ahead of a call, for the few whose options depend on them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.runtime import memory, streams
from nvrtc_kernels.runtime.arrays import host, intake
from nvrtc_kernels.runtime.arrays.library import tensor_of, tensors_of
from nvrtc_kernels.runtime.device import get_device


def describe(arrays: dict[str, Any]) -> dict[str, Tensor]:
    if intake.all_on_host(arrays):
        return host.describe_all(arrays)
    return tensors_of(intake.take_operands(dict(arrays), None, may_copy=True).forms)


def read_back(name: str, array: Any, stream: Any) -> NDArray[Any]:
    """Its values, once the stream has written them."""
    if isinstance(array, np.ndarray):
        return array
    handle = None if stream is None else streams.stream_handle(stream)
    operands = intake.take_operands({name: array}, handle, may_copy=True)
    tensor, ordinal = tensor_of(operands.forms[0]), operands.forms[0][4]
    handle = intake.default_stream(operands.library, ordinal) if handle is None else handle
    low, high = tensor.span
    raw = np.empty(high - low, np.uint8)
    with get_device(ordinal):
        if streams.is_capturing(handle):
            raise UnsupportedError(
                f"{name} is read back to the host, so this call cannot be captured. Make it first."
            )
        memory.copy_to_host(raw, operands.addresses[0] + low, handle)
    return np.ndarray(tensor.shape, tensor.dtype.numpy, raw, -low, tensor.byte_strides)
