"""Picks an attention kernel's tile."""

from functools import cache

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.hopper import HopperAttention, Operands, configure

# Best first. Wider tiles read shared memory less for each multiplication.
_TILES = ((128, 128), (128, 96), (128, 80), (128, 64), (128, 32))
# With small heads the softmax takes as long as the MMAs, and a third consumer hides more of it.
_SMALL_HEAD_TILES = ((192, 128), *_TILES)
_SMALL_HEAD = 64
_ENOUGH_STAGES = 4  # two each of K and V


@cache
def menu(operands: Operands, config: AttentionConfig | None) -> tuple[HopperAttention, ...]:
    """The kernels that agree with the fields that `config` sets, best first."""
    config = config or AttentionConfig()
    small = max(operands.depth_qk, operands.width_v) <= _SMALL_HEAD
    kernels, refusal = [], None
    for tile in [config.tile] if config.tile else _SMALL_HEAD_TILES if small else _TILES:
        try:
            kernels.append(configure(operands, tile, config.stages))
        except SpecError as error:
            refusal = error
    if refusal and not kernels:
        raise refusal
    return tuple(sorted(kernels, key=lambda kernel: kernel.stages < _ENOUGH_STAGES))
