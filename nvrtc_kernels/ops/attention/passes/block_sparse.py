"""Writes block-sparse lists: which tiles a user's mask empties, and which it fills."""

from functools import cache
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import INT32
from nvrtc_kernels.core.expressions.tree import walk
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program
from nvrtc_kernels.ops.attention.expressions import NAMES
from nvrtc_kernels.ops.attention.functors import Functors
from nvrtc_kernels.ops.attention.params import SEQUENCE_PARAMS
from nvrtc_kernels.ops.attention.passes.split_kv import PLAN_PARAMS
from nvrtc_kernels.ops.attention.problem import Problem
from nvrtc_kernels.ops.attention.tiling import Tiling

LIST_PARAMS = {"block_lists": pointer_to("int"), "block_list_stride": LONG, "listed_groups": UINT}

_THREADS, _MOST_BLOCKS = 512, 2**16


class ListBuilder(NamedTuple):
    """The template reads these attributes."""

    tile: tuple[int, ...]
    functors: Functors
    is_split_kv: bool


@cache
def lists_variant(builder: ListBuilder) -> Variant:
    params = declare_params(
        **builder.functors.params,
        **LIST_PARAMS,
        **SEQUENCE_PARAMS,
        right=INT,
        listed_heads=UINT,
        **(PLAN_PARAMS if builder.is_split_kv else dict.fromkeys(("batch", "query_tiles"), UINT)),
    )
    name = "nk_block_sparse_lists_{}x{}".format(*builder.tile) + "_split_kv" * builder.is_split_kv
    return Variant(name, "attention/block_sparse_lists.cu.jinja", builder, params, _THREADS)


def varies_by_head(functors: Functors, problem: Problem) -> bool:
    """Whether the user's mask can tell heads apart."""
    assert functors.user_mask
    if mask := problem.tensors.get("mask"):
        return bool(mask.broadcast_to(problem.score_shape).strides[1])
    return NAMES["h"] in walk(functors.user_mask)


def add_lists(
    program: Program, builder: ListBuilder, tiling: Tiling, arguments: dict[str, Argument]
) -> dict[str, Argument]:
    """`arguments` are the attention kernel's so far, and this returns the rest. A list is a count,
    and then an entry for each tile. Heads share their lists if the mask cannot tell them apart."""
    problem, by_head = tiling.problem, varies_by_head(builder.functors, tiling.problem)
    groups, heads = (tiling.groups, tiling.group) if by_head else (1, 1)
    count, stride = tiling.most_tiles * groups, 1 + ceil_div(problem.seq_kv, tiling.keys)
    lists = program.add_scratch("block-sparse lists", INT32, (count * stride,))
    added: dict[str, Argument] = dict(zip(LIST_PARAMS, (lists, stride, groups), strict=True))
    known = arguments | added | {"listed_heads": heads}
    program.add_kernel(lists_variant(builder), min(count, _MOST_BLOCKS), known)
    return added
