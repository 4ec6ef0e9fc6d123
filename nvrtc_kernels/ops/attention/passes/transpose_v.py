"""The step that lays V out for FP8 attention, whose MMA wants the keys contiguous."""

from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program, tma_can_read
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.attention.params import SEQUENCE_PARAMS, sequence_arguments
from nvrtc_kernels.ops.attention.problem import Problem
from nvrtc_kernels.ops.copy.lowering import add_repack

_WARPS = 4
_TILE_KEYS, _TILE_CHANNELS = 128, 32  # of one warp
_SHUFFLED_KEYS = 16

VARIANT = Variant(
    "nk_transpose_v",
    "attention/transpose_v.cu.jinja",
    traits=None,
    params=declare_params(
        **{"from": pointer_to("const unsigned char"), "to": pointer_to("unsigned char")},
        **dict.fromkeys(("from_strides", "to_strides"), LONG.array(3)),
        tiles=LONG,
        **SEQUENCE_PARAMS,
        **dict.fromkeys(("head_dim_v", "overhang"), INT),
        **dict.fromkeys(("heads", "tiles_across", "tiles_down"), UINT),
    ),
    threads=32 * _WARPS,
)


def add_transposed_v(program: Program, problem: Problem, overhang: int) -> Tensor:
    """`overhang` is how far beyond either end of a sequence the attention kernel may read."""
    v = problem.views["v"]
    v = v if tma_can_read(v) else add_repack(program, v)
    batch, heads, keys, channels = v.shape
    shape = (batch, heads, channels, round_up(keys, _SHUFFLED_KEYS))
    transposed = program.add_scratch("transposed v", v.dtype, shape)
    across, down = ceil_div(channels, _TILE_CHANNELS), ceil_div(keys, _TILE_KEYS)
    tiles = batch * heads * across * down
    arguments: dict[str, Argument] = {
        **sequence_arguments(problem),
        "from": v,
        "to": transposed,
        "from_strides": v.broadcast_to(v.shape).strides[:3],
        "to_strides": transposed.strides[:3],
        "tiles": tiles,
        "head_dim_v": channels,
        "overhang": overhang,
        "heads": heads,
        "tiles_across": across,
        "tiles_down": down,
    }
    program.add_kernel(VARIANT, ceil_div(tiles, _WARPS), arguments)
    return transposed
