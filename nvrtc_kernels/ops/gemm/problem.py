"""A GEMM call as one checked value, and the shape and dtype of its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from math import prod
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import BF16, FP8, INT8, INT32, DType
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.expressions.inputs import argument_name, identifier
from nvrtc_kernels.core.expressions.text import Text
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.tensor import Shape, Tensor, Tensors
from nvrtc_kernels.ops.gemm.epilogue import DEEPEST_INT8_SUM
from nvrtc_kernels.ops.gemm.options import WEIGHTS
from nvrtc_kernels.ops.gemm.vectors import as_matrices
from nvrtc_kernels.ops.quantize.grid import Grids, read_grids

LAYOUTS = ("row", "col")
SCALED = {"a": "a", **dict.fromkeys(WEIGHTS, "b"), "out": "d"}  # with each one's field's suffix


class ProblemShape(NamedTuple):
    m: int
    n: int
    k: int
    batch: int  # or the number of groups, which then share the rows


@dataclass(frozen=True)
class Problem:
    tensors: Tensors
    options: Options
    shape: ProblemShape
    result_shape: Shape

    @cached_property
    def scales(self) -> Grids:
        return read_grids(self.tensors, self.options.scaled, allowed=SCALED)

    @property
    def alpha_is_zero(self) -> bool:
        return self.options.get("alpha") is False


def result_dtype(operand: DType) -> DType:
    """Unless the caller chooses another."""
    return BF16 if operand in FP8 else INT32 if operand is INT8 else operand


def result_shape(a: Shape, b: Shape) -> Shape:
    """Fake tensors use this too, so the extents may be symbolic."""
    if not a or not b:
        raise SpecError(f"a has shape {a} and b has {b}. Give each at least one axis.")
    pairs = list(zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))[::-1]
    # Comparing a symbolic extent with 1 could need its value.
    sizes = [[n for n in pair if not (isinstance(n, int) and n == 1)] or [1] for pair in pairs]
    if any(each[0] != each[-1] for each in sizes):
        raise SpecError(
            f"a has batch axes {a[:-2]} and b has {b[:-2]}, which do not broadcast. "
            "Make each pair equal, or one of it 1."
        )
    return *(each[0] for each in sizes), *a[-2:-1], *b[1:][-1:]


def read_problem(
    tensors: Tensors, options: Options, is_grouped: bool, texts: Sequence[Text] = ()
) -> Problem:
    """Refuses operands that do not make one. `texts` holds any epilogue."""
    if not is_grouped:
        bare = {name for text in texts for name, (_, is_bare) in text.uses().items() if is_bare}
        inputs = (name for name, _ in options.get("inputs", ()) if identifier(name) in bare)
        tensors = as_matrices(tensors, list(map(argument_name, inputs)))
    a, b = tensors["a"], tensors["b"]
    if is_grouped and (a.rank, b.rank) != (2, 3):
        raise SpecError(f"a has shape {a.shape} and b has {b.shape}. Give (T, K) and (G, K, N).")
    *batch, m, n = whole = result_shape(a.shape, b.shape)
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
    if is_grouped:
        _check_groups(b, tensors.get("offsets"))
    shape = ProblemShape(m, n, a.shape[-1], prod(batch))
    return Problem(tensors, options, shape, (m, n) if is_grouped else whole)


def dense_matrix(name: str, dtype: DType, shape: Shape, layout: str) -> Tensor:
    order = [*range(len(shape) - 2), *((-2, -1) if layout == "row" else (-1, -2))]
    return Tensor.dense(name, dtype, shape, order)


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


def _check_groups(b: Tensor, offsets: Tensor | None) -> None:
    if offsets is None or (offsets.dtype, offsets.shape) != (INT32, b.shape[:1]):
        found = offsets and f"{offsets.dtype} of shape {offsets.shape}"
        raise SpecError(
            f"offsets is {found}. Give int32 of shape {b.shape[:1]}: the row at which each group "
            "ends, with no leading 0."
        )
    if b.dtype is INT8 and b.shape[1] > DEEPEST_INT8_SUM:
        raise UnsupportedError(
            f"K is {b.shape[1]:,}, so a group's int8 sums could overflow int32. Keep K within "
            f"{DEEPEST_INT8_SUM:,}, or call gemm for each group."
        )
