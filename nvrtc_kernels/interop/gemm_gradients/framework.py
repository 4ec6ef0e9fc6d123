"""What the rule needs from a framework, beside the indexing and reshaping that all arrays have."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.interop.operands import Array
from nvrtc_kernels.ops.weights.packed import PackedWeights


class Framework(ABC):
    @abstractmethod
    def multiply(self, a: Any, b: Any, c: Any, offsets: Any, options: Mapping[str, Any]) -> Any:
        """`gemm`, or with offsets `grouped_gemm`, which the framework can differentiate again."""

    @abstractmethod
    def dequantize(self, operand: Scaled | PackedWeights, dtype: DType) -> Array: ...

    @abstractmethod
    def dtype_of(self, x: Any) -> DType:
        """Of an array, or the dtype that an expression gives a number."""

    @abstractmethod
    def cast(self, x: Array, dtype: DType) -> Array: ...

    @abstractmethod
    def empty(self, like: Array, shape: Shape, dtype: DType) -> Array: ...

    @abstractmethod
    def sum_to(self, x: Array, shape: Shape) -> Array:
        """Undoes a broadcast."""

    @abstractmethod
    def sum_at(self, shape: Shape, indices: Sequence[Array], values: Array) -> Array:
        """Adds each value to zeros of this shape, at its indices."""

    @abstractmethod
    def is_column_major(self, matrix: Array) -> bool: ...
