"""What the specs of plain and grouped GEMMs have in common."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from nvrtc_kernels.core.dtypes import (
    BF16,
    E8M0,
    FP8,
    FP16,
    FP32,
    FP64,
    INT8,
    INT32,
    DType,
    parse_dtype,
)
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.expressions.binding import (
    Coordinates,
    extents_of,
    require_declared,
    require_reach,
    require_shapes,
)
from nvrtc_kernels.core.expressions.inputs import (
    INDEXED,
    InputType,
    argument_name,
    input_types,
    parse_declarations,
)
from nvrtc_kernels.core.expressions.parse import Formula
from nvrtc_kernels.core.expressions.samples import input_shapes
from nvrtc_kernels.core.expressions.text import read_text
from nvrtc_kernels.core.extents import Extent, bounds, clamp, parse_extent
from nvrtc_kernels.core.fields import (
    PRECISIONS,
    parse_choice,
    parse_supported_dtype,
    require_same,
    require_within,
    settle,
)
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.scaled import Format, scale_name
from nvrtc_kernels.core.spec import Reference, Sample, Spec, Tensors
from nvrtc_kernels.core.targets import Target, every_card
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.copy.lowering import copy_variant
from nvrtc_kernels.ops.families import family_for
from nvrtc_kernels.ops.gemm import (
    choice,
    cost,
    lowering,
    menu,
    outcome,
    reference,
    samples,
    schemes,
)
from nvrtc_kernels.ops.gemm.arguments import Options
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.operands import LAYOUTS, WEIGHTS, require_layout
from nvrtc_kernels.ops.gemm.reduction import reduction_variant
from nvrtc_kernels.ops.gemm.routes import routes
from nvrtc_kernels.ops.gemm.tiling import Operands, Tiling
from nvrtc_kernels.ops.quantize.grid import Grids, read_grids
from nvrtc_kernels.ops.quantize.lowering import dequantize_variant
from nvrtc_kernels.ops.quantize.samples import typical_scale

_OPERAND_DTYPES = (FP16, BF16, *FP8, FP32, FP64, INT8)
_SCALED = {"a": "a", **dict.fromkeys(WEIGHTS, "b"), "out": "d"}  # with each one's field's suffix
_TYPICAL_EXTENT = 4096  # what a range is ranked at, if it reaches that far


@dataclass(frozen=True)
class ProductSpec(Spec):
    m: Extent = None
    n: Extent = None
    k: Extent = None
    _: KW_ONLY
    dtype: Any = "bf16"
    dtype_b: Any = None
    out_dtype: Any = None
    layout_a: str = "row"
    layout_b: str = "col"
    scale_a: Any = None
    scale_b: Any = None
    scale_d: Any = None
    precision: str = "accurate"
    epilogue: str | None = None
    inputs: Any = field(default=(), metadata={"in_table": dict})

    _config_type = GemmConfig
    _is_grouped: ClassVar[bool]
    _coordinates: ClassVar[Coordinates]  # that a bare input may vary along
    _typical_count: ClassVar[int]  # of matrices in b, which the last of `_extents` counts

    def __post_init__(self) -> None:
        dtype = parse_supported_dtype(self.dtype, "dtype", _OPERAND_DTYPES)
        given_b = dtype if self.dtype_b is None else self.dtype_b
        dtype_b = parse_supported_dtype(given_b, "dtype_b", _OPERAND_DTYPES)
        given_d = usual_result(dtype) if self.out_dtype is None else self.out_dtype
        out_dtype = parse_supported_dtype(given_d, "out_dtype", (*_OPERAND_DTYPES, INT32))
        scale_a = schemes.parse_scheme(self.scale_a, "a", dtype)
        scale_b = schemes.parse_scheme(self.scale_b, "b", dtype_b)
        schemes.require_pair((dtype, dtype_b), (scale_a, scale_b))
        precision = parse_choice(self.precision, "precision", (*PRECISIONS, "tf32"))
        may_be_fast = dtype in FP8 and not any(map(schemes.is_blocked, (scale_a, scale_b)))
        applies = {"fast": may_be_fast, "tf32": dtype is FP32}.get(precision)
        settle(
            self,
            dtype=dtype.name,
            dtype_b=None if dtype_b is dtype else dtype_b.name,
            out_dtype=out_dtype.name,
            layout_a=parse_choice(self.layout_a, "layout_a", LAYOUTS),
            layout_b=parse_choice(self.layout_b, "layout_b", LAYOUTS),
            scale_a=scale_a,
            scale_b=scale_b,
            scale_d=schemes.parse_scheme(self.scale_d, "d", out_dtype),
            precision=precision if applies else "accurate",
            inputs=parse_declarations(self.inputs, tuple(self._coordinates)),
            **{name: parse_extent(getattr(self, name), name) for name in self._extents},
        )
        if self.epilogue is None and self.inputs:
            raise SpecError(f"inputs has {list(dict(self.inputs))}, but no epilogue to use them.")
        text = self._formula.text.text
        settle(self, epilogue=None if text == "acc" and not self.inputs else text)

    @abstractmethod
    def _result(self, tensors: Tensors) -> Tensor:
        """As we would lay it out."""

    @abstractmethod
    def _shapes(self, extents: Mapping[str, int]) -> tuple[Shape, Shape, Shape]:
        """Of a, b and the result."""

    @property
    def _result_is_column_major(self) -> bool:
        return False

    @property
    def _may_split(self) -> bool:
        return False

    def _candidates(self, target: Target) -> list[GemmConfig]:
        shape, configs = self._typical_shape(), []
        one_scale_each = self._is_mx or {self.scale_a, self.scale_b} <= {None, "tensor"}
        for dequantize in (None, "ahead", "on_load") if self._is_mx else (None,):
            try:
                ranked = self._ranked(GemmConfig(dequantize=dequantize), shape, target)
            except SpecError:  # there is no such route
                continue
            kernels = [each.kernel for each in ranked]
            listed = [each.widest for each in kernels]
            for operands in dict.fromkeys(each.operands for each in listed):
                shots = menu.long_shots(operands, one_scale_each and self._may_split, target)
                kernels += [each for each in shots if each.widest not in listed]
            whole = {each.kernel for each in ranked[:2] if each.splits > 1}
            for kernel in kernels:
                when = "on_load" if kernel.operands.converts else "ahead"
                configs.append(replace(kernel.config, dequantize=when if self._is_mx else None))
                configs += [replace(configs[-1], split_k=1)] * (kernel in whole)
        return list(dict.fromkeys(configs))

    def _variants(self, target: Target, config: GemmConfig | None) -> list[Variant]:
        config, shape = config or GemmConfig(), self._typical_shape()
        if all(isinstance(getattr(self, name), int) for name in self._extents):
            chosen = self._fastest(config, shape, [target, *every_card(target)])
        else:
            ends = (shape._replace(m=m) for m in (shape.m, *bounds(self.m)))
            chosen = [each for end in ends for each in self._ranked(config, end, target)]
            splits = config.split_k or 1 + self._may_split
            chosen = [each._replace(splits=splits) for each in chosen]
        kernels = list(dict.fromkeys(each.kernel for each in chosen))
        is_deep = self._dtypes[0] is INT8 and bounds(self.k)[1] > outcome.DEEPEST_INT8_SUM
        cut = (x.kernel for x in chosen if (x.splits > 1 or is_deep) and x.kernel.can_split)
        variants = [each.variant for each in kernels]
        variants += [reduction_variant(each.operands.outcome) for each in cut]
        variants += [variant for each in kernels for variant in self._helpers(each.operands)]
        return list(dict.fromkeys(variants))

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        extents = self._extents_of(tensors)
        for name, value in extents.items():
            require_within(getattr(self, name), value, name)
        require_same(self.dtype, tensors["a"].dtype.name, "dtype")
        require_same(self.dtype_b or self.dtype, tensors["b"].dtype.name, "dtype_b")
        if self._outcome.paired != (WEIGHTS[1] in tensors):
            raise SpecError(
                f"b is {'one matrix' if self._outcome.paired else 'a pair'}, and the epilogue is "
                f"{self.epilogue!r}. Use acc0 and acc1 with a pair, and only then."
            )
        grids = read_scale_grids(tensors, options)
        for name in _SCALED.keys() & (tensors.keys() | {"out"}):
            scheme = getattr(self, f"scale_{_SCALED[name]}")
            possible = schemes.possible(_SCALED[name], grids.get(name))
            if scheme not in possible:
                require_same(scheme, possible[0], f"scale_{_SCALED[name]}")
        require_layout(tensors["a"], self.layout_a, "layout_a")
        require_layout(tensors["b"], self.layout_b, "layout_b")
        result = self._result(tensors)
        require_declared(self.inputs, options.inputs, tensors, self._coordinates)
        require_shapes(self._formula, tensors, result.shape, self._coordinates)
        require_reach(self._formula, tensors, extents_of(self._whole(extents), outcome.COORDINATES))
        return [result]

    def _result_format(self, options: Options) -> Format | None:
        return dict(options.formats).get("out")

    def _typical_call(self) -> tuple[Tensors, Options]:
        count, *sizes = self._typical_shape()
        extents = dict(zip(self._extents, (*sizes, count), strict=True))
        a, b, out = self._shapes(extents)
        layouts = {"a": self.layout_a, "b": self.layout_b}
        layouts["d"] = "col" if self._result_is_column_major else "row"
        tensors, formats = {}, []
        for name, suffix in _SCALED.items():
            if name != WEIGHTS[1] or self._outcome.paired:
                side = "abd".index(suffix)
                shape = (a, b, out)[side]
                order = [
                    *range(len(shape) - 2),
                    *(-2, -1)[:: 1 if layouts[suffix] == "row" else -1],
                ]
                tensors[name] = Tensor.dense(name, self._dtypes[side], shape, order)
                if scheme := getattr(self, f"scale_{suffix}"):
                    tensors[scale_name(name)], form = typical_scale(tensors[name], scheme)
                    formats.append((name, form))
        if self._is_grouped:
            tensors["offsets"] = Tensor.dense("offsets", INT32, (count,))
        for name, shape in self._input_shapes(extents).items():
            if (declared := self._input_types[name]).axes is not None:
                tensors[argument_name(name)] = Tensor.dense(
                    argument_name(name), declared.dtype, shape
                )
        return tensors, Options(tuple(formats))

    def _lower(
        self, tensors: Tensors, options: Options, target: Target, config: GemmConfig | None
    ) -> Program:
        *sizes, count = map(self._extents_of(tensors).__getitem__, self._extents)
        (best,) = self._fastest(config or GemmConfig(), cost.Shape(count, *sizes), [target])
        if target.is_partition:
            best = best._replace(kernel=best.kernel.within_pairs())
        grids = read_scale_grids(tensors, options)
        return lowering.lower(tensors, grids, self._formula, best, target, options.alpha_is_zero)

    def _samples(self, rng: np.random.Generator, **options: Any) -> Iterator[Sample]:
        return samples.gemm_samples(self, rng, **options)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        return {"out": reference.gemm_reference(self, sample)}

    @cached_property
    def _dtypes(self) -> list[DType]:
        return [parse_dtype(x) for x in (self.dtype, self.dtype_b or self.dtype, self.out_dtype)]

    @cached_property
    def _input_types(self) -> dict[str, InputType]:
        return input_types(self.inputs, tuple(self._coordinates))

    @cached_property
    def _formula(self) -> Formula:
        text = read_text("acc" if self.epilogue is None else self.epilogue, "epilogue")
        acc = outcome.acc_dtype(outcome.sum_dtype(self._dtypes[0]), self._dtypes[2])
        return outcome.parse_epilogue(text, self._input_types, acc)

    @cached_property
    def _outcome(self) -> outcome.Outcome:
        sums = outcome.sum_dtype(self._dtypes[0])
        return outcome.outcome_of(self._formula, sums, self._dtypes[2], self.scale_d)

    def _whole(self, extents: Mapping[str, int]) -> Shape:
        """The shape that g, m and n count through."""
        *batch, _, _ = self._shapes(extents)[1]
        return *batch, extents["m"], extents["n"]

    def _input_shapes(self, extents: Mapping[str, int]) -> dict[str, Shape]:
        whole = self._whole(extents)
        return input_shapes(self._input_types, [self._formula], whole, outcome.COORDINATES)

    @property
    def _is_mx(self) -> bool:
        return any(map(schemes.is_mx, (self.scale_a, self.scale_b)))

    def _ranked(self, config: GemmConfig, shape: cost.Shape, target: Target) -> list[choice.Choice]:
        splits = config.split_k if self._may_split else 1
        return choice.rank(self._menu(config, shape, target), shape, target, splits)

    def _fastest(
        self, config: GemmConfig, shape: cost.Shape, targets: list[Target]
    ) -> list[choice.Choice]:
        splits = config.split_k if self._may_split else 1
        return choice.fastest(self._menu(config, shape, targets[0]), shape, targets, splits)

    def _menu(self, config: GemmConfig, shape: cost.Shape, target: Target) -> list[Tiling]:
        config = replace(config, family=family_for(config.family, target))
        if (config.split_k or 1) > 1 and (not self._may_split or config.family == "collective"):
            raise SpecError(
                f"split_k is {config.split_k}. Leave it out: K is never split for groups, in the "
                "collective family, or with batch_invariant."
            )
        return [x for each in routes(self, config, shape) for x in menu.menu(each, config, target)]

    def _helpers(self, operands: Operands) -> list[Variant]:
        """The copies and conversions that a call may need."""
        *given, out_dtype = self._dtypes
        taken = [operands.dtype_a, operands.dtype_b][:: -1 if operands.outcome.transposed else 1]
        helpers = [
            dequantize_variant(x, y) for x, y in zip(given, taken, strict=True) if x is not y
        ]
        bare = [x.dtype for _, x in self._outcome.inputs if x.axes and INDEXED not in x.axes]
        helpers += [copy_variant(dtype, dtype) for dtype in (*taken, out_dtype, *bare)]
        helpers += [copy_variant(dtype, self._outcome.c_dtype) for dtype in self._c_dtypes]
        if ((self.scale_a or self.scale_b) and not self._is_mx) or self.scale_d:
            helpers += [copy_variant(E8M0, FP32), copy_variant(FP32, FP32)]
        return helpers

    @property
    def _c_dtypes(self) -> list[DType]:
        return []

    def _typical_shape(self) -> cost.Shape:
        count = clamp(self._typical_count, getattr(self, self._extents[-1]))
        return cost.Shape(count, *(clamp(_TYPICAL_EXTENT, getattr(self, x)) for x in "mnk"))


def usual_result(dtype: DType) -> DType:
    return BF16 if dtype in FP8 else INT32 if dtype is INT8 else dtype


def read_scale_grids(tensors: Tensors, options: Options) -> Grids:
    return read_grids(tensors, options.formats, allowed=_SCALED)
