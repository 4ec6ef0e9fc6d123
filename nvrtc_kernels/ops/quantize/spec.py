"""What quantising and dequantising compute."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import BF16, E8M0, FP8, FP16, FP32, UINT8, DType, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import Extent, clamp, parse_extent
from nvrtc_kernels.core.fields import (
    parse_choice,
    parse_supported_dtype,
    require_same,
    require_within,
    settle,
)
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.sampling import sample_extents
from nvrtc_kernels.core.scaled import (
    MX_BLOCKS,
    Format,
    Formats,
    Scaled,
    block_name,
    parse_format,
    scale_name,
    split_scaled,
)
from nvrtc_kernels.core.spec import Call, Reference, Sample, Spec, Tensors
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.families import SoleConfig
from nvrtc_kernels.ops.quantize import grid, lowering, reference, samples

_WIDE = (FP16, BF16, FP32)
_REACH = {"batch": 2, "rows": 599, "columns": 1099}
_TYPICAL = {"batch": 1, "rows": 4096, "columns": 4096}
_OUT_SCALE = scale_name("out")


@dataclass(frozen=True)
class _ConversionSpec(Spec):
    """A call's options end with its formats."""

    _: KW_ONLY
    dtype: Any
    out_dtype: Any
    batch: Extent = None
    rows: Extent = None
    columns: Extent = None

    _config_type = SoleConfig
    _extents = tuple(_REACH)

    def _settle(self, sources: tuple[DType, ...], results: tuple[DType, ...]) -> None:
        settle(
            self,
            dtype=parse_supported_dtype(self.dtype, "dtype", sources).name,
            out_dtype=parse_supported_dtype(self.out_dtype, "out_dtype", results).name,
            **{name: parse_extent(getattr(self, name), name) for name in _REACH},
        )

    def _candidates(self, target: Target) -> list[SoleConfig]:
        return [SoleConfig(family="portable")]

    def _extents_of(self, tensors: Tensors) -> dict[str, int]:
        return extents_of(tensors["x"])

    def _converted(self, tensors: Tensors) -> Tensor:
        x = tensors["x"]
        for name, value in extents_of(x).items():
            require_within(getattr(self, name), value, name)
        require_same(self.dtype, x.dtype.name, "dtype")
        return Tensor.dense("out", parse_dtype(self.out_dtype), x.shape, x.meaningful_order)

    def _typical_operand(self) -> Tensor:
        shape = tuple(clamp(value, getattr(self, name)) for name, value in _TYPICAL.items())
        return Tensor.dense("x", parse_dtype(self.dtype), shape)

    def _sample_shapes(self, rng: np.random.Generator) -> Iterator[tuple[Spec, Shape]]:
        for extents in sample_extents({n: getattr(self, n) for n in _REACH}, _REACH, rng):
            yield self._with_extents(extents), (1, *extents.values())


@dataclass(frozen=True, kw_only=True)
class QuantizeSpec(_ConversionSpec):
    """Turns x, of `dtype` and shape (..., rows, columns), into `out_dtype` data and its scales.

    `block`, `per`, `scale_dtype` and `layout` are as for `quantize`. `batch` is the product of
    the leading axes.
    """

    dtype: Any = "bf16"
    out_dtype: Any = "e4m3"
    block: Any = None
    per: str | None = None
    scale_dtype: Any = None
    layout: str = "plain"

    _operator = "quantize"

    def __post_init__(self) -> None:
        self._settle(_WIDE, FP8)
        form = parse_format(self.block, self.layout)
        if form.block and self.per is not None:
            raise SpecError(f"block is {form.block} and per is {self.per!r}. Give only one.")
        scale = E8M0 if form.block in MX_BLOCKS else FP32
        if self.scale_dtype is not None:
            scale = grid.scale_dtype(
                parse_dtype(self.scale_dtype, "scale_dtype"), "scale_dtype", form
            )
        per = None if form.block else parse_choice(self.per or "tensor", "per", samples.UNBLOCKED)
        block = form.block and block_name(form.block)
        settle(self, block=block, per=per, scale_dtype=scale.name, layout=form.layout)

    def _variants(self, target: Target, config: Any) -> list[Variant]:
        block = tuple(min(side, lowering.TILE_SIDE) for side in self._block)
        dtypes = [parse_dtype(name) for name in (self.dtype, self.out_dtype, self.scale_dtype)]
        blocks = (block, block[::-1])
        return list(dict.fromkeys(lowering.quantize_variant(*dtypes, each) for each in blocks))

    def _call(self, x: Any, *, out: Any = None) -> Call:
        arrays, formats = sort_arguments(x, out)
        return Call(arrays, {}, (formats,))

    def _results(self, tensors: Tensors, options: tuple[Formats]) -> list[Tensor]:
        formats, data = dict(options[-1]), self._converted(tensors)
        if "out" in tensors and formats.get("out") != self._format:
            raise SpecError(
                f"out is not a Scaled with block {self._format.block} and layout "
                f"{self.layout!r}, as the result is. Make it one."
            )
        if self.per == "head" and data.rank < 3:
            raise SpecError(f"per is 'head', but x has shape {data.shape}. Give (..., H, S, D).")
        grid.read_grids(tensors, options[-1], allowed=["out"])
        if self.per:
            shape = samples.unblocked_shape(data.shape, self.per)
        else:
            shape = grid.scale_shape(data.shape, self._format)
        scale = Tensor.dense(_OUT_SCALE, parse_dtype(self.scale_dtype), shape)
        if given := tensors.get(_OUT_SCALE):
            if given.dtype is UINT8 and scale.dtype is E8M0:
                scale = replace(scale, dtype=UINT8)
            if given.size == scale.size and (self.layout != "plain" or scale.size == 1):
                scale = scale.with_axes(given.shape, given.strides)
        return [data, scale]

    def _result_format(self, options: Any) -> Format:
        return self._format

    def _typical_call(self) -> tuple[Tensors, Any]:
        tensors = {"x": self._typical_operand()}
        return tensors | {each.buffer: each for each in self._results(tensors, ((),))}, ((),)

    def _lower(self, tensors: Tensors, options: Any, target: Target, config: Any) -> Program:
        program, data, scale = Program(), tensors["out"], tensors[_OUT_SCALE]
        if scale.size:
            # A scale for each of one row looks like one for the tensor, which is another kernel.
            scales = replace(grid.read_grid(data, scale, self._format), block=self._block)
            lowering.add_quantize(program, tensors["x"], data, scales)
        return program

    def _samples(self, rng: np.random.Generator) -> Iterator[Sample]:  # type: ignore[override]
        for spec, shape in self._sample_shapes(rng):
            x = samples.uneven_normal(rng, shape, parse_dtype(self.dtype))
            label = f"{shape[1]} x {shape[2]}x{shape[3]}"
            yield Sample(f"{label}, row-major", spec, {"x": x}, exact=True)
            yield Sample(f"{label}, column-major", spec, {"x": x.mT.copy().mT}, exact=True)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        data, scale = (parse_dtype(name).numpy for name in (self.out_dtype, self.scale_dtype))
        x = sample.arguments["x"]
        result = reference.quantize_on_host(x, data, scale, *self._format, self.per)
        return {"out": _exactly(result.data), _OUT_SCALE: _exactly(result.scale)}

    @property
    def _format(self) -> Format:
        return parse_format(self.block, self.layout)

    @property
    def _block(self) -> Shape:
        return self._format.block or grid.unblocked(self.per)


@dataclass(frozen=True, kw_only=True)
class DequantizeSpec(_ConversionSpec):
    """Turns a `Scaled` of `dtype` data and shape (..., rows, columns) into `out_dtype` values.

    One kernel takes scales of any kind, so the spec says nothing of them.
    """

    dtype: Any = "e4m3"
    out_dtype: Any = "bf16"

    _operator = "dequantize"

    def __post_init__(self) -> None:
        self._settle(FP8, _WIDE)

    def _variants(self, target: Target, config: Any) -> list[Variant]:
        return [lowering.dequantize_variant(parse_dtype(self.dtype), parse_dtype(self.out_dtype))]

    def _call(self, scaled: Any, *, out: Any = None) -> Call:
        arrays, formats = sort_arguments(require_scaled(scaled), out)
        return Call(arrays, {}, (formats,))

    def _results(self, tensors: Tensors, options: tuple[Formats]) -> list[Tensor]:
        grid.read_grids(tensors, options[-1], allowed=["x"])
        return [self._converted(tensors)]

    def _typical_call(self) -> tuple[Tensors, Any]:
        tensors = {"x": self._typical_operand()}
        return tensors | {"out": self._converted(tensors)}, ((),)

    def _lower(self, tensors: Tensors, options: Any, target: Target, config: Any) -> Program:
        program, scales = Program(), grid.read_grids(tensors, options[-1], allowed=["x"])
        if tensors["x"].size:
            lowering.add_dequantize(program, tensors["x"], scales.get("x"), tensors["out"])
        return program

    def _samples(self, rng: np.random.Generator) -> Iterator[Sample]:  # type: ignore[override]
        for spec, shape in self._sample_shapes(rng):
            data = rng.standard_normal(shape, np.float32).astype(parse_dtype(self.dtype).numpy)
            for scheme in samples.SCHEMES:
                scaled = samples.with_scales(rng, data, scheme, octaves=12)
                label = f"{shape[1]} x {shape[2]}x{shape[3]}, a scale per {scheme}"
                yield Sample(label, spec, {"scaled": scaled}, exact=True)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        dtype = parse_dtype(self.out_dtype).numpy
        return {"out": _exactly(reference.dequantize_on_host(sample.arguments["scaled"], dtype))}


def sort_arguments(x: Any, out: Any) -> tuple[dict[str, Any], Formats]:
    arrays = {"x": x} if out is None else {"x": x, "out": out}
    return arrays, split_scaled(arrays)


def require_scaled(given: Any) -> Scaled:
    if not isinstance(given, Scaled):
        raise SpecError(f"scaled is a {type(given).__name__}. Give a Scaled(data, scale).")
    return given


def extents_of(x: Tensor) -> dict[str, int]:
    grid.require_matrix(x)
    return {"batch": prod(x.shape[:-2]), "rows": x.shape[-2], "columns": x.shape[-1]}


def _exactly(result: NDArray[Any]) -> Reference:
    width = result.shape[-1] if result.ndim and result.size else 1
    values = result.astype(np.float64).reshape(-1, width)
    return Reference(np.arange(len(values)), values, np.zeros_like(values))
