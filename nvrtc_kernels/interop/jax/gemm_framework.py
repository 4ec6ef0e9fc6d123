"""JAX's side of a GEMM's gradient rule."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nvrtc_kernels.core.dtypes import BOOL, FP32, INT64, DType, parse_dtype
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.interop.gemm_gradients.framework import Framework
from nvrtc_kernels.interop.jax.functions import multiply
from nvrtc_kernels.interop.jax.primitive import apply

_NUMBERS = {bool: BOOL, int: INT64, float: FP32}


class _Jax(Framework):
    def multiply(self, a: Any, b: Any, c: Any, offsets: Any, options: Mapping[str, Any]) -> Any:
        return multiply(a, b, c, offsets, options)

    def dequantize(self, operand: Any, dtype: DType) -> jax.Array:
        operator = "dequantize" if isinstance(operand, Scaled) else "dequantize_weights"
        return apply(operator, {"operand": operand, "dtype": dtype.name})[0]

    def dtype_of(self, x: Any) -> DType:
        return _NUMBERS.get(type(x)) or parse_dtype(x.dtype)

    def cast(self, x: jax.Array, dtype: DType) -> jax.Array:
        return x.astype(dtype.numpy)

    def empty(self, like: jax.Array, shape: Shape, dtype: DType) -> jax.Array:
        return jnp.empty(shape, dtype.numpy)

    def sum_to(self, x: jax.Array, shape: Shape) -> jax.Array:
        sizes = (1,) * (x.ndim - len(shape)) + shape
        return x.sum([axis for axis, n in enumerate(sizes) if n != x.shape[axis]]).reshape(shape)

    def sum_at(self, shape: Shape, indices: Sequence[jax.Array], values: jax.Array) -> jax.Array:
        return jnp.zeros(shape, values.dtype).at[tuple(indices)].add(values)

    def is_column_major(self, matrix: jax.Array) -> bool:
        return False  # XLA chooses layouts later


JAX = _Jax()
