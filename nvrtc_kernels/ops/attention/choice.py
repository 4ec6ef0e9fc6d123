"""Ranks attention kernels with a model of the machine."""

from contextlib import suppress
from functools import cache
from math import ceil
from typing import NamedTuple

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.attention import hopper, portable
from nvrtc_kernels.ops.attention.config import AttentionConfig
from nvrtc_kernels.ops.attention.kernel import AttentionKernel, Operands
from nvrtc_kernels.ops.hopper import MMA_ROWS

# For each number of queries, the numbers of keys to try. The first that fits is on the menu,
# unless a later one lets more blocks share an SM.
_MENU = {128: (128, 96, 64, 32), 192: (128, 96, 80)}
_PLANNED_MENU = dict.fromkeys((64, 128), _MENU[128])
_PORTABLE_MENU = dict.fromkeys((128, 64), _MENU[128][2:])
_LONG_SHOTS = ((64, 128), (128, 64), (128, 176), (192, 64))
_ENOUGH_STAGES = 4  # two each of K and V

# A third consumer hides more of the softmax, which matters more the smaller the heads are.
_THIRD_CONSUMER_GAIN = 0.055  # at a head size of 128, in 16 bits
_SECOND_STRIP_GAIN = 0.2  # a portable kernel then uses what it reads of K and V twice
_KEYS_PER_TILE = 64  # what storing a tile's result costs


class Shape(NamedTuple):
    heads: int  # in the whole batch
    seq_q: int
    seq_kv: int
    group: int = 1  # heads that can share a tile


@cache
def menu(
    operands: Operands, config: AttentionConfig | None, target: Target
) -> tuple[AttentionKernel, ...]:
    """The kernels that agree with the fields that `config` sets."""
    config = config or AttentionConfig()
    if config.tile:
        return (_configure(operands, config.tile, config.stages, target),)
    kernels, refusals = [], []
    for queries, widths in _tiles(operands).items():
        fit = []
        for keys in widths:
            try:
                fit.append(_configure(operands, (queries, keys), config.stages, target))
            except SpecError as error:
                refusals.append(error)
        enough = 0 if config.stages or operands.family == "portable" else _ENOUGH_STAGES
        if fit := [each for each in fit if not each.may_spill and each.stages >= enough]:
            kernels.append(max(fit, key=lambda each: each.blocks_per_sm))
    if not kernels:
        raise refusals[-1]
    return tuple(kernels)


def long_shots(kernels: tuple[AttentionKernel, ...], target: Target) -> list[AttentionKernel]:
    """Beside a menu, what tuning tries. The model never picks them."""
    shots = []
    for tile in _LONG_SHOTS:
        with suppress(SpecError):
            shots.append(_configure(kernels[0].operands, tile, None, target))
    return [kernel for kernel in shots if kernel not in kernels and not kernel.may_spill]


def rank(
    kernels: tuple[AttentionKernel, ...], shape: Shape, target: Target
) -> list[AttentionKernel]:
    if kernels[0].operands.is_planned:  # it keeps every SM busy, so only idle rows count
        fits = shape.seq_q * shape.group <= MMA_ROWS
        return sorted(kernels, key=lambda kernel: (kernel.strips == 1) != fits)
    return sorted(kernels, key=lambda kernel: _time(kernel, shape, target))


def _tiles(operands: Operands) -> dict[int, tuple[int, ...]]:
    if operands.family == "portable":
        return _PORTABLE_MENU
    return _PLANNED_MENU if operands.is_planned else _MENU


def _configure(
    operands: Operands, tile: tuple[int, ...], stages: int | None, target: Target
) -> AttentionKernel:
    if operands.family == "portable":
        return portable.configure(operands, tile, stages, target)
    return hopper.configure(operands, tile, stages)


def _time(kernel: AttentionKernel, shape: Shape, target: Target) -> float:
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
    if operands.family == "portable":
        return queries * busiest / (1 + _SECOND_STRIP_GAIN * (kernel.strips - 1))
    smallness = 512 / max((operands.depth_qk + operands.width_v) * operands.dtype.size, 256)
    return queries * busiest / (1 + _THIRD_CONSUMER_GAIN * smallness**2 * (kernel.strips == 3))
