"""Turns a merge, or its gradient, into steps: one kernel, and copies of awkward views."""

from functools import cache
from math import prod
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program, tma_can_write
from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor, Tensors
from nvrtc_kernels.ops.copy.lowering import add_copy, add_repack

_THREADS, _WARP = 256, 32


class Form(NamedTuple):
    """One of the two kernels: the arrays of o's shape, and of the stats', in the order it takes."""

    name: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    stats: tuple[str, ...]


FORWARD = Form("merge_attention", ("o1", "o2"), ("out",), ("stats1", "stats2", "stats"))
BACKWARD = Form(
    "merge_attention_backward",
    ("o1", "o2", "do"),
    ("grad_o1", "grad_o2"),
    ("stats1", "stats2", "dstats", "grad_stats1", "grad_stats2"),
)


@cache
def merge_variant(form: Form, dtype: DType) -> Variant:
    count = len(form.stats)
    params = declare_params(
        o=pointer_to(dtype.cpp).array(count),
        lse=pointer_to("float").array(count),
        **dict.fromkeys(("o_strides", "lse_strides"), LONG.array(3 * count)),
        rows=LONG,
        **dict.fromkeys(("middle", "inner", "lanes_per_row"), UINT),
        head_dim=INT,
    )
    template = "merge/merge_attention.cu.jinja"
    return Variant(f"nk_{form.name}_{dtype}", template, (form.name, dtype), params, _THREADS)


def lower(form: Form, tensors: Tensors) -> Program:
    program, outs = Program(), [tensors[name] for name in form.writes]
    if (out := outs[0]).size == 0:
        return program
    parts = [
        x if tma_can_write(x) else add_repack(program, x)
        for x in map(tensors.__getitem__, form.reads)
    ]
    results = [
        x if tma_can_write(x) else program.add_scratch(f"aligned {x.buffer}", x.dtype, x.shape)
        for x in outs
    ]
    values = [_with_rank(each, 4) for each in (*parts, *results)]
    stats = [tensors.get(name) for name in form.stats]
    if out.rank == 3:  # (tokens, heads), but their LSE is (heads, tokens)
        stats = [each and _with_rank(each.transposed(), 3) for each in stats]
    order = _with_rank(out, 4).order
    order = tuple(axis for axis in order if axis < 3)
    rows, vectors = prod(out.shape[:-1]), ceil_div(out.shape[-1] * out.dtype.size, ALIGNMENT)
    lanes = min(1 << (vectors - 1).bit_length(), _WARP)
    arguments: dict[str, Argument] = {
        "o": list(values),
        "lse": list(stats),
        "o_strides": tuple(each.strides[axis] for each in values for axis in order),
        "lse_strides": tuple(each.strides[axis] if each else 0 for each in stats for axis in order),
        "rows": rows,
        "middle": values[0].shape[order[1]],
        "inner": values[0].shape[order[2]],
        "lanes_per_row": lanes,
        "head_dim": out.shape[-1],
    }
    program.add_kernel(merge_variant(form, out.dtype), ceil_div(rows * lanes, _THREADS), arguments)
    for result, given in zip(results, outs, strict=True):
        if result is not given:
            add_copy(program, result, given)
    return program


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor.broadcast_to((1,) * (rank - tensor.rank) + tensor.shape)
