"""A GEMM's epilogue, and the parameters of any kernel that applies it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import FP32, FP64, INT8, INT32, INT64, DType
from nvrtc_kernels.core.expressions.binding import declare_input
from nvrtc_kernels.core.expressions.cpp import Body, body_of
from nvrtc_kernels.core.expressions.inputs import InputType
from nvrtc_kernels.core.expressions.parse import Formula, parse
from nvrtc_kernels.core.expressions.text import Text
from nvrtc_kernels.core.expressions.tree import (
    DTYPE_KINDS,
    OPERATIONS,
    Applied,
    Element,
    Expression,
    Kind,
    Operation,
    Rule,
    Variable,
    apply,
    as_number,
    convert,
    count_uses,
    substitute,
)
from nvrtc_kernels.core.extents import MAX_EXTENT
from nvrtc_kernels.core.params import DOUBLE, FLOAT, INT, UINT, ParamType, pointer_to
from nvrtc_kernels.ops.gemm.results import Parts, Reduction

COORDINATES = {"g": slice(None, -2), "m": slice(-2, -1), "n": slice(-1, None)}
PAIR = ("acc0", "acc1")
RESULT_SCALE = "result_scale"
DEEPEST_INT8_SUM = (2**31 - 1) // 128**2  # the most products that int32 surely holds

# Fused multiply-adds would make a value's bits depend on which kernel finished it.
COMPILE_OPTIONS = ("--fmad=false",)

_SCALE_AXES = {"tensor": ("g",), "row": ("g", "m"), "column": ("g", "n")}
_STRIDES = ParamType("nk::gemm::Strides", "qqqq", 8)
BLOCK_STRIDES = ParamType("nk::gemm::BlockStrides", "qq", 8)


class Result(NamedTuple):
    name: str
    tree: Expression
    dtype: DType
    reduction: Reduction | None


@dataclass(frozen=True)
class Epilogue:
    """The templates read these attributes."""

    accumulator_dtype: DType
    out_dtype: DType  # of the first matrix, if there is one
    results: tuple[Result, ...]
    inputs: tuple[tuple[str, InputType], ...]  # by parameter
    paired: bool
    transposed: bool = False  # the kernel computes out.T = b.T @ a.T

    @cached_property
    def matrices(self) -> list[Result]:
        return [each for each in self.results if not each.reduction]

    @cached_property
    def reductions(self) -> list[Result]:
        return [each for each in self.results if each.reduction]

    def runs_down(self, result: Result) -> bool:
        """Whether a reduction runs down the kernel's columns, and not across its rows."""
        assert result.reduction
        return (result.reduction.coordinate == "m") != self.transposed

    @cached_property
    def whole_inputs(self) -> list[Element]:
        """Those that vary along both m and n, and are narrow enough to pass through a pipeline."""
        whole = {param for param, x in self.inputs if {"m", "n"} <= set(x.axes or ())}
        elements = (node for node in self._nodes if isinstance(node, Element))
        return [x for x in elements if x.param in whole and x.dtype.bits <= 32]

    @property
    def is_crowded(self) -> bool:
        """Whether it holds so many matrices that the largest tiles have no registers for it."""
        return len(self.whole_inputs) + len(self.matrices) > 4

    @cached_property
    def vectors(self) -> list[Element]:
        """The inputs that vary along just one of m and n."""
        lines = {param for param, x in self.inputs if len({"m", "n"} & set(x.axes or ())) == 1}
        return [x for x in self._nodes if isinstance(x, Element) and x.param in lines and x.is_bare]

    @cached_property
    def has_special_functions(self) -> bool:
        """Such as exp or tanh, which make it several times as long as a plain one."""
        applied = (OPERATIONS[x.operation] for x in self._nodes if isinstance(x, Applied))
        return Operation(1, Rule.REAL) in applied

    @cached_property
    def _nodes(self) -> list[Expression]:
        return list(count_uses(each.tree for each in self.results))

    @property
    def body(self) -> Body:
        """It gives the matrices and then the reductions' terms, and is handed the whole inputs."""
        handed: dict[Expression, Expression] = {
            x: Variable(x.param, x.kind) for x in self.whole_inputs
        }
        return body_of([substitute(x.tree, handed) for x in self.matrices + self.reductions])

    @property
    def acc_dtype(self) -> DType:
        return acc_dtype(self.accumulator_dtype, [x.dtype for x in self.results], self.is_plain)

    @property
    def c_dtype(self) -> DType:
        return FP32 if self.out_dtype.bits == 8 else self.out_dtype

    @property
    def real(self) -> DType:
        return FP64 if self.accumulator_dtype is FP64 else FP32

    @property
    def is_plain(self) -> bool:
        tree, is_one_matrix = self.results[0].tree, len(self.results) == len(self.matrices) == 1
        return is_one_matrix and isinstance(tree, Variable) and tree.cpp == "acc"

    @property
    def allows_swap_ab(self) -> bool:
        """An epilogue is built for one way round, and only 16 bits are transposed in passing."""
        return self.is_plain and self.accumulator_dtype is FP32 and self.out_dtype.bits == 16

    @property
    def label(self) -> list[str]:
        kind = "paired" if self.paired else "fused"
        return [kind] * (not self.is_plain) + ["transposed"] * self.transposed

    @property
    def params(self) -> dict[str, ParamType]:
        """For finding a tile, and finishing it."""
        fields = {
            "c": pointer_to(f"const {self.c_dtype.cpp}"),
            "c_strides": _STRIDES,
            **dict.fromkeys(("alpha", "beta"), FLOAT if self.acc_dtype is FP32 else DOUBLE),
            **dict.fromkeys(("has_c", "rows", "columns"), INT),
            **dict.fromkeys(("cluster_tiles_m", "cluster_tiles_n", "swizzle_rows"), UINT),
            "inner_batches": UINT,
        }
        if count := len(self.matrices):
            fields |= {"d": pointer_to("void").array(count), "d_strides": _STRIDES.array(count)}
        if count := len(self.reductions):
            fields["reductions"] = pointer_to(self.real.cpp).array(count)
            fields["reduction_strides"] = BLOCK_STRIDES.array(count)
        for param, used in self.inputs:
            fields |= declare_input(param, used, self.real)
        return fields


def accumulator_dtype(operand: DType) -> DType:
    return {FP64: FP64, INT8: INT32}.get(operand, FP32)


def acc_dtype(accumulator: DType, out_dtypes: Sequence[DType], is_plain: bool = False) -> DType:
    """Integer sums stay whole only on their way to an int32 result. An epilogue must see them
    before they saturate."""
    if accumulator is not INT32:
        return accumulator
    return FP32 if INT32 not in out_dtypes else INT32 if is_plain else INT64


def is_paired(text: Text) -> bool:
    return not text.uses().keys().isdisjoint(PAIR)


def names_of(text: Text, acc: DType) -> dict[str, Variable]:
    names = {name: Variable(name, DTYPE_KINDS[acc]) for name in acc_names(text)}
    return names | {name: Variable(name, Kind.INT, (0, MAX_EXTENT)) for name in COORDINATES}


def acc_names(text: Text) -> tuple[str, ...]:
    return PAIR if is_paired(text) else ("acc",)


def parse_epilogue(parts: Parts, inputs: dict[str, InputType], acc: DType) -> Formula:
    return parse(parts.text, names_of(parts.text, acc), inputs, parts=parts.expressions)


def epilogue_of(
    formula: Formula,
    parts: Parts,
    dtypes: Sequence[DType],
    accumulator: DType,
    out_dtype: DType,
    scale: str | None,
) -> Epilogue:
    """`scale` divides the first result."""
    pairs = zip(formula.trees, parts.reductions, strict=True)
    trees = [convert(x, Kind.FLOAT) if reduction else as_number(x) for x, reduction in pairs]
    inputs = [(use.param, use.type) for use in formula.uses]
    if scale:
        indices = tuple(Variable(name, Kind.INT) for name in _SCALE_AXES[scale])
        trees[0] = apply("/", trees[0], Element(RESULT_SCALE, FP32, indices))
        inputs.append((RESULT_SCALE, InputType(FP32, _SCALE_AXES[scale])))
    results = tuple(map(Result, parts.names, trees, dtypes, parts.reductions))
    return Epilogue(accumulator, out_dtype, results, tuple(inputs), is_paired(formula.text))
