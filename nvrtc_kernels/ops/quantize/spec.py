"""What quantising and dequantising compute."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import numpy as np

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import E8M0, FLOATS, FP8, UINT8, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import Extent, clamp
from nvrtc_kernels.core.fields import require_same, settle
from nvrtc_kernels.core.formats import BY_BLOCK, PER, Format, block_name
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.sampling import sample_extents, uneven_normal
from nvrtc_kernels.core.scaled import ScaleLayout, parse_scale_layout, scale_name
from nvrtc_kernels.core.spec import Reference, Sample, Spec
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Shape, Tensor, Tensors
from nvrtc_kernels.ops.families import SoleKernelSpec
from nvrtc_kernels.ops.quantize import grid, lowering, reference, samples
from nvrtc_kernels.ops.quantize.options import QUANTIZE, dequantize_call, quantize_call
from nvrtc_kernels.ops.quantize.rows import rows_variant

_REACH = {"batch": 2, "rows": 599, "columns": 1099}
_TYPICAL = {"batch": 1, "rows": 4096, "columns": 4096}
_OUT_SCALE = scale_name("out")


@dataclass(frozen=True, kw_only=True)
class _ConversionSpec(SoleKernelSpec):
    dtype: Any
    out_dtype: Any
    batch: Extent = declare.extent("The product of the leading axes.")
    rows: Extent = declare.extent("Of each matrix.")
    columns: Extent = declare.extent("Of each matrix.")

    _extents, _layer_extents = tuple(_REACH), ("columns",)

    def _extents_of(self, tensors: Tensors, options: Options) -> dict[str, int]:
        return extents_of(tensors["x"])

    def _converted(self, tensors: Tensors) -> Tensor:
        x = tensors["x"]
        self._require_within(extents_of(x))
        require_same(self.dtype, x.dtype.name, "dtype")
        return Tensor.dense("out", parse_dtype(self.out_dtype), x.shape, x.meaningful_order)

    def _typical_operand(self) -> Tensor:
        shape = tuple(clamp(value, getattr(self, name)) for name, value in _TYPICAL.items())
        return Tensor.dense("x", parse_dtype(self.dtype), shape)

    def _sample_shapes(self, rng: np.random.Generator) -> Iterator[tuple[Spec, Shape]]:
        for extents in sample_extents({n: getattr(self, n) for n in _REACH}, _REACH, rng):
            yield self._with_extents(extents), (1, *extents.values())


@dataclass(frozen=True, kw_only=True)
class QuantizeSpec(QUANTIZE.spec_fields(), _ConversionSpec):  # type: ignore[misc]
    """Turns x, of `dtype` and shape (..., rows, columns), into `out_dtype` data and its scales.

    `block`, `per`, `scale_dtype` and `layout` are as for `quantize`. `batch` is the product of
    the leading axes.
    """

    dtype: Any = declare.dtype(FLOATS, "Of x.", "bf16")
    out_dtype: Any = declare.dtype(FP8, "Of the data.", "e4m3")

    _operator = "quantize"
    _keywords = QUANTIZE

    def __post_init__(self) -> None:
        super().__post_init__()
        block = self._scale_layout.block
        if block and self.per is not None:
            raise SpecError(f"block is {block} and per is {self.per!r}. Give only one.")
        settle(self, block=block and block_name(block), per=None if block else self.per or "tensor")
        scale = self._format.scale_dtypes[0]
        if self.scale_dtype is not None:
            given = parse_dtype(self.scale_dtype, "scale_dtype")
            scale = grid.scale_dtype(given, "scale_dtype", block)
        settle(self, scale_dtype=scale.name)

    @classmethod
    def _implied(cls, tensors: Tensors, options: Options) -> Iterator[Self]:
        fields = QUANTIZE.implied(tensors, options)
        yield cls._shared(dtype=tensors["x"].dtype, out_dtype=options.get("dtype"), **fields)

    def _variants(self, target: Target, config: Any) -> list[Variant]:
        block = tuple(min(side, lowering.TILE_SIDE) for side in self._format.block)
        dtypes = [parse_dtype(name) for name in (self.dtype, self.out_dtype, self.scale_dtype)]
        general = [lowering.quantize_variant(*dtypes, each) for each in (block, block[::-1])]
        run = tuple(sorted(self._format.block))
        of_rows = [rows_variant(*dtypes, run)] if run[0] == 1 else []
        return list(dict.fromkeys(of_rows + general))

    def _scale_shape(self, shape: Shape) -> Shape:
        if self.per:
            return samples.unblocked_shape(shape, self.per)
        return grid.scale_shape(shape, self._scale_layout)

    def _call(self, x: Any, *, out: Any = None) -> Call:
        return quantize_call(x, None, out, {})

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        data = self._converted(tensors)
        if "out" in tensors and dict(options.scaled).get("out") != self._scale_layout:
            raise SpecError(
                f"out is not a Scaled with block {self._scale_layout.block} and layout "
                f"{self.layout!r}, as the result is. Make it one."
            )
        if self.per == "head" and data.rank < 3:
            raise SpecError(f"per is 'head', but x has shape {data.shape}. Give (..., H, S, D).")
        grid.read_grids(tensors, options.scaled, allowed=["out"])
        shape = self._scale_shape(data.shape)
        scale = Tensor.dense(_OUT_SCALE, parse_dtype(self.scale_dtype), shape)
        if given := tensors.get(_OUT_SCALE):
            if given.dtype is UINT8 and scale.dtype is E8M0:
                scale = replace(scale, dtype=UINT8)
            if given.size == scale.size and (self.layout != "plain" or scale.size == 1):
                scale = scale.with_axes(given.shape, given.strides)
        return [data, scale]

    def _result_wrapper(self, options: Options) -> ScaleLayout:
        return self._scale_layout

    def _typical_call(self) -> tuple[Tensors, Options]:
        tensors = {"x": self._typical_operand()}
        return tensors | {x.buffer: x for x in self._results(tensors, Options())}, Options()

    def _lower(self, tensors: Tensors, options: Options, target: Target, config: Any) -> Program:
        program, data, scale = Program(), tensors["out"], tensors[_OUT_SCALE]
        if scale.size:
            # A scale for each of one row looks like one for the tensor, which is another kernel.
            scales = grid.read_grid(data, scale, self._scale_layout)
            scales = replace(scales, block=self._format.block)
            lowering.add_quantize(program, tensors["x"], data, scales)
        return program

    def _samples(self, rng: np.random.Generator) -> Iterator[Sample]:
        for spec, shape in self._sample_shapes(rng):
            x = uneven_normal(rng, shape, parse_dtype(self.dtype))
            label = f"{shape[1]} x {shape[2]}x{shape[3]}"
            yield Sample(f"{label}, row-major", spec, {"x": x}, exact=True)
            yield Sample(f"{label}, column-major", spec, {"x": x.mT.copy().mT}, exact=True)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        data, scale = (parse_dtype(name).numpy for name in (self.out_dtype, self.scale_dtype))
        x = sample.arguments["x"]
        result = reference.quantize_on_host(x, data, scale, *self._scale_layout, self.per)
        return {"out": Reference.exactly(result.data), _OUT_SCALE: Reference.exactly(result.scale)}

    @property
    def _scale_layout(self) -> ScaleLayout:
        return parse_scale_layout(self.block, self.layout)

    @property
    def _format(self) -> Format:
        block = self._scale_layout.block
        return BY_BLOCK[block] if block else PER[self.per]


@dataclass(frozen=True, kw_only=True)
class DequantizeSpec(_ConversionSpec):
    """Turns a `Scaled` of `dtype` data and shape (..., rows, columns) into `out_dtype` values.

    One kernel takes scales of any kind, so the spec says nothing of them.
    """

    dtype: Any = declare.dtype(FP8, "Of the data.", "e4m3")
    out_dtype: Any = declare.dtype(FLOATS, "Of the result.", "bf16")

    _operator = "dequantize"

    @classmethod
    def _implied(cls, tensors: Tensors, options: Options) -> Iterator[Self]:
        x, dtype = tensors["x"], options.get("dtype")
        if dtype is None:
            dtype = tensors["out"].dtype if "out" in tensors else "bf16"
        yield cls._shared(dtype=x.dtype, out_dtype=dtype)

    def _variants(self, target: Target, config: Any) -> list[Variant]:
        return [lowering.dequantize_variant(parse_dtype(self.dtype), parse_dtype(self.out_dtype))]

    def _call(self, scaled: Any, *, out: Any = None) -> Call:
        return dequantize_call(scaled, None, out)

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        grid.read_grids(tensors, options.scaled, allowed=["x"])
        return [self._converted(tensors)]

    def _typical_call(self) -> tuple[Tensors, Options]:
        tensors = {"x": self._typical_operand()}
        return tensors | {"out": self._converted(tensors)}, Options()

    def _lower(self, tensors: Tensors, options: Options, target: Target, config: Any) -> Program:
        program, scales = Program(), grid.read_grids(tensors, options.scaled, allowed=["x"])
        if tensors["x"].size:
            lowering.add_dequantize(program, tensors["x"], scales.get("x"), tensors["out"])
        return program

    def _samples(self, rng: np.random.Generator) -> Iterator[Sample]:
        for spec, shape in self._sample_shapes(rng):
            data = rng.standard_normal(shape, np.float32).astype(parse_dtype(self.dtype).numpy)
            for scheme in samples.SCHEMES:
                scaled = samples.with_scales(rng, data, scheme, octaves=12)
                label = f"{shape[1]} x {shape[2]}x{shape[3]}, a scale per {scheme}"
                yield Sample(label, spec, {"scaled": scaled}, exact=True)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        dtype = parse_dtype(self.out_dtype).numpy
        return {
            "out": Reference.exactly(
                reference.dequantize_on_host(sample.arguments["scaled"], dtype)
            )
        }


def extents_of(x: Tensor) -> dict[str, Any]:
    grid.require_matrix(x.buffer, x.shape)
    return {"batch": prod(x.shape[:-2]), "rows": x.shape[-2], "columns": x.shape[-1]}
