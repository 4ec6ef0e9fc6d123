"""What a GEMM computes."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nvrtc_kernels.core.dtypes import BF16, E8M0, FP8, FP16, FP32, DType, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import Extent, bounds, clamp, parse_extent
from nvrtc_kernels.core.fields import (
    PRECISIONS,
    parse_choice,
    parse_fp32,
    parse_supported_dtype,
    require_same,
    require_within,
    settle,
)
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.scaled import Formats, scale_name, split_scaled
from nvrtc_kernels.core.spec import Call, Reference, Sample, Spec, Tensors
from nvrtc_kernels.core.targets import Target, every_card
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.copy.lowering import copy_variant
from nvrtc_kernels.ops.gemm import choice, lowering, reference, samples, schemes
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.operands import LAYOUTS, possible_layouts, read_problem
from nvrtc_kernels.ops.gemm.routes import Route, routes
from nvrtc_kernels.ops.gemm.tiling import Tiling
from nvrtc_kernels.ops.quantize.grid import read_grids
from nvrtc_kernels.ops.quantize.lowering import dequantize_variant
from nvrtc_kernels.ops.quantize.samples import typical_scale

_EXTENTS = ("m", "n", "k", "batch")
_LAYOUT_FIELDS = {"a": "layout_a", "b": "layout_b", "out": "layout_d"}
_OPERAND_DTYPES = (FP16, BF16, *FP8)
_TYPICAL_EXTENT = 4096  # what a range is ranked at, if it reaches that far


class Options(NamedTuple):
    formats: Formats = ()
    out_dtype: Any = None
    precision: str = "accurate"


@dataclass(frozen=True)
class GemmSpec(Spec):
    """d = alpha * a @ b + beta * c, for a of (..., m, k) and b of (..., k, n).

    An extent is a number, a range, or None for any; `batch` is the product of the batch axes.
    Layouts are "row" or "col", and default to those of `x @ w.T`. `dtype_b` and `out_dtype` default
    to `dtype`, but the result of FP8 is bf16. `scale_a` and `scale_b` say how a `Scaled` operand
    shares its scales: "tensor", "row" or "column", or a block, such as "1x128".
    Every kernel takes an optional c of any layout, so the spec says nothing of it.
    """

    m: Extent = None
    n: Extent = None
    k: Extent = None
    _: KW_ONLY
    batch: Extent = 1
    dtype: Any = "bf16"
    dtype_b: Any = None
    out_dtype: Any = None
    layout_a: str = "row"
    layout_b: str = "col"
    layout_d: str = "row"
    scale_a: Any = None
    scale_b: Any = None
    precision: str = "accurate"

    _operator = "gemm"
    _config_type = GemmConfig
    _extents = _EXTENTS
    _in_place = frozenset({("c", "out")})

    def __post_init__(self) -> None:
        dtype = parse_supported_dtype(self.dtype, "dtype", _OPERAND_DTYPES)
        given_b = dtype if self.dtype_b is None else self.dtype_b
        dtype_b = parse_supported_dtype(given_b, "dtype_b", _OPERAND_DTYPES)
        scale_a = schemes.parse_scheme(self.scale_a, "a", dtype)
        scale_b = schemes.parse_scheme(self.scale_b, "b", dtype_b)
        schemes.require_pair((dtype, dtype_b), (scale_a, scale_b))
        out_dtype = _usual_result(dtype) if self.out_dtype is None else self.out_dtype
        precision = parse_choice(self.precision, "precision", PRECISIONS)
        may_be_fast = dtype in FP8 and not any(map(schemes.is_blocked, (scale_a, scale_b)))
        settle(
            self,
            dtype=dtype.name,
            dtype_b=None if dtype_b is dtype else dtype_b.name,
            out_dtype=parse_supported_dtype(out_dtype, "out_dtype", (FP16, BF16, FP32)).name,
            scale_a=scale_a,
            scale_b=scale_b,
            precision=precision if may_be_fast else "accurate",
            **{name: parse_extent(getattr(self, name), name) for name in _EXTENTS},
            **{
                name: parse_choice(getattr(self, name), name, LAYOUTS)
                for name in _LAYOUT_FIELDS.values()
            },
        )

    def _candidates(self, target: Target) -> list[GemmConfig]:
        one_scale_each = self._is_mx or {self.scale_a, self.scale_b} <= {None, "tensor"}
        configs = []
        for route in routes(self, target, None, self._typical_extents()[1]):
            ranked = self._ranked(route, None, self._typical_extents(), target)
            kernels = (*ranked, *choice.long_shots(route.operands, one_scale_each))
            configs += [replace(each.config, dequantize=route.dequantize) for each in kernels]
        return configs

    def _variants(self, target: Target, config: GemmConfig | None) -> list[Variant]:
        extents, kernels = self._typical_extents(), []
        exact = all(isinstance(getattr(self, name), int) for name in _EXTENTS)
        rows = (extents[1], *bounds(self.m))
        possible = dict.fromkeys(routes(self, target, config, m)[0] for m in rows)
        for route in possible:
            cards = every_card(target) if exact else []
            chosen = {self._ranked(route, config, extents, card)[0] for card in cards}
            ranked = self._ranked(route, config, extents, target)
            kernels += [each.variant for each in ranked if each in chosen or not exact]
        helpers = (each for route in possible for each in self._helpers(route))
        return list(dict.fromkeys([*kernels, *helpers]))

    def _call(
        self, a: Any, b: Any, c: Any = None, *, alpha: Any = 1.0, beta: Any = 1.0, out: Any = None
    ) -> Call:
        arrays, scalars = sort_arguments(a, b, c, alpha, beta, out)
        return Call(arrays, scalars, Options(split_scaled(arrays)))

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        problem = read_problem(tensors)
        for name, value in problem.extents.items():
            require_within(getattr(self, name), value, name)
        require_same(self.dtype, problem.dtype.name, "dtype")
        require_same(self.dtype_b or self.dtype, problem.dtype_b.name, "dtype_b")
        grids = read_grids(tensors, options.formats, allowed=("a", "b"))
        for name, scheme in (("a", self.scale_a), ("b", self.scale_b)):
            possible_schemes = schemes.possible(name, grids.get(name))
            if scheme not in possible_schemes:
                require_same(scheme, possible_schemes[0], f"scale_{name}")
        for name, field in _LAYOUT_FIELDS.items():
            layout = getattr(self, field)
            if name in tensors and tensors[name].rank >= 2:
                possible = possible_layouts(tensors[name], layout)
                if layout not in possible:
                    raise SpecError(
                        f"{name} has strides {tensors[name].strides}, but the spec's {field} is "
                        f"{layout!r}. Set {field}={possible[0]!r}."
                    )
        order = list(range(len(problem.result_shape)))
        if self.layout_d == "col":
            order[-2:] = order[-1], order[-2]
        result = Tensor.dense("out", parse_dtype(self.out_dtype), problem.result_shape, order)
        if "c" in tensors:
            self._check_c(tensors["c"], result)
        return [result]

    def _extents_of(self, tensors: Tensors) -> dict[str, int]:
        return read_problem(tensors).extents

    def _typical_call(self) -> tuple[Tensors, Options]:
        batch, m, n, k = self._typical_extents()
        shapes = {"a": (batch, m, k), "b": (batch, k, n), "out": (batch, m, n)}
        tensors, formats = {}, []
        for (name, shape), dtype in zip(shapes.items(), self._dtypes, strict=True):
            order = (0, 1, 2) if getattr(self, _LAYOUT_FIELDS[name]) == "row" else (0, 2, 1)
            tensors[name] = Tensor.dense(name, dtype, shape, order)
            if scheme := getattr(self, f"scale_{name}", None):
                tensors[scale_name(name)], form = typical_scale(tensors[name], scheme)
                formats.append((name, form))
        return tensors, Options(tuple(formats))

    def _lower(
        self, tensors: Tensors, options: Options, target: Target, config: GemmConfig | None
    ) -> Program:
        extents = read_problem(tensors).extents
        route = routes(self, target, config, extents["m"])[0]
        kernel = self._ranked(route, config, [extents[x] for x in ("batch", *"mnk")], target)[0]
        grids = read_grids(tensors, options.formats, allowed=("a", "b"))
        return lowering.lower(tensors, grids, kernel, route.transposed, target)

    def _samples(self, rng: np.random.Generator, **options: Any) -> Iterator[Sample]:
        return samples.gemm_samples(self, rng, **options)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        sums = f"{self.precision} fp8" if self._dtypes[0] in FP8 else "fp32"
        sums, out_dtype = "mx" if self._is_mx else sums, self._dtypes[2].numpy
        return {"out": reference.gemm_reference(out_dtype, sample.exact, sums, **sample.arguments)}

    @property
    def _dtypes(self) -> list[DType]:
        return [parse_dtype(x) for x in (self.dtype, self.dtype_b or self.dtype, self.out_dtype)]

    @property
    def _is_mx(self) -> bool:
        return any(map(schemes.is_mx, (self.scale_a, self.scale_b)))

    def _ranked(
        self, route: Route, config: GemmConfig | None, extents: list[int], target: Target
    ) -> list[Tiling]:
        batch, m, n, k = extents
        shape = choice.Shape(batch, n, m, k) if route.transposed else choice.Shape(batch, m, n, k)
        return choice.rank(choice.menu(route.operands, config), shape, target)

    def _helpers(self, route: Route) -> list[Variant]:
        """The copies and conversions that a call may need."""
        *given, out_dtype = self._dtypes
        taken = [route.operands.dtype_a, route.operands.dtype_b][:: -1 if route.transposed else 1]
        helpers = [
            dequantize_variant(x, y) for x, y in zip(given, taken, strict=True) if x is not y
        ]
        helpers += [copy_variant(dtype, dtype) for dtype in (*taken, out_dtype)]
        if out_dtype is FP32:
            helpers.append(copy_variant(_usual_result(given[0]), FP32))
        if (self.scale_a or self.scale_b) and not self._is_mx:
            helpers += [copy_variant(E8M0, FP32), copy_variant(FP32, FP32)]
        return helpers

    def _typical_extents(self) -> list[int]:
        return [clamp(1, self.batch), *(clamp(_TYPICAL_EXTENT, getattr(self, x)) for x in "mnk")]

    def _check_c(self, c: Tensor, result: Tensor) -> None:
        if not c.broadcasts_to(result.shape):
            raise SpecError(
                f"c has shape {c.shape}, which does not broadcast to the result's {result.shape}. "
                "Give each of its axes the result's size, or 1."
            )
        widens = result.dtype is FP32 and c.dtype is _usual_result(self._dtypes[0])
        if c.dtype is not result.dtype and not widens:
            raise SpecError(
                f"c is {c.dtype} and the result is {result.dtype}. Cast c, or set out_dtype."
            )


def _usual_result(dtype: DType) -> DType:
    return BF16 if dtype in FP8 else dtype


def sort_arguments(
    a: Any, b: Any, c: Any, alpha: Any, beta: Any, out: Any
) -> tuple[dict[str, Any], dict[str, float]]:
    """The arrays and the scalars of a call. With a beta of 0, c is left out."""
    arrays = {"a": a, "b": b}
    scalars = {"alpha": parse_fp32(alpha, "alpha"), "beta": parse_fp32(beta, "beta")}
    if c is not None and scalars["beta"]:
        arrays["c"] = c
    if out is not None:
        arrays["out"] = out
    return arrays, scalars
