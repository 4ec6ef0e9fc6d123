"""Ranks attention kernels with a model of the machine."""

from collections.abc import Sequence

from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.arch.sm90 import MMA_ROWS
from nvrtc_kernels.ops.attention.forward.kernel import AttentionKernel
from nvrtc_kernels.ops.attention.forward.paths import Shape

_KEYS_PER_TILE = 64  # what storing a tile's result costs


def rank(kernels: Sequence[AttentionKernel], shape: Shape, target: Target) -> list[AttentionKernel]:
    return sorted(kernels, key=lambda kernel: _time(kernel, shape, target))


def fastest(kernels: Sequence[AttentionKernel], target: Target, *sizes: int) -> int:
    """The index of the first in that ranking."""
    shape = Shape(*sizes)
    times = [_time(kernel, shape, target) for kernel in kernels]
    return times.index(min(times))


def _time(kernel: AttentionKernel, shape: Shape, target: Target) -> float:
    """In scores computed by the busiest SM, counting those that tiles waste at the edges."""
    queries, keys = kernel.tile
    if kernel.operands.is_split_kv:  # it keeps every SM busy, so only idle rows count
        return (queries == MMA_ROWS) != (shape.seq_q * shape.group <= MMA_ROWS)
    waves = shape.heads * ceil_div(shape.seq_q, queries) / target.sm_count
    longest = round_up(shape.seq_kv, keys) + _KEYS_PER_TILE
    if kernel.operands.causal:
        hidden = max(min(shape.seq_q, shape.seq_kv) - queries, 0) / 2
        overhang = keys / 2 if queries % keys else 0
        busiest = max(waves * (shape.seq_kv - hidden + overhang + _KEYS_PER_TILE), longest)
    else:
        busiest = kernel.busiest_tiles(waves) * longest
    return queries * busiest / kernel.speed
