"""Whether views share memory."""

import numpy as np

from nvrtc_kernels.core.tensor import Tensor

_SEARCH_STEPS = 100_000


def overlaps_itself(tensor: Tensor) -> bool:
    """False only if each axis steps over the whole of the axes inside it."""
    if tensor.size == 0:
        return False
    reach = 0
    for axis in reversed(tensor.order):
        extent, stride = tensor.shape[axis], abs(tensor.strides[axis])
        if extent > 1 and stride <= reach:
            return True
        reach += (extent - 1) * stride
    return False


def overlap(first: Tensor, first_address: int, second: Tensor, second_address: int) -> bool:
    """Exact, so that interleaved slices of one buffer pass. Too hard a case counts as overlap."""
    views = first.numpy_view(first_address), second.numpy_view(second_address)
    try:
        return bool(np.shares_memory(*views, max_work=_SEARCH_STEPS))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def same_view(first: Tensor, first_address: int, second: Tensor, second_address: int) -> bool:
    """Whether `first`, broadcast to the shape of `second`, is `second` element for element."""
    strides = [each.broadcast_to(second.shape).byte_strides for each in (first, second)]
    return (first_address, first.dtype, strides[0]) == (second_address, second.dtype, strides[1])
