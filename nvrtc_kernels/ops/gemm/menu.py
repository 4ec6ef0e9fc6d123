"""Which GEMM kernels a call picks from."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import product

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.gemm import collective, portable
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.hopper import HopperGemm, configure, tile_shapes
from nvrtc_kernels.ops.gemm.tiling import Operands, Tiling

Entries = Sequence[tuple[int, int, tuple[int, ...]]]  # a tile's M and N, and a cluster

_ALONE, _DOWN, _ACROSS = (1, 1), (2, 1), (1, 2)

# What a call picks from. Keep them short: warming a cache builds them all.
_USUAL: Entries = (
    (128, 256, _DOWN),
    (128, 256, _ALONE),
    (128, 192, _ALONE),
    (128, 128, _ALONE),
    (128, 64, _ALONE),
    (64, 192, _ALONE),
    (64, 128, _ALONE),
    (64, 64, _ALONE),
)
# Turned, a tile of 64 x 128 does for one of 128 x 64.
_TURNING: Entries = (*_USUAL[:4], (192, 192, _ALONE), *_USUAL[5:])
# At 192 columns, but not at 256, one MMA's result fits beside the sums that it is added to.
_PROMOTING: Entries = (_USUAL[0], (128, 192, _DOWN), *_USUAL[2:])
_PAIRED_ROWS: Entries = ((256, 128, _ACROSS), (128, 128, _ALONE), (128, 64, _ALONE))
_GROUPED: Entries = ((128, 256, _ACROSS), (128, 128, _ALONE), (64, 256, _ALONE), (64, 128, _ALONE))
_FP64: Entries = (
    (256, 64, _ALONE),
    (128, 128, _ALONE),
    (128, 64, _ALONE),
    (64, 128, _ALONE),
    (64, 64, _ALONE),
)
_NARROW = ((64, 16), (64, 32))
_CONVERTING = ((128, 128), (128, 64), (128, 16), (64, 16))
_LAUNCH_CLUSTERS = (_ALONE, _DOWN, _ACROSS, (4, 1), (4, 2), (2, 4))

# Beside those, what tuning tries.
_LONG_SHOTS: Entries = (
    (128, 192, _DOWN),
    (256, 128, _ACROSS),
    (192, 192, _ALONE),
    (64, 256, _ALONE),
)
_LONG_SHOT_SCHEDULES = ("cooperative", "pingpong")


@lru_cache(maxsize=4096)
def menu(operands: Operands, config: GemmConfig, target: Target) -> tuple[Tiling, ...]:
    """The kernels that agree with the fields that `config` sets."""
    if config.family == "collective":
        return (collective.configure(operands, config),)
    if config.family == "portable":
        return tuple(portable.kernels(operands, config, target))
    shapes = tile_shapes(operands)
    entries = [
        ((m, n, operands.step_depth), cluster)
        for m, n, cluster in _entries(operands)
        if (m, n) in shapes
    ]
    if config.tile is not None:
        clusters = [cluster for tile, cluster in entries if tile == config.tile]
        entries = [(config.tile, cluster) for cluster in clusters or [_DOWN, _ALONE]]
    kernels: list[Tiling] = []
    refusal = None
    for tile, cluster in entries:
        try:
            kernel = configure(operands, tile, config.cluster or cluster, config.stages)
        except SpecError as error:
            refusal = error
            continue
        kernels += _launches(kernel, config) if kernel.narrows else [kernel]
    if refusal and not kernels:
        raise refusal
    return tuple(dict.fromkeys(kernels))


def long_shots(operands: Operands, with_collective: bool, target: Target) -> list[Tiling]:
    if operands.narrow or not target.is_hopper:
        return []
    shots: list[Tiling] = []
    for m, n, cluster in _LONG_SHOTS:
        with suppress(SpecError):
            shots.append(configure(operands, (m, n, operands.step_depth), cluster, None))
    if with_collective and collective.takes(operands):
        configs = (GemmConfig(schedule=each) for each in _LONG_SHOT_SCHEDULES)
        shots += [collective.configure(operands, each) for each in configs]
    return shots


def _launches(kernel: HopperGemm, config: GemmConfig) -> Iterator[HopperGemm]:
    """The ways to run a kernel that narrows, the narrowest first."""
    tile_m, tile_n, depth = kernel.tile
    widths = [tile_n] if config.tile else [*kernel.narrower_widths, tile_n]
    for cluster, width in product([config.cluster] if config.cluster else _LAUNCH_CLUSTERS, widths):
        launch = configure(kernel.operands, (tile_m, width, depth), cluster, config.stages)
        if launch.narrows:
            yield launch


def _entries(operands: Operands) -> Entries:
    if operands.narrow:
        shapes = _CONVERTING if operands.converts else _NARROW
        return [(m * operands.parts[0], n, _ALONE) for m, n in shapes]
    if operands.is_full_precision:
        return _FP64
    if operands.grouped:
        return _GROUPED
    if operands.parts[0] > 1:
        return _PAIRED_ROWS
    if operands.may_turn:
        return _TURNING
    return _PROMOTING if operands.promotes and operands.parts[1] == 1 else _USUAL
