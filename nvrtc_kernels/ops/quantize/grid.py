"""Where each element of a scaled operand finds its scale. Refuses scales that do not fit."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, Self

from nvrtc_kernels.core.dtypes import E8M0, FP8, UINT8, DType
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.formats import BY_BLOCK, WHOLE, Format
from nvrtc_kernels.core.params import ParamType
from nvrtc_kernels.core.scaled import ScaleLayout, ScaleLayouts, scale_name
from nvrtc_kernels.core.tensor import Shape, Tensor, Tensors

SCALE_AXIS = ParamType("nk::ScaleAxis", "qqqqii", 8)

# A tile of the 128x4 layout. A plane is the run of tiles that covers 128 rows.
_TILE_ROWS, _TILE_COLUMNS, _TILE_BYTES = 128, 4, 512


class Axis(NamedTuple):
    """As `nk::ScaleAxis`."""

    per_128: int = 0
    per_32: int = 0
    per_4: int = 0
    per_1: int = 0
    shift: int = 31
    scales: int = 1


@dataclass(frozen=True)
class ScaleGrid:
    view: Tensor  # the data's batch axes, then its matrix of scales or, if tiled, (planes, bytes)
    block: Shape
    counts: Shape  # of blocks, down and across
    tiled: bool = False

    @property
    def format(self) -> Format:
        return BY_BLOCK[self.block[0], self.block[1]]

    def transposed(self) -> Self:
        view = self.view if self.tiled else self.view.transposed()
        return replace(self, view=view, block=self.block[::-1], counts=self.counts[::-1])

    def axes(self, padded: bool = False) -> list[Axis]:
        """Down, then across. With `padded`, they reach the end of the last tile."""
        axes = []
        for side, count, stride in zip(
            self.block, self.counts, self.view.byte_strides[-2:], strict=True
        ):
            if not self.tiled:
                strides, multiple = (128 * stride, 32 * stride, 4 * stride, stride), 1
            elif side == 1:
                strides, multiple = (self.view.strides[-2], 4, 64, 16), _TILE_ROWS
            else:
                strides = (32 * _TILE_BYTES, 8 * _TILE_BYTES, _TILE_BYTES, 1)
                multiple = _TILE_COLUMNS
            scales = round_up(count, multiple) if padded else count
            axes.append(Axis(*strides, side.bit_length() - 1, scales))
        return axes


Grids = dict[str, ScaleGrid]


def read_grids(tensors: Tensors, scaled: ScaleLayouts, allowed: Collection[str]) -> Grids:
    for name, _ in scaled:
        if name not in allowed:
            raise UnsupportedError(f"{name} is a Scaled, which has no kernel. Give a plain array.")
    return {name: read_grid(tensors[name], tensors[scale_name(name)], its) for name, its in scaled}


def read_grid(data: Tensor, scale: Tensor, form: ScaleLayout) -> ScaleGrid:
    if data.dtype not in FP8:
        raise SpecError(f"{data.buffer} is a Scaled of {data.dtype} data. Give e4m3 or e5m2 data.")
    require_matrix(data.buffer, data.shape)
    scale = replace(scale, dtype=scale_dtype(scale.dtype, scale.buffer, form.block))
    if form.block is None:
        return _broadcast_grid(data, scale)
    batch, counts = data.shape[:-2], _counts(data.shape, form.block)
    wanted = scale_shape(data.shape, form)
    context = f"{data.buffer} has shape {data.shape} and blocks of {form.block}"
    if form.layout == "plain":
        if scale.shape[-2:] != counts or not scale.broadcasts_to(wanted):
            raise SpecError(
                f"{scale.buffer} has shape {scale.shape}, but {context}. Give {wanted}."
            )
        return ScaleGrid(scale.broadcast_to(wanted), form.block, counts)

    if scale.size != wanted[0]:
        raise SpecError(
            f"{scale.buffer} holds {scale.size:,} bytes, but {context}. In the 128x4 layout, "
            f"give {wanted[0]:,}."
        )
    if scale.size and any(s <= 0 < n - 1 for s, n in zip(scale.strides, scale.shape, strict=True)):
        raise SpecError(
            f"{scale.buffer} has strides {scale.strides}, so it is not a dense run of bytes, as "
            "the 128x4 layout is. Make it contiguous."
        )
    shape = (*batch, *_planes(counts, form.block))
    planes_lead = data.rank == 4 and (form.block[1] == 1) == (form.layout == "128x4")
    dense = Tensor.dense(scale.buffer, E8M0, shape, (2, 0, 1, 3) if planes_lead else None)
    return ScaleGrid(scale.with_axes(shape, dense.strides), form.block, counts, tiled=True)


def scale_shape(shape: Shape, form: ScaleLayout) -> Shape:
    """Of a blocked format."""
    assert form.block
    counts = _counts(shape, form.block)
    if form.layout == "plain":
        return (*shape[:-2], *counts)
    return (prod((*shape[:-2], *_planes(counts, form.block))),)


def scale_dtype(given: DType, field: str, block: tuple[int, int] | None) -> DType:
    dtype = E8M0 if given is UINT8 else given
    allowed = BY_BLOCK[block or (WHOLE, WHOLE)].scale_dtypes
    if dtype not in allowed:
        names = " or ".join("e8m0 or uint8" if each is E8M0 else each.name for each in allowed)
        remedy = f"For blocks of {block}, give" if block else "Give"
        raise SpecError(f"{field} is {given}. {remedy} {names}.")
    return dtype


def require_matrix(name: str, shape: Shape) -> None:
    if len(shape) < 2:
        raise SpecError(
            f"{name} has shape {shape}, and needs two axes or more. "
            "Give a vector an axis of size 1."
        )


def _broadcast_grid(data: Tensor, scale: Tensor) -> ScaleGrid:
    *batch, rows, columns = data.shape
    choices = f"{(*batch, rows, 1)}, {(*batch, 1, columns)} or one value; or else set block"
    if not scale.broadcasts_to(data.shape):
        raise SpecError(
            f"{scale.buffer} has shape {scale.shape}, which does not broadcast to "
            f"{data.buffer}'s {data.shape}. Give {choices}."
        )
    view = scale.broadcast_to(data.shape)
    varies = [bool(stride) for stride in view.strides[-2:]]
    if all(varies):
        raise UnsupportedError(
            f"{scale.buffer} has shape {scale.shape}: a scale for every element. Give {choices}."
        )
    counts = (rows if varies[0] else 1, columns if varies[1] else 1)
    block = tuple(1 if each else WHOLE for each in varies)
    return ScaleGrid(view.with_axes((*batch, *counts), view.strides), block, counts)


def _counts(shape: Shape, block: Shape) -> Shape:
    return ceil_div(shape[-2], block[0]), ceil_div(shape[-1], block[1])


def _planes(counts: Shape, block: Shape) -> Shape:
    """How many a matrix has, and the bytes of each."""
    lines, blocks = counts if block[0] == 1 else counts[::-1]
    return ceil_div(lines, _TILE_ROWS), ceil_div(blocks, _TILE_COLUMNS) * _TILE_BYTES
