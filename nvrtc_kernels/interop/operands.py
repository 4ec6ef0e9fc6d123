"""Looks at an operand that may be an array, a `Scaled` or `PackedWeights`, in any framework."""

from typing import Any

from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.weights.packed import PackedWeights

Array = Any


def data_of(operand: Any) -> Array:
    if isinstance(operand, PackedWeights):
        return operand._bytes
    return operand.data if isinstance(operand, Scaled) else operand


def shape_of(operand: Any) -> Shape:
    return tuple((operand.data if isinstance(operand, Scaled) else operand).shape)


def with_unit_axis(x: Array, axis: int) -> Array:
    """`axis` is negative."""
    return x[(..., None, *[slice(None)] * (-1 - axis))]


def one_or_pair(matrices: list[Any]) -> Any:
    """As the functions take their weights."""
    return tuple(matrices) if matrices[1:] else matrices[0]
