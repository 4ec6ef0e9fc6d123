"""Reads a GEMM's problem from its operands, and refuses operands that do not make one."""

from dataclasses import dataclass
from itertools import zip_longest
from math import prod

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.quantize.grid import require_matrix

LAYOUTS = ("row", "col")
WEIGHTS = ("b", "b[1]")  # the names of b, and of its partner in a pair


@dataclass(frozen=True)
class Problem:
    batch_shape: Shape
    m: int
    n: int
    k: int
    dtype: DType
    dtype_b: DType

    @property
    def extents(self) -> dict[str, int]:
        return {"m": self.m, "n": self.n, "k": self.k, "batch": prod(self.batch_shape)}

    @property
    def result_shape(self) -> Shape:
        return (*self.batch_shape, self.m, self.n)


def read_problem(tensors: Tensors) -> Problem:
    a, b = tensors["a"], tensors["b"]
    require_matrix(a)
    require_matrix(b)
    partner = tensors.get(WEIGHTS[1], b)
    if (partner.shape, partner.dtype) != (b.shape, b.dtype):
        raise SpecError(
            f"b is a pair of {b.dtype} of shape {b.shape} and {partner.dtype} of shape "
            f"{partner.shape}. Make the two alike."
        )
    if a.shape[-1] != b.shape[-2]:
        hint = "Did you mean b's transpose?" if a.shape[-1] == b.shape[-1] else "Make K the same."
        raise SpecError(
            f"a has shape {a.shape} and b has {b.shape}, but they must be (..., M, K) and "
            f"(..., K, N). {hint}"
        )
    pairs = list(zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1))[::-1]
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise SpecError(
            f"a has batch axes {a.shape[:-2]} and b has {b.shape[:-2]}, which do not broadcast. "
            "Make each pair equal, or one of it 1."
        )
    batch_shape = tuple(second if first == 1 else first for first, second in pairs)
    return Problem(batch_shape, a.shape[-2], b.shape[-1], a.shape[-1], a.dtype, b.dtype)


def possible_layouts(matrix: Tensor, preferred: str) -> list[str]:
    """The layouts that a matrix may be said to have, best first.

    A single row or column can have both. One with no contiguous axis is copied, to either.
    """
    (rows, columns), (row_stride, column_stride) = matrix.shape[-2:], matrix.strides[-2:]
    fits = {"row": columns <= 1 or column_stride == 1, "col": rows <= 1 or row_stride == 1}
    layouts = sorted(LAYOUTS, key=lambda layout: layout != preferred)
    if matrix.size == 0 or 1 in (rows, columns):
        return sorted(layouts, key=lambda layout: not fits[layout])
    return [layout for layout in layouts if fits[layout]] or layouts


def require_layout(matrix: Tensor, layout: str, field: str) -> None:
    if layout not in (possible := possible_layouts(matrix, layout)):
        raise SpecError(
            f"{matrix.buffer} has strides {matrix.strides}, but the spec's {field} is "
            f"{layout!r}. Set {field}={possible[0]!r}."
        )
