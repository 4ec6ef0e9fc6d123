"""The experts' weights, as a grouped GEMM takes its `b`."""

from dataclasses import dataclass, replace
from typing import Any, Self

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.scaled import ScaleLayout, scale_name
from nvrtc_kernels.core.tensor import Tensor, Tensors
from nvrtc_kernels.ops.gemm import interleaved
from nvrtc_kernels.ops.gemm.options import WEIGHTS
from nvrtc_kernels.ops.gemm.packed import PackedB, with_shapes
from nvrtc_kernels.ops.moe.options import CONCATENATED, INTERLEAVED, packed_option
from nvrtc_kernels.ops.quantize.grid import read_grid, read_grids
from nvrtc_kernels.ops.quantize.lowering import add_dequantized
from nvrtc_kernels.ops.weights.lowering import add_dequantize


@dataclass(frozen=True)
class Weights:
    """One stack of matrices, or a pair. They have the names that a GEMM's call gives them."""

    tensors: Tensors
    scaled: tuple[tuple[str, ScaleLayout], ...] = ()
    packed: PackedB | None = None

    @classmethod
    def named(cls, names: tuple[str, ...], tensors: Tensors, options: Options) -> Self:
        roles = dict(zip(names, WEIGHTS, strict=False))
        roles |= {scale_name(name): scale_name(role) for name, role in roles.items()}
        if packed := options.get(packed_option(names)):
            packed = packed._replace(packings=tuple((roles[x], y) for x, y in packed.packings))
        return cls(
            {role: tensors[name] for name, role in roles.items() if name in tensors},
            tuple((roles[name], layout) for name, layout in options.scaled if name in roles),
            packed,
        )

    @property
    def keys(self) -> list[tuple[str, Any]]:
        """Among a GEMM's options."""
        return [("scaled", self.scaled), ("packed", self.packed)]

    @property
    def matrices(self) -> list[Tensor]:
        """With the shapes of their values."""
        views = with_shapes(self.tensors, self.packed)
        return [views[role] for role in WEIGHTS if role in views]

    def unfused(self, program: Program, fused: str | None) -> Self:
        """A pair of views, if they are one array that holds both."""
        if not fused:
            return self
        whole = self.tensors["b"]
        tensors = dict(zip(WEIGHTS, halves(program, whole, fused), strict=True))
        for _, layout in self.scaled:
            scales = _halves_of_scales(program, whole, self.tensors[scale_name("b")], layout, fused)
            tensors |= zip(map(scale_name, WEIGHTS), scales, strict=True)
        scaled = tuple((role, layout) for _, layout in self.scaled for role in WEIGHTS)
        return replace(self, tensors=tensors, scaled=scaled)

    def widened(self, program: Program, dtype: DType) -> list[Tensor]:
        """Their values in 16 bits."""
        grids, found = read_grids(self.tensors, self.scaled, WEIGHTS), []
        packings = dict(self.packed.packings if self.packed else ())
        for role, each in zip(WEIGHTS, self.matrices, strict=False):
            if each.size == 0:
                each = replace(each, dtype=dtype)
            elif self.packed:
                packing, name = packings[role], f"dequantized {each.buffer}"
                each = program.add_scratch(name, dtype, (each.shape[0], packing.n, packing.k))
                add_dequantize(program, self.tensors[role], packing, each)
                each = each.transposed() if self.packed.transposed else each
            elif each.dtype is not dtype:
                each = _dequantized(program, each, grids.get(role), dtype)
            found.append(each)
        return found


def halves(program: Program, whole: Tensor, fused: str) -> tuple[Tensor, Tensor]:
    """Along the last axis."""
    if fused == INTERLEAVED:
        return interleaved.halves(program, whole)
    first = whole.with_axes((*whole.shape[:-1], whole.shape[-1] // 2), whole.strides)
    name, offset = f"second half of {whole.buffer}", first.shape[-1] * whole.strides[-1]
    return first, program.add_view(name, first, offset)


def _dequantized(program: Program, data: Tensor, grid: Any, dtype: DType) -> Tensor:
    """In the data's own layout."""
    if data.strides[-2] != 1:
        return add_dequantized(program, data, grid, dtype)
    return add_dequantized(
        program, data.transposed(), grid and grid.transposed(), dtype
    ).transposed()


def _halves_of_scales(
    program: Program, data: Tensor, scale: Tensor, layout: ScaleLayout, fused: str
) -> tuple[Tensor, Tensor]:
    grid = read_grid(data, scale, layout)
    width = layout.block[1] if layout.block else 1
    if not layout.block and grid.counts[1] == 1:
        return scale, scale
    is_whole = width == 1 or (fused == CONCATENATED and data.shape[-1] % (2 * width) == 0)
    if grid.tiled or not is_whole:
        raise UnsupportedError(
            f"{data.buffer} is {fused}, but its scales lie in {layout.layout} blocks of "
            f"{layout.block}, which do not split between its halves. Give a pair of Scaled."
        )
    return halves(program, scale, fused)
