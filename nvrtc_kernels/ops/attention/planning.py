"""The steps round a planned kernel: the planner before it, and the merger of split keys after."""

from functools import cache
from math import gcd
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import FP32, UINT8, DType
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, ParamType, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program, Scalar, step_from
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.attention.arguments import OFFSETS
from nvrtc_kernels.ops.attention.config import MOST_PARTS
from nvrtc_kernels.ops.attention.lengths import SEQUENCE_PARAMS
from nvrtc_kernels.ops.attention.operands import Problem, Scales
from nvrtc_kernels.ops.hopper import MMA_ROWS

_PLAN_HEAD_BYTES, _ENTRY_BYTES, _PLACE_BYTES = 16, 64, 32
_SLOTS_PER_BLOCK, _MOST_SLOT_BYTES = 8, 32 * 2**20
_MERGERS_PER_SM, _MERGER_THREADS = 2, 128

PLAN_PARAMS = {
    "plan": pointer_to("nk::attention::Plan"),
    **dict.fromkeys(("sequences", "tile_queries"), UINT),
}
PART_PARAMS = {
    "part_places": pointer_to("nk::attention::PartPlace"),
    "parts": pointer_to("float"),
    "part_stats": pointer_to("nk::attention::ExpSum"),
    **dict.fromkeys(("slots", "slot_rows", "group_heads"), UINT),
}
ROW_PARAMS = dict.fromkeys(("strip_queries", "group_reciprocal", "query_box_rows"), INT)
READ_AHEAD_PARAMS = dict.fromkeys(("groups", "foreseen_groups"), UINT)

PLANNER_VARIANT = Variant(
    "nk_plan_attention",
    "plan_attention.cu.jinja",
    traits=(("Plan", _PLAN_HEAD_BYTES + _ENTRY_BYTES), ("PartPlace", _PLACE_BYTES)),
    params=declare_params(
        **PLAN_PARAMS,
        **SEQUENCE_PARAMS,
        offsets=pointer_to("const int").array(2),
        offset_strides=LONG.array(2),
        right=INT,
        **dict.fromkeys(("batch", "groups", "tile_keys", "blocks"), UINT),
        **dict.fromkeys(("slots", "slot_rows", "most_parts"), UINT),
    ),
    threads=512,
)


def result_params(out_dtype: DType) -> dict[str, ParamType]:
    return {
        "o": pointer_to(out_dtype.cpp),
        "stats": pointer_to("float"),
        "amax": pointer_to("unsigned"),
        **dict.fromkeys(("o_strides", "stats_strides"), LONG.array(3)),
        "head_dim_v": INT,
    }


@cache
def merger_variant(out_dtype: DType) -> Variant:
    params = declare_params(**PLAN_PARAMS, **PART_PARAMS, **result_params(out_dtype))
    name = f"nk_merge_parts_{out_dtype}"
    return Variant(name, "merge_parts.cu.jinja", out_dtype, params, _MERGER_THREADS)


def group_size(problem: Problem, scales: Scales) -> int:
    """How many heads share a tile. They must share their keys, their values and their scales."""
    grids = [scales.grids.get(name) for name in ("q", "out")]
    if any(grid and grid.scheme == "tensor" and grid.view.strides[1] for grid in grids):
        return 1
    alike = gcd(problem.heads // problem.heads_k, problem.heads // problem.heads_v)
    return max(size for size in range(1, MMA_ROWS + 1) if alike % size == 0)


class Tiling(NamedTuple):
    """Of a problem's queries."""

    problem: Problem
    rows: int
    group: int

    @property
    def strip_queries(self) -> int:
        return MMA_ROWS // self.group

    @property
    def queries(self) -> int:
        return self.rows // MMA_ROWS * self.strip_queries

    @property
    def box_queries(self) -> int:
        return min(self.strip_queries, self.problem.seq_q)

    @property
    def sequences(self) -> int:
        """Padding before and after packed sequences counts as two more."""
        return self.problem.batch + 2 * self.problem.packed

    @property
    def most_tiles(self) -> int:
        """For one group, in the whole batch."""
        tiles = ceil_div(self.problem.seq_q, self.queries)
        return tiles + self.sequences - 1 if self.problem.packed else tiles * self.sequences


def add_planner(
    program: Program,
    tensors: Tensors,
    tiling: Tiling,
    tile_keys: int,
    split_kv: int | None,
    causal: bool,
    blocks: int,
    arguments: dict[str, Argument],
) -> dict[str, Argument]:
    """`arguments` are the attention kernel's so far, and this returns the rest."""
    problem, group = tiling.problem, tiling.group
    sequences, groups = tiling.sequences, problem.heads // group
    most_parts = min(split_kv or MOST_PARTS, ceil_div(problem.seq_kv, tile_keys))
    slot_rows = min(tiling.queries, problem.seq_q) * group
    slots = (most_parts > 1) * min(
        _SLOTS_PER_BLOCK * blocks,
        _MOST_SLOT_BYTES // (slot_rows * problem.head_dim_v * FP32.size),
        tiling.most_tiles * groups * most_parts,
    )
    sizes = {
        "plan": (UINT8, _PLAN_HEAD_BYTES + sequences * _ENTRY_BYTES),
        "part_places": (UINT8, slots * _PLACE_BYTES),
        "parts": (FP32, slots * slot_rows * problem.head_dim_v),
        "part_stats": (FP32, 2 * slots * slot_rows),
    }
    added: dict[str, Argument] = {
        name: program.add_scratch(name, dtype, (size,)) if size else None
        for name, (dtype, size) in sizes.items()
    }
    packed_keys = problem.packed and not problem.page_size
    added |= {
        "sequences": sequences,
        "tile_queries": tiling.queries,
        "strip_queries": tiling.strip_queries,
        "query_box_rows": tiling.box_queries * group,
        "group_heads": group,
        "group_reciprocal": ceil_div(2**16, group),
        "slots": slots,
        "slot_rows": slot_rows,
        "groups": groups,
        # Only the planner knows where packed keys lie.
        "foreseen_groups": 0 if packed_keys or not problem.seq_kv else problem.batch * groups,
    }
    offsets = [tensors.get(name) for name in OFFSETS]
    offsets[1] = (offsets[1] or offsets[0]) if packed_keys else None
    own: dict[str, Argument] = {
        "offsets": list(offsets),
        "offset_strides": tuple(each.strides[0] if each else 0 for each in offsets),
        "right": 0 if causal else Scalar("right"),
        "tile_keys": tile_keys,
        "blocks": blocks,
        "most_parts": most_parts,
    }
    program.steps.append(step_from(PLANNER_VARIANT, 1, arguments | added | own))
    return added


def add_merger(
    program: Program, out_dtype: DType, target: Target, arguments: dict[str, Argument]
) -> None:
    if arguments["parts"]:
        blocks = _MERGERS_PER_SM * target.sm_count
        program.steps.append(step_from(merger_variant(out_dtype), blocks, arguments))
