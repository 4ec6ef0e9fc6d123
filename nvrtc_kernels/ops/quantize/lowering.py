"""Adds quantising and dequantising steps to a program."""

from dataclasses import dataclass
from functools import cache
from math import prod

from nvrtc_kernels.core.dtypes import INT32, DType
from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.formats import WHOLE, block_name
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, ParamType, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program
from nvrtc_kernels.core.tensor import Shape, Tensor, merge_axes
from nvrtc_kernels.ops.quantize.grid import SCALE_AXIS, Axis, ScaleGrid
from nvrtc_kernels.ops.quantize.rows import VECTOR, add_rows, moves_vectors

TILE_SIDE = 128
_MAX_RANK = 8


@dataclass(frozen=True)
class Traits:
    source: DType
    destination: DType
    scale: DType | None = None  # these two, only for quantising
    block: Shape | None = None


@cache
def quantize_variant(source: DType, destination: DType, scale: DType, block: Shape) -> Variant:
    """`block` is as the data lies in memory, and at most a tile."""
    name = f"nk_quantize_{source}_to_{destination}_{scale}_{block_name(block)}"
    traits = Traits(source, destination, scale, block)
    own = {"scales": pointer_to("char"), "amaxes": pointer_to("unsigned"), "only_measure": INT}
    return _variant(name, "quantize/quantize.cu.jinja", traits, own)


@cache
def dequantize_variant(source: DType, destination: DType) -> Variant:
    name, traits = f"nk_dequantize_{source}_to_{destination}", Traits(source, destination)
    own = {"scales": pointer_to("const char"), "scale_bytes": INT}
    return _variant(name, "quantize/dequantize.cu.jinja", traits, own)


def add_quantize(program: Program, source: Tensor, data: Tensor, grid: ScaleGrid) -> None:
    """Even an empty source writes the scales that broadcast over it."""
    if _is_column_major(source):
        source, data, grid = source.transposed(), data.transposed(), grid.transposed()
    if add_rows(program, source, data, grid):
        return
    block = tuple(min(side, TILE_SIDE) for side in grid.block)
    variant = quantize_variant(source.dtype, data.dtype, grid.view.dtype, block)
    amaxes = None
    if WHOLE in grid.block:
        axes = zip(grid.view.shape, grid.view.strides, strict=True)
        shape = tuple(extent if stride else 1 for extent, stride in axes)
        flat = program.add_scratch("amaxes", INT32, (prod(shape),))
        program.add_memset(flat)
        amaxes = Tensor.dense(flat.buffer, flat.dtype, shape).broadcast_to(shape)
    blocks, arguments = _walk(source, data, grid, amaxes)
    for only_measure in (True, False) if amaxes else (False,):
        own: dict[str, Argument] = {"amaxes": amaxes, "only_measure": only_measure}
        program.add_kernel(variant, blocks, arguments | own)


def add_dequantize(program: Program, data: Tensor, grid: ScaleGrid | None, result: Tensor) -> None:
    """With no `grid`, this only widens. `data` is not empty."""
    if _is_column_major(result):
        data, grid, result = data.transposed(), grid and grid.transposed(), result.transposed()
    blocks, arguments = _walk(data, result, grid, None)
    arguments["scale_bytes"] = grid.view.dtype.size if grid else 0
    program.add_kernel(dequantize_variant(data.dtype, result.dtype), blocks, arguments)


def add_dequantized(program: Program, data: Tensor, grid: ScaleGrid | None, dtype: DType) -> Tensor:
    """The operand's values, in scratch memory that TMA can read."""
    result = program.add_scratch(f"dequantized {data.buffer}", dtype, data.shape)
    add_dequantize(program, data, grid, result)
    return result


def _variant(name: str, template: str, traits: Traits, own: dict[str, ParamType]) -> Variant:
    walks = ("tile_counts", "from_strides", "to_strides", "scale_strides", "amax_strides")
    params = declare_params(
        **{"from": pointer_to(f"const {traits.source.cpp}")},
        to=pointer_to(traits.destination.cpp),
        **dict.fromkeys(walks, LONG.array(_MAX_RANK)),
        tiles=LONG,
        scale_rows=SCALE_AXIS,
        scale_columns=SCALE_AXIS,
        **dict.fromkeys(("rank", "rows", "columns", "from_is_aligned", "to_is_aligned"), INT),
        **own,
    )
    threads = (TILE_SIDE // VECTOR) ** 2
    return Variant(name, template, traits, params, threads=threads, blocks_per_sm=2)


def _walk(
    source: Tensor, result: Tensor, grid: ScaleGrid | None, amaxes: Tensor | None
) -> tuple[int, dict[str, Argument]]:
    """The blocks to launch, and how they find their tiles."""
    absent = (0,) * source.rank
    strides = {
        "from_strides": source.strides,
        "to_strides": result.strides,
        "scale_strides": grid.view.byte_strides if grid else absent,
        "amax_strides": amaxes.strides if amaxes else absent,
    }
    *batch, rows, columns = (max(extent, 1) for extent in source.shape)
    merged, steps = merge_axes(tuple(batch), list(strides.values()))
    counts = (*merged, ceil_div(rows, TILE_SIDE), ceil_div(columns, TILE_SIDE))
    if len(counts) > _MAX_RANK:
        raise UnsupportedError(
            f"{source.buffer} takes {len(counts)} separate axes, and {_MAX_RANK} is the limit. "
            "Make it contiguous."
        )

    def inside_out(values: Shape) -> Shape:
        return values[::-1] + (0,) * (_MAX_RANK - len(values))

    down, across = grid.axes(padded=True) if grid else (Axis(), Axis())
    return prod(counts), {
        **{
            name: inside_out(step + own[-2:])
            for (name, own), step in zip(strides.items(), steps, strict=True)
        },
        "from": source,
        "to": result,
        "tile_counts": inside_out(counts),
        "tiles": prod(counts),
        "rank": len(counts),
        "rows": rows if source.size else 0,
        "columns": columns,
        "from_is_aligned": moves_vectors(source),
        "to_is_aligned": moves_vectors(result),
        "scales": grid.view if grid else None,
        "scale_rows": down,
        "scale_columns": across,
    }


def _is_column_major(tensor: Tensor) -> bool:
    row_stride, column_stride = tensor.broadcast_to(tensor.shape).strides[-2:]
    return row_stride == 1 != column_stride
