"""A GEMM's epilogue, and the parameters of any kernel that applies it."""

from dataclasses import dataclass

from nvrtc_kernels.core.dtypes import FP32, FP64, INT8, INT32, INT64, DType
from nvrtc_kernels.core.expressions.binding import declare_input
from nvrtc_kernels.core.expressions.inputs import InputType
from nvrtc_kernels.core.expressions.parse import Formula, parse
from nvrtc_kernels.core.expressions.text import Text
from nvrtc_kernels.core.expressions.tree import (
    DTYPE_KINDS,
    Element,
    Expression,
    Kind,
    Variable,
    apply,
    as_number,
)
from nvrtc_kernels.core.extents import MAX_EXTENT
from nvrtc_kernels.core.params import DOUBLE, FLOAT, INT, LONG, UINT, ParamType, pointer_to

COORDINATES = {"g": slice(None, -2), "m": slice(-2, -1), "n": slice(-1, None)}
PAIR = ("acc0", "acc1")
RESULT_SCALE = "result_scale"
DEEPEST_INT8_SUM = (2**31 - 1) // 128**2  # the most products that int32 surely holds

# Fused multiply-adds would make a value's bits depend on which kernel finished it.
COMPILE_OPTIONS = ("--fmad=false",)

_SCALE_AXES = {"tensor": ("g",), "row": ("g", "m"), "column": ("g", "n")}


@dataclass(frozen=True)
class Epilogue:
    """The templates read these attributes."""

    accumulator_dtype: DType
    out_dtype: DType
    tree: Expression
    inputs: tuple[tuple[str, InputType], ...]  # by parameter
    paired: bool
    transposed: bool = False  # the kernel computes out.T = b.T @ a.T

    @property
    def acc_dtype(self) -> DType:
        return acc_dtype(self.accumulator_dtype, self.out_dtype, self.is_plain)

    @property
    def c_dtype(self) -> DType:
        return FP32 if self.out_dtype.bits == 8 else self.out_dtype

    @property
    def real(self) -> DType:
        return FP64 if self.accumulator_dtype is FP64 else FP32

    @property
    def is_plain(self) -> bool:
        return isinstance(self.tree, Variable) and self.tree.cpp == "acc"

    @property
    def allows_swap_ab(self) -> bool:
        """An epilogue is built for one way round, and only 16 bits are transposed in passing."""
        return self.is_plain and self.accumulator_dtype is FP32 and self.out_dtype.bits == 16

    @property
    def reads_much(self) -> bool:
        """More than one vector, all of which the compiler would load at once."""
        return sum(len(set(x.axes or ()) - {"g"}) for _, x in self.inputs) > 1

    @property
    def label(self) -> list[str]:
        kind = "paired" if self.paired else "fused"
        return [kind] * (not self.is_plain) + ["transposed"] * self.transposed

    @property
    def params(self) -> dict[str, ParamType]:
        """For finding a tile, and finishing it."""
        fields = {
            "c": pointer_to(f"const {self.c_dtype.cpp}"),
            "d": pointer_to(self.out_dtype.cpp),
            **dict.fromkeys(("c_strides", "d_strides"), LONG.array(4)),
            **dict.fromkeys(("alpha", "beta"), FLOAT if self.acc_dtype is FP32 else DOUBLE),
            **dict.fromkeys(("has_c", "rows", "columns"), INT),
            **dict.fromkeys(("cluster_tiles_m", "cluster_tiles_n", "swizzle_rows"), UINT),
            "inner_batches": UINT,
        }
        for param, used in self.inputs:
            fields |= declare_input(param, used, self.real)
        return fields


def accumulator_dtype(operand: DType) -> DType:
    return {FP64: FP64, INT8: INT32}.get(operand, FP32)


def acc_dtype(accumulator: DType, out_dtype: DType, is_plain: bool = False) -> DType:
    """Integer sums stay whole only on their way to an int32 result. An epilogue must see them
    before they saturate."""
    if accumulator is not INT32:
        return accumulator
    return FP32 if out_dtype is not INT32 else INT32 if is_plain else INT64


def is_paired(text: Text) -> bool:
    return not text.uses().keys().isdisjoint(PAIR)


def parse_epilogue(text: Text, inputs: dict[str, InputType], acc: DType) -> Formula:
    accs = PAIR if is_paired(text) else ("acc",)
    names = {name: Variable(name, DTYPE_KINDS[acc]) for name in accs}
    names |= {name: Variable(name, Kind.INT, (0, MAX_EXTENT)) for name in COORDINATES}
    return parse(text, names, inputs)


def epilogue_of(
    formula: Formula, accumulator: DType, out_dtype: DType, scale: str | None
) -> Epilogue:
    tree = as_number(formula.tree)
    inputs = [(use.param, use.type) for use in formula.uses]
    if scale:
        indices = tuple(Variable(name, Kind.INT) for name in _SCALE_AXES[scale])
        tree = apply("/", tree, Element(RESULT_SCALE, FP32, indices))
        inputs.append((RESULT_SCALE, InputType(FP32, _SCALE_AXES[scale])))
    return Epilogue(accumulator, out_dtype, tree, tuple(inputs), is_paired(formula.text))
