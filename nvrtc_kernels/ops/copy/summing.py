"""Adds to a program the sum of an fp32 tensor over up to two axes."""

from functools import cache
from math import prod

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program
from nvrtc_kernels.core.tensor import Tensor, merge_axes
from nvrtc_kernels.ops.arch.sm80 import WARP_THREADS
from nvrtc_kernels.ops.copy.lowering import MAX_RANK

_THREADS, _SUMMED_RANK = 256, 2


@cache
def sum_variant(dtype: DType) -> Variant:
    params = declare_params(
        source=pointer_to("const float"),
        destination=pointer_to(dtype.cpp),
        **dict.fromkeys(("shape", "source_strides", "destination_strides"), LONG.array(MAX_RANK)),
        **dict.fromkeys(("summed_shape", "summed_strides"), LONG.array(_SUMMED_RANK)),
        size=LONG,
        **dict.fromkeys(("rank", "by_warp", "by_fours"), INT),
    )
    return Variant(f"nk_sum_to_{dtype}", "copy/sum.cu.jinja", dtype, params, _THREADS)


def add_sum(program: Program, source: Tensor, destination: Tensor) -> None:
    """`source` has the axes of `destination`, and then those to sum."""
    if destination.size == 0:
        return
    rank, order = destination.rank, destination.order
    views = [view.permuted(order) for view in (source, destination)]
    shape, strides = merge_axes(views[1].shape, [view.strides for view in views])
    kept = [*zip(shape, *strides, strict=True)][::-1] + [(1, 0, 0)] * (MAX_RANK - len(shape))
    summed = [*zip(source.shape, source.strides, strict=True)][rank:][::-1]
    summed += [(1, 0)] * (_SUMMED_RANK - len(summed))
    by_warp = summed[0][0] >= WARP_THREADS and summed[0][1] == 1
    steps = [kept[0][0], *(stride for _, stride, *_ in kept[1:] + summed)]
    by_fours = not by_warp and source.aligned and kept[0][1] == 1 and all(x % 4 == 0 for x in steps)
    arguments: dict[str, Argument] = {"source": source, "destination": destination}
    names = ("shape", "source_strides", "destination_strides", "summed_shape", "summed_strides")
    arguments |= zip(names, [*zip(*kept, strict=True), *zip(*summed, strict=True)], strict=True)
    arguments |= {"size": prod(shape), "rank": len(shape), "by_warp": by_warp, "by_fours": by_fours}
    threads = prod(shape) * (WARP_THREADS if by_warp else 1) // (4 if by_fours else 1)
    program.add_kernel(sum_variant(destination.dtype), ceil_div(threads, _THREADS), arguments)


def add_zeros(program: Program, destination: Tensor) -> None:
    """As a sum of no terms, so the destination may have any strides."""
    shape = (*destination.shape, 0)
    add_sum(program, destination.with_axes(shape, [0] * len(shape)), destination)
