"""The `hopper` family's default configs: the paths and tiles that the heuristic picks from."""

from collections.abc import Sequence
from dataclasses import replace

from nvrtc_kernels.core.tensor import ALIGNMENT
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.converting import on_load_path
from nvrtc_kernels.ops.gemm.families.hopper import converting
from nvrtc_kernels.ops.gemm.families.hopper.geometry import (
    SKINNY_WIDTHS,
    allows_runtime_width,
    stores_directly,
)
from nvrtc_kernels.ops.gemm.fields import GemmFields
from nvrtc_kernels.ops.gemm.interleaved import INTERLEAVED
from nvrtc_kernels.ops.gemm.paths import Operands, SwapAB, direct_path, require_path
from nvrtc_kernels.ops.gemm.problem import ProblemShape
from nvrtc_kernels.ops.gemm.shapes import Groups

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
# With swap-AB, a tile of 64 x 128 does for one of 128 x 64.
_SWAPPING: Entries = (*_USUAL[:4], *_USUAL[5:])
# At 192 columns, but not at 256, one MMA's result fits beside the accumulators.
_PROMOTING: Entries = (_USUAL[0], (128, 192, _DOWN), *_USUAL[2:])
_PAIRED_ROWS: Entries = ((256, 128, _ACROSS), (128, 128, _ALONE), (128, 64, _ALONE))
_GROUPED_BYTES: Entries = (
    (128, 256, _ACROSS),
    (128, 128, _ALONE),
    (64, 256, _ALONE),
    (64, 128, _ALONE),
)
_GROUPED: Entries = (
    (128, 256, _DOWN),
    (128, 256, _ACROSS),
    (128, 192, _DOWN),
    (128, 128, _ALONE),
    (64, 128, _ALONE),
    (64, 64, _ALONE),
)
_FP64: Entries = (
    (256, 64, _ALONE),
    (128, 128, _ALONE),
    (128, 64, _ALONE),
    (64, 128, _ALONE),
    (64, 64, _ALONE),
)
_PINGPONG: Entries = ((128, 128, _DOWN), (128, 192, _DOWN))
_SKINNY = ((64, 16), (64, 32))
CLUSTERS = (_DOWN, _ALONE)  # for a tile that is not listed
RUNTIME_CLUSTERS = (_ALONE, _DOWN, _ACROSS, (4, 1), (4, 2), (2, 4))

# Beside those, what tuning tries.
TUNING_EXTRAS: Entries = (
    (128, 192, _DOWN),
    (256, 128, _ACROSS),
    (192, 192, _ALONE),
    (64, 256, _ALONE),
)

# From here on, little is lost by rounding the rows up to whole tiles.
_SWAP_AB_ROWS = 4096


def paths(spec: GemmFields, config: GemmConfig, shape: ProblemShape) -> list[Operands]:
    may_swap, is_free = spec._groups is Groups.NONE, not config.tile and not config.cluster
    if on_load := on_load_path(spec, config, shape, converting.most_rows(spec)):
        require_path(spec, config, can_convert=True)
        return [on_load]
    usual = direct_path(spec, transposed=spec._result_layout == "col")
    skinny = replace(direct_path(spec, transposed=True), b_is_k_major=True, swap_ab=SwapAB.SKINNY)
    if may_swap and config.tile and config.tile[1] in SKINNY_WIDTHS:
        found = [skinny]
    elif spec.layout_b == INTERLEAVED:
        found = [replace(direct_path(spec, transposed=False), interleaved=True)]
    else:
        has_few_rows = shape.m <= max(SKINNY_WIDTHS) and spec.layout_a == "row"
        found = [usual, *[skinny] * (may_swap and is_free and has_few_rows)]

    can_swap, swapped = _can_swap_ab(found[0]), replace(usual, swap_ab=SwapAB.AT_LAUNCH)
    can_pingpong = _can_pingpong(found[0]) and not config.turned and (config.split_k or 1) == 1
    require_path(spec, config, can_swap=can_swap, can_pingpong=can_pingpong)
    if config.turned or config.pingpong:
        return [swapped if config.turned else replace(found[0], pingpong=True)]
    # Whole inputs would hold up the other warpgroup's operands until they were read.
    epilogue = usual.epilogue
    gains = epilogue.has_special_functions and not (epilogue.whole_inputs or epilogue.paired)
    if can_pingpong and gains and is_free and config.pingpong is None:
        found.append(replace(usual, pingpong=True))
    rows, columns = (shape.n, shape.m) if usual.is_transposed else (shape.m, shape.n)
    suits = max(SKINNY_WIDTHS) < rows < _SWAP_AB_ROWS
    suits = suits and columns * usual.out_dtype.size % ALIGNMENT == 0
    return found + [swapped] * (can_swap and is_free and config.turned is None and suits)


def _can_swap_ab(operands: Operands) -> bool:
    return allows_runtime_width(operands) and operands.epilogue.allows_swap_ab


def _can_pingpong(operands: Operands) -> bool:
    is_plain = operands.groups is Groups.NONE and not (
        operands.interleaved or stores_directly(operands)
    )
    return is_plain and operands.dtype_a.bits == 16


def tiles(operands: Operands) -> Entries:
    if operands.pingpong:
        epilogue = operands.epilogue  # the wider tile leaves it few registers
        is_light = len(epilogue.results) == 1 and epilogue.out_dtype.bits <= 16
        is_light &= len(epilogue.inputs) <= 1 and not epilogue.whole_inputs
        return _PINGPONG if is_light else _PINGPONG[:1]
    if operands.is_skinny:
        return [(m * operands.tensor_counts[0], n, _ALONE) for m, n in _SKINNY]
    if operands.is_full_precision:
        return _FP64
    if operands.gathers:  # only TMA can multicast A
        return [(m, n, _ALONE if cluster == _ACROSS else cluster) for m, n, cluster in _GROUPED]
    if operands.groups is not Groups.NONE and operands.dtype_a.bits == 16:
        return _GROUPED[2:] if operands.epilogue.is_crowded else _GROUPED
    if operands.grouped:
        return _GROUPED_BYTES
    if operands.tensor_counts[0] > 1:
        return _PAIRED_ROWS
    if _can_swap_ab(operands):
        return _SWAPPING
    return _PROMOTING if operands.promotes and operands.tensor_counts[1] == 1 else _USUAL
