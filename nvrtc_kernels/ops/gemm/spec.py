"""What a GEMM computes."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from nvrtc_kernels.core.dtypes import BF16, FP16, FP32, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import Extent, clamp, parse_extent
from nvrtc_kernels.core.fields import (
    parse_choice,
    parse_fp32,
    parse_supported_dtype,
    require_within,
    settle,
)
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.spec import Call, Reference, Sample, Spec, Tensors
from nvrtc_kernels.core.targets import Target, every_card
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.copy.lowering import copy_variant
from nvrtc_kernels.ops.gemm import choice, lowering, reference, samples
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.operands import LAYOUTS, possible_layouts, read_problem
from nvrtc_kernels.ops.gemm.tiling import Operands, Tiling
from nvrtc_kernels.ops.hopper import require_hopper

_EXTENTS = ("m", "n", "k", "batch")
_LAYOUT_FIELDS = {"a": "layout_a", "b": "layout_b", "out": "layout_d"}
_TYPICAL_EXTENT = 4096  # what a range is ranked at, if it reaches that far


@dataclass(frozen=True)
class GemmSpec(Spec):
    """d = alpha * a @ b + beta * c, for a of (..., m, k) and b of (..., k, n).

    An extent is a number, a range, or None for any; `batch` is the product of the batch axes.
    Layouts are "row" or "col", and default to those of `x @ w.T`. `out_dtype` defaults to `dtype`.
    Every kernel takes an optional c of any layout, so the spec says nothing of it.
    """

    m: Extent = None
    n: Extent = None
    k: Extent = None
    _: KW_ONLY
    batch: Extent = 1
    dtype: Any = "bf16"
    out_dtype: Any = None
    layout_a: str = "row"
    layout_b: str = "col"
    layout_d: str = "row"

    _operator = "gemm"
    _config_type = GemmConfig
    _extents = _EXTENTS
    _in_place = frozenset({("c", "out")})

    def __post_init__(self) -> None:
        dtype = parse_supported_dtype(self.dtype, "dtype", (FP16, BF16))
        out_dtype = dtype if self.out_dtype is None else self.out_dtype
        settle(
            self,
            dtype=dtype.name,
            out_dtype=parse_supported_dtype(out_dtype, "out_dtype", (FP16, BF16, FP32)).name,
            **{name: parse_extent(getattr(self, name), name) for name in _EXTENTS},
            **{
                name: parse_choice(getattr(self, name), name, LAYOUTS)
                for name in _LAYOUT_FIELDS.values()
            },
        )

    def _candidates(self, target: Target) -> list[GemmConfig]:
        ranked = choice.rank(self._menu(target, None), self._typical_shape(), target)
        long_shots = (self._menu(target, config)[0] for config in choice.LONG_SHOTS)
        return [kernel.config for kernel in (*ranked, *long_shots)]

    def _variants(self, target: Target, config: GemmConfig | None) -> list[Variant]:
        menu, shape = self._menu(target, config), self._typical_shape()
        kernels = choice.rank(menu, shape, target)
        if all(isinstance(getattr(self, name), int) for name in _EXTENTS):
            chosen = {choice.rank(menu, shape, card)[0] for card in every_card(target)}
            kernels = [kernel for kernel in kernels if kernel in chosen]
        dtype, out_dtype = parse_dtype(self.dtype), parse_dtype(self.out_dtype)
        copies = [copy_variant(dtype, dtype), copy_variant(out_dtype, out_dtype)]
        if out_dtype is FP32:
            copies.append(copy_variant(dtype, FP32))
        return list(dict.fromkeys([*(kernel.variant for kernel in kernels), *copies]))

    def _call(
        self, a: Any, b: Any, c: Any = None, *, alpha: Any = 1.0, beta: Any = 1.0, out: Any = None
    ) -> Call:
        return Call(*sort_arguments(a, b, c, alpha, beta, out))

    def _results(self, tensors: Tensors, options: Any) -> list[Tensor]:
        problem = read_problem(tensors)
        for name, value in problem.extents.items():
            require_within(getattr(self, name), value, name)
        if problem.dtype.name != self.dtype:
            raise SpecError(
                f"a and b are {problem.dtype}, but the spec's dtype is {self.dtype}. Change one."
            )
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
        if self._transposed:
            order[-2:] = order[-1], order[-2]
        result = Tensor.dense("out", parse_dtype(self.out_dtype), problem.result_shape, order)
        if "c" in tensors:
            self._check_c(tensors["c"], result)
        return [result]

    def _extents_of(self, tensors: Tensors) -> dict[str, int]:
        return read_problem(tensors).extents

    def _typical_tensors(self) -> Tensors:
        batch, m, n, k = self._typical_extents()
        shapes = {"a": (batch, m, k), "b": (batch, k, n), "out": (batch, m, n)}
        return {
            name: Tensor.dense(
                name,
                parse_dtype(self.out_dtype if name == "out" else self.dtype),
                shape,
                (0, 1, 2) if getattr(self, _LAYOUT_FIELDS[name]) == "row" else (0, 2, 1),
            )
            for name, shape in shapes.items()
        }

    def _lower(self, tensors: Tensors, target: Target, config: GemmConfig | None) -> Program:
        shape = self._kernel_shape(**read_problem(tensors).extents)
        kernel = choice.rank(self._menu(target, config), shape, target)[0]
        return lowering.lower(tensors, kernel, self._transposed, target)

    def _samples(self, rng: np.random.Generator, **options: Any) -> Iterator[Sample]:
        return samples.gemm_samples(self, rng, **options)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        out_dtype = parse_dtype(self.out_dtype).numpy
        return {"out": reference.gemm_reference(out_dtype, sample.exact, **sample.arguments)}

    @property
    def _transposed(self) -> bool:
        return self.layout_d == "col"

    def _menu(self, target: Target, config: GemmConfig | None) -> tuple[Tiling, ...]:
        require_hopper(target)
        k_major = [self.layout_a == "row", self.layout_b == "col"]
        if self._transposed:
            k_major.reverse()
        dtypes = parse_dtype(self.dtype), parse_dtype(self.out_dtype)
        return choice.menu(Operands(*dtypes, *k_major), config)

    def _kernel_shape(self, batch: int, m: int, n: int, k: int) -> choice.Shape:
        return choice.Shape(batch, n, m, k) if self._transposed else choice.Shape(batch, m, n, k)

    def _typical_extents(self) -> list[int]:
        return [clamp(1, self.batch), *(clamp(_TYPICAL_EXTENT, getattr(self, x)) for x in "mnk")]

    def _typical_shape(self) -> choice.Shape:
        return self._kernel_shape(*self._typical_extents())

    def _check_c(self, c: Tensor, result: Tensor) -> None:
        if not c.broadcasts_to(result.shape):
            raise SpecError(
                f"c has shape {c.shape}, which does not broadcast to the result's {result.shape}. "
                "Give each of its axes the result's size, or 1."
            )
        widens = result.dtype is FP32 and c.dtype.name == self.dtype
        if c.dtype is not result.dtype and not widens:
            raise SpecError(
                f"c is {c.dtype} and the result is {result.dtype}. Cast c, or set out_dtype."
            )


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
