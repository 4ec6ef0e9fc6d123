"""Ranks GEMM kernels with a model of the machine."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.gemm import collective
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.hopper import configure
from nvrtc_kernels.ops.gemm.tiling import Operands, Tiling

Entry = tuple[tuple[int, ...], tuple[int, ...]]  # a tile's M and N, and a cluster

# What a call picks from. Keep them short: warming a cache builds them all.
_MENU: Sequence[Entry] = (
    ((128, 256), (2, 1)),
    ((128, 192), (2, 1)),
    ((128, 128), (1, 1)),
    ((64, 128), (1, 1)),
    ((64, 64), (1, 1)),
)
_CONVERTING_MENU = [(tile, (1, 1)) for tile in ((128, 128), (128, 64), (128, 16), (64, 16))]

# Beside those, what tuning tries. The model never picks them.
_LONG_SHOTS: Sequence[Entry] = (
    ((128, 256), (1, 1)),
    ((256, 128), (1, 2)),
    ((192, 192), (1, 1)),
    ((128, 64), (1, 1)),
    ((64, 256), (1, 1)),
)
_LONG_SHOT_SCHEDULES = ("cooperative", "pingpong")

# What one SM does in a cycle.
_MULTIPLY_ADDS = 4096
_SHARED_BYTES = 128
_L2_BYTES = 48
_RESULT_BYTES = 32
_CYCLES_PER_TILE = 300


class Shape(NamedTuple):
    """A problem as the kernel sees it, so transposed if the result is column-major."""

    batch: int
    m: int
    n: int
    k: int


@cache
def menu(operands: Operands, config: GemmConfig | None) -> tuple[Tiling, ...]:
    """The kernels that agree with the fields that `config` sets."""
    config = config or GemmConfig()
    if config.family == "collective":
        return (collective.configure(operands, config),)
    usual = _CONVERTING_MENU if operands.converts else _MENU
    entries = [((*tile, operands.step_depth), cluster) for tile, cluster in usual]
    if config.tile is not None:
        clusters = [cluster for tile, cluster in entries if tile == config.tile]
        entries = [(config.tile, cluster) for cluster in clusters or [(2, 1), (1, 1)]]
    kernels, refusal = [], None
    for tile, cluster in entries:
        try:
            kernels.append(configure(operands, tile, config.cluster or cluster, config.stages))
        except SpecError as error:
            refusal = error
    if refusal and not kernels:
        raise refusal
    return tuple(dict.fromkeys(kernels))


def long_shots(operands: Operands, one_scale_each: bool) -> list[Tiling]:
    configs = [GemmConfig(tile=(*t, operands.step_depth), cluster=c) for t, c in _LONG_SHOTS]
    configs += [GemmConfig(schedule=each) for each in _LONG_SHOT_SCHEDULES if one_scale_each]
    return [] if operands.converts else [menu(operands, config)[0] for config in configs]


def rank(kernels: tuple[Tiling, ...], shape: Shape, target: Target) -> list[Tiling]:
    return sorted(kernels, key=lambda kernel: _cycles(kernel, shape, target))


def _cycles(kernel: Tiling, shape: Shape, target: Target) -> float:
    """Waves of tiles, each limited by the tensor cores, by shared memory or by L2."""
    tile_m, tile_n, tile_k = kernel.tile
    rows, columns = kernel.patch_grid(shape.m, shape.n)
    waves = ceil_div(shape.batch * rows * columns, kernel.resident_clusters(target))
    row_bytes = tile_k * kernel.operands.dtype_a.size
    # Every strip of 64 rows reads all of B's tile.
    shared_rows = tile_m // 64 * (64 + tile_n)
    l2_rows = tile_m / kernel.cluster[1] + tile_n / kernel.cluster[0]
    step = max(
        tile_m * tile_n * tile_k * kernel.operands.dtype_b.size / 2 / _MULTIPLY_ADDS,
        shared_rows * row_bytes / _SHARED_BYTES,
        l2_rows * row_bytes / _L2_BYTES,
    )
    last_store = tile_m * tile_n * kernel.operands.out_dtype.size / _RESULT_BYTES
    return waves * (ceil_div(shape.k, tile_k) * step + _CYCLES_PER_TILE) + last_store
