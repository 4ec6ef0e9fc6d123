"""Ranks attention kernels with a model of the machine."""

from contextlib import suppress
from functools import cache
from math import ceil
from typing import NamedTuple

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.hopper import HopperAttention, Operands, configure
from nvrtc_kernels.ops.hopper import MMA_ROWS

# For each number of queries, the numbers of keys to try. The first that fits is on the menu.
_MENU = {128: (128, 96, 64, 32), 192: (128, 96, 80)}
_PLANNED_MENU = dict.fromkeys((64, 128), _MENU[128])
_LONG_SHOTS = ((64, 128), (128, 64), (128, 176), (192, 64))
_ENOUGH_STAGES = 4  # two each of K and V

# A third consumer hides more of the softmax, which matters more the smaller the heads are.
_THIRD_CONSUMER_GAIN = 0.055  # at a head size of 128, in 16 bits
_KEYS_PER_TILE = 64  # what storing a tile's result costs


class Shape(NamedTuple):
    heads: int  # in the whole batch
    seq_q: int
    seq_kv: int
    group: int = 1  # heads that can share a tile


@cache
def menu(operands: Operands, config: AttentionConfig | None) -> tuple[HopperAttention, ...]:
    """The kernels that agree with the fields that `config` sets."""
    config = config or AttentionConfig()
    if config.tile:
        return (configure(operands, config.tile, config.stages),)
    kernels: dict[int, HopperAttention] = {}
    refusals = []
    for queries, widths in (_PLANNED_MENU if operands.is_planned else _MENU).items():
        for keys in widths:
            try:
                kernel = configure(operands, (queries, keys), config.stages)
            except SpecError as error:
                refusals.append(error)
                continue
            if not kernel.may_spill and (config.stages or kernel.stages >= _ENOUGH_STAGES):
                kernels.setdefault(queries, kernel)
    if not kernels:
        raise refusals[-1]
    return tuple(kernels.values())


def long_shots(kernels: tuple[HopperAttention, ...]) -> list[HopperAttention]:
    """Beside a menu, what tuning tries. The model never picks them."""
    shots = []
    for tile in _LONG_SHOTS:
        with suppress(SpecError):
            shots.append(configure(kernels[0].operands, tile, None))
    return [kernel for kernel in shots if kernel not in kernels and not kernel.may_spill]


def rank(
    kernels: tuple[HopperAttention, ...], shape: Shape, target: Target
) -> list[HopperAttention]:
    if kernels[0].operands.is_planned:  # it keeps every SM busy, so only idle rows count
        fits = shape.seq_q * shape.group <= MMA_ROWS
        return sorted(kernels, key=lambda kernel: (kernel.consumers == 1) != fits)
    return sorted(kernels, key=lambda kernel: _time(kernel, shape, target))


def _time(kernel: HopperAttention, shape: Shape, target: Target) -> float:
    """In scores computed by the busiest SM, counting those that tiles waste at the edges."""
    (queries, keys), operands = kernel.tile, kernel.operands
    waves = shape.heads * ceil_div(shape.seq_q, queries) / target.sm_count
    longest = round_up(shape.seq_kv, keys) + _KEYS_PER_TILE
    if operands.causal:
        hidden = max(min(shape.seq_q, shape.seq_kv) - queries, 0) / 2
        overhang = keys / 2 if queries % keys else 0
        busiest = max(waves * (shape.seq_kv - hidden + overhang + _KEYS_PER_TILE), longest)
    else:
        busiest = ceil(waves) * longest
    smallness = 512 / max((operands.depth_qk + operands.width_v) * operands.dtype.size, 256)
    return queries * busiest / (1 + _THIRD_CONSUMER_GAIN * smallness**2 * (kernel.consumers == 3))
