"""Turns a merge into steps: one kernel, with copies of the views that it cannot address."""

from functools import cache
from math import prod

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program, tma_can_write
from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor, Tensors
from nvrtc_kernels.ops.copy.lowering import add_copy, add_repack

_THREADS, _WARP = 256, 32


@cache
def merge_variant(dtype: DType) -> Variant:
    params = declare_params(
        o=pointer_to(dtype.cpp).array(3),
        lse=pointer_to("float").array(3),
        **dict.fromkeys(("o_strides", "lse_strides"), LONG.array(9)),
        rows=LONG,
        **dict.fromkeys(("middle", "inner", "lanes_per_row"), UINT),
        head_dim=INT,
    )
    name = f"nk_merge_attention_{dtype}"
    return Variant(name, "merge/merge_attention.cu.jinja", dtype, params, _THREADS)


def lower(tensors: Tensors) -> Program:
    program, out = Program(), tensors["out"]
    if out.size == 0:
        return program
    parts = [tensors["o1"], tensors["o2"]]
    parts = [x if tma_can_write(x) else add_repack(program, x) for x in parts]
    result = out if tma_can_write(out) else program.add_scratch("result", out.dtype, out.shape)
    values = [_with_rank(each, 4) for each in (*parts, result)]
    stats = [tensors[name] for name in ("stats1", "stats2", "stats")]
    if out.rank == 3:  # (tokens, heads), but their LSE is (heads, tokens)
        stats = [_with_rank(each.transposed(), 3) for each in stats]
    order = _with_rank(out, 4).order
    order = tuple(axis for axis in order if axis < 3)
    rows, vectors = prod(out.shape[:-1]), ceil_div(out.shape[-1] * out.dtype.size, ALIGNMENT)
    lanes = min(1 << (vectors - 1).bit_length(), _WARP)
    arguments: dict[str, Argument] = {
        "o": list(values),
        "lse": list(stats),
        "o_strides": tuple(each.strides[axis] for each in values for axis in order),
        "lse_strides": tuple(each.strides[axis] for each in stats for axis in order),
        "rows": rows,
        "middle": values[0].shape[order[1]],
        "inner": values[0].shape[order[2]],
        "lanes_per_row": lanes,
        "head_dim": out.shape[-1],
    }
    program.add_kernel(merge_variant(out.dtype), ceil_div(rows * lanes, _THREADS), arguments)
    if result is not out:
        add_copy(program, result, out)
    return program


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor.broadcast_to((1,) * (rank - tensor.rank) + tensor.shape)
