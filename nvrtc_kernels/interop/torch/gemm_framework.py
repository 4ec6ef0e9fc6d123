"""PyTorch's side of a GEMM's gradient rule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.expressions.inputs import InputType
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.interop.gemm_gradients.framework import Framework
from nvrtc_kernels.interop.gemm_gradients.saving import Input, saving
from nvrtc_kernels.interop.torch.quantize import dequantize
from nvrtc_kernels.interop.torch.schema import our_dtype, torch_dtype

# Each input's name, its dtype, whether it is a tensor, and whether it needs a gradient.
Described = tuple[tuple[str, Any, bool, bool], ...]


class PyTorch(Framework):
    def __init__(self, multiply: Callable[..., Any]) -> None:
        self._multiply = multiply

    def multiply(self, a: Any, b: Any, c: Any, offsets: Any, options: Mapping[str, Any]) -> Any:
        return self._multiply(a, b, c, offsets, options)

    def dequantize(self, operand: Any, dtype: DType) -> Tensor:
        return dequantize(operand, dtype.name)

    def dtype_of(self, x: Any) -> DType:
        return our_dtype(_dtype_of(x))

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x.to(torch_dtype(dtype))

    def empty(self, like: Tensor, shape: Shape, dtype: DType) -> Tensor:
        return like.new_empty(shape, dtype=torch_dtype(dtype))

    def sum_to(self, x: Tensor, shape: Shape) -> Tensor:
        return x.sum_to_size(shape)

    def sum_at(self, shape: Shape, indices: Sequence[Tensor], values: Tensor) -> Tensor:
        return values.new_zeros(shape).index_put([each.long() for each in indices], values, True)

    def is_column_major(self, matrix: Tensor) -> bool:
        return bool(matrix.stride(-2) == 1)


def describe_inputs(inputs: Mapping[str, Any]) -> Described:
    """Dynamo traces this."""
    return tuple(
        [
            (name, _dtype_of(x), isinstance(x, Tensor), isinstance(x, Tensor) and x.requires_grad)
            for name, x in inputs.items()
        ]
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def saving_for_backward(
    epilogue: str | None, out_dtype: Any, operand: torch.dtype, inputs: Described, of_product: bool
) -> tuple[str | None, Any]:
    """`saving`, from values that Dynamo can take as constants."""
    out_dtype = tuple(out_dtype) if isinstance(out_dtype, list) else out_dtype
    described = tuple(
        Input(name, InputType(our_dtype(dtype), () if is_tensor else None), is_wanted)
        for name, dtype, is_tensor, is_wanted in inputs
    )
    return saving(epilogue, out_dtype, our_dtype(operand), described, of_product)


def _dtype_of(x: Any) -> torch.dtype:
    if isinstance(x, Tensor):
        return x.dtype
    is_whole = isinstance(x, (int, torch.SymInt))
    return torch.bool if isinstance(x, bool) else torch.int64 if is_whole else torch.float32
