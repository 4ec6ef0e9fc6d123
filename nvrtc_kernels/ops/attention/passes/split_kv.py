"""The steps round a split-KV kernel: the planner before it, and the combine kernel after."""

from functools import cache

from nvrtc_kernels.core.dtypes import FP32, UINT8, DType
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.attention.config import MOST_SPLITS
from nvrtc_kernels.ops.attention.options import CU_SEQLENS
from nvrtc_kernels.ops.attention.params import SEQUENCE_PARAMS, result_params
from nvrtc_kernels.ops.attention.tiling import Tiling

_PLAN_HEAD_BYTES, _ENTRY_BYTES, _INFO_BYTES = 16, 64, 32
_PARTIALS_PER_BLOCK, _MOST_PARTIAL_BYTES = 8, 32 * 2**20
_COMBINE_BLOCKS_PER_SM, _COMBINE_THREADS = 2, 128

PLAN_PARAMS = {
    "plan": pointer_to("nk::attention::Plan"),
    **dict.fromkeys(("sequences", "tile_queries"), UINT),
}
_PARTIAL_PARAMS = {
    "partial_infos": pointer_to("nk::attention::PartialInfo"),
    "partial_o": pointer_to("float"),
    "partial_lse": pointer_to("nk::attention::ExpSum"),
    **dict.fromkeys(("max_partials", "partial_rows", "group_heads"), UINT),
}
# Of the attention kernel.
SCHEDULE_PARAMS = {
    **PLAN_PARAMS,
    **_PARTIAL_PARAMS,
    **dict.fromkeys(("strip_queries", "group_reciprocal", "query_box_rows"), INT),
    **dict.fromkeys(("groups", "prefetched_groups"), UINT),
}

PLAN_VARIANT = Variant(
    "nk_split_kv_plan",
    "attention/split_kv_plan.cu.jinja",
    traits=(("Plan", _PLAN_HEAD_BYTES + _ENTRY_BYTES), ("PartialInfo", _INFO_BYTES)),
    params=declare_params(
        **PLAN_PARAMS,
        **SEQUENCE_PARAMS,
        cu_seqlens=pointer_to("const int").array(2),
        cu_seqlens_strides=LONG.array(2),
        right=INT,
        **dict.fromkeys(("batch", "groups", "tile_keys", "blocks"), UINT),
        **dict.fromkeys(("max_partials", "partial_rows", "max_splits"), UINT),
    ),
    threads=512,
)


@cache
def combine_variant(out_dtype: DType) -> Variant:
    params = declare_params(**PLAN_PARAMS, **_PARTIAL_PARAMS, **result_params(out_dtype))
    name, template = f"nk_split_kv_combine_{out_dtype}", "attention/split_kv_combine.cu.jinja"
    return Variant(name, template, out_dtype, params, _COMBINE_THREADS)


def add_plan(
    program: Program,
    tiling: Tiling,
    split_kv: int | None,
    blocks: int,
    arguments: dict[str, Argument],
) -> dict[str, Argument]:
    """`arguments` are the attention kernel's so far, and this returns the rest."""
    problem, group = tiling.problem, tiling.group
    sequences, groups = tiling.sequences, problem.heads // group
    max_splits = min(split_kv or MOST_SPLITS, ceil_div(problem.seq_kv, tiling.keys))
    rows = min(tiling.queries, problem.seq_q) * group
    partials = (max_splits > 1) * min(
        _PARTIALS_PER_BLOCK * blocks,
        _MOST_PARTIAL_BYTES // (rows * problem.head_dim_v * FP32.size),
        tiling.most_tiles * groups * max_splits,
    )
    sizes = {
        "plan": (UINT8, _PLAN_HEAD_BYTES + sequences * _ENTRY_BYTES),
        "partial_infos": (UINT8, partials * _INFO_BYTES),
        "partial_o": (FP32, partials * rows * problem.head_dim_v),
        "partial_lse": (FP32, 2 * partials * rows),
    }
    added: dict[str, Argument] = {
        name: program.add_scratch(name, dtype, (size,)) if size else None
        for name, (dtype, size) in sizes.items()
    }
    varlen_keys = problem.packed and not problem.page_size
    added |= {
        "sequences": sequences,
        "tile_queries": tiling.queries,
        "strip_queries": tiling.strip_queries,
        "query_box_rows": tiling.box_queries * group,
        "group_heads": group,
        "group_reciprocal": ceil_div(2**16, group),
        "max_partials": partials,
        "partial_rows": rows,
        "groups": groups,
        # Only the planner knows where varlen keys lie.
        "prefetched_groups": 0 if varlen_keys or not problem.seq_kv else problem.batch * groups,
    }
    cu_seqlens = [problem.tensors.get(name) for name in CU_SEQLENS]
    cu_seqlens[1] = (cu_seqlens[1] or cu_seqlens[0]) if varlen_keys else None
    own: dict[str, Argument] = {
        "cu_seqlens": list(cu_seqlens),
        "cu_seqlens_strides": tuple(each.strides[0] if each else 0 for each in cu_seqlens),
        "tile_keys": tiling.keys,
        "blocks": blocks,
        "max_splits": max_splits,
    }
    program.add_kernel(PLAN_VARIANT, 1, arguments | added | own)
    return added


def add_combine(
    program: Program, out_dtype: DType, target: Target, arguments: dict[str, Argument]
) -> None:
    if arguments["partial_o"]:
        blocks = _COMBINE_BLOCKS_PER_SM * target.sm_count
        program.add_kernel(combine_variant(out_dtype), blocks, arguments)
