"""The kernel that quantises at the speed of memory, if each scale belongs to a run of one row."""

from functools import cache
from math import prod
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.extents import MAX_EXTENT, ceil_div
from nvrtc_kernels.core.formats import WHOLE, block_name
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program
from nvrtc_kernels.core.tensor import ALIGNMENT, Shape, Tensor, merge_axes
from nvrtc_kernels.ops.arch.sm80 import WARP_THREADS
from nvrtc_kernels.ops.quantize.grid import SCALE_AXIS, ScaleGrid

VECTOR = 8  # elements that a thread moves at once

_THREADS, _VECTORS = 256, 4
_LONGEST_ROW = 2**17  # that one block takes alone


class _Traits(NamedTuple):
    source: DType
    destination: DType
    scale: DType
    block_columns: int  # or 0 for a whole row
    vectors: int = _VECTORS


@cache
def rows_variant(source: DType, destination: DType, scale: DType, block: Shape) -> Variant:
    params = declare_params(
        **{"from": pointer_to(f"const {source.cpp}")},
        to=pointer_to(destination.cpp),
        scales=pointer_to("char"),
        **dict.fromkeys(("from_strides", "to_strides"), LONG.array(2)),
        scale_stride=LONG,
        **dict.fromkeys(("scale_rows", "scale_columns"), SCALE_AXIS),
        **dict.fromkeys(
            ("matrices", "rows", "columns", "tiles", "teams_across", "team_log2"), UINT
        ),
    )
    traits = _Traits(source, destination, scale, block[1] % WHOLE)
    shape = block_name(block) if traits.block_columns else "whole"
    name = f"nk_quantize_rows_{source}_to_{destination}_{scale}_{shape}"
    return Variant(name, "quantize/rows.cu.jinja", traits, params, _THREADS, blocks_per_sm=4)


def moves_vectors(tensor: Tensor) -> bool:
    """Whether each run of `VECTOR` elements along a row is one aligned vector."""
    *outer, inner = tensor.broadcast_to(tensor.shape).byte_strides
    unit = min(VECTOR * tensor.dtype.size, ALIGNMENT)
    return tensor.aligned and inner == tensor.dtype.size and all(s % unit == 0 for s in outer)


def add_rows(program: Program, source: Tensor, data: Tensor, grid: ScaleGrid) -> bool:
    """Returns False, and adds nothing, if the kernel does not suit these views."""
    (*batch, rows, columns), (down, across) = source.shape, grid.block
    views = source.strides, data.strides, grid.view.byte_strides
    extents, strides = merge_axes(tuple(batch), views)
    fits = down == 1 and len(extents) <= 1 and 0 < source.size // VECTOR <= MAX_EXTENT
    fits = fits and columns % VECTOR == 0 and moves_vectors(source) and moves_vectors(data)
    # The general kernel also writes the padding of tiled scales.
    if (
        not fits
        or grid.axes(padded=True) != grid.axes()
        or across == WHOLE > columns > _LONGEST_ROW
    ):
        return False

    least, most = (WARP_THREADS, _THREADS) if across == WHOLE else (across // VECTOR, WARP_THREADS)
    team = least
    while team < most and team * _VECTORS * VECTOR < columns:
        team *= 2
    teams_across = 1 if across == WHOLE else ceil_div(columns, team * _VECTORS * VECTOR)
    tiles = ceil_div(prod(batch) * rows * teams_across, _THREADS // team)
    arguments: dict[str, Argument] = {
        "from": source,
        "to": data,
        "scales": grid.view,
        "from_strides": (sum(strides[0]), source.strides[-2]),
        "to_strides": (sum(strides[1]), data.strides[-2]),
        "scale_stride": sum(strides[2]),
        **dict(zip(("scale_rows", "scale_columns"), grid.axes(), strict=True)),
        "matrices": prod(batch),
        "rows": rows,
        "columns": columns,
        "tiles": tiles,
        "teams_across": teams_across,
        "team_log2": team.bit_length() - 1,
    }
    variant = rows_variant(source.dtype, data.dtype, grid.view.dtype, grid.block)
    program.add_kernel(variant, tiles, arguments)
    return True
