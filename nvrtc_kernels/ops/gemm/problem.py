"""A GEMM call as one checked value."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import INT8, INT32, DType
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.expressions.inputs import argument_name, identifier
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.tensor import Shape, Tensor, Tensors
from nvrtc_kernels.ops.gemm.epilogue import DEEPEST_INT8_SUM
from nvrtc_kernels.ops.gemm.options import WEIGHTS
from nvrtc_kernels.ops.gemm.packed import PackedB, with_shapes
from nvrtc_kernels.ops.gemm.results import Parts, Reduction
from nvrtc_kernels.ops.gemm.shapes import Groups, grouped_shape, reduced_shape, result_shape
from nvrtc_kernels.ops.gemm.vectors import as_matrices
from nvrtc_kernels.ops.quantize.grid import Grids, read_grids

LAYOUTS = ("row", "col")
SCALED = {"a": "a", **dict.fromkeys(WEIGHTS, "b"), "out": "d"}  # with each one's field's suffix


class ProblemShape(NamedTuple):
    m: int
    n: int
    k: int
    batch: int  # or the number of groups, which then share M or K


@dataclass(frozen=True)
class Problem:
    tensors: Tensors
    options: Options
    shape: ProblemShape
    result_shape: Shape  # of a matrix
    groups: Groups = Groups.NONE

    def shape_of(self, reduction: Reduction | None) -> Shape:
        """Of a result, in which a reduced axis has size 1."""
        return reduced_shape(self.result_shape, reduction, self.groups, self.shape.batch)

    @cached_property
    def scales(self) -> Grids:
        return read_grids(self.tensors, self.options.scaled, allowed=SCALED)

    @property
    def packed(self) -> PackedB | None:
        packed: PackedB | None = self.options.get("packed")
        return packed

    @property
    def alpha_is_zero(self) -> bool:
        return self.options.get("alpha") is False


def read_problem(tensors: Tensors, options: Options, has_groups: bool, parts: Parts) -> Problem:
    """Refuses operands that do not make one."""
    groups, offsets = Groups.NONE, tensors.get("offsets")
    tensors = with_shapes(tensors, options.get("packed"))
    if has_groups:
        shapes = tensors["a"].shape, tensors["b"].shape
        groups, whole = grouped_shape(*shapes, offsets.size if offsets else 0)
    bare = {name for name, (_, is_bare) in parts.text.uses().items() if is_bare}
    inputs = (name for name, _ in options.get("inputs", ()) if identifier(name) in bare)
    tensors = as_matrices(tensors, list(map(argument_name, inputs)), parts)
    a, b = tensors["a"], tensors["b"]
    *batch, m, n = whole = whole if has_groups else result_shape(a.shape, b.shape)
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
    count = b.shape[0] if groups is Groups.ALONG_M else prod(batch)
    if has_groups:
        _check_groups(a, b, offsets, count)
    return Problem(tensors, options, ProblemShape(m, n, a.shape[-1], count), whole, groups)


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


def _check_groups(a: Tensor, b: Tensor, offsets: Tensor | None, count: int) -> None:
    if offsets is None or (offsets.dtype, offsets.shape) != (INT32, (count,)):
        found = offsets and f"{offsets.dtype} of shape {offsets.shape}"
        raise SpecError(
            f"offsets is {found}. Give int32 of shape {(count,)}: the row at which each group "
            "ends, with no leading 0."
        )
    if a.dtype is INT8 and b.rank == 3 and b.shape[1] > DEEPEST_INT8_SUM:
        raise UnsupportedError(
            f"K is {b.shape[1]:,}, so a group's int8 sums could overflow int32. Keep K within "
            f"{DEEPEST_INT8_SUM:,}, or call gemm for each group."
        )
