"""NumPy arrays, which are mirrored on the GPU for the length of a call."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.tensor import Tensor, Tensors, is_first_columns
from nvrtc_kernels.runtime.arrays.plain import DeviceArray
from nvrtc_kernels.runtime.device import Device


def describe(name: str, array: NDArray[Any]) -> Tensor:
    dtype = parse_dtype(array.dtype, f"The dtype of {name}")
    # Rounded away from zero, so that only a broadcast axis gets a stride of 0.
    strides = [
        -(-stride // dtype.size) if stride > 0 else stride // dtype.size for stride in array.strides
    ]
    return Tensor(name, dtype, array.shape, tuple(strides))


def describe_all(arrays: Mapping[str, NDArray[Any]]) -> dict[str, Tensor]:
    tensors = {name: describe(name, array) for name, array in arrays.items()}
    for before, name in pairwise(arrays):
        if arrays[name].ctypes.data == arrays[before].ctypes.data:
            tensors[name] = replace(tensors[name], starts_with=before)
    return tensors


def views_among(tensors: Tensors) -> dict[str, str]:
    """Those that are the first columns of another, whose mirror they then share."""
    pairs = pairwise(tensors.values())
    return {view.buffer: whole.buffer for whole, view in pairs if is_first_columns(view, whole)}


def first_columns(mirror: DeviceArray, count: int) -> DeviceArray:
    whole = mirror._tensor
    return DeviceArray(
        whole.with_axes((*whole.shape[:-1], count), whole.strides), mirror._allocation
    )


def empty_mirror(tensor: Tensor, device: Device) -> DeviceArray:
    """Dense, with the same order of axes, and the same ones broadcast."""
    unique = tensor.without_repeats()
    dense = Tensor.dense(tensor.buffer, tensor.dtype, unique.shape, tensor.order)
    return DeviceArray._empty(dense.broadcast_to(tensor.shape), device)


def to_device(array: NDArray[Any], device: Device) -> DeviceArray:
    mirror = empty_mirror(describe("array", array), device)
    mirror._write(array)
    return mirror
