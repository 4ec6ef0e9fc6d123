"""What a GEMM computes: `GemmSpec` and `GroupedGemmSpec`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar, Self

import numpy as np

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import FP32, DType
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.expressions import binding
from nvrtc_kernels.core.extents import Extent
from nvrtc_kernels.core.fields import require_same
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.spec import Reference, Sample
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Shape, Tensor, Tensors
from nvrtc_kernels.ops.gemm import lowering, reference, samples, scales, selection
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.epilogue import COORDINATES
from nvrtc_kernels.ops.gemm.fields import GemmFields, bare_coordinates
from nvrtc_kernels.ops.gemm.folding import folded
from nvrtc_kernels.ops.gemm.interleaved import INTERLEAVED, is_interleaved
from nvrtc_kernels.ops.gemm.options import GEMM, GROUPED_GEMM, WEIGHTS, gemm_call, grouped_call
from nvrtc_kernels.ops.gemm.problem import (
    LAYOUTS,
    SCALED,
    Problem,
    ProblemShape,
    dense_matrix,
    possible_layouts,
    read_problem,
    require_layout,
)
from nvrtc_kernels.ops.gemm.results import RESULTS, Parts, chosen_dtypes, parts_of, result_dtype
from nvrtc_kernels.ops.gemm.shapes import Groups
from nvrtc_kernels.ops.gemm.vectors import without_unit_axes


@dataclass(frozen=True)
class _AnyGemmSpec(GemmFields):
    _has_groups: ClassVar[bool]

    @classmethod
    def _implied(cls, tensors: Tensors, options: Options) -> Iterator[Self]:
        fields = cls._keywords.implied(tensors, options) | dict.fromkeys(cls._extents)
        parts = parts_of(fields["epilogue"])
        problem = read_problem(tensors, options, cls._has_groups, parts)
        tensors, grids = problem.tensors, problem.scales
        fields |= {"dtype": tensors["a"].dtype, "dtype_b": tensors["b"].dtype}
        if packed := problem.packed:
            fields |= {"dtype_b": None, **packed.scheme._asdict()}
        chosen_ones = zip(chosen_dtypes(fields["out_dtype"], parts), parts.names, strict=True)
        fields["out_dtype"] = tuple(
            tensors[name].dtype if dtype is None and name in tensors else dtype
            for dtype, name in chosen_ones
        )
        given, coordinates = options.get("inputs", ()), bare_coordinates(problem.groups)
        inputs = binding.implied_declarations(
            [parts.text], given, tensors, problem.result_shape, coordinates
        )
        each_b = [scales.possible("b", grids.get(name)) for name in WEIGHTS if name in tensors]
        choices: dict[str, list[Any]] = {
            "layout_a": possible_layouts(tensors["a"], "row"),
            "layout_b": [packed.layout] if packed else possible_layouts(tensors["b"], "col"),
            "scale_a": scales.possible("a", grids.get("a")),
            "scale_b": [name for name in each_b[0] if name in each_b[-1]] or each_b[0],
            "scale_d": scales.possible("d", grids.get("out")),
            "inputs": list(inputs),
        }
        if cls._has_groups:
            fields["along"] = problem.groups.value
        elif out := _given_matrix(tensors, parts):
            choices["layout_d"] = possible_layouts(out, "row")
        for values in product(*choices.values()):
            spec = cls._shared(**fields, **(chosen := dict(zip(choices, values, strict=True))))
            if spec._can_interleave and is_interleaved(tensors["b"], tensors.get(WEIGHTS[1])):
                yield cls._shared(**fields, **chosen | {"layout_b": INTERLEAVED})
            yield spec

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        problem = self._problem(tensors, options)
        self._check(problem)
        results = []
        for name, _, dtype, reduction in self._epilogue.results:
            layout = "row" if reduction else self._result_layout
            result = dense_matrix(name, dtype, problem.shape_of(reduction), layout)
            results.append(without_unit_axes(result, tensors, reduction))
        return results

    def _problem(self, tensors: Tensors, options: Options) -> Problem:
        return read_problem(tensors, options, self._has_groups, self._parts)

    def _check(self, problem: Problem) -> None:
        tensors, options = problem.tensors, problem.options
        self._require_within(dict(zip(self._extents, problem.shape, strict=True)))
        require_same(self.dtype, tensors["a"].dtype.name, "dtype")
        self._require_scheme(problem.packed and problem.packed.scheme)
        require_same(self._dtypes[1].name, tensors["b"].dtype.name, "dtype_b")
        require_same(self._groups.value, problem.groups.value, "along")
        self._keywords.require(self, tensors, options)
        for name in tensors.keys() & RESULTS[len(self._parts.names) :]:
            raise SpecError(f"The epilogue has no result for {name}. Give one array for each.")
        if self._epilogue.paired != (WEIGHTS[1] in tensors):
            raise SpecError(
                f"b is {'one matrix' if self._epilogue.paired else 'a pair'}, and the epilogue is "
                f"{self.epilogue!r}. Use acc0 and acc1 with a pair, and only then."
            )
        grids = problem.scales
        for name in SCALED.keys() & (tensors.keys() | {"out"}):
            field = f"scale_{SCALED[name]}"
            possible = scales.possible(SCALED[name], grids.get(name))
            if getattr(self, field) not in possible:
                require_same(getattr(self, field), possible[0], field)
        require_layout(tensors["a"], self.layout_a, "layout_a")
        if problem.packed:
            require_same(self.layout_b, problem.packed.layout, "layout_b")
        elif self.layout_b != INTERLEAVED:  # to which any other pair is copied
            require_layout(tensors["b"], self.layout_b, "layout_b")
        shape, formula = problem.result_shape, self._formula
        binding.require_declared(self.inputs, options.get("inputs", ()), tensors, self._coordinates)
        binding.require_shapes(formula, tensors, shape, self._coordinates)
        reach = binding.extents_of(self._coordinate_shape(problem.shape), COORDINATES)
        binding.require_reach(formula, tensors, reach)

    def _extents_of(self, tensors: Tensors, options: Options) -> dict[str, int]:
        shape = self._problem(tensors, options).shape
        return dict(zip(self._extents, shape, strict=True))

    def _candidates(self, target: Target) -> list[GemmConfig]:
        return selection.candidates(self, target)

    def _variants(self, target: Target, config: GemmConfig | None) -> list[Variant]:
        return selection.variants(self, config or GemmConfig(), target)

    def _lower(
        self, tensors: Tensors, options: Options, target: Target, config: GemmConfig | None
    ) -> Program:
        program = Program()
        self._add_steps(program, self._problem(tensors, options), target, config)
        return program

    def _add_steps(
        self, program: Program, problem: Problem, target: Target, config: GemmConfig | None
    ) -> None:
        problem = folded(problem, self)
        config = selection.for_orders(config or GemmConfig(), problem.packed)
        choice = selection.choose(self, config, problem.shape, target)
        lowering.add_gemm(program, problem, self._formula, choice, target)

    def _typical_call(self) -> tuple[Tensors, Options]:
        return samples.typical_call(self)

    def _samples(self, rng: np.random.Generator, **flags: Any) -> Iterator[Sample]:
        return samples.gemm_samples(self, rng, **flags)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        return reference.gemm_references(self, sample)


@dataclass(frozen=True, kw_only=True)
class GemmSpec(GEMM.spec_fields(), _AnyGemmSpec):  # type: ignore[misc]
    """d = epilogue(alpha * a @ b + beta * c), for a of (..., m, k) and b of (..., k, n).

    An extent is a number, a range, or None for any; `batch` is the product of the batch axes.
    Layouts are "row" or "col", and default to those of `x @ w.T`. A pair of weights may also be
    "interleaved". `dtype_b` and `out_dtype` default to `dtype`, but the result of FP8 is bf16, and
    of int8 is int32. `scale_a`, `scale_b` and `scale_d` say how a `Scaled` operand or result shares
    its scales: "tensor", "row" or "column", or a block, such as "1x128".
    `weights` names the format of a packed b, which has the other fields of `PackWeightsSpec`.
    `inputs` declares the epilogue's, as {"bias": "bf16[n]"}.
    `epilogue`, `out_dtype`, `precision` and `batch_invariant` are as in `gemm`.
    Every kernel takes an optional c of any layout, so the spec says nothing of it.
    """

    batch: Extent = declare.extent("The product of the batch axes.", 1, alias="--l")
    layout_d: str = declare.choice(LAYOUTS, "Of the result.", "row")

    _operator = "gemm"
    _keywords = GEMM
    _check_flags = samples.FLAGS | samples.C_FLAGS
    _extents = ("m", "n", "k", "batch")
    _in_place = frozenset({("c", "out")})
    _has_groups = False
    _typical_batch = 1

    def _call(self, a: Any, b: Any, c: Any = None, *, out: Any = None, **options: Any) -> Call:
        return gemm_call(a, b, c, out, GEMM.for_plan(options))

    def _check(self, problem: Problem) -> None:
        super()._check(problem)
        c, shape = problem.tensors.get("c"), problem.result_shape
        if out := _given_matrix(problem.tensors, self._parts):
            require_layout(out, self.layout_d, "layout_d")
        if c and not c.broadcasts_to(shape):
            raise SpecError(
                f"c has shape {c.shape}, which does not broadcast to the result's {shape}. "
                "Give each of its axes the result's size, or 1."
            )
        if c and c.dtype not in self._c_dtypes:
            raise SpecError(
                f"c is {c.dtype} and out is {self._dtypes[2]}. Cast c, or set out_dtype."
            )

    def _shapes(self, shape: ProblemShape) -> tuple[Shape, Shape, Shape]:
        m, n, k, batch = shape
        lead = () if batch == 1 else (batch,)
        return (*lead, m, k), (*lead, k, n), (*lead, m, n)

    @property
    def _layer_extents(self) -> tuple[str, ...]:  # type: ignore[override]
        """The gradient of a layer's weights, dy.T @ x, sums over the tokens."""
        return ("m", "n") if (self.layout_a, self.layout_b) == ("col", "row") else ("n", "k")

    @property
    def _result_layout(self) -> str:
        return self.layout_d

    @property
    def _may_split(self) -> bool:
        return not self.batch_invariant

    @property
    def _c_dtypes(self) -> list[DType]:
        widens = self._epilogue.c_dtype is FP32
        return [self._dtypes[2], *[result_dtype(self._dtypes[0])] * widens]


@dataclass(frozen=True, kw_only=True)
class GroupedGemmSpec(_AnyGemmSpec):
    """Runs of a's rows, each times its own matrix of b.

    a is (m, k), b is (groups, k, n) and the result is (m, n), so `m` counts all the rows. If the
    groups lie `along` "k", b is (k, n) and the result is (groups, m, n). The other fields are as in
    `GemmSpec`.
    """

    groups: Extent = declare.extent("The matrices in b, or else in the result.")
    along: str = declare.choice(("m", "k"), "The axis that the offsets cut.", "m")

    _operator = "grouped_gemm"
    _keywords = GROUPED_GEMM
    _check_flags = samples.FLAGS
    _extents = ("m", "n", "k", "groups")
    _has_groups = True
    _typical_batch = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._groups is Groups.ALONG_K and min(x.bits for x in self._dtypes[:2]) < 16:
            raise UnsupportedError(
                "Groups along K have no 8-bit kernel. Use fp16, bf16, fp32 or fp64."
            )

    @property
    def _groups(self) -> Groups:
        return Groups(self.along)

    @property
    def _layer_extents(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(name for name in self._extents if name != self.along)

    def _call(self, a: Any, b: Any, offsets: Any, *, out: Any = None, **options: Any) -> Call:
        return grouped_call(a, b, offsets, out, GROUPED_GEMM.for_plan(options))

    def _shapes(self, shape: ProblemShape) -> tuple[Shape, Shape, Shape]:
        m, n, k, groups = shape
        if self._groups is Groups.ALONG_K:
            return (m, k), (k, n), (groups, m, n)
        return (m, k), (groups, k, n), (m, n)


class GatheringGemmSpec(GroupedGemmSpec):
    """For other operators: row r of a 16-bit `a` is row `row_indices[r]` of its buffer.

    `a` has the shape of the gathered matrix, and that buffer's strides, which TMA must allow.
    """

    _gathers = True


def _given_matrix(tensors: Tensors, parts: Parts) -> Tensor | None:
    """The first, which decides the layout of the results."""
    given = (tensors[name] for name in parts.matrices if name in tensors)
    return next((each for each in given if each.rank >= 2), None)
