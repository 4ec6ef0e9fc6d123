"""The steps round a split-KV kernel: its schedule before it, and the combine kernel after."""

from functools import cache
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import FP32, INT32, UINT8, DType
from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import MOST_LOOPING_BLOCKS, Argument, Program
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.arch.sm80 import WARP_THREADS
from nvrtc_kernels.ops.attention.options import CU_SEQLENS, OPEN_SIDE
from nvrtc_kernels.ops.attention.params import SEQUENCE_PARAMS, STORED_COLUMNS, result_params
from nvrtc_kernels.ops.attention.tiling import Tiling

_PLAN_HEAD_BYTES, _ENTRY_BYTES, _INFO_BYTES = 16, 64, 32
_PARTIALS_PER_BLOCK, _DECODE_PARTIALS_PER_BLOCK, _MOST_PARTIAL_BYTES = 8, 4, 32 * 2**20
_COMBINE_BLOCKS_PER_SM, _COMBINE_THREADS = 2, 128

# In the decode kernel, by the bytes of K and V that a block reads. A shorter split is not worth
# its partial result, a shorter sequence is not worth a second kernel, and a longer split may leave
# the GPU waiting for it.
_LEAST_SPLIT_BYTES, _MOST_UNSPLIT_BYTES, _LONG_SPLIT_BYTES = 2**16, 2**18, 2**20

PLAN_PARAMS = {
    "plan": pointer_to("nk::attention::Plan"),
    **dict.fromkeys(("sequences", "tile_queries"), UINT),
}
_PARTIAL_PARAMS = {
    "partial_counts": pointer_to("unsigned"),
    "partial_infos": pointer_to("nk::attention::PartialInfo"),
    "partial_o": pointer_to("float"),
    "partial_lse": pointer_to("nk::attention::ExpSum"),
    **dict.fromkeys(("section_partials", "partial_rows", "group_heads"), UINT),
}
_PLANNING_PARAMS = {
    "cu_seqlens": pointer_to("const int").array(2),
    "cu_seqlens_strides": LONG.array(2),
    **dict.fromkeys(("least_len_q", "likely_len_q", "most_len_q"), INT),
    **dict.fromkeys(("batch", "sequences", "tile_queries", "groups"), UINT),
    **dict.fromkeys(("max_splits", "least_split_steps", "is_invariant"), UINT),
}
_UNIT_PARAMS = _PARTIAL_PARAMS | dict.fromkeys(("strip_queries", "group_reciprocal"), INT)
# Of the attention kernel.
SCHEDULER_PARAMS = {
    "split_kv": {
        **PLAN_PARAMS,
        **_UNIT_PARAMS,
        "query_box_rows": INT,
        **dict.fromkeys(("groups", "prefetched_groups"), UINT),
    },
    "decode": {
        **_PLANNING_PARAMS,
        **_UNIT_PARAMS,
        **dict.fromkeys(("section_sequences", "section_blocks", "long_split_steps"), UINT),
    },
}

PLAN_VARIANT = Variant(
    "nk_split_kv_plan",
    "attention/split_kv_plan.cu.jinja",
    traits=(("Plan", _PLAN_HEAD_BYTES + _ENTRY_BYTES), ("PartialInfo", _INFO_BYTES)),
    params=declare_params(
        **PLAN_PARAMS | _PLANNING_PARAMS,
        **SEQUENCE_PARAMS,
        right=INT,
        partial_counts=_PARTIAL_PARAMS["partial_counts"],
        **dict.fromkeys(("tile_keys", "blocks", "section_partials", "partial_rows"), UINT),
    ),
    threads=512,
)


class SplitRule(NamedTuple):
    """Which sequences a launch takes, by their number of queries, and how it splits their keys."""

    most_splits: int
    own_keys: int = 0  # if set, a split has about so many keys, whatever else is in the batch
    likely_len_q: int = OPEN_SIDE  # sequences with more queries are not split
    least_len_q: int = 0
    most_len_q: int = OPEN_SIDE

    @property
    def is_invariant(self) -> bool:
        return self.own_keys > 0


@cache
def combine_variant(out_dtype: DType) -> Variant:
    params = declare_params(**_PARTIAL_PARAMS, **result_params(out_dtype), sections=UINT)
    name, template = f"nk_split_kv_combine_{out_dtype}", "attention/split_kv_combine.cu.jinja"
    return Variant(name, template, out_dtype, params, _COMBINE_THREADS)


def add_plan(
    program: Program, tiling: Tiling, rule: SplitRule, blocks: int, arguments: dict[str, Argument]
) -> dict[str, Argument]:
    """Adds the planner. `arguments` are the attention kernel's so far. This returns the rest."""
    problem, least_steps = tiling.problem, max(rule.own_keys // tiling.keys, 1)
    max_splits = min(rule.most_splits, ceil_div(problem.seq_kv, least_steps * tiling.keys))
    tiles = _split_tiles(tiling, rule, tiling.sequences)
    wanted = tiles * max_splits * (max_splits > 1)
    added = _add_partials(program, tiling, rule, 1, wanted, _PARTIALS_PER_BLOCK * blocks)
    size = _PLAN_HEAD_BYTES + tiling.sequences * _ENTRY_BYTES
    is_guessable = problem.seq_kv and (problem.page_size or not problem.packed)
    added |= _schedule(tiling, rule, max_splits, least_steps) | {
        "plan": program.add_scratch("plan", UINT8, (size,)),
        "query_box_rows": tiling.box_queries * tiling.group,
        # Only the planner knows where varlen keys lie.
        "prefetched_groups": problem.batch * tiling.groups if is_guessable else 0,
    }
    own: dict[str, Argument] = {"tile_keys": tiling.keys, "blocks": blocks}
    program.add_kernel(PLAN_VARIANT, 1, arguments | added | own)
    return added


def add_decode_schedule(
    program: Program, tiling: Tiling, rule: SplitRule, resident: int
) -> tuple[int, dict[str, Argument]]:
    """The blocks and the arguments of a kernel that plans for itself, a section at a time."""
    problem = tiling.problem
    key_bytes = (problem.head_dim + problem.head_dim_v) * problem.dtype_kv.size
    step_bytes, steps = tiling.keys * key_bytes, ceil_div(problem.seq_kv, tiling.keys)
    least_steps = max(rule.own_keys // tiling.keys or _LEAST_SPLIT_BYTES // step_bytes, 1)
    max_splits = max(min(rule.most_splits, steps // least_steps), 1)
    if not rule.is_invariant and steps * step_bytes <= _MOST_UNSPLIT_BYTES:
        max_splits = 1

    sections = ceil_div(tiling.sequences, WARP_THREADS)
    sequences = ceil_div(tiling.sequences, sections)
    tiles = _split_tiles(tiling, rule, sequences)
    blocks = min(tiles, ceil_div(tiling.most_tiles * tiling.groups, sections))
    if blocks * sections < 2 * resident and max_splits > 1:  # too few for the GPU to even out
        blocks = min(blocks * max_splits, max(resident // sections, 1))
    blocks = min(blocks, MOST_LOOPING_BLOCKS // sections)
    wanted = tiles * max_splits * (max_splits > 1)
    enough = _DECODE_PARTIALS_PER_BLOCK * resident
    added = _add_partials(program, tiling, rule, sections, wanted, enough)
    return sections * blocks, added | _schedule(tiling, rule, max_splits, least_steps) | {
        "section_sequences": sequences,
        "section_blocks": blocks,
        "long_split_steps": max(_LONG_SPLIT_BYTES // step_bytes, 1),
    }


def add_combine(
    program: Program, out_dtype: DType, target: Target, arguments: dict[str, Argument]
) -> None:
    if arguments["partial_o"]:
        sections = arguments["sections"]
        assert isinstance(sections, int)
        blocks = max(_COMBINE_BLOCKS_PER_SM * target.sm_count // sections, 1) * sections
        program.add_kernel(combine_variant(out_dtype), blocks, arguments)


def _split_tiles(tiling: Tiling, rule: SplitRule, sequences: int) -> int:
    """At most, in so many sequences, counting each group of heads."""
    each = ceil_div(min(tiling.problem.seq_q, rule.likely_len_q), tiling.queries)
    return min(sequences * each, tiling.most_tiles) * tiling.groups


def _add_partials(
    program: Program, tiling: Tiling, rule: SplitRule, sections: int, wanted: int, enough: int
) -> dict[str, Argument]:
    """Each section gets as many as it `wanted`, or its share of `enough` if that will do."""
    rows = min(tiling.queries, tiling.problem.seq_q, rule.likely_len_q) * tiling.group
    columns = round_up(tiling.problem.head_dim_v, STORED_COLUMNS)
    if not rule.is_invariant:
        most = min(enough, _MOST_PARTIAL_BYTES // (rows * columns * FP32.size))
        wanted = min(wanted, most // sections)
    partials = sections * wanted
    sizes = {
        "partial_counts": (INT32, sections if wanted else 0),
        "partial_infos": (UINT8, partials * _INFO_BYTES),
        "partial_o": (FP32, partials * rows * columns),
        "partial_lse": (FP32, 2 * partials * rows),
    }
    added: dict[str, Argument] = {
        name: program.add_scratch(name, dtype, (size,)) if size else None
        for name, (dtype, size) in sizes.items()
    }
    return added | {"sections": sections, "section_partials": wanted, "partial_rows": rows}


def _schedule(
    tiling: Tiling, rule: SplitRule, max_splits: int, least_steps: int
) -> dict[str, Argument]:
    problem = tiling.problem
    cu_seqlens = [problem.tensors.get(name) for name in CU_SEQLENS]
    cu_seqlens[1] = None if problem.page_size else cu_seqlens[1] or cu_seqlens[0]
    return {
        "cu_seqlens": list(cu_seqlens),
        "cu_seqlens_strides": tuple(each.strides[0] if each else 0 for each in cu_seqlens),
        "sequences": tiling.sequences,
        "groups": tiling.groups,
        "group_heads": tiling.group,
        "group_reciprocal": ceil_div(2**16, tiling.group),
        "tile_queries": tiling.queries,
        "strip_queries": tiling.strip_queries,
        "max_splits": max_splits,
        "least_split_steps": least_steps,
        "is_invariant": rule.is_invariant,
        "least_len_q": rule.least_len_q,
        "likely_len_q": rule.likely_len_q,
        "most_len_q": rule.most_len_q,
    }
