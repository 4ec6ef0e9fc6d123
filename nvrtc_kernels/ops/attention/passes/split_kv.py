"""The steps round a split-KV kernel: its schedule before it, and the combine kernel after."""

from functools import cache
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import FP32, UINT8, DType
from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.attention.options import CU_SEQLENS, OPEN_SIDE
from nvrtc_kernels.ops.attention.params import SEQUENCE_PARAMS, STORED_COLUMNS, result_params
from nvrtc_kernels.ops.attention.tiling import Tiling

_PLAN_HEAD_BYTES, _ENTRY_BYTES, _INFO_BYTES = 16, 64, 32
_MOST_PARTIALS, _MOST_PARTIAL_BYTES = 1024, 32 * 2**20
_PLAN_THREADS = 512
_COMBINE_THREADS, _COMBINE_BLOCKS_PER_SM = 128, (2, 8)  # the fewest and the most
_COMBINE_BLOCK_VALUES = 2**13

PLAN_PARAMS = {
    "plan": pointer_to("nk::attention::Plan"),
    **dict.fromkeys(("sequences", "tile_queries"), UINT),
}
_PARTIAL_PARAMS = {
    "partial_infos": pointer_to("nk::attention::PartialInfo"),
    "partial_o": pointer_to("float"),
    "partial_lse": pointer_to("nk::attention::ExpSum"),
    **dict.fromkeys(("partial_rows", "group_heads"), UINT),
}
BATCH_PARAMS = {
    "cu_seqlens": pointer_to("const int").array(2),
    "cu_seqlens_strides": LONG.array(2),
    **dict.fromkeys(("least_len_q", "most_len_q"), INT),
    **dict.fromkeys(("batch", "fixed_limit"), UINT),
}
# Of the attention kernel.
SCHEDULE_PARAMS = {
    **PLAN_PARAMS,
    **_PARTIAL_PARAMS,
    **dict.fromkeys(("strip_queries", "group_reciprocal", "query_box_rows"), INT),
    **dict.fromkeys(("groups", "prefetched_groups"), UINT),
}


class SplitRule(NamedTuple):
    """Which sequences a launch takes, by their number of queries, and how it splits their keys."""

    most_splits: int
    own_keys: int = 0  # if set, a split has up to so many keys, whatever else is in the batch
    likely_len_q: int = OPEN_SIDE  # under `own_keys`, a sequence with more is not split
    least_len_q: int = 0
    most_len_q: int = OPEN_SIDE
    chains: bool = False  # one block may take all of a tile's splits, and add them up in turn

    @property
    def is_invariant(self) -> bool:
        return self.own_keys > 0


@cache
def plan_variant(chains: bool) -> Variant:
    params = declare_params(
        **PLAN_PARAMS,
        **BATCH_PARAMS,
        **SEQUENCE_PARAMS,
        **dict.fromkeys(("right", "likely_len_q"), INT),
        **dict.fromkeys(("groups", "tile_keys", "blocks", "combine_steps"), UINT),
        **dict.fromkeys(("max_partials", "partial_rows", "max_splits"), UINT),
    )
    sizes = ("Plan", _PLAN_HEAD_BYTES + _ENTRY_BYTES), ("PartialInfo", _INFO_BYTES)
    name, template = "nk_split_kv_plan" + "_chains" * chains, "attention/split_kv_plan.cu.jinja"
    return Variant(name, template, (chains, sizes), params, _PLAN_THREADS)


@cache
def combine_variant(out_dtype: DType, chains: bool) -> Variant:
    params = declare_params(**PLAN_PARAMS, **_PARTIAL_PARAMS, **result_params(out_dtype))
    name = f"nk_split_kv_combine_{out_dtype}" + "_in_turn" * chains
    template = "attention/split_kv_combine.cu.jinja"
    return Variant(name, template, chains, params, _COMBINE_THREADS)


def add_plan(
    program: Program, tiling: Tiling, rule: SplitRule, blocks: int, arguments: dict[str, Argument]
) -> dict[str, Argument]:
    """`arguments` are the attention kernel's so far, and this returns the rest."""
    problem, limit = tiling.problem, rule.own_keys // tiling.keys
    max_splits = min(rule.most_splits, ceil_div(problem.seq_kv, max(limit, 1) * tiling.keys))
    queries = min(problem.seq_q, rule.likely_len_q) if limit else problem.seq_q
    rows = min(tiling.queries, queries) * tiling.group
    columns = round_up(problem.head_dim_v, STORED_COLUMNS)
    tiles = min(tiling.sequences * ceil_div(queries, tiling.queries), tiling.most_tiles)
    partials = (max_splits > 1) * tiles * tiling.groups * max_splits
    if not limit:  # the planner can do with fewer splits
        most = _MOST_PARTIAL_BYTES // (rows * columns * FP32.size)
        partials = min(partials, _MOST_PARTIALS, most)
    sizes = {
        "plan": (UINT8, _PLAN_HEAD_BYTES + tiling.sequences * _ENTRY_BYTES),
        "partial_infos": (UINT8, partials * _INFO_BYTES),
        "partial_o": (FP32, partials * rows * columns),
        "partial_lse": (FP32, 2 * partials * rows),
    }
    added = without_plan(tiling, rule)
    added["partial_rows"] = rows
    for name, (dtype, size) in sizes.items():
        added[name] = program.add_scratch(name, dtype, (size,)) if size else None
    own: dict[str, Argument] = {
        "tile_keys": tiling.keys,
        "blocks": blocks,
        "likely_len_q": queries,
        "max_splits": max_splits,
        "max_partials": partials,
    }
    chains = rule.chains and rows == tiling.rows  # with fewer, the partial results cost little
    program.add_kernel(plan_variant(chains), 1, arguments | added | own)
    return added


def without_plan(tiling: Tiling, rule: SplitRule) -> dict[str, Argument]:
    """The attention kernel's arguments, where no planner runs."""
    problem = tiling.problem
    cu_seqlens = [problem.tensors.get(name) for name in CU_SEQLENS]
    cu_seqlens[1] = None if problem.page_size else cu_seqlens[1] or cu_seqlens[0]
    is_guessable = problem.seq_kv and not cu_seqlens[1]  # where varlen keys lie is not
    return dict.fromkeys(SCHEDULE_PARAMS) | {
        "cu_seqlens": list(cu_seqlens),
        "cu_seqlens_strides": tuple(each.strides[0] if each else 0 for each in cu_seqlens),
        "least_len_q": rule.least_len_q,
        "most_len_q": rule.most_len_q,
        "fixed_limit": rule.own_keys // tiling.keys,
        "sequences": tiling.sequences,
        "groups": tiling.groups,
        "group_heads": tiling.group,
        "group_reciprocal": ceil_div(2**16, tiling.group),
        "tile_queries": tiling.queries,
        "strip_queries": tiling.strip_queries,
        "query_box_rows": tiling.box_queries * tiling.group,
        "prefetched_groups": problem.batch * tiling.groups if is_guessable else 0,
    }


def add_combine(
    program: Program,
    out_dtype: DType,
    rule: SplitRule,
    target: Target,
    arguments: dict[str, Argument],
) -> None:
    if isinstance(partial_o := arguments["partial_o"], Tensor):
        fewest, most = (count * target.sm_count for count in _COMBINE_BLOCKS_PER_SM)
        blocks = max(fewest, min(partial_o.size // _COMBINE_BLOCK_VALUES, most))
        program.add_kernel(combine_variant(out_dtype, rule.chains), blocks, arguments)
