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

# The tiles and clusters that a call picks from. Keep it short: warming a cache builds them all.
_MENU: Sequence[tuple[tuple[int, ...], tuple[int, ...]]] = (
    ((128, 256, 64), (2, 1)),
    ((128, 192, 64), (2, 1)),
    ((128, 128, 64), (1, 1)),
    ((64, 128, 64), (1, 1)),
    ((64, 64, 64), (1, 1)),
)

# Beside those, what tuning tries. The model never picks them.
LONG_SHOTS = (
    GemmConfig(tile=(128, 256, 64), cluster=(1, 1)),
    GemmConfig(tile=(256, 128, 64), cluster=(1, 2)),
    GemmConfig(tile=(192, 192, 64), cluster=(1, 1)),
    GemmConfig(tile=(128, 64, 64), cluster=(1, 1)),
    GemmConfig(tile=(64, 256, 64), cluster=(1, 1)),
    GemmConfig(schedule="cooperative"),
    GemmConfig(schedule="pingpong"),
)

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
    entries = _MENU
    if config.tile is not None:
        clusters = [cluster for tile, cluster in _MENU if tile == config.tile]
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


def rank(kernels: tuple[Tiling, ...], shape: Shape, target: Target) -> list[Tiling]:
    return sorted(kernels, key=lambda kernel: _cycles(kernel, shape, target))


def _cycles(kernel: Tiling, shape: Shape, target: Target) -> float:
    """Waves of tiles, each limited by the tensor cores, by shared memory or by L2."""
    tile_m, tile_n, tile_k = kernel.tile
    rows, columns = kernel.patch_grid(shape.m, shape.n)
    waves = ceil_div(shape.batch * rows * columns, kernel.resident_clusters(target))
    row_bytes = tile_k * kernel.operands.dtype.size
    # Every strip of 64 rows reads all of B's tile.
    shared_rows = tile_m // 64 * (64 + tile_n)
    l2_rows = tile_m / kernel.cluster[1] + tile_n / kernel.cluster[0]
    step = max(
        tile_m * tile_n * tile_k / _MULTIPLY_ADDS,
        shared_rows * row_bytes / _SHARED_BYTES,
        l2_rows * row_bytes / _L2_BYTES,
    )
    last_store = tile_m * tile_n * kernel.operands.out_dtype.size / _RESULT_BYTES
    return waves * (ceil_div(shape.k, tile_k) * step + _CYCLES_PER_TILE) + last_store
