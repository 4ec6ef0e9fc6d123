"""The shapes of a GEMM's results. Fake tensors use these too, so the extents may be symbolic."""

from enum import Enum
from itertools import zip_longest

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.gemm.results import Parts, Reduction
from nvrtc_kernels.ops.gemm.vectors import missing_axes


class Groups(Enum):
    """The axis that a grouped GEMM's offsets cut."""

    NONE = None
    ALONG_M = "m"
    ALONG_K = "k"


def result_shape(a: Shape, b: Shape) -> Shape:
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


def reduced_shape(whole: Shape, reduction: Reduction | None, groups: Groups, count: int) -> Shape:
    *batch, m, n = whole
    if reduction is None or reduction.coordinate == "n":
        return *batch, m, 1 if reduction else n
    return (count, 1, n) if groups is Groups.ALONG_M else (*batch, 1, n)


def grouped_shape(a: Shape, b: Shape, count: int) -> tuple[Groups, Shape]:
    """With the shape of the result."""
    if (len(a), len(b)) not in ((2, 3), (2, 2)):
        raise SpecError(
            f"a has shape {a} and b has {b}. Give (T, K) and (G, K, N), or (M, T) and (T, N)."
        )
    return (Groups.ALONG_M, (a[0], b[2])) if len(b) == 3 else (Groups.ALONG_K, (count, a[0], b[1]))


def matrix_shape(a: Shape, b: Shape, count: int | None) -> tuple[Groups, Shape]:
    """Of a result, with the axes that vectors lack. `count` is that of the groups, if any."""
    if count is not None:
        return grouped_shape(a, b, count)
    return Groups.NONE, result_shape((1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b)


def result_shapes(a: Shape, b: Shape, count: int | None, parts: Parts) -> list[Shape]:
    groups, whole = matrix_shape(a, b, count)
    shapes = []
    for reduction in parts.reductions:
        shape = reduced_shape(whole, reduction, groups, 0 if count is None else count)
        missing = missing_axes(len(a), len(b), reduction)
        shapes.append((*shape[:-2], *(shape[axis] for axis in (-2, -1) if axis not in missing)))
    return shapes
